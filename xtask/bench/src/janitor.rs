//! A daemon's machines outlive it on purpose. This second process ends them, and removes the run's directory,
//! if the benchmarks are killed before they can.

use std::io::{self, PipeWriter};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result};

use crate::bare;

const NAME: &str = "sandfork-bench-janitor";
/// For a machine that the daemon was just starting to be recorded.
const GRACE: Duration = Duration::from_secs(2);

/// It sets to work when the returned pipe closes.
pub fn hire(directory: &Path) -> Result<PipeWriter> {
    let (reader, writer) = io::pipe()?;
    let mut command = Command::new("/proc/self/exe");
    command
        .arg0(NAME)
        .arg(directory)
        .process_group(0)
        .stdin(reader)
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    command.spawn().context("cannot start the janitor")?;
    Ok(writer)
}

/// The run's directory, if this process is the janitor.
pub fn assignment() -> Option<PathBuf> {
    let mut arguments = env::args_os();
    arguments.next().filter(|name| name == NAME).and(arguments.next()).map(PathBuf::from)
}

pub async fn work(directory: &Path) -> Result<()> {
    io::copy(&mut io::stdin(), &mut io::sink())?;
    if directory.exists() {
        tokio::time::sleep(GRACE).await;
        for data_dir in fs::read_dir(directory)? {
            bare::sweep(&data_dir?.path()).await;
        }
        fs::remove_dir_all(directory)?;
    }
    Ok(())
}
