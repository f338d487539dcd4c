//! The one jail for every engine.
//!
//! A virtual machine monitor (VMM) runs as an unprivileged user in user, mount, PID, network, IPC, UTS and
//! cgroup namespaces of its own, under a seccomp allow-list. Its root directory holds only what [`Spec`]
//! names. Setting that up needs a process with one thread, so the daemon runs its own binary again as a helper.

mod cgroups;
mod confine;
mod helper;
mod process;
mod seccomp;
mod wire;

use std::fs::File;
use std::io;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, Result};
pub use cgroups::Cgroups;
pub use helper::run_helper_if_asked;
pub use process::{Process, Usage};
use rustix::process::{Signal, set_parent_process_death_signal};
use rustix::thread::{UnshareFlags, unshare_unsafe};
use serde::{Deserialize, Serialize};
pub use wire::{PROGRAM_END, TAP, Wire};

/// A directory in the jail that lives in memory and goes with the process.
pub const SCRATCH: &str = "scratch";

/// What to run. Paths that the program sees are relative to its root, where it starts.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Spec {
    /// The daemon's own directory for this process. The program cannot see it.
    pub directory: PathBuf,
    pub command: Vec<String>,
    pub env: Vec<(String, String)>,
    pub files: Vec<Shared>,
    pub kvm: bool,
    pub wire: Wire,
    /// A file, among `files`, that the program maps privately but insists on opening for writing. That
    /// `open` gets a read-only descriptor, which serves a private mapping just as well.
    pub opened_for_writing: Option<String>,
    pub vcpus: u32,
    pub memory_mib: u32,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Shared {
    pub source: PathBuf,
    pub name: String,
    pub writable: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Jail {
    /// Without this, the program sees the same names but nothing holds it in.
    pub confined: bool,
    /// Ends the program when the thread that started it ends. Otherwise it outlives a crash.
    pub tethered: bool,
    /// Holds every shared file. Its ancestors need not be searchable from inside a user namespace.
    pub base: PathBuf,
    pub cgroups: Option<Cgroups>,
}

impl Jail {
    /// Both outputs, and any failure to set the jail up, go to `console`.
    pub async fn spawn(&self, spec: &Spec, console: File) -> Result<Process> {
        let started = if self.confined {
            self.spawn_confined(spec, console).await
        } else {
            self.spawn_open(spec, console)
        };
        Process::child(started?, &spec.directory, self)
    }

    /// The process that `spawn` started for `directory`, if it still runs.
    pub fn adopt(&self, directory: &Path) -> Option<Process> {
        Process::recorded(directory, self)
    }

    async fn spawn_confined(&self, spec: &Spec, console: File) -> Result<u32> {
        let mut helper = tokio::process::Command::new("/proc/self/exe");
        helper.arg0(helper::NAME).arg(serde_json::to_string(&(self, spec))?).env_clear().process_group(0);
        let helper = helper.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(console).spawn();
        let answer = helper.context("run the jail's helper")?.wait_with_output().await?.stdout;
        let answer = String::from_utf8_lossy_owned(answer);
        answer.trim().parse().map_err(|_| anyhow::anyhow!("{}", answer.trim())).context("make the jail")
    }

    fn spawn_open(&self, spec: &Spec, console: File) -> Result<u32> {
        let root = spec.directory.join(process::OPEN_ROOT);
        std::fs::create_dir_all(root.join(SCRATCH))?;
        for file in &spec.files {
            std::os::unix::fs::symlink(&file.source, root.join(&file.name))?;
        }
        let mut command = std::process::Command::new(root.join(&spec.command[0]));
        command.args(&spec.command[1..]).env_clear().envs(spec.env.iter().cloned()).current_dir(&root);
        command.stdin(Stdio::null()).stdout(console.try_clone()?).stderr(console).process_group(0);
        let (wire, tethered) = (spec.wire, self.tethered);
        let prepare = move || {
            if wire == Wire::Tap {
                // SAFETY: only unsharing the descriptor table is a hazard.
                unsafe { unshare_unsafe(UnshareFlags::NEWNET) }?;
            }
            wire::hand_over(wire.make(rustix::process::geteuid().as_raw())?)?;
            io::Result::Ok(set_parent_process_death_signal(tethered.then_some(Signal::KILL))?)
        };
        // SAFETY: it only makes system calls, and allocates nothing.
        unsafe { command.pre_exec(prepare) };
        let pid = command.spawn().with_context(|| format!("run {} without a jail", spec.command[0]))?.id();
        process::record(&spec.directory, pid)?;
        Ok(pid)
    }
}
