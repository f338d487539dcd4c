//! Accepts connections.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use sandfork_core::Core;
use tokio::net::{TcpListener, TcpSocket, UnixListener};

use crate::access::{Access, tcp_peer_uid};
use crate::connection::Api;
use crate::e2b::E2b;
use crate::preview::{PreviewDomain, Previews};
use crate::{code, mcp, routes};

const BACKLOG: u32 = 4096;

/// A bound address. Callers queue until [`Server::serve`] runs, so binding can come before a slow start.
pub struct Server {
    listener: Listener,
    access: Access,
}

enum Listener {
    Tcp(TcpListener),
    Unix(UnixListener),
}

impl Server {
    /// Fails for an address beyond loopback unless there is a token. Also returns the address it got.
    pub fn bind(address: SocketAddr, token: Option<String>) -> io::Result<(Self, SocketAddr)> {
        if token.is_none() && !address.ip().to_canonical().is_loopback() {
            return Err(io::Error::other(
                "any address but loopback needs a token: pass --token or set SANDFORK_TOKEN",
            ));
        }
        let access = Access::new(token)?;
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        // Accepted sockets inherit this.
        socket.set_nodelay(true)?;
        socket.bind(address)?;
        let listener = socket.listen(BACKLOG)?;
        let bound = listener.local_addr()?;
        Ok((Self { listener: Listener::Tcp(listener), access }, bound))
    }

    pub fn bind_unix(path: &Path) -> io::Result<Self> {
        Ok(Self { listener: Listener::Unix(UnixListener::bind(path)?), access: Access::new(None)? })
    }

    /// On a free port of loopback, with a token that nobody learns.
    pub fn for_previews_alone() -> io::Result<Self> {
        Ok(Self::bind((Ipv4Addr::LOCALHOST, 0).into(), Some(uuid::Uuid::new_v4().to_string()))?.0)
    }

    /// Serves in the background, so that the links which MCP's tools give out lead somewhere.
    pub fn mcp_backend(self, core: Core) -> mcp::Backend {
        let previews = self.previews(&core, PreviewDomain::default());
        tokio::spawn(self.serve(core.clone(), PreviewDomain::default()));
        mcp::Backend { core, previews }
    }

    fn previews(&self, core: &Core, domain: PreviewDomain) -> Arc<Previews> {
        let port = match &self.listener {
            Listener::Tcp(listener) => listener.local_addr().ok().map(|address| address.port()),
            Listener::Unix(_) => None,
        };
        Arc::new(Previews::new(core.clone(), domain, port))
    }

    /// Serves until dropped. Connections that are open by then carry on.
    pub async fn serve(self, core: Core, preview_domain: PreviewDomain) -> ! {
        let previews = self.previews(&core, preview_domain);
        let router = routes::router(core.clone(), previews.clone(), self.access.has_token())
            .merge(code::router(core.clone()))
            .merge(mcp::router(mcp::Backend { core: core.clone(), previews: previews.clone() }));
        let e2b = E2b::new(core, previews.clone());
        let api = Arc::new(Api { router, e2b, access: self.access, previews });
        loop {
            if let Err(error) = self.listener.accept(Arc::clone(&api)).await {
                // Usually the limit on open files, which an immediate retry would only spin on.
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

impl Listener {
    async fn accept(&self, api: Arc<Api>) -> io::Result<()> {
        match self {
            Self::Tcp(listener) => {
                let (stream, peer) = listener.accept().await?;
                tokio::spawn(api.converse(stream, move |stream| {
                    let uid = tcp_peer_uid(stream.local_addr()?, peer)?;
                    // Had the peer reset the connection, its address could be another user's by now.
                    stream.peer_addr().map(|_| uid)
                }));
            }
            Self::Unix(listener) => {
                let (stream, _) = listener.accept().await?;
                tokio::spawn(api.converse(stream, |stream| Ok(stream.peer_cred()?.uid())));
            }
        }
        Ok(())
    }
}
