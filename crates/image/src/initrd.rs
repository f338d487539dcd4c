//! The initrd: an uncompressed cpio archive in the kernel's "newc" format.
//!
//! Its first part, the drivers, is kept as a file of its own, so a new agent only has to be appended.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result};

use crate::directory::Directory;

const MAGIC: &str = "070701";
const HEADER_SIZE: usize = 110;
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

/// The content of each module in [`Base::drivers`](crate::Base::drivers), in the order to load them.
pub fn read_drivers(drivers: &Path) -> Result<Vec<Vec<u8>>> {
    let archive = fs::read(drivers).with_context(|| format!("cannot read {}", drivers.display()))?;
    let (mut rest, mut modules) = (&archive[..], Vec::new());
    while !rest.is_empty() {
        let content = take_content(&mut rest).with_context(|| format!("{} is damaged", drivers.display()))?;
        modules.extend((!content.is_empty()).then(|| content.to_vec()));
    }
    Ok(modules)
}

fn take_content<'a>(archive: &mut &'a [u8]) -> Option<&'a [u8]> {
    let fields = archive.get(MAGIC.len()..HEADER_SIZE)?.as_chunks::<8>().0;
    let field = |index: usize| usize::from_str_radix(str::from_utf8(&fields[index]).ok()?, 16).ok();
    let (size, name_size) = (field(6)?, field(11)?);
    archive.split_off(..(HEADER_SIZE + name_size).next_multiple_of(4))?;
    Some(&archive.split_off(..size.next_multiple_of(4))?[..size])
}

fn append(out: &mut impl Write, name: &str, mode: u32, device: [u32; 2], content: &[u8]) -> Result<()> {
    let size = u32::try_from(content.len()).with_context(|| format!("{name} is too large"))?;
    let name_size = u32::try_from(name.len() + 1)?;
    // With one link each, entries need no inode numbers.
    let (inode, uid, gid, links, mtime, checksum) = (0, 0, 0, 1, 0, 0);
    let fields = [inode, mode, uid, gid, links, mtime, size, 0, 0, device[0], device[1], name_size, checksum];
    let header = format!("{MAGIC}{}{name}\0", fields.map(|field| format!("{field:08x}")).concat());
    for part in [header.as_bytes(), content] {
        out.write_all(part)?;
        out.write_all(&[0; 3][..part.len().next_multiple_of(4) - part.len()])?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn drivers_come_back_in_the_order_of_their_names() {
        let dir = tempfile::tempdir().unwrap();
        let directory = Directory::lock(dir.path(), &|_| {}).unwrap();
        let drivers = [("11-long.ko", "12345"), ("10-a.ko", "1234"), ("12-ab.ko", "1")];
        let drivers = drivers.map(|(name, content)| (name.into(), content.into())).into();
        let stored = dir.path().join(store_drivers(&directory, &drivers).unwrap());
        assert_eq!(read_drivers(&stored).unwrap(), ["1234", "12345", "1"].map(str::as_bytes));
    }
}
