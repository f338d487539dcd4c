use anyhow::Result;
use clap::Args;

use crate::options::{Connection, pair};
use crate::output;

/// List sandboxes
#[derive(Args)]
#[command(after_help = "Examples:
  sandfork ls --json
  sandfork rm $(sandfork ls --quiet --tag job=42)")]
pub struct Ls {
    /// Only those with this tag (repeatable; all must match)
    #[arg(long, value_name = "KEY=VALUE", value_parser = pair)]
    tag: Vec<(String, String)>,
    /// Print a JSON array
    #[arg(long)]
    json: bool,
    /// Print only ids
    #[arg(short, long, conflicts_with = "json")]
    quiet: bool,
    #[command(flatten)]
    connection: Connection,
}

impl Ls {
    pub async fn execute(self) -> Result<()> {
        let mut sandboxes = self.connection.client()?.sandboxes(&self.tag).await?;
        sandboxes.sort_by_key(|sandbox| sandbox.created_at_unix);
        if self.json {
            return output::json(&sandboxes);
        }
        if self.quiet {
            return output::lines(sandboxes.iter().map(|sandbox| &sandbox.id));
        }
        let rows = sandboxes.into_iter().map(|sandbox| {
            [
                sandbox.id,
                output::or_dash(sandbox.name.as_deref()),
                output::state(sandbox.state).to_owned(),
                output::or_dash(sandbox.image_id.as_deref()),
                sandbox.vcpu_count.to_string(),
                format!("{} MiB", sandbox.mem_size_mib),
                output::age(sandbox.created_at_unix),
                output::tags(&sandbox.tags),
            ]
        });
        output::table(["ID", "NAME", "STATE", "IMAGE", "VCPUS", "MEMORY", "AGE", "TAGS"], rows)
    }
}
