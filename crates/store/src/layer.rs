//! An immutable file with its checksum.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use sandfork_blocks::{Digest, SourceId};
use serde::{Deserialize, Serialize};

use crate::Store;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layer {
    pub id: SourceId,
    /// Relative to the data directory.
    pub path: String,
    pub length: u64,
    pub digest: Digest,
}

#[derive(Debug, thiserror::Error)]
#[error("{what} is damaged: {how}")]
pub struct Damaged {
    pub what: String,
    pub how: String,
}

/// Any change to a file's content changes one of these.
type Stamp = (u64, u64, i64, i64);

fn stamp(file: &File) -> std::io::Result<Stamp> {
    file.metadata().map(|now| (now.ino(), now.len(), now.mtime(), now.mtime_nsec()))
}

/// The layers that this process has written or checked, so that each is read in full at most once.
#[derive(Default)]
pub(crate) struct Verified(Mutex<HashMap<String, Stamp>>);

impl Verified {
    pub fn lock(&self) -> MutexGuard<'_, HashMap<String, Stamp>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A file on its way to being a layer. It is removed unless it is kept.
pub(crate) struct NewLayer {
    pub id: SourceId,
    pub file: File,
    path: String,
    cleanup: tempfile::TempPath,
}

impl NewLayer {
    /// `make` gets the path at which to create the file.
    pub fn make(
        store: &Store,
        directory: &str,
        make: impl FnOnce(&std::path::Path) -> Result<File>,
    ) -> Result<Self> {
        let id = uuid::Uuid::new_v4().as_u64_pair().1;
        let path = format!("{directory}/{id:016x}");
        let cleanup = tempfile::TempPath::try_from_path(store.path(&path))?;
        let file = make(&cleanup).with_context(|| format!("write {}", cleanup.display()))?;
        // The VMM's user reads it, whatever the umask. Only the daemon's may ever write it.
        rustix::fs::fchmod(&file, rustix::fs::Mode::from(0o644))?;
        Ok(Self { id, file, path, cleanup })
    }

    pub fn create(store: &Store, directory: &str) -> Result<Self> {
        Self::make(store, directory, |path| {
            Ok(File::options().read(true).write(true).create_new(true).mode(0o600).open(path)?)
        })
    }

    /// Describes the finished file. `digest` spares reading it again.
    pub fn finish(&self, store: &Store, digest: Option<Digest>) -> Result<Layer> {
        let digest = digest.map_or_else(|| Digest::of_file(&self.file), Ok)?;
        store.0.verified.lock().insert(self.path.clone(), stamp(&self.file)?);
        Ok(Layer { id: self.id, path: self.path.clone(), length: self.file.metadata()?.len(), digest })
    }

    /// Starts the writeback, so that several files share one wait for the disk.
    pub fn begin_sync(&self) {
        use std::os::fd::AsRawFd;
        // SAFETY: it takes only numbers.
        unsafe { libc::sync_file_range(self.file.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE) };
    }

    pub fn location(&self) -> &std::path::Path {
        &self.cleanup
    }

    pub fn keep(mut self) -> String {
        self.cleanup.disable_cleanup(true);
        self.path
    }
}

impl Store {
    /// Opens a layer, having made sure that it is what was written.
    pub(crate) fn open_layer(&self, layer: &Layer) -> Result<File> {
        let path = self.path(&layer.path);
        let damaged = |how: String| Damaged { what: format!("the layer {}", path.display()), how };
        let file = match File::open(&path) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
                Err(damaged("it is missing".into()))?
            }
            file => file.with_context(|| format!("open {}", path.display()))?,
        };
        let now = stamp(&file)?;
        if self.0.verified.lock().get(&layer.path) == Some(&now) {
            return Ok(file);
        }
        if now.1 != layer.length {
            Err(damaged(format!("it has {} bytes, not {}", now.1, layer.length)))?;
        }
        if Digest::of_file(&file).map_err(|error| damaged(error.to_string()))? != layer.digest {
            Err(damaged("its checksum is wrong".into()))?;
        }
        self.0.verified.lock().insert(layer.path.clone(), now);
        Ok(file)
    }
}
