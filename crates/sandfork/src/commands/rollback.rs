use anyhow::Result;
use clap::Args;

use crate::options::Connection;

/// Put a sandbox back to a snapshot, under the same id
#[derive(Args)]
#[command(after_help = "Examples:
  before=$(sandfork snapshot create dev)
  sandfork exec dev -- ./risky.sh || sandfork rollback dev $before")]
pub struct Rollback {
    /// The sandbox's id or name
    sandbox: String,
    /// The snapshot's id
    snapshot: String,
    #[command(flatten)]
    connection: Connection,
}

impl Rollback {
    pub async fn execute(self) -> Result<()> {
        Ok(self.connection.client()?.rollback(&self.sandbox, &self.snapshot).await?)
    }
}
