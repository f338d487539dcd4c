use anyhow::Result;
use clap::Args;

use super::for_each;
use crate::options::Connection;

/// Destroy sandboxes, keeping nothing
#[derive(Args)]
#[command(after_help = "Examples:
  sandfork rm dev
  sandfork rm $(sandfork ls --quiet)")]
pub struct Rm {
    /// Ids or names
    #[arg(required = true, value_name = "SANDBOX")]
    sandboxes: Vec<String>,
    #[command(flatten)]
    connection: Connection,
}

impl Rm {
    pub async fn execute(self) -> Result<()> {
        let client = self.connection.client()?;
        for_each(&self.sandboxes, async |key| Ok(client.destroy(key).await?)).await
    }
}
