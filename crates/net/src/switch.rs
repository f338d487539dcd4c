//! Hands each of a guest's frames to its conversation, and starts new ones within the guest's limits.

use std::collections::HashMap;
use std::mem::DropGuard;
use std::net::SocketAddrV4;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use sandfork_api::{Outcome, Protocol};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;

use crate::bucket::Bucket;
use crate::flows::{self, Connection, Datagram};
use crate::link::Link;
use crate::packet::{self, Arrival, Ends};
use crate::{Network, dns, hold};

/// TCP and UDP together.
const MAX_FLOWS: usize = 4096;
/// Past this a guest's new flows and lookups are dropped, and its kernel tries them again.
const NEW_PER_SECOND: u64 = 5000;
/// Connections with large buffers. The rest make do with small ones, which bounds what a guest can hold.
const MAX_WIDE: usize = 64;
/// Of datagrams that wait for a verdict, or for room in the host's socket.
const MAX_QUEUED_BYTES: usize = 4 << 20;
/// A card that segments for its guest passes on whole IP packets.
const MAX_FRAME: usize = 66_000;

pub struct Switch {
    pub network: Arc<Network>,
    pub link: Link,
    pub detached: CancellationToken,
    pub wide: Semaphore,
    /// `None` while the verdict or the server is awaited.
    connections: Mutex<HashMap<Ends, Option<Connection>>>,
    exchanges: Mutex<HashMap<Ends, tokio::sync::mpsc::UnboundedSender<Datagram>>>,
    flows: Arc<Semaphore>,
    queued: Arc<Semaphore>,
}

impl Switch {
    pub fn new(network: Arc<Network>, link: Link) -> Arc<Self> {
        let [flows, queued] = [MAX_FLOWS, MAX_QUEUED_BYTES].map(Semaphore::new).map(Arc::new);
        let (connections, exchanges, detached) = Default::default();
        let wide = Semaphore::new(MAX_WIDE);
        Arc::new(Self { network, link, detached, wide, connections, exchanges, flows, queued })
    }

    pub fn spawn(&self, work: impl Future<Output: Send> + Send + 'static) {
        tokio::spawn(self.detached.clone().run_until_cancelled_owned(async { drop(work.await) }));
    }

    pub fn has_connections(&self) -> bool {
        !hold(&self.connections).is_empty()
    }

    pub fn route_to(&self, ends: Ends, connection: Connection) {
        hold(&self.connections).insert(ends, Some(connection));
    }

    pub async fn run(self: Arc<Self>) {
        let (mut frame, mut pace) = (Vec::with_capacity(MAX_FRAME), Bucket::new(NEW_PER_SECOND));
        loop {
            self.link.receive(&mut frame).await;
            let reply = match packet::read(&frame) {
                Some(Arrival::Tcp { ends, segment, packet }) => {
                    self.on_segment(ends, &segment, packet, &mut pace)
                }
                Some(Arrival::Udp { ends, payload }) => self.on_datagram(ends, payload, &mut pace),
                Some(Arrival::Answered(reply)) => Some(reply),
                None => None,
            };
            if let Some(reply) = reply {
                self.link.send(&reply).await;
            }
        }
    }

    /// Room for one more flow, in this guest and on the host.
    fn admit(&self, protocol: Protocol, peer: SocketAddrV4) -> Option<[OwnedSemaphorePermit; 2]> {
        let ours = self.flows.clone().try_acquire_owned();
        let reason = match (ours, self.network.uplink.take_socket(MAX_FLOWS - self.flows.available_permits()))
        {
            (Ok(ours), Some(hosts)) => return Some([ours, hosts]),
            (Err(_), _) => format!("the sandbox has {MAX_FLOWS} connections open"),
            (_, None) => "the host is short of sockets".into(),
        };
        self.network.log.add(protocol, Some(peer), None, Outcome::Denied, Some(reason));
        None
    }

    fn on_segment(
        self: &Arc<Self>,
        ends: Ends,
        segment: &smoltcp::wire::TcpPacket<&[u8]>,
        packet: &[u8],
        pace: &mut Bucket,
    ) -> Option<Vec<u8>> {
        if let Some(known) = hold(&self.connections).get(&ends) {
            known.as_ref()?.receive(packet, segment.rst());
            return None;
        }
        if segment.rst() {
            return None;
        }
        if !segment.syn() || segment.ack() {
            return Some(ends.reset(segment));
        }
        pace.try_take(Instant::now()).then_some(())?;
        let refusal = ends.reset(segment);
        let Some(room) = self.admit(Protocol::Tcp, ends.peer) else { return Some(refusal) };
        hold(&self.connections).insert(ends, None);
        let switch =
            DropGuard::new(self.clone(), move |switch| drop((hold(&switch.connections).remove(&ends), room)));
        let syn = packet.to_vec();
        self.spawn(async move {
            if flows::serve_tcp(&switch, ends, syn).await.is_none() {
                switch.link.send(&refusal).await;
            }
        });
        None
    }

    fn on_datagram(self: &Arc<Self>, ends: Ends, payload: &[u8], pace: &mut Bucket) -> Option<Vec<u8>> {
        let cost = u32::try_from(payload.len() + 128).ok()?;
        let datagram = Datagram {
            _room: self.queued.clone().try_acquire_many_owned(cost).ok()?,
            payload: payload.into(),
        };
        if let Some(exchange) = hold(&self.exchanges).get(&ends) {
            let _ = exchange.send(datagram);
            return None;
        }
        pace.try_take(Instant::now()).then_some(())?;
        if ends.peer == dns::SERVER {
            let (switch, turn) = (self.clone(), self.network.lookups.clone().try_acquire_owned().ok()?);
            self.spawn(async move {
                let (datagram, _turn) = (datagram, turn);
                if let Some(answer) = dns::answer(&switch.network, &datagram.payload, true).await {
                    switch.link.send(&ends.datagram(&answer)).await;
                }
            });
            return None;
        }
        let Some(room) = self.admit(Protocol::Udp, ends.peer) else { return Some(ends.datagram_refusal()) };
        let (exchange, queue) = tokio::sync::mpsc::unbounded_channel();
        let _ = exchange.send(datagram);
        hold(&self.exchanges).insert(ends, exchange);
        let switch =
            DropGuard::new(self.clone(), move |switch| drop((hold(&switch.exchanges).remove(&ends), room)));
        self.spawn(async move {
            if flows::serve_udp(&switch, ends, queue).await.is_none() {
                switch.link.send(&ends.datagram_refusal()).await;
            }
        });
        None
    }

    pub async fn reset_stale(self: Arc<Self>, connections: Vec<(u16, SocketAddrV4)>) {
        for (guest_port, peer) in connections {
            let ends = Ends { guest_port, peer };
            if !hold(&self.connections).contains_key(&ends) {
                self.link.send(&ends.stray_syn()).await;
            }
        }
    }
}
