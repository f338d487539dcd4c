use anyhow::Result;
use clap::Args;

use crate::options::Connection;
use crate::output;

/// List a sandbox's background processes
#[derive(Args)]
#[command(after_help = "Examples:
  sandfork ps dev
  sandfork ps dev --terminals --json")]
pub struct Ps {
    /// The sandbox's id or name
    sandbox: String,
    /// List its terminals instead
    #[arg(long)]
    terminals: bool,
    /// Print a JSON array
    #[arg(long)]
    json: bool,
    /// Print only ids
    #[arg(short, long, conflicts_with = "json")]
    quiet: bool,
    #[command(flatten)]
    connection: Connection,
}

impl Ps {
    pub async fn execute(self) -> Result<()> {
        let processes = self.connection.client()?.processes(&self.sandbox, self.terminals).await?;
        if self.json {
            return output::json(&processes);
        }
        if self.quiet {
            return output::lines(processes.iter().map(|process| &process.id));
        }
        let rows = processes.into_iter().map(|process| {
            let state = match (process.signal, process.exit_code) {
                (Some(signal), _) => format!("signal {signal}"),
                (None, Some(code)) => format!("exit {code}"),
                (None, None) => "running".into(),
            };
            let command = [vec![process.command], process.args].concat().join(" ");
            [process.id, state, output::age(process.started_at_unix), command]
        });
        output::table(["ID", "STATE", "AGE", "COMMAND"], rows)
    }
}
