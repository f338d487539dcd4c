//! A TCP connection. The guest's handshake completes only once the server's has.

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use sandfork_api::{Outcome, Protocol};
use tokio::io::{AsyncWriteExt, BufReader, copy_buf};
use tokio::net::TcpStream;

use super::{Connection, Flow};
use crate::dns;
use crate::packet::Ends;
use crate::switch::Switch;
use crate::uplink::Route;
use crate::web::{self, Opening};

/// Buffers for what the guest sends, and for what it is sent.
const WIDE: [usize; 2] = [256 << 10, 512 << 10];
const NARROW: [usize; 2] = [16 << 10, 16 << 10];
/// For the guest to take what a server sent before it broke the connection.
const LAST_WORDS: Duration = Duration::from_secs(5);

/// `None` if the policy or the server refuses.
pub async fn serve(switch: &Switch, ends: Ends, syn: Vec<u8>) -> Option<()> {
    let accept = move |sizes| {
        let guest = Connection::accept(ends.peer, &syn, sizes);
        switch.route_to(ends, guest.clone());
        guest
    };
    if ends.peer == dns::SERVER {
        let guest = accept(NARROW);
        let answers = dns::serve_stream(&switch.network, guest.clone());
        converse(switch, &guest, answers, std::future::pending()).await;
        return Some(());
    }
    let (flow, policies) = Flow::admit(&switch.network, Protocol::Tcp, ends.peer).await?;
    let (name, mut revoked) = (flow.resolved_name(None), pin!(flow.revoked(policies)));
    let dialled = switch.network.uplink.dial(flow.peer, name.as_deref());
    let server = flow.log_dial(
        tokio::select! { biased; () = &mut revoked => return None, dialled = dialled => dialled },
    )?;
    let wide = switch.wide.try_acquire();
    let sizes = if wide.is_ok() { WIDE } else { NARROW };
    let guest = accept(sizes);
    converse(switch, &guest, relay(&flow, guest.clone(), server, sizes), revoked).await;
    Some(())
}

/// Runs `talk` beside the connection. If it fails or is `revoked`, the guest gets a reset, so that a stream which
/// was cut never looks complete.
async fn converse(
    switch: &Switch,
    guest: &Connection,
    talk: impl Future<Output = io::Result<()>>,
    revoked: impl Future<Output = ()>,
) {
    let talk = async {
        if talk.await.is_ok() {
            return guest.close();
        }
        let _ = tokio::time::timeout(LAST_WORDS, guest.delivered()).await;
        guest.abort();
    };
    let both = async {
        let driven = async { guest.drive(&switch.link).await.ok_or(()) };
        let _ = tokio::try_join!(biased; talk.map(Ok), driven);
    };
    tokio::select! { biased; () = revoked => guest.abort(), () = both => return }
    guest.drive(&switch.link).await;
}

async fn relay(flow: &Arc<Flow>, guest: Connection, server: TcpStream, sizes: [usize; 2]) -> io::Result<()> {
    let network = &flow.network;
    let is_forwarded = network.uplink.route(flow.peer) == Route::Forwarded;
    let is_strict = flow.checks_names();
    let mut first = [0];
    let opening = tokio::select! {
        biased;
        opening = web::opening(&guest, is_strict || !network.secrets.is_empty()) => opening,
        // Neither TLS nor HTTP begins with the server.
        peeked = server.peek(&mut first) => match peeked? {
            _ if is_forwarded => return Err(io::ErrorKind::TimedOut.into()),
            _ => return copy(guest, server, sizes).await,
        },
    };
    let refused = |_| io::Error::from(io::ErrorKind::PermissionDenied);
    match opening {
        _ if is_forwarded => return Box::pin(web::relay_http(flow, guest, server)).await,
        Opening::Http(_) if is_strict => return Box::pin(web::relay_http(flow, guest, server)).await,
        Opening::Tls(Some(name)) if network.secrets.covers(&name) => {
            flow.asks_for(Some(&name)).map_err(refused)?;
            return Box::pin(web::intercept(flow, name, guest, server)).await;
        }
        Opening::Tls(name) | Opening::Http(name) => flow.asks_for(name.as_deref()).map_err(refused)?,
        // A web server may understand what we do not.
        Opening::Other if is_strict && matches!(flow.peer.port(), 80 | 443) => {
            flow.log(Outcome::Denied, Some("under domain rules this port takes only TLS and HTTP/1".into()));
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        Opening::Other | Opening::Nothing => {}
    }
    copy(guest, server, sizes).await
}

/// Each direction ends by itself.
async fn copy(guest: Connection, mut server: TcpStream, sizes: [usize; 2]) -> io::Result<()> {
    // Until both directions have ended, closing the socket is a reset.
    server.set_zero_linger()?;
    let (from_server, mut to_server) = server.split();
    let (mut from_guest, mut to_guest) = (BufReader::with_capacity(sizes[0] / 4, guest.clone()), guest);
    let outward = async {
        // A server that has stopped reading may still have a reply on its way.
        io::Result::Ok(
            copy_buf(&mut from_guest, &mut to_server).await.is_ok() && to_server.shutdown().await.is_ok(),
        )
    };
    let inward = async {
        copy_buf(&mut BufReader::with_capacity(sizes[1] / 4, from_server), &mut to_guest).await?;
        to_guest.shutdown().await
    };
    let (is_whole, ()) = tokio::try_join!(outward, inward)?;
    is_whole.ok_or(io::ErrorKind::ConnectionReset)?;
    Ok(rustix::net::sockopt::set_socket_linger(&server, None)?)
}
