//! Runs the programs that the lab is made of.

use std::env;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

use anyhow::{Context, Result, ensure};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{Signal, set_parent_process_death_signal};

/// A process that ends when this value is dropped, or when the thread that started it dies.
pub struct Tethered(Child);

impl Tethered {
    pub fn spawn(command: &mut Command) -> Result<Self> {
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
        command.spawn().map(Self).with_context(|| cannot_run(command))
    }
}

impl Drop for Tethered {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Gives `command`'s process a descriptor, and returns the number that it will have there.
pub fn hand_over(command: &mut Command, fd: impl Into<OwnedFd>) -> RawFd {
    let fd = fd.into();
    let number = fd.as_raw_fd();
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(move || Ok(fcntl_setfd(&fd, FdFlags::empty())?)) };
    number
}

/// A command that is also looked for in the sbin directories, which an ordinary user's PATH lacks.
pub fn system_tool(program: &str) -> Command {
    let mut path = env::var_os("PATH").unwrap_or_else(|| "/usr/bin".into());
    path.push(":/usr/sbin:/sbin");
    let mut command = Command::new(program);
    command.env("PATH", path);
    command
}

/// Runs `command` to its end, and returns its output.
pub fn finish(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| cannot_run(command))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{} failed: {}", command.get_program().display(), complaint.trim());
    Ok(String::from_utf8_lossy_owned(output.stdout))
}

fn cannot_run(command: &Command) -> String {
    format!("cannot run {} (scripts/test installs what the lab needs)", command.get_program().display())
}
