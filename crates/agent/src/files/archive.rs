//! Directories as tar streams.

use std::fs;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use sandfork_protocol::{Failure, MAX_PAYLOAD, Reply};

use super::Host;

pub fn pack(host: &Host, path: &str) -> Reply<()> {
    let failed = |error| Failure::os(path, error);
    let root = fs::canonicalize(path).map_err(failed)?;
    host.reply(&Ok(())).map_err(failed)?;
    let mut archive = tar::Builder::new(BufWriter::with_capacity(MAX_PAYLOAD, host));
    archive.follow_symlinks(false);
    if root.is_dir() {
        append_tree(&mut archive, &root)?;
    } else {
        archive
            .append_path_with_name(root, Path::new(path).file_name().unwrap_or_default())
            .map_err(failed)?;
    }
    archive.into_inner().and_then(|mut writer| writer.flush()).map_err(failed)
}

/// The library's own walk stops at the first socket, and does not say which file failed.
fn append_tree(archive: &mut tar::Builder<impl Write>, root: &Path) -> Reply<()> {
    let mut directories = vec![PathBuf::new()];
    while let Some(directory) = directories.pop() {
        let failed = |name: &Path, error| Failure::os(&root.join(name).to_string_lossy(), error);
        for entry in fs::read_dir(root.join(&directory)).map_err(|error| failed(&directory, error))? {
            let (kind, entry) =
                entry.and_then(|entry| Ok((entry.file_type()?, entry))).map_err(|e| failed(&directory, e))?;
            let name = directory.join(entry.file_name());
            if kind.is_fifo() || kind.is_socket() || kind.is_char_device() || kind.is_block_device() {
                continue;
            }
            let appended = if kind.is_file() {
                append_file(archive, &entry.path(), &name)
            } else {
                archive.append_path_with_name(entry.path(), &name)
            };
            appended.map_err(|error| failed(&name, error))?;
            if kind.is_dir() {
                directories.push(name);
            }
        }
    }
    Ok(())
}

/// Writes exactly the size that the header states, or a growing log would garble all that follows.
fn append_file(archive: &mut tar::Builder<impl Write>, path: &Path, name: &Path) -> io::Result<()> {
    let file = fs::File::open(path)?;
    let metadata = file.metadata()?;
    let mut header = tar::Header::new_gnu();
    header.set_metadata(&metadata);
    let mut content = io::Read::take(file, metadata.len());
    archive.append_data(&mut header, name, &mut content)?;
    (content.limit() == 0).ok_or_else(|| io::Error::other("it shrank while it was read"))
}

pub fn unpack(host: &mut Host, path: &str) -> Reply<()> {
    let unpacked = fs::create_dir_all(path).and_then(|()| {
        let mut archive = tar::Archive::new(&mut *host);
        archive.set_preserve_permissions(true);
        archive.unpack(path)?;
        // Padding follows the last entry, and a broken upload must not pass for a whole one.
        io::copy(host, &mut io::sink()).map(drop)
    });
    unpacked.map_err(|error| {
        let cause = format!("{:#}", anyhow::Error::from(error));
        sandfork_protocol::FailureKind::Other.because(format!("unpack into {path}: {cause}"))
    })
}
