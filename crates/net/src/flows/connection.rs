//! Our end of one of the guest's TCP connections.
//!
//! Each has a smoltcp interface of its own. One interface for all would search every socket for every packet.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::net::SocketAddrV4;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use sandfork_protocol::network::MTU;
use smoltcp::iface::{Config, Interface, SocketHandle, SocketSet};
use smoltcp::phy::{Device, DeviceCapabilities, Medium, RxToken, TxToken};
use smoltcp::socket::tcp::{RecvError, Socket, SocketBuffer, State};
use smoltcp::wire::{EthernetProtocol, HardwareAddress, IpCidr};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::Notify;

use crate::link::Link;
use crate::{hold, packet};

/// A guest that has forgotten a connection answers a probe with a reset.
const PROBE_AFTER: Duration = Duration::from_secs(75);
const HANDSHAKE_PATIENCE: Duration = Duration::from_mins(1);
/// Replies that wait for a guest that does not read. Past this they are lost.
const MAX_OUTGOING: usize = 8;

#[derive(Clone)]
pub struct Connection(Arc<Shared>);

struct Shared {
    endpoint: Mutex<Endpoint>,
    /// There may be something to send.
    stirred: Notify,
}

struct Endpoint {
    interface: Interface,
    sockets: SocketSet<'static>,
    handle: SocketHandle,
    outgoing: VecDeque<Vec<u8>>,
    began: Instant,
    was_reset: bool,
}

impl Endpoint {
    fn socket(&mut self) -> &mut Socket<'static> {
        self.sockets.get_mut(self.handle)
    }

    fn now(&self) -> smoltcp::time::Instant {
        smoltcp::time::Instant::ZERO + self.began.elapsed().into()
    }

    /// The next frame, or else how long there will be none. `None` when the connection is over.
    fn next_frame(&mut self) -> Option<Result<Vec<u8>, Duration>> {
        let now = self.now();
        if self.socket().state() == State::SynReceived && self.began.elapsed() > HANDSHAKE_PATIENCE {
            self.socket().abort();
            self.was_reset = true;
        }
        if self.outgoing.is_empty() {
            let mut port = Port { incoming: None, outgoing: &mut self.outgoing };
            self.interface.poll_egress(now, &mut port, &mut self.sockets);
        }
        self.outgoing.pop_front().map(Ok).or_else(|| {
            let delay = self.interface.poll_delay(now, &self.sockets).map_or(PROBE_AFTER, Duration::from);
            self.socket().is_active().then_some(Err(delay.max(Duration::from_millis(1))))
        })
    }
}

impl Connection {
    /// Answers `syn` as `peer`. The sizes are of the buffers for what the guest sends, and what it is sent.
    pub fn accept(peer: SocketAddrV4, syn: &[u8], sizes: [usize; 2]) -> Self {
        let [from_guest, to_guest] = sizes.map(|size| SocketBuffer::new(vec![0; size]));
        let mut socket = Socket::new(from_guest, to_guest);
        socket.set_nagle_enabled(false);
        socket.set_ack_delay(None);
        socket.set_keep_alive(Some(PROBE_AFTER.into()));
        socket.listen(peer).expect("the port is not 0");
        let (mut config, mut outgoing) = (Config::new(HardwareAddress::Ip), VecDeque::new());
        config.random_seed = uuid::Uuid::new_v4().as_u64_pair().1;
        let mut port = Port { incoming: None, outgoing: &mut outgoing };
        let mut interface = Interface::new(config, &mut port, smoltcp::time::Instant::ZERO);
        interface.update_ip_addrs(|addresses| addresses.extend([IpCidr::new((*peer.ip()).into(), 32)]));
        let mut sockets = SocketSet::new(Vec::with_capacity(1));
        let handle = sockets.add(socket);
        let endpoint =
            Endpoint { interface, sockets, handle, outgoing, began: Instant::now(), was_reset: false };
        let connection = Self(Arc::new(Shared { endpoint: Mutex::new(endpoint), stirred: Notify::new() }));
        connection.receive(syn, true);
        connection
    }

    /// Runs `change`, after which there may be something to send.
    fn change<T>(&self, change: impl FnOnce(&mut Endpoint) -> T) -> T {
        let result = change(&mut hold(&self.0.endpoint));
        self.0.stirred.notify_one();
        result
    }

    /// Takes in an IP packet. If `is_abrupt`, a connection that it leaves closed counts as reset.
    pub fn receive(&self, packet: &[u8], is_abrupt: bool) {
        self.change(|endpoint| {
            let (now, was_over) = (endpoint.now(), !endpoint.socket().is_open());
            let mut port = Port { incoming: Some(packet), outgoing: &mut endpoint.outgoing };
            endpoint.interface.poll_ingress_single(now, &mut port, &mut endpoint.sockets);
            endpoint.was_reset |= is_abrupt && !was_over && !endpoint.socket().is_active();
        });
    }

