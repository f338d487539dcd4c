//! The initrd: an uncompressed cpio archive in the kernel's "newc" format.
//!
//! Its first part, the drivers, is kept as a file of its own, so a new agent only has to be appended.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result};

use crate::directory::Directory;

const DIRECTORY: u32 = 0o040_755;
const CHARACTER_DEVICE: u32 = 0o020_600;
const PLAIN_FILE: u32 = 0o100_644;
const PROGRAM: u32 = 0o100_755;
const NO_DEVICE: [u32; 2] = [0, 0];

/// Stores the part of the initrd that does not depend on the agent, and returns its name.
pub(crate) fn store_drivers(directory: &Directory, drivers: &BTreeMap<String, Vec<u8>>) -> Result<String> {
    let mut draft = directory.draft()?;
    append(&mut draft, "dev", DIRECTORY, NO_DEVICE, b"")?;
    append(&mut draft, "dev/console", CHARACTER_DEVICE, [5, 1], b"")?;
    append(&mut draft, "modules", DIRECTORY, NO_DEVICE, b"")?;
    for (name, content) in drivers {
        append(&mut draft, &format!("modules/{name}"), PLAIN_FILE, NO_DEVICE, content)?;
    }
    directory.publish(draft, "drivers", "")
}

/// Stores a whole initrd, and returns its name.
pub(crate) fn build(directory: &Directory, drivers: &Path, agent: &[u8]) -> Result<String> {
    let mut draft = directory.draft()?;
    File::open(drivers)
        .and_then(|mut file| io::copy(&mut file, draft.as_file_mut()))
        .with_context(|| format!("cannot copy {}", drivers.display()))?;
    append(&mut draft, "init", PROGRAM, NO_DEVICE, agent)?;
    append(&mut draft, "TRAILER!!!", 0, NO_DEVICE, b"")?;
    directory.publish(draft, "initrd", ".cpio")
}

fn append(out: &mut impl Write, name: &str, mode: u32, device: [u32; 2], content: &[u8]) -> Result<()> {
    let size = u32::try_from(content.len()).with_context(|| format!("{name} is too large"))?;
    let name_size = u32::try_from(name.len() + 1)?;
    // With one link each, entries need no inode numbers.
    let (inode, uid, gid, links, mtime, checksum) = (0, 0, 0, 1, 0, 0);
    let fields = [inode, mode, uid, gid, links, mtime, size, 0, 0, device[0], device[1], name_size, checksum];
    let header = format!("070701{}{name}\0", fields.map(|field| format!("{field:08x}")).concat());
    for part in [header.as_bytes(), content] {
        out.write_all(part)?;
        out.write_all(&[0; 3][..part.len().next_multiple_of(4) - part.len()])?;
    }
    Ok(())
}
