//! The data directory, and who may use it at the same time.

use std::collections::HashSet;
use std::fs::{self, DirBuilder, File, TryLockError};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use crate::{CACHE, IMAGES};

const LOCK: &str = "lock";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// Owns the lasting records. There is one at a time.
    Daemon,
    /// Keeps throwaway records of its own, and shares only guests, engines and templates.
    Private,
}

pub struct DataDir {
    root: PathBuf,
    /// Relative to `root`.
    state: String,
    _lock: File,
}

fn lock_file(directory: &Path) -> Result<File> {
    let path = directory.join(LOCK);
    File::options().create(true).append(true).open(&path).with_context(|| format!("open {}", path.display()))
}

impl DataDir {
    pub fn claim(root: &Path, role: Role) -> Result<Self> {
        let private = |path: &Path| {
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(path)
                .with_context(|| format!("make {}", path.display()))
        };
        private(root)?;
        let root = fs::canonicalize(root)?;
        let (owner, us) = (fs::metadata(&root)?.uid(), rustix::process::geteuid().as_raw());
        ensure!(
            owner == us,
            "{} belongs to user {owner}, not {us}; choose another data directory",
            root.display()
        );
        // A run's directory is never seen between being made and being locked.
        let runs = root.join("runs");
        private(&runs)?;
        let turn = lock_file(&runs)?;
        turn.lock()?;
        abandoned_runs(&runs)?.0.iter().for_each(|run| drop(fs::remove_dir_all(run)));
        let state = match role {
            Role::Daemon => "state".into(),
            Role::Private => format!("runs/{}", uuid::Uuid::new_v4().simple()),
        };
        for name in ["drives", "layers", "views", "vms"] {
            private(&root.join(&state).join(name))?;
        }
        // Guests' memory and disks are below it, with modes that only a jail narrows.
        fs::set_permissions(root.join(&state), fs::Permissions::from_mode(0o700))?;
        let lock = lock_file(&root.join(&state))?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => bail!("another daemon is already using {}", root.display()),
            locked => locked?,
        }
        Ok(Self { root, state, _lock: lock })
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn state(&self) -> PathBuf {
        self.root.join(&self.state)
    }

    pub(crate) fn is_private(&self) -> bool {
        self.state.starts_with("runs/")
    }

    pub(crate) fn drives(&self) -> PathBuf {
        self.state().join("drives")
    }

    pub fn vms(&self) -> PathBuf {
        self.state().join("vms")
    }

    /// Where this process keeps its layers, relative to the root.
    pub(crate) fn layers(&self) -> String {
        format!("{}/layers", self.state)
    }

    /// A path under the root, as records and manifests hold it.
    pub fn relative(&self, path: &Path) -> Result<String> {
        Ok(path.strip_prefix(&self.root)?.to_str().context("a stored path is not UTF-8")?.into())
    }

    /// Removes what `is_stale` picks among the shared files, unless `needed` holds it or something in it, or
    /// another run is under way that might be using it.
    ///
    /// Freeing a large file is slow, and happens only as the result is dropped: do that with no lock held.
    pub fn prune(&self, needed: &HashSet<String>, is_stale: impl Fn(&str) -> bool) -> Result<Vec<File>> {
        let turn = lock_file(&self.root.join("runs"))?;
        turn.lock()?;
        if abandoned_runs(&self.root.join("runs"))?.1 > usize::from(self.is_private()) {
            return Ok(Vec::new());
        }
        let mut removed = Vec::new();
        let needed: HashSet<_> = needed.iter().flat_map(|path| Path::new(path).ancestors()).collect();
        for shelf in ["guest", "engines", "templates", IMAGES, CACHE] {
            for entry in fs::read_dir(self.root.join(shelf)).into_iter().flatten().flatten() {
                let path = self.relative(&entry.path())?;
                if !needed.contains(Path::new(&path)) && is_stale(&path) {
                    tracing::info!(path, "removing what no snapshot needs any more");
                    removed.extend(File::open(entry.path()));
                    fs::remove_dir_all(entry.path()).or_else(|_| fs::remove_file(entry.path()))?;
                }
            }
        }
        Ok(removed)
    }
}

/// The runs whose process is gone, and how many others there are.
fn abandoned_runs(runs: &Path) -> Result<(Vec<PathBuf>, usize)> {
    let all = fs::read_dir(runs)?.flatten().map(|entry| entry.path()).filter(|path| path.is_dir());
    let (abandoned, live): (Vec<_>, Vec<_>) =
        all.partition(|run| lock_file(run).is_ok_and(|lock| lock.try_lock().is_ok()));
    Ok((abandoned, live.len()))
}
