//! Turns tar entries into inodes.

use std::collections::BTreeMap;
use std::io::Read;

use anyhow::{Context, Result, bail, ensure};
use tar::{Entry, EntryType};

use super::blocks::Blocks;
use super::encoding;
use super::tree::{Attributes, Inode, Kind, Tree};

const MAX_LINK_TARGET: usize = 4095;
const NANOS_PER_SECOND: u32 = 1_000_000_000;

pub(super) fn add(
    entry: &mut Entry<impl Read>,
    path: &[u8],
    tree: &mut Tree,
    blocks: &mut Blocks,
) -> Result<()> {
    let entry_type = entry.header().entry_type();
    if entry_type.is_pax_global_extensions() {
        return Ok(());
    }
    let attributes = attributes(entry)?;
    let kind = match entry_type {
        EntryType::Link => return tree.link(path, &link_target(entry)?),
        EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
            let size = entry.size();
            Kind::File { first_block: blocks.append(entry, size)?, size }
        }
        EntryType::Directory => Kind::Directory(BTreeMap::new()),
        EntryType::Symlink => Kind::Symlink(link_target(entry)?),
        EntryType::Char => Kind::CharacterDevice(device(entry)?),
        EntryType::Block => Kind::BlockDevice(device(entry)?),
        EntryType::Fifo => Kind::Fifo,
        other => bail!("its type '{}' is not supported", other.as_byte().escape_ascii()),
    };
    tree.insert(path, Inode { attributes, kind })
}

fn attributes(entry: &mut Entry<impl Read>) -> Result<Attributes> {
    let header = entry.header();
    let mut attributes = Attributes {
        mode: (header.mode()? & 0o7777) as u16,
        uid: header.uid()?.try_into().context("its uid is too large")?,
        gid: header.gid()?.try_into().context("its gid is too large")?,
        mtime: header.mtime()?.cast_signed(),
        ..Attributes::default()
    };
    let mut xattrs = BTreeMap::new();
    for record in entry.pax_extensions()?.into_iter().flatten() {
        let record = record?;
        match record.key_bytes() {
            b"mtime" => {
                (attributes.mtime, attributes.mtime_nanos) =
                    record.value().ok().and_then(parse_time).context("its mtime is not a number")?;
            }
            key if let Some(name) = key.strip_prefix(b"SCHILY.xattr.") => {
                xattrs.insert(name, record.value_bytes());
            }
            key => ensure!(!key.starts_with(b"GNU.sparse."), "sparse files in PAX form are not supported"),
        }
    }
    attributes.xattrs = encoding::xattrs(xattrs)?;
    Ok(attributes)
}

/// Reads decimal seconds as a `timespec`, whose nanoseconds count forwards even before 1970.
fn parse_time(text: &str) -> Option<(i64, u32)> {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let seconds: i64 = whole.parse().ok()?;
    let mut digits = fraction.chars().chain(['0'; 9]).take(9);
    let nanos = digits.try_fold(0, |nanos, digit| Some(nanos * 10 + digit.to_digit(10)?))?;
    if text.starts_with('-') && nanos > 0 {
        return Some((seconds.checked_sub(1)?, NANOS_PER_SECOND - nanos));
    }
    Some((seconds, nanos))
}

fn link_target(entry: &Entry<impl Read>) -> Result<Box<[u8]>> {
    let target =
        entry.link_name_bytes().filter(|target| !target.is_empty()).context("it links to nothing")?;
    ensure!(target.len() <= MAX_LINK_TARGET, "its target is longer than {MAX_LINK_TARGET} bytes");
    ensure!(!target.contains(&0), "its target contains a NUL byte");
    Ok(target.into())
}

fn device(entry: &Entry<impl Read>) -> Result<u32> {
    let header = entry.header();
    let (major, minor) =
        header.device_major()?.zip(header.device_minor()?).context("it has no device number")?;
    encoding::device(major, minor)
}
