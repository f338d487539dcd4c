//! Children that cannot outlive this program, however it ends.

use std::ffi::OsStr;

use rustix::process::{Signal, set_parent_process_death_signal};
use tokio::process::Command;

/// It is killed when this program dies. Ctrl-C does not reach it, so that it can be ended in good order.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.process_group(0).kill_on_drop(true).stdin(std::process::Stdio::null());
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
    command
}
