//! Joins this program's standard streams, signals and exit status to a command in a sandbox.

use std::time::Duration;

use anyhow::{Context, Result};
use sandfork_api::{Exec, Exit};
use sandfork_client::{Client, ProcessEvent, ProcessInput, ProcessOutput};
use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::interrupt::{Interrupted, Interrupts, status_after};
use crate::{OWN_FAILURE, output};

const TIMED_OUT: u8 = 124;
/// How long a command has to act on a signal that we pass on.
const GRACE: Duration = Duration::from_secs(5);

/// Runs `exec` to its end, and returns the status to exit with. Returning early kills it.
pub async fn run(client: &Client, key: &str, exec: &Exec, interrupts: &mut Interrupts) -> Result<u8> {
    let (input, output) = interrupts.abandon(async { Ok(client.attach(key, exec).await?) }).await?;
    tokio::select! {
        exit = relay_output(output) => exit.map(|exit| status(&exit)),
        Err(error) = relay_input(input, interrupts) => Err(error),
    }
}

async fn relay_output(mut output: ProcessOutput) -> Result<Exit> {
    let (mut stdout, mut stderr) = (tokio::io::stdout(), tokio::io::stderr());
    loop {
        match output.next().await? {
            ProcessEvent::Stdout(bytes) => write_now(&mut stdout, &bytes).await?,
            ProcessEvent::Stderr(bytes) => write_now(&mut stderr, &bytes).await?,
            ProcessEvent::Exit(exit) => return Ok(exit),
            ProcessEvent::Attached { .. } | ProcessEvent::Skipped(_) | ProcessEvent::Detached => {}
        }
    }
}

pub async fn write_now(stream: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> Result<()> {
    stream.write_all(bytes).await.map_err(output::write_failure)?;
    stream.flush().await.map_err(output::write_failure)
}

/// Feeds the command until a signal comes, passes that on, and gives up on it after the grace period or a
/// second signal.
async fn relay_input(mut input: ProcessInput, interrupts: &mut Interrupts) -> Result<!> {
    let signal = tokio::select! {
        signal = interrupts.next() => signal,
        Err(error) = feed(&mut input) => return Err(error),
    };
    let deliver = async {
        let _ = input.signal(signal).await;
        std::future::pending::<Result<!>>().await
    };
    let _ = tokio::time::timeout(GRACE, interrupts.abandon(deliver)).await;
    Err(Interrupted(signal).into())
}

/// A failure to send is left for the output to report: the command may simply have exited.
async fn feed(input: &mut ProcessInput) -> Result<()> {
    let (mut stdin, mut buffer) = (tokio::io::stdin(), vec![0; 64 * 1024]);
    loop {
        let length = stdin.read(&mut buffer).await.context("cannot read standard input")?;
        let sent = if length == 0 { input.close().await } else { input.write(&buffer[..length]).await };
        if length == 0 || sent.is_err() {
            return Ok(());
        }
    }
}

pub fn status(exit: &Exit) -> u8 {
    if exit.timed_out {
        output::note("the command timed out");
        return TIMED_OUT;
    }
    if exit.oom_killed {
        output::note("the sandbox ran out of memory and killed a process");
    }
    exit.signal.map_or_else(|| u8::try_from(exit.exit_code).unwrap_or(OWN_FAILURE), status_after)
}
