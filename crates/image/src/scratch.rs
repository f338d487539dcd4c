//! The temporary directory in which mmdebstrap assembles a system.
//!
//! It cannot be inside the data directory: without root, the build runs under subordinate user ids, which
//! must be able to reach it.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, io};

use anyhow::{Context, Result};
use rustix::fs::{StatVfsMountFlags, statvfs};
use rustix::process::geteuid;
use tempfile::TempDir;

const PREFIX: &str = "sandfork-build-";

/// Locked for as long as it is in use, which tells it from one that a crash left behind.
pub(crate) struct Scratch {
    dir: TempDir,
    _lock: File,
}

impl Scratch {
    /// Removes this user's abandoned scratch directories, and makes a new one.
    pub fn new(mmdebstrap: &Path) -> Result<Self> {
        let candidates = env::var_os("TMPDIR").into_iter().chain(["/var/tmp".into(), "/tmp".into()]);
        let parent = candidates.filter_map(|dir| fs::canonicalize(dir).ok()).find(|dir| suits(dir)).context(
            "no temporary directory will do: set TMPDIR to one that every user can enter, \
             on a file system that allows running programs",
        )?;
        for abandoned in abandoned(&parent) {
            remove(&abandoned, mmdebstrap);
        }
        Self::create(&parent).with_context(|| format!("cannot create a directory in {}", parent.display()))
    }

    fn create(parent: &Path) -> io::Result<Self> {
        let dir = TempDir::with_prefix_in(PREFIX, parent)?;
        let lock = File::open(&dir)?;
        lock.lock_shared()?;
        lock.set_permissions(Permissions::from_mode(0o711))?;
        Ok(Self { dir, _lock: lock })
    }

    pub fn path(&self) -> &Path {
        self.dir.path()
    }
}

fn suits(dir: &Path) -> bool {
    let open_to_all = |dir: &Path| dir.metadata().is_ok_and(|metadata| metadata.mode() & 0o001 != 0);
    let forbidden = StatVfsMountFlags::NOEXEC | StatVfsMountFlags::RDONLY;
    dir.ancestors().all(open_to_all) && statvfs(dir).is_ok_and(|stats| !stats.f_flag.intersects(forbidden))
}

fn abandoned(parent: &Path) -> impl Iterator<Item = PathBuf> {
    let ours = |entry: &fs::DirEntry| {
        entry.file_name().as_encoded_bytes().starts_with(PREFIX.as_bytes())
            && entry
                .metadata()
                .is_ok_and(|metadata| metadata.is_dir() && metadata.uid() == geteuid().as_raw())
    };
    // An empty one may be so new that its maker has yet to lock it.
    let used = |path: &PathBuf| fs::read_dir(path).is_ok_and(|mut entries| entries.next().is_some());
    let unlocked = |path: &PathBuf| File::open(path).is_ok_and(|dir| dir.try_lock().is_ok());
    let entries = fs::read_dir(parent).into_iter().flatten().flatten();
    entries.filter(ours).map(|entry| entry.path()).filter(used).filter(unlocked)
}

/// Failure only wastes space, and the next build tries again.
fn remove(dir: &Path, mmdebstrap: &Path) {
    if !geteuid().is_root() {
        // What subordinate ids own can only be removed under those ids, and they cannot list `dir`.
        let systems = fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
        let _ = Command::new(mmdebstrap)
            .args(["--unshare-helper", "rm", "-rf", "--one-file-system"])
            .args(systems)
            .current_dir("/")
            .stdin(Stdio::null())
            .output();
    }
    let _ = fs::remove_dir_all(dir);
}
