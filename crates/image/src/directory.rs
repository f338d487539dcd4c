//! A directory of immutable files that appear whole or not at all.

use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, BufReader, ErrorKind, Seek, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use tempfile::NamedTempFile;
use xxhash_rust::xxh3::Xxh3;

use crate::Progress;

const DRAFT_PREFIX: &str = ".draft-";

/// The sole right to add files to a directory.
pub(crate) struct Directory<'a> {
    path: &'a Path,
    /// Holds the lock, which the kernel drops however this process ends.
    handle: File,
}

impl<'a> Directory<'a> {
    /// Creates the directory, waits for any other writer, and removes what an interrupted one left.
    pub fn lock(path: &'a Path, progress: Progress) -> Result<Self> {
        fs::create_dir_all(path).context("cannot create the directory")?;
        let handle = File::open(path).context("cannot open the directory")?;
        match handle.try_lock() {
            Err(TryLockError::WouldBlock) => {
                progress("waiting for another process that is preparing the guest");
                handle.lock()
            }
            result => result.map_err(io::Error::from),
        }
        .context("cannot lock the directory")?;
        for entry in fs::read_dir(path)? {
            let entry = entry?;
            if entry.file_name().as_encoded_bytes().starts_with(DRAFT_PREFIX.as_bytes()) {
                fs::remove_file(entry.path())
                    .with_context(|| format!("cannot remove {}", entry.path().display()))?;
            }
        }
        Ok(Self { path, handle })
    }

    pub fn path(&self) -> &Path {
        self.path
    }

    /// A new file, which vanishes unless it is published.
    pub fn draft(&self) -> Result<NamedTempFile> {
        NamedTempFile::with_prefix_in(DRAFT_PREFIX, self.path).context("cannot create a file")
    }

    /// Names a draft `STEM-HASH` plus `extension`, durably, and returns that name.
    pub fn publish(&self, mut draft: NamedTempFile, stem: &str, extension: &str) -> Result<String> {
        let mut hash = Xxh3::new();
        draft.rewind()?;
        io::copy(&mut BufReader::with_capacity(1 << 20, &mut draft), &mut hash)?;
        let name = format!("{stem}-{:032x}{extension}", hash.digest128());
        seal(&draft).with_context(|| format!("cannot write {name}"))?;
        // Keeping an identical file keeps running guests on one copy in the page cache.
        match draft.persist_noclobber(self.path.join(&name)) {
            Err(failure) if failure.error.kind() != ErrorKind::AlreadyExists => Err(failure.error),
            _ => self.handle.sync_all(),
        }
        .with_context(|| format!("cannot store {name}"))?;
        Ok(name)
    }

    /// Replaces the file `name` in one durable step.
    pub fn replace(&self, name: &str, content: &[u8]) -> Result<()> {
        let mut draft = self.draft()?;
        let write = || {
            draft.write_all(content)?;
            seal(&draft)?;
            draft.persist(self.path.join(name))?;
            self.handle.sync_all()
        };
        write().with_context(|| format!("cannot write {name}"))
    }
}

fn seal(draft: &NamedTempFile) -> io::Result<()> {
    draft.as_file().set_permissions(Permissions::from_mode(0o444))?;
    draft.as_file().sync_all()
}
