use anyhow::{Context, Result};
use clap::Args;
use sandfork_api::Code;
use sandfork_server::Server;
use tokio::sync::oneshot;

use crate::host::{self, Host};
use crate::interrupt::Interrupts;

/// Serve the Model Context Protocol on standard input and output
///
/// It needs no daemon, and its sandboxes end when it does. A daemon serves the same tools at /mcp.
#[derive(Args)]
#[command(after_help = "Examples:
  sandfork mcp --data-dir /srv/sandfork

In an MCP client's settings:
  {\"mcpServers\": {\"sandfork\": {\"command\": \"sandfork\", \"args\": [\"mcp\"]}}}")]
pub struct Mcp {
    #[command(flatten)]
    host: Host,
}

impl Mcp {
    pub async fn execute(self) -> Result<()> {
        let config = self.host.private_config()?;
        let previews = Server::for_previews_alone().context("cannot listen for previews")?;
        let mut interrupts = Interrupts::catch()?;
        let (mut opened, (ready, backend)) = (None, oneshot::channel());
        // A first set-up takes longer than clients wait for a greeting.
        let hosting = async {
            match host::open(config).await {
                Ok(core) => {
                    let _ = ready.send(Ok(previews.mcp_backend(opened.insert(core).clone())));
                }
                Err(error) => drop(ready.send(Err(Code::Internal.because(format!("{error:#}"))))),
            }
            std::future::pending().await
        };
        let backend =
            async { backend.await.unwrap_or_else(|_| Err(Code::Interrupted.because("shutting down"))) };
        let serving = async {
            tokio::select! {
                served = sandfork_server::serve_mcp(backend, tokio::io::stdin(), tokio::io::stdout()) => Ok(served?),
                never = hosting => never,
            }
        };
        let served = interrupts.abandon(serving).await;
        if let Some(core) = opened {
            core.shutdown().await;
        }
        served
    }
}
