//! The guest's console and the engine's complaints, read only to say why a machine ended.
//!
//! They go to a FIFO, so a flood fills no disk and a later daemon can pick the stream up.

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use rustix::fs::{CWD, Mode, OFlags, mkfifoat};
use sandfork_jail::Process;
use tokio::io::AsyncReadExt;
pub use tokio::net::unix::pipe::Receiver as Reader;

const FIFO: &str = "console";
const KEPT: usize = 16 << 10;
/// A halted kernel leaves its VMM running, and so does a powered-off one under Firecracker.
const STOPPED: [&str; 3] =
    ["] reboot: Power down", "] reboot: System halted", "] reboot: Power off not available"];

/// The VMM's end. It can read too, so it never gets SIGPIPE, and it never waits for a daemon.
pub fn create(directory: &Path) -> io::Result<File> {
    mkfifoat(CWD, directory.join(FIFO), Mode::from(0o600))?;
    File::options()
        .read(true)
        .write(true)
        .custom_flags(OFlags::NONBLOCK.bits().cast_signed())
        .open(directory.join(FIFO))
}

pub fn open(directory: &Path) -> io::Result<Reader> {
    tokio::net::unix::pipe::OpenOptions::new().open_receiver(directory.join(FIFO))
}

/// Reads until the process is gone, and says why it went.
pub async fn follow(mut reader: Reader, process: &Process) -> String {
    let mut tail = Vec::new();
    while let Ok(read @ 1..) = (&mut reader).take(KEPT as u64).read_buf(&mut tail).await {
        let fresh = String::from_utf8_lossy(&tail[tail.len().saturating_sub(read + 64)..]);
        if STOPPED.iter().any(|line| fresh.contains(line)) {
            process.kill();
        }
        if tail.len() > 2 * KEPT {
            tail.drain(..tail.len() - KEPT);
        }
    }
    let signal = process.wait().await;
    let console = String::from_utf8_lossy_owned(tail);
    tracing::debug!(?console, "a machine ended");
    explain(&console, signal)
}

fn explain(console: &str, signal: Option<i32>) -> String {
    let quote =
        |text: &str| text.trim().chars().filter(|letter| !letter.is_control()).take(300).collect::<String>();
    let after = |marker| console.lines().rev().find_map(|line| Some(quote(line.split_once(marker)?.1)));
    if let Some(complaint) = after("sandfork-agent: ") {
        format!("the guest's agent failed: {complaint}")
    } else if let Some(cause) = after("Kernel panic - not syncing: ") {
        format!("the guest's kernel panicked: {cause}")
    } else if STOPPED.iter().any(|line| console.contains(line)) {
        "the guest powered off or halted".into()
    } else if console.contains("] reboot: Restarting system") {
        "the guest rebooted".into()
    } else if let Some(signal) = signal {
        format!("the engine's process was killed by signal {signal}")
    } else {
        let lines: Vec<_> = console.lines().map(quote).filter(|line| !line.is_empty()).collect();
        match &lines[lines.len().saturating_sub(3)..] {
            [] => "the engine's process exited or was killed".into(),
            last => format!("the engine's process exited: {}", last.join(" | ")),
        }
    }
}
