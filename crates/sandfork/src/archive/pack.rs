//! Writes a directory as a tar.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tar::{Builder, Header};

use super::report_skipped;

/// Keeps symbolic links as links, and skips sockets, pipes and devices.
pub fn directory(root: &Path, out: impl Write) -> Result<()> {
    let mut tar = Builder::new(out);
    let mut pending = vec![PathBuf::new()];
    while let Some(dir) = pending.pop() {
        let listing = fs::read_dir(root.join(&dir)).and_then(Iterator::collect::<io::Result<Vec<_>>>);
        for entry in listing.with_context(|| format!("cannot list {}", root.join(&dir).display()))? {
            let (path, name) = (entry.path(), dir.join(entry.file_name()));
            if append(&mut tar, &path, &name)
                .with_context(|| format!("cannot copy {}", path.display()))?
                .is_dir()
            {
                pending.push(name);
            }
        }
    }
    Ok(tar.finish()?)
}

fn append(tar: &mut Builder<impl Write>, path: &Path, name: &Path) -> io::Result<fs::Metadata> {
    let metadata = path.symlink_metadata()?;
    let mut header = Header::new_gnu();
    header.set_metadata(&metadata);
    if metadata.is_dir() {
        tar.append_data(&mut header, name, io::empty())?;
    } else if metadata.is_symlink() {
        tar.append_link(&mut header, name, path.read_link()?)?;
    } else if metadata.is_file() {
        let mut content = File::open(path)?.take(metadata.len());
        tar.append_data(&mut header, name, &mut content)?;
        if content.limit() > 0 {
            return Err(io::Error::other("it shrank while it was being read"));
        }
    } else {
        report_skipped(path);
    }
    Ok(metadata)
}
