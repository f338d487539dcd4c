use anyhow::Result;
use clap::Args;

use super::for_each;
use crate::options::Connection;
use crate::output;

/// End sandboxes, and print the ids of the snapshots that keep them
///
/// An ephemeral sandbox keeps nothing, and prints nothing.
#[derive(Args)]
#[command(after_help = "Examples:
  snapshot=$(sandfork stop dev)
  sandfork snapshot resume $snapshot")]
pub struct Stop {
    /// Ids or names
    #[arg(required = true, value_name = "SANDBOX")]
    sandboxes: Vec<String>,
    #[command(flatten)]
    connection: Connection,
}

impl Stop {
    pub async fn execute(self) -> Result<()> {
        let client = self.connection.client()?;
        for_each(&self.sandboxes, async |key| output::lines(client.stop(key).await?.snapshot_id)).await
    }
}
