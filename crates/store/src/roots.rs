//! The root file systems of users' images. Each is one immutable file, named by what it was made from.
//!
//! The daemon's are in [`IMAGES`], for as long as a record needs them. Runs without a daemon cannot see those
//! records, so they keep theirs apart in [`CACHE`].

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};

use crate::Store;

pub const IMAGES: &str = "images";
pub const CACHE: &str = "cache";
/// Ends the name of a file while it is written.
pub const DRAFT: &str = ".draft";
const POLL: Duration = Duration::from_millis(20);

impl Store {
    /// The directory for this process's roots, relative to the data directory.
    pub fn root_shelf(&self) -> Result<&'static str> {
        let shelf = if self.directory().is_private() { CACHE } else { IMAGES };
        DirBuilder::new().recursive(true).mode(0o700).create(self.path(shelf))?;
        Ok(shelf)
    }

    /// Makes `root` appear, whole and durable. Of all the processes that want it, one runs `fill`, which must sync
    /// the file. The others wait until it is there or `may_wait` fails. Blocks.
    pub fn provide_root(
        &self,
        root: &str,
        may_wait: impl Fn() -> Result<()>,
        fill: impl FnOnce(&File) -> Result<()>,
    ) -> Result<()> {
        let (target, draft) = (self.path(root), self.path(&format!("{root}{DRAFT}")));
        let (shelf, key) = root.split_once('/').context("a root is on a shelf")?;
        let file = lock_draft(&draft, may_wait)?;
        let draft = tempfile::TempPath::try_from_path(draft)?;
        let twin = self.path(if shelf == CACHE { IMAGES } else { CACHE }).join(key);
        if !target.exists() && fs::hard_link(twin, &target).is_err() {
            // A writer that was killed may have left something.
            file.set_len(0)?;
            fill(&file)?;
            // The VMM's user reads it, whatever the umask.
            file.set_permissions(Permissions::from_mode(0o644))?;
            draft.persist(&target)?;
        }
        File::open(self.path(shelf))?.sync_all()?;
        Ok(File::open(self.directory().root())?.sync_all()?)
    }
}

fn lock_draft(path: &Path, may_wait: impl Fn() -> Result<()>) -> Result<File> {
    loop {
        let file = File::options().read(true).write(true).create(true).truncate(false).open(path);
        let file = file.with_context(|| format!("open {}", path.display()))?;
        match file.try_lock() {
            // The last holder may have renamed or removed it just before letting go.
            Ok(()) if fs::metadata(path).ok().map(|named| named.ino()) == Some(file.metadata()?.ino()) => {
                return Ok(file);
            }
            Ok(()) | Err(TryLockError::WouldBlock) => may_wait()?,
            Err(TryLockError::Error(error)) => return Err(error.into()),
        }
        std::thread::sleep(POLL);
    }
}
