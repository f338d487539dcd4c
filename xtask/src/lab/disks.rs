//! The scratch disks. The host makes them, since the same work is slow under emulation.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use anyhow::Result;
use sandfork_image::{Base, RECORD_FILE};
use tempfile::NamedTempFile;

use super::process::{finish, system_tool};

/// A nameless XFS disk that holds the prepared guest as `data/guest`.
pub fn xfs(state: &Path, size_gib: u32, guest_dir: &Path, base: &Base) -> Result<File> {
    let parts = [&base.kernel, &base.drivers, &base.modules, &base.image].into_iter().chain(&base.initrd);
    let names = parts.filter_map(|path| path.file_name()?.to_str()).chain([RECORD_FILE]);
    // mkfs.xfs's "prototype" format: two unused lines, then a tree in which `$` closes a directory.
    let mut prototype = NamedTempFile::new_in(state)?;
    writeln!(prototype, "unused\n0 0\nd--755 0 0\ndata d--755 0 0\nguest d--755 0 0")?;
    for name in names {
        writeln!(prototype, "{name} ---444 0 0 {name}")?;
    }
    writeln!(prototype, "$\n$\n$")?;

    let disk = NamedTempFile::new_in(state)?;
    disk.as_file().set_len(u64::from(size_gib) << 30)?;
    let mut mkfs = system_tool("mkfs.xfs");
    mkfs.args(["-q", "-m", "reflink=1", "-p"]).args([prototype.path(), disk.path()]);
    finish(mkfs.current_dir(guest_dir))?;
    Ok(disk.into_file())
}

/// A nameless, empty ext4 disk.
pub fn ext4(state: &Path, size_gib: u32) -> Result<File> {
    let disk = NamedTempFile::new_in(state)?;
    sandfork_image::format_disk(disk.path(), size_gib << 10)?;
    Ok(disk.into_file())
}
