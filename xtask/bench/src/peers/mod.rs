//! Other sandboxes, on files of the same Debian root and with no network. Each is driven in its fastest ordinary way.

pub mod microsandbox;
mod root;
pub mod runsc;

use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStdin, ChildStdout};

use crate::inputs::{Inputs, note};

/// Gets what a run in the lab cannot. A peer that fails here is skipped there.
pub fn prepare(inputs: &Inputs) {
    if let Err(error) = microsandbox::install(inputs) {
        note(&format!("microsandbox will be skipped: {error:#}"));
    }
}

fn finish(command: &mut Command) -> Result<()> {
    let program = command.get_program().display().to_string();
    let output = command.stdin(Stdio::null()).output().with_context(|| format!("cannot run {program}"))?;
    ensure!(output.status.success(), "{program} failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}

/// A process that answers each line with a line. Its complaints go to our standard error.
struct Dialogue {
    process: Child,
    input: ChildStdin,
    output: BufReader<ChildStdout>,
}

impl Dialogue {
    fn open(command: &mut tokio::process::Command) -> Result<Self> {
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let (input, output) = process.stdin.take().zip(process.stdout.take()).expect("both are piped");
        Ok(Self { process, input, output: BufReader::new(output) })
    }

    async fn ask(&mut self, question: &str) -> Result<String> {
        self.input.write_all(format!("{question}\n").as_bytes()).await?;
        let mut answer = String::new();
        ensure!(self.output.read_line(&mut answer).await? > 0, "the peer exited, and said why above");
        Ok(answer.trim().into())
    }

    /// The end of its input tells it to clean up and exit.
    async fn close(mut self) -> Result<()> {
        drop(self.input);
        Ok(self.process.wait().await.map(drop)?)
    }
}
