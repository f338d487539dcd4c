use anyhow::Result;
use clap::Args;
use sandfork_api::ForkSandbox;

use crate::options::Connection;
use crate::output;

/// Copy a running sandbox, processes and all, and print the copies' ids
#[derive(Args)]
#[command(after_help = "Examples:
  sandfork fork dev
  for id in $(sandfork fork dev --count 8); do sandfork exec $id -- ./try.sh; done")]
pub struct Fork {
    /// The sandbox's id or name
    sandbox: String,
    /// How many copies; all start or none does
    #[arg(short = 'n', long, default_value_t = 1)]
    count: u32,
    /// Keep the snapshot that they start from after the last of them has ended
    #[arg(long)]
    keep_snapshot: bool,
    /// Print {"ids", "snapshot_id"}
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: Connection,
}

impl Fork {
    pub async fn execute(self) -> Result<()> {
        let request = ForkSandbox { count: Some(self.count), keep_snapshot: Some(self.keep_snapshot) };
        let forks = self.connection.client()?.fork(&self.sandbox, &request).await?;
        if self.json { output::json(&forks) } else { output::lines(forks.ids) }
    }
}
