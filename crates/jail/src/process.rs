//! A running VMM, known by a descriptor so that a reused pid is never signalled.

use std::fs::{self, File};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};
use rustix::process::{
    Pid, PidfdFlags, PidfdGetfdFlags, Signal, WaitId, WaitIdOptions, pidfd_getfd, pidfd_open,
    pidfd_send_signal, waitid,
};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::Jail;

const RECORD: &str = "process";
/// Where a process without a jail finds its files.
pub(crate) const OPEN_ROOT: &str = "root";

/// The fields of `/proc/PID/stat` from the third on.
fn stat(pid: u32) -> Option<Vec<String>> {
    let text = String::from_utf8_lossy_owned(fs::read(format!("/proc/{pid}/stat")).ok()?);
    Some(text.rsplit_once(") ")?.1.split(' ').map(str::to_owned).collect())
}

/// Names one process for all time.
fn identity(pid: u32) -> Option<String> {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    Some(format!("{pid} {} {boot}", stat(pid)?.get(19)?))
}

pub(crate) fn record(directory: &Path, pid: u32) -> Result<()> {
    fs::write(directory.join(RECORD), identity(pid).context("the process vanished")?)
        .context("record the process")
}

pub struct Usage {
    pub cpu_ms: u64,
    pub private_memory_bytes: u64,
}

/// Dropping it leaves the process running.
pub struct Process {
    pid: u32,
    handle: AsyncFd<OwnedFd>,
    root: PathBuf,
    cgroup: Option<PathBuf>,
}

impl Process {
    pub(crate) fn child(pid: u32, directory: &Path, jail: &Jail) -> Result<Self> {
        let handle = pidfd_open(Pid::from_raw(pid.cast_signed()).context("pid 0")?, PidfdFlags::empty())?;
        let open_root = directory.join(OPEN_ROOT);
        Ok(Self {
            pid,
            // SAFETY: an owned descriptor stays open and the same for as long as it is held.
            handle: unsafe { AsyncFd::register_with_interest(handle, Interest::READABLE) }?,
            root: if open_root.exists() { open_root } else { format!("/proc/{pid}/root").into() },
            cgroup: jail.cgroups.as_ref().map(|cgroups| cgroups.path_for(directory)),
        })
    }

    pub(crate) fn recorded(directory: &Path, jail: &Jail) -> Option<Self> {
        let recorded = fs::read_to_string(directory.join(RECORD)).ok()?;
        let pid = recorded.split(' ').next()?.parse().ok()?;
        let process = Self::child(pid, directory, jail).ok()?;
        (identity(pid)? == recorded && stat(pid)?.first()? != "Z").then_some(process)
    }

    /// A file of this process under `/proc`.
    pub fn proc_path(&self, name: &str) -> PathBuf {
        format!("/proc/{}/{name}", self.pid).into()
    }

    /// Opens a regular file that the process made in its scratch directory.
    pub fn open_scratch(&self, name: &str) -> Result<File> {
        let directory = File::open(self.root.join(crate::SCRATCH))?;
        let flags = OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
        let file = File::from(openat2(directory, name, flags, Mode::empty(), resolve)?);
        file.metadata()?.is_file().then_some(file).context("not a regular file")
    }

    /// Whether the file was there.
    pub fn remove_scratch(&self, name: &str) -> bool {
        fs::remove_file(self.root.join(crate::SCRATCH).join(name)).is_ok()
    }

    /// The daemon's end of its [`crate::Wire`], once the program runs. It may have put anything in that place.
    pub fn wire(&self) -> Result<OwnedFd> {
        pidfd_getfd(&self.handle, crate::wire::DAEMON_END, PidfdGetfdFlags::empty())
            .context("take the engine's wire")
    }

    pub fn kill(&self) {
        let _ = pidfd_send_signal(&self.handle, Signal::KILL);
    }

    /// Waits for the end, and returns the signal that caused it, if this daemon started the process.
    pub async fn wait(&self) -> Option<i32> {
        let _ = self.handle.readable().await;
        let status =
            waitid(WaitId::PidFd(self.handle.as_fd()), WaitIdOptions::EXITED | WaitIdOptions::NOHANG);
        if let Some(cgroup) = &self.cgroup {
            let _ = fs::remove_dir(cgroup);
        }
        status.ok().flatten()?.terminating_signal()
    }

    pub fn usage(&self) -> Option<Usage> {
        let stat = stat(self.pid)?;
        let ticks = stat.get(11)?.parse::<u64>().ok()? + stat.get(12)?.parse::<u64>().ok()?;
        let status = fs::read_to_string(self.proc_path("status")).ok()?;
        let private: u64 =
            status.lines().find_map(|line| line.strip_circumfix("RssAnon:", "kB"))?.trim().parse().ok()?;
        Some(Usage {
            cpu_ms: ticks * 1000 / rustix::param::clock_ticks_per_second(),
            private_memory_bytes: private << 10,
        })
    }
}
