use anyhow::Result;
use clap::Args;
use tokio::net::TcpStream;

use crate::options::Connection;
use crate::{host, output};

/// Let a sandbox reach a port on this machine
///
/// It runs until it is interrupted, and fails if the sandbox stops running.
#[derive(Args)]
#[command(after_help = "Examples:
  sandfork tunnel dev 5432                 the sandbox's localhost:5432 is this machine's
  sandfork tunnel dev 80 3000              the sandbox's localhost:80 is this machine's port 3000
  sandfork tunnel dev 5432 db.internal:5432")]
pub struct Tunnel {
    /// The sandbox's id or name
    sandbox: String,
    /// The port to listen on, at the sandbox's 127.0.0.1
    guest_port: u16,
    /// Where its connections go [default: the same port of localhost]
    #[arg(value_name = "[HOST:]PORT", value_parser = destination)]
    destination: Option<String>,
    #[command(flatten)]
    connection: Connection,
}

fn destination(text: &str) -> Result<String, &'static str> {
    let (host, port) = text.rsplit_once(':').unwrap_or(("localhost", text));
    let port: std::num::NonZeroU16 = port.parse().map_err(|_| "expected a port from 1 to 65535")?;
    Ok(format!("{host}:{port}"))
}

impl Tunnel {
    pub async fn execute(self) -> Result<()> {
        host::raise_file_limit()?;
        let destination = self.destination.unwrap_or_else(|| format!("localhost:{}", self.guest_port));
        let tunnel = self.connection.client()?.tunnel(&self.sandbox, self.guest_port).await?;
        output::line(format_args!(
            "forwarding the sandbox's 127.0.0.1:{} to {destination}",
            self.guest_port
        ))?;
        let connect = async |destination: String| {
            let stream = TcpStream::connect(&destination).await.inspect_err(|error| {
                output::note(format_args!("cannot connect to {destination}: {error}"))
            })?;
            stream.set_nodelay(true).map(|()| stream)
        };
        tunnel.serve(|| connect(destination.clone())).await?
    }
}
