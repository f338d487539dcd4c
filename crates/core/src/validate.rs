//! The limits on what a request may ask for.

use std::ops::RangeInclusive;

use sandfork_api::{Code, CreateSandbox, Map, Result};
use sandfork_engine::{NO_DRIVES, Shape};
use sandfork_store::Settings;

use crate::Config;

/// Below this the guest's kernel cannot unpack its initrd.
const MIN_MEMORY_MIB: u32 = 128;
const DEFAULT_DISK_MIB: u32 = 8 << 10;
const DISK_MIB: RangeInclusive<u32> = 64..=256 << 10;
const MAX_FORKS: u32 = 256;
const MAX_TAG_BYTES: usize = 64 << 10;
/// With arguments, within what the guest's kernel passes to a program.
const MAX_ENV_BYTES: usize = 1 << 20;

pub fn invalid<T>(message: String) -> Result<T> {
    Err(Code::InvalidRequest.because(message))
}

pub fn within<T: PartialOrd + std::fmt::Display>(
    field: &str,
    value: T,
    range: RangeInclusive<T>,
) -> Result<T> {
    if range.contains(&value) {
        return Ok(value);
    }
    invalid(format!("{field} must be from {} to {}, not {value}", range.start(), range.end()))
}

pub fn shape(config: &Config, request: &CreateSandbox) -> Result<Shape> {
    let asked = Shape {
        vcpus: request.vcpu_count.unwrap_or(config.default_vcpu_count),
        memory_mib: request.mem_size_mib.unwrap_or(config.default_mem_size_mib),
        disk_mib: request.disk_size_mib.unwrap_or(DEFAULT_DISK_MIB),
        drives: NO_DRIVES,
    };
    allowed_shape(config, asked)
}

pub fn allowed_shape(config: &Config, shape: Shape) -> Result<Shape> {
    within("vcpu_count", shape.vcpus, 1..=config.max_vcpu_count)?;
    within("mem_size_mib", shape.memory_mib, MIN_MEMORY_MIB..=config.max_mem_size_mib)?;
    within("disk_size_mib", shape.disk_mib, DISK_MIB).map(|_| shape)
}

pub fn name(name: &str) -> Result<()> {
    word("name", name)
}

pub fn image_id(id: &str) -> Result<()> {
    word("an image's id", id)
}

fn word(field: &str, name: &str) -> Result<()> {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'_' || byte == b'-';
    if (1..=64).contains(&name.len()) && name.bytes().all(allowed) {
        return Ok(());
    }
    invalid(format!("{field} must be 1 to 64 letters, digits, `_` or `-`, not {name:.80?}"))
}

pub fn count(count: Option<u32>) -> Result<u32> {
    within("count", count.unwrap_or(1), 1..=MAX_FORKS)
}

fn size(field: &str, map: &Map, limit: usize) -> Result<()> {
    let bytes = map.iter().map(|(key, value)| key.len() + value.len() + 2).sum();
    within(&format!("the size of {field} in bytes"), bytes, 0..=limit).map(drop)
}

pub fn env(env: &Map) -> Result<()> {
    match env
        .iter()
        .find(|(name, value)| name.is_empty() || name.contains(['=', '\0']) || value.contains('\0'))
    {
        Some((name, _)) => {
            invalid(format!("env {name:.80?}: a name is not empty and has no `=`, and nothing has a NUL"))
        }
        None => size("env", env, MAX_ENV_BYTES),
    }
}

pub fn settings(settings: &Settings) -> Result<()> {
    for (field, seconds) in
        [("idle_suspend_secs", settings.idle_suspend_secs), ("ttl_secs", settings.ttl_secs)]
    {
        within(field, seconds.unwrap_or(1), 1..=u32::MAX)?;
    }
    size("tags", &settings.tags, MAX_TAG_BYTES)?;
    env(&settings.env)
}
