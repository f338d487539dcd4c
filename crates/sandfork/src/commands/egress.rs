use anyhow::Result;
use clap::{Args, Subcommand};

use crate::network::Rules;
use crate::options::Connection;
use crate::output;

/// See or change what a sandbox may reach
#[derive(Args)]
#[command(after_help = "Examples:
  sandfork egress set dev --deny-all --allow github.com,*.githubusercontent.com
  sandfork egress log dev")]
pub struct Egress {
    #[command(subcommand)]
    verb: Verb,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Subcommand)]
enum Verb {
    /// Print the policy as JSON
    Show { sandbox: String },
    /// Replace the policy, and cut the connections that the new one does not allow
    Set {
        sandbox: String,
        #[command(flatten)]
        rules: Rules,
    },
    /// List the latest lookups and connections, and why any failed
    Log {
        sandbox: String,
        /// Print a JSON array
        #[arg(long)]
        json: bool,
    },
}

impl Egress {
    pub async fn execute(self) -> Result<()> {
        let client = self.connection.client()?;
        match self.verb {
            Verb::Show { sandbox } => output::json(&client.egress(&sandbox).await?),
            Verb::Set { sandbox, rules } => Ok(client.set_egress(&sandbox, &rules.into_egress()).await?),
            Verb::Log { sandbox, json: true } => output::json(&client.egress_log(&sandbox).await?),
            Verb::Log { sandbox, json: false } => {
                let rows = client.egress_log(&sandbox).await?.into_iter().map(|entry| {
                    [
                        output::age(entry.at_unix),
                        format!("{:?}", entry.verdict).to_lowercase(),
                        format!("{:?}", entry.protocol).to_lowercase(),
                        output::or_dash(entry.domain.as_deref()),
                        output::or_dash(entry.address.as_deref()),
                        entry.count.to_string(),
                        entry.reason.unwrap_or_default(),
                    ]
                });
                output::table(["AGE", "VERDICT", "PROTOCOL", "DOMAIN", "ADDRESS", "COUNT", "REASON"], rows)
            }
        }
    }
}
