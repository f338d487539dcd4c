//! All that can be said about one file.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{XattrFlags, flistxattr, fremovexattr, fsetxattr, lgetxattr, llistxattr};
use sandfork_protocol::{Details, LinkEnd};

use crate::process::Names;

const LABEL_PREFIX: &str = "user.e2b.";
/// What ext4 holds for one file. More is not listed, so that a batch of entries fits one message.
const MAX_LABEL_BYTES: usize = 4096;

pub fn describe(path: &Path, names: &Names) -> io::Result<Details> {
    let metadata = fs::symlink_metadata(path)?;
    let link = metadata.is_symlink().then(|| {
        let end = fs::canonicalize(path).or_else(|_| fs::read_link(path)).unwrap_or_default();
        LinkEnd { path: end.to_string_lossy().into(), mode: fs::metadata(path).ok().map(|end| end.mode()) }
    });
    Ok(Details {
        entry: super::tree::entry(path.file_name().unwrap_or(path.as_os_str()), &metadata),
        mtime_nanos: metadata.mtime_nsec().try_into().unwrap_or(0),
        path: path.to_string_lossy().into(),
        owner: names.user(metadata.uid()),
        group: names.group(metadata.gid()),
        link,
        labels: labels(path),
    })
}

fn label_names(listing: &[u8]) -> impl Iterator<Item = &str> {
    let names = listing.split(|&byte| byte == 0).filter_map(|name| str::from_utf8(name).ok());
    names.filter(|name| name.starts_with(LABEL_PREFIX))
}

fn labels(path: &Path) -> Vec<(String, String)> {
    let (mut listing, mut value, mut room) = ([0; MAX_LABEL_BYTES], [0; MAX_LABEL_BYTES], MAX_LABEL_BYTES);
    let listed = llistxattr(path, &mut listing).unwrap_or(0);
    let read = |name: &str| {
        let length = lgetxattr(path, name, &mut value).ok()?;
        room = room.checked_sub(length)?;
        Some((name.trim_prefix(LABEL_PREFIX).into(), String::from_utf8_lossy(&value[..length]).into()))
    };
    label_names(&listing[..listed]).filter_map(read).collect()
}

pub fn replace_labels(file: &File, labels: &[(String, String)]) -> io::Result<()> {
    let mut listing = [0; MAX_LABEL_BYTES];
    let listed = flistxattr(file, &mut listing).unwrap_or(0);
    label_names(&listing[..listed]).try_for_each(|name| fremovexattr(file, name))?;
    for (name, value) in labels {
        fsetxattr(file, format!("{LABEL_PREFIX}{name}"), value.as_bytes(), XattrFlags::empty())
            .map_err(|errno| io::Error::other(format!("cannot keep the metadata {name:?}: {errno:?}")))?;
    }
    Ok(())
}
