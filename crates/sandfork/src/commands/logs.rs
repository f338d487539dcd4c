use anyhow::Result;
use clap::Args;
use sandfork_client::ProcessEvent;

use crate::options::Connection;
use crate::{attach, output};

/// Print the output of a background process
///
/// The sandbox keeps the last 1 MiB of it. With --follow the exit status is the process's, or 125 if the
/// stream breaks first.
#[derive(Args)]
#[command(after_help = "Examples:
  sandfork logs dev --follow $(sandfork exec dev --detach -- make test)")]
pub struct Logs {
    /// The sandbox's id or name
    sandbox: String,
    /// The process's id, from `exec --detach` or `ps`
    process: String,
    /// Go on until the process exits
    #[arg(short, long)]
    follow: bool,
    #[command(flatten)]
    connection: Connection,
}

impl Logs {
    pub async fn execute(self) -> Result<u8> {
        let mut log = self.connection.client()?.logs(&self.sandbox, &self.process).await?;
        let (mut stdout, mut stderr) = (tokio::io::stdout(), tokio::io::stderr());
        let missed = |bytes| {
            if bytes > 0 {
                output::note(format_args!("{bytes} bytes are no longer held"));
            }
            bytes
        };
        let (mut position, mut replay_end) = (0, u64::MAX);
        while self.follow || position < replay_end {
            position += match log.next().await? {
                ProcessEvent::Attached { offset, live_offset, .. } => {
                    replay_end = live_offset;
                    missed(offset)
                }
                ProcessEvent::Skipped(bytes) => missed(bytes),
                ProcessEvent::Stdout(bytes) => {
                    attach::write_now(&mut stdout, &bytes).await.map(|()| bytes.len())? as u64
                }
                ProcessEvent::Stderr(bytes) => {
                    attach::write_now(&mut stderr, &bytes).await.map(|()| bytes.len())? as u64
                }
                ProcessEvent::Detached => 0,
                ProcessEvent::Exit(exit) => return Ok(attach::status(&exit)),
            };
        }
        Ok(0)
    }
}
