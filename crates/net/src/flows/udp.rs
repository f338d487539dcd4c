//! Datagrams between one port of the guest and one peer.

use std::io;
use std::net::Ipv4Addr;
use std::time::Duration;

use sandfork_api::Protocol;
use tokio::io::Interest;
use tokio::net::UdpSocket;
use tokio::sync::{OwnedSemaphorePermit, mpsc};

use super::Flow;
use crate::packet::{Ends, MAX_DATAGRAM};
use crate::switch::Switch;

/// The least that RFC 4787 asks of a NAT.
const IDLE: Duration = Duration::from_mins(2);
/// A lookup is over with its answer, and each uses a new port.
const DNS_IDLE: Duration = Duration::from_secs(10);

pub struct Datagram {
    pub payload: Vec<u8>,
    pub _room: OwnedSemaphorePermit,
}

/// `None` if the policy or the peer refuses.
pub async fn serve(switch: &Switch, ends: Ends, mut queue: mpsc::UnboundedReceiver<Datagram>) -> Option<()> {
    let (flow, policies) = Flow::admit(&switch.network, Protocol::Udp, ends.peer).await?;
    let dialled = async {
        let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).await?;
        socket.connect(flow.peer).await.map(|()| socket)
    };
    let socket = flow.log_dial(dialled.await)?;
    let relay = async {
        loop {
            tokio::select! {
                Some(datagram) = queue.recv() => drop(socket.send(&datagram.payload).await?),
                ready = socket.ready(Interest::READABLE | Interest::ERROR) => {
                    ready?.is_readable().ok_or(io::ErrorKind::ConnectionRefused)?;
                    let mut payload = Vec::with_capacity(MAX_DATAGRAM + 1);
                    match socket.try_recv_buf(&mut payload) {
                        Ok(..=MAX_DATAGRAM) => switch.link.send(&ends.datagram(&payload)).await,
                        Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error),
                        _ => {}
                    }
                }
                () = tokio::time::sleep(if ends.peer.port() == 53 { DNS_IDLE } else { IDLE }) => return Ok(()),
            }
        }
    };
    tokio::select! { biased; () = flow.revoked(policies) => None, ended = relay => ended.ok() }
}