    /// Sends until the connection is over, and says whether it ended in good order.
    pub async fn drive(&self, link: &Link) -> bool {
        loop {
            let next = hold(&self.0.endpoint).next_frame();
            match next {
                Some(Ok(frame)) => link.send(&frame).await,
                Some(Err(delay)) => drop(tokio::time::timeout(delay, self.0.stirred.notified()).await),
                None => return !hold(&self.0.endpoint).was_reset,
            }
        }
    }

    pub fn close(&self) {
        self.change(|endpoint| endpoint.socket().close());
    }

    pub fn abort(&self) {
        self.change(|endpoint| endpoint.socket().is_active().then(|| endpoint.socket().abort()));
    }

    /// Waits until the guest has acknowledged all that was written.
    pub async fn delivered(&self) {
        poll_fn(|cx| {
            let mut endpoint = hold(&self.0.endpoint);
            let socket = endpoint.socket();
            socket.register_send_waker(cx.waker());
            if socket.send_queue() == 0 || !socket.is_active() { Poll::Ready(()) } else { Poll::Pending }
        })
        .await
    }

    /// Up to `limit` unread bytes, once there are more than `seen` or there can be no more.
    pub async fn peek(&self, seen: usize, limit: usize) -> Vec<u8> {
        poll_fn(|cx| {
            let mut endpoint = hold(&self.0.endpoint);
            let socket = endpoint.socket();
            let waiting = socket.recv_queue().min(limit);
            let is_sending = matches!(
                socket.state(),
                State::SynReceived | State::Established | State::FinWait1 | State::FinWait2
            );
            if waiting <= seen && seen < limit.min(socket.recv_capacity()) && is_sending {
                socket.register_recv_waker(cx.waker());
                return Poll::Pending;
            }
            let mut bytes = vec![0; waiting];
            let _ = socket.peek_slice(&mut bytes);
            Poll::Ready(bytes)
        })
        .await
    }
}

impl AsyncRead for Connection {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, out: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let mut endpoint = hold(&self.0.endpoint);
        let socket = endpoint.socket();
        let read = socket.recv(|data| {
            let length = data.len().min(out.remaining());
            out.put_slice(&data[..length]);
            (length, length)
        });
        match read {
            Ok(1..) => self.0.stirred.notify_one(),
            Err(RecvError::Finished) => {}
            Err(_) if socket.state() != State::SynReceived => Err(io::ErrorKind::ConnectionReset)?,
            _ => {
                socket.register_recv_waker(cx.waker());
                return Poll::Pending;
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Connection {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        let mut endpoint = hold(&self.0.endpoint);
        let socket = endpoint.socket();
        match socket.send_slice(data) {
            Ok(length) if length > 0 || data.is_empty() => {
                self.0.stirred.notify_one();
                Poll::Ready(Ok(length))
            }
            Err(_) if socket.state() != State::SynReceived => {
                Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()))
            }
            _ => {
                socket.register_send_waker(cx.waker());
                Poll::Pending
            }
        }
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        // smoltcp would take the handshake's last ACK for that of an earlier FIN.
        if let socket = hold(&self.0.endpoint).socket()
            && socket.state() == State::SynReceived
        {
            socket.register_send_waker(cx.waker());
            return Poll::Pending;
        }
        self.close();
        Poll::Ready(Ok(()))
    }
}

/// The device that smoltcp sees for the length of one call.
struct Port<'a> {
    incoming: Option<&'a [u8]>,
    outgoing: &'a mut VecDeque<Vec<u8>>,
}

struct Incoming<'a>(&'a [u8]);

struct Outgoing<'a>(&'a mut VecDeque<Vec<u8>>);

impl Device for Port<'_> {
    type RxToken<'a>
        = Incoming<'a>
    where
        Self: 'a;
    type TxToken<'a>
        = Outgoing<'a>
    where
        Self: 'a;

    fn receive(&mut self, _: smoltcp::time::Instant) -> Option<(Incoming<'_>, Outgoing<'_>)> {
        Some((Incoming(self.incoming.take()?), Outgoing(self.outgoing)))
    }

    fn transmit(&mut self, _: smoltcp::time::Instant) -> Option<Outgoing<'_>> {
        Some(Outgoing(self.outgoing))
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut device = DeviceCapabilities::default();
        (device.medium, device.max_transmission_unit, device.checksum) =
            (Medium::Ip, MTU.into(), packet::checksums());
        device
    }
}

impl RxToken for Incoming<'_> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(self.0)
    }
}

impl TxToken for Outgoing<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, length: usize, fill: F) -> R {
        let (frame, filled) = packet::frame(EthernetProtocol::Ipv4, length, fill);
        self.0.push_back(frame);
        self.0.retain_back(MAX_OUTGOING);
        filled
    }
}
