use anyhow::Result;
use clap::Args;

use super::for_each;
use crate::options::Connection;

/// Free sandboxes' memory now; any request wakes them
#[derive(Args)]
#[command(after_help = "Examples:
  sandfork suspend dev
  sandfork suspend $(sandfork ls --quiet)")]
pub struct Suspend {
    /// Ids or names
    #[arg(required = true, value_name = "SANDBOX")]
    sandboxes: Vec<String>,
    #[command(flatten)]
    connection: Connection,
}

impl Suspend {
    pub async fn execute(self) -> Result<()> {
        let client = self.connection.client()?;
        for_each(&self.sandboxes, async |key| Ok(client.suspend(key).await?)).await
    }
}
