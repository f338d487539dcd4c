//! The files of users' drives, and whether one has changed since a capture.
//!
//! A capture holds the guest's idea of the file system on a drive, so it may run again only on that very content.
//! Its mark is the file's modification time, set to a random instant long past. Any write changes that.

use std::fs::{self, File};
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};

use crate::Store;

/// No real write is this old.
const STAMPS_BEFORE: Duration = Duration::from_secs(1_000_000_000);

impl Store {
    pub fn drive_path(&self, id: &str) -> PathBuf {
        self.directory().drives().join(id)
    }

    /// Makes the file, durably, for a row to name next. Blocks.
    pub fn make_drive(&self, id: &str, format: impl FnOnce(&std::path::Path) -> Result<()>) -> Result<()> {
        let path = self.drive_path(id);
        format(&path)?;
        let file = File::open(&path)?;
        // For the VMM's user. The directories above keep others out.
        rustix::fs::fchmod(&file, rustix::fs::Mode::from(0o666))?;
        file.sync_all()?;
        Ok(File::open(self.directory().drives())?.sync_all()?)
    }

    /// `None` if the drive has been written since it was last stamped.
    pub fn drive_stamp(&self, id: &str) -> Result<Option<Duration>> {
        let modified = fs::metadata(self.drive_path(id)).and_then(|file| file.modified());
        let since_epoch =
            modified.with_context(|| format!("examine drive {id}"))?.duration_since(SystemTime::UNIX_EPOCH);
        Ok(since_epoch.ok().filter(|&time| time < STAMPS_BEFORE))
    }

    /// Names the present content of a drive that nobody is writing. Blocks.
    pub fn stamp_drive(&self, id: &str) -> Result<Duration> {
        // Readers share a drive, and must agree on its stamp.
        let file = File::open(self.drive_path(id))?;
        file.lock()?;
        if self.drive_stamp(id)?.is_none() {
            let nanos = u128::from(uuid::Uuid::new_v4().as_u64_pair().1) % STAMPS_BEFORE.as_nanos();
            file.set_modified(SystemTime::UNIX_EPOCH + Duration::from_nanos_u128(nanos))?;
            file.sync_all()?;
        }
        self.drive_stamp(id)?.context("the drive is being written")
    }

    /// After a loss of power a write may be on disk whose time is not.
    pub fn unstamp_drive(&self, id: &str) -> Result<()> {
        Ok(File::open(self.drive_path(id))?.set_modified(SystemTime::now())?)
    }
}
