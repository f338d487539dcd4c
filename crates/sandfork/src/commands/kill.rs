use anyhow::Result;
use clap::Args;

use crate::options::Connection;

/// Signal background processes or terminals, with all that they started
#[derive(Args)]
#[command(after_help = "Examples:
  sandfork kill dev --signal 9 $(sandfork ps dev --quiet)")]
pub struct Kill {
    /// The sandbox's id or name
    sandbox: String,
    /// Their ids
    #[arg(required = true)]
    processes: Vec<String>,
    /// The signal's number
    #[arg(short, long, default_value_t = libc::SIGTERM)]
    signal: i32,
    #[command(flatten)]
    connection: Connection,
}

impl Kill {
    pub async fn execute(self) -> Result<()> {
        let client = self.connection.client()?;
        super::for_each(&self.processes, async |id| Ok(client.signal(&self.sandbox, id, self.signal).await?))
            .await
    }
}
