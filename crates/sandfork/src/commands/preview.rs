use anyhow::Result;
use clap::Args;
use sandfork_api::GrantPreview;

use crate::options::Connection;
use crate::output;

/// Print a link to a web server in a sandbox
///
/// Whoever has the link can reach that one port until it expires.
#[derive(Args)]
#[command(after_help = "Examples:
  sandfork exec dev --detach -- python3 -m http.server 8000
  xdg-open $(sandfork preview dev 8000)")]
pub struct Preview {
    /// The sandbox's id or name
    sandbox: String,
    /// The port that the server listens on
    port: u16,
    /// How long the link is good for [default: 86400]
    #[arg(long, value_name = "SECS")]
    ttl: Option<u64>,
    #[command(flatten)]
    connection: Connection,
}

impl Preview {
    pub async fn execute(self) -> Result<()> {
        let grant = GrantPreview { port: self.port, ttl_secs: self.ttl };
        output::line(self.connection.client()?.preview_url(&self.sandbox, &grant).await?.url)
    }
}
