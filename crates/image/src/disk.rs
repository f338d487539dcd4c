//! Empty writable disks.

use std::fs::{self, File};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::tools;

const MIN_SIZE_MIB: u32 = 16;

/// `none` drops mke2fs's own defaults, which vary between its releases.
const FEATURES: &str = "none,has_journal,ext_attr,dir_index,filetype,extent,flex_bg,sparse_super,\
                        sparse_super2,large_file,huge_file,dir_nlink,extra_isize,metadata_csum";

/// With `discard`, mke2fs learns that the file reads as zeros and marks the inode tables as zeroed, so the
/// guest's kernel does not fill them in either.
const LAYOUT: &str =
    "discard,lazy_itable_init=1,lazy_journal_init=1,num_backup_sb=0,packed_meta_blocks=1,root_owner=0:0";

/// Makes `path` a sparse file of `size_mib` that holds an empty ext4 file system, replacing its content.
///
/// On failure the file is removed.
pub fn format_disk(path: &Path, size_mib: u32) -> Result<()> {
    ensure!(size_mib >= MIN_SIZE_MIB, "a disk needs at least {MIN_SIZE_MIB} MiB, not {size_mib}");
    let file = File::create(path).with_context(|| format!("cannot create {}", path.display()))?;
    format(&file, path, size_mib).with_context(|| format!("cannot format {}", path.display())).inspect_err(
        |_| {
            let _ = fs::remove_file(path);
        },
    )
}

fn format(file: &File, path: &Path, size_mib: u32) -> Result<()> {
    file.set_len(u64::from(size_mib) << 20)?;
    // The journal is a ring, so all of it ends up allocated on the host.
    let journal_mib = (size_mib / 64).clamp(4, 64);
    let output = Command::new(tools::mke2fs()?)
        .env_clear()
        .env("MKE2FS_CONFIG", "/dev/null")
        .args(["-q", "-F", "-T", "default", "-b", "4096", "-I", "256", "-i", "8192", "-m", "0"])
        .args(["-O", FEATURES, "-E", LAYOUT, "-J", &format!("size={journal_mib}"), "--"])
        .arg(path)
        .stdin(Stdio::null())
        .output()
        .context("cannot run mke2fs")?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "mke2fs failed ({}): {}", output.status, complaint.trim());
    Ok(())
}
