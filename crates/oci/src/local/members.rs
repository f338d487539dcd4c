//! The files of a layout or an archive of images, by name. No name or link leads out of it.

use std::collections::HashMap;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};
use sandfork_image::erofs::Entry;

use crate::{Blobs, Digest, Job, Sink, pipeline};

const MAX_MEMBERS: usize = 65536;
const MAX_NAME: usize = 1024;
const MAX_LINKS: usize = 8;

pub(super) enum Members {
    Directory(File),
    Archive(File, HashMap<String, Member>),
}

pub(super) enum Member {
    Bytes(Range<u64>),
    /// `docker save` stores a repeated layer once.
    Link(String),
}

/// Relative to the top, above which `..` does not go.
pub(super) fn normalize(path: &[u8]) -> String {
    let (path, mut names) = (String::from_utf8_lossy(path), Vec::new());
    for name in path.split('/') {
        match name {
            "" | "." => {}
            ".." => drop(names.pop()),
            name => names.push(name),
        }
    }
    names.join("/")
}

impl Members {
    /// One member, whose name is empty.
    pub fn whole(file: File, length: u64) -> Self {
        Self::Archive(file, HashMap::from([(String::new(), Member::Bytes(0..length))]))
    }

    pub fn of_tar(mut file: File, job: &Job) -> Result<Self> {
        let (mut members, length) = (HashMap::new(), file.metadata()?.len());
        file.rewind()?;
        while let Some(entry) = Entry::read(&mut file).context("cannot read the archive")? {
            let (name, start) = (normalize(&entry.path()), file.stream_position()?);
            let end = start.checked_add(entry.content_size()?).filter(|&end| end <= length);
            let end = end.with_context(|| format!("the archive ends inside {name:.100?}"))?;
            let target = entry.link_target().unwrap_or_default();
            ensure!(members.len() < MAX_MEMBERS, "the archive has more than {MAX_MEMBERS} members");
            ensure!(name.len().max(target.len()) <= MAX_NAME, "a name in it is longer than {MAX_NAME} bytes");
            let member = match entry.header.entry_type() {
                kind if kind.is_hard_link() => Member::Link(normalize(&target)),
                kind if kind.is_symlink() => {
                    Member::Link(normalize(&[name.as_bytes(), b"/../", &target].concat()))
                }
                _ => Member::Bytes(start..end),
            };
            members.insert(name, member);
            file.seek(SeekFrom::Start(end.next_multiple_of(512)))?;
            job.check()?;
        }
        Ok(Self::Archive(file, members))
    }

    pub fn has(&self, name: &str) -> bool {
        self.size(name).is_ok()
    }

    pub fn size(&self, name: &str) -> Result<u64> {
        self.open(name).map(|(_, range)| range.end - range.start)
    }

    fn open(&self, name: &str) -> Result<(File, Range<u64>)> {
        let open = || match self {
            Self::Directory(directory) => {
                let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
                let file = match openat2(directory, name, flags, Mode::empty(), ResolveFlags::BENEATH) {
                    Err(rustix::io::Errno::XDEV) => bail!("it is a link that leads out of the layout"),
                    opened => File::from(opened?),
                };
                let status = file.metadata()?;
                ensure!(status.is_file(), "it is not a file");
                Ok((file, 0..status.len()))
            }
            Self::Archive(file, members) => {
                let mut name = &normalize(name.as_bytes());
                for _ in 0..MAX_LINKS {
                    match members.get(name).context("it is not in the archive")? {
                        Member::Bytes(range) => return Ok((file.try_clone()?, range.clone())),
                        Member::Link(target) => name = target,
                    }
                }
                bail!("it leads through too many links")
            }
        };
        open().with_context(|| format!("cannot read {name:.200?}"))
    }
}

impl Blobs for Members {
    /// An archive's members share one position, so only one is read at a time.
    fn stream(&self, name: &str, sink: Sink<'_>) -> Result<()> {
        let (mut file, range) = self.open(name)?;
        file.seek(SeekFrom::Start(range.start))?;
        pipeline::pump(file.take(range.end - range.start), sink)
    }

    fn manifest_name(&self, digest: &Digest) -> String {
        self.blob_name(digest)
    }

    fn blob_name(&self, digest: &Digest) -> String {
        format!("blobs/{digest}").replace(':', "/")
    }
}
