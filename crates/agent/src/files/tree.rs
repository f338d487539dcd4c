//! Names and attributes.

use std::fs::{self, File, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};
use std::path::Path;

use sandfork_protocol::{Entry, Failure, FileChange, Reply};

use super::Host;
use super::content::open_regular;

const ENTRIES_PER_MESSAGE: usize = 512;

pub fn change(change: FileChange) -> Reply<()> {
    let (result, subject) = match change {
        FileChange::Chmod { path, mode } => (fs::set_permissions(&path, Permissions::from_mode(mode)), path),
        FileChange::Chown { path, uid, gid } => (chown(&path, Some(uid), Some(gid)), path),
        FileChange::Mkdir { path, parents } => (fs::DirBuilder::new().recursive(parents).create(&path), path),
        FileChange::Rename { from, to } => (fs::rename(&from, &to), format!("rename {from} to {to}")),
        FileChange::Copy { from, to } => (copy(&from, &to), format!("copy {from} to {to}")),
        FileChange::Symlink { target, link_path } => (symlink(target, &link_path), link_path),
        FileChange::Truncate { path, size } => {
            (open_regular(File::options().write(true), &path).and_then(|(file, _)| file.set_len(size)), path)
        }
        FileChange::Remove { path, recursive } => (remove(&path, recursive), path),
    };
    result.map_err(|error| Failure::os(&subject, error))
}

fn copy(from: &str, to: &str) -> io::Result<()> {
    let (mut source, original) = open_regular(File::options().read(true), from)?;
    let (mut target, _) = open_regular(File::options().write(true).create(true).truncate(false), to)?;
    // Compared after both are open: opening for writing moves a file of the image to the writable layer.
    let identity = |file: &File| file.metadata().map(|metadata| (metadata.dev(), metadata.ino()));
    if identity(&source)? == identity(&target)? {
        return Err(io::Error::other("they are the same file"));
    }
    target.set_len(0)?;
    target.set_permissions(original.permissions())?;
    io::copy(&mut source, &mut target).map(drop)
}

pub fn remove(path: &str, recursive: bool) -> io::Result<()> {
    match (fs::symlink_metadata(path)?.is_dir(), recursive) {
        (false, _) => fs::remove_file(path),
        (true, false) => fs::remove_dir(path),
        (true, true) => fs::remove_dir_all(path),
    }
}

pub fn read_link(path: &str) -> Reply<String> {
    Ok(fs::read_link(path).map_err(|error| Failure::os(path, error))?.to_string_lossy().into_owned())
}

pub fn entry(name: &std::ffi::OsStr, metadata: &Metadata) -> Entry {
    Entry {
        name: name.to_string_lossy().into_owned(),
        mode: metadata.mode(),
        size: metadata.len(),
        mtime: metadata.mtime(),
        uid: metadata.uid(),
        gid: metadata.gid(),
    }
}

pub fn stat(path: &str) -> Reply<Entry> {
    let metadata = fs::symlink_metadata(path).map_err(|error| Failure::os(path, error))?;
    Ok(entry(Path::new(path).file_name().unwrap_or(path.as_ref()), &metadata))
}

/// Sends the entries in batches, and returns the empty batch that ends them.
pub fn list(host: &Host, path: &str) -> Reply<Vec<Entry>> {
    let failed = |error| Failure::os(path, error);
    let mut entries = fs::read_dir(path).map_err(failed)?.filter_map(|found| {
        match found.and_then(|found| Ok(entry(&found.file_name(), &found.metadata()?))) {
            // It was removed meanwhile.
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            entry => Some(entry),
        }
    });
    loop {
        let batch: Vec<_> =
            entries.by_ref().take(ENTRIES_PER_MESSAGE).collect::<io::Result<_>>().map_err(failed)?;
        if batch.is_empty() {
            return Ok(batch);
        }
        host.reply(&Ok(batch)).map_err(failed)?;
    }
}
