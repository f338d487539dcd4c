//! Serves the host's files to the lab through virtiofsd.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::process::{self, Tethered};

const STANDALONE: &str = "/usr/libexec/virtiofsd";
/// QEMU had its own until release 8.0.
const BUNDLED: &str = "/usr/lib/qemu/virtiofsd";

/// Returns the server, and the connection to it that QEMU needs.
pub fn start(log: &File) -> Result<(Tethered, UnixStream)> {
    // The socket loses its name at once, so that nobody else can connect.
    let dir = tempfile::tempdir().context("cannot create a directory for virtiofsd's socket")?;
    let path = dir.path().join("socket");
    let listener = UnixListener::bind(&path).with_context(|| format!("cannot bind {}", path.display()))?;
    let connection = UnixStream::connect(&path)?;
    drop(dir);

    let mut command = if Path::new(STANDALONE).exists() { standalone()? } else { bundled()? };
    // sudo would close any other descriptor.
    command.arg("--fd=0").stdin(OwnedFd::from(listener)).stdout(log.try_clone()?).stderr(log.try_clone()?);
    Ok((Tethered::spawn(&mut command)?, connection))
}

fn standalone() -> Result<Command> {
    let help = process::finish(Command::new(STANDALONE).arg("--help"))?;
    let mut command = Command::new(STANDALONE);
    command.args(["--shared-dir=/", "--sandbox=none", "--cache=always", "--log-level=error"]);
    // Only recent releases have these. An overlay cannot cross a submount that was announced.
    command.args(["--readonly", "--no-announce-submounts"].into_iter().filter(|flag| help.contains(flag)));
    Ok(command)
}

/// This one works only as root. Like the other, it exits when its connection closes.
fn bundled() -> Result<Command> {
    ensure!(Path::new(BUNDLED).exists(), "virtiofsd is missing, which scripts/test installs");
    let mut command = Command::new(BUNDLED);
    if !rustix::process::geteuid().is_root() {
        eprintln!("lab: starting {BUNDLED} with sudo");
        process::finish(Command::new("sudo").arg("true"))?;
        command = Command::new("sudo");
        command.args(["--background", BUNDLED]);
    }
    command.args(["-o", "source=/,sandbox=chroot,cache=always,log_level=err"]);
    Ok(command)
}
