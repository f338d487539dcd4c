//! Frames to and from one guest, within its rate limit. Waiting here slows the sender and loses nothing.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Instant;

use rustix::net::{RecvFlags, SendFlags};
use sandfork_api::RateLimit;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::{Mutex, watch};

use crate::bucket::Bucket;

type Wire = Arc<AsyncFd<OwnedFd>>;

pub struct Link {
    wire: watch::Sender<Wire>,
    /// Senders take turns in order, so that no connection starves another.
    inward: Mutex<Meter>,
    outward: Mutex<Meter>,
}

struct Meter {
    bytes: Option<Bucket>,
    frames: Option<Bucket>,
}

impl Meter {
    fn new(limit: RateLimit) -> Mutex<Self> {
        let (bytes, frames) =
            (limit.bandwidth_bytes_per_sec.map(Bucket::new), limit.ops_per_sec.map(Bucket::new));
        Mutex::new(Self { bytes, frames })
    }

    async fn pay(&mut self, length: usize) {
        let buckets = [(&mut self.bytes, length), (&mut self.frames, 1)].into_iter();
        let wait =
            buckets.filter_map(|(bucket, cost)| Some(bucket.as_mut()?.take(cost, Instant::now()))).max();
        if let Some(wait) = wait.filter(|wait| !wait.is_zero()) {
            tokio::time::sleep(wait).await;
        }
    }
}

fn register(wire: OwnedFd) -> io::Result<Wire> {
    // SAFETY: an owned descriptor stays open and the same for as long as it is held.
    Ok(Arc::new(unsafe { AsyncFd::register_with_interest(wire, Interest::READABLE | Interest::WRITABLE) }?))
}

impl Link {
    pub fn new(wire: OwnedFd, limit: RateLimit) -> io::Result<Self> {
        Ok(Self {
            wire: watch::Sender::new(register(wire)?),
            inward: Meter::new(limit),
            outward: Meter::new(limit),
        })
    }

    pub fn replace(&self, wire: OwnedFd) -> io::Result<()> {
        register(wire).map(|wire| drop(self.wire.send_replace(wire)))
    }

    /// The VMM shares the socket and could make it block, so `transfer` must say that it will not wait.
    async fn transfer(
        &self,
        interest: Interest,
        mut transfer: impl FnMut(&OwnedFd) -> io::Result<usize>,
    ) -> io::Result<usize> {
        let mut wires = self.wire.subscribe();
        loop {
            let wire = wires.borrow_and_update().clone();
            tokio::select! { biased; done = wire.async_io(interest, &mut transfer) => return done, _ = wires.changed() => {} }
        }
    }

    /// A frame that cannot be sent is lost, as on any network.
    pub async fn send(&self, frame: &[u8]) {
        let mut meter = self.inward.lock().await;
        meter.pay(frame.len()).await;
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        let _ = self.transfer(Interest::WRITABLE, |wire| Ok(rustix::net::send(wire, frame, flags)?)).await;
    }

    /// Replaces `frame` with the next one. It is empty if that could not be read.
    pub async fn receive(&self, frame: &mut Vec<u8>) {
        frame.clear();
        let receive = |wire: &OwnedFd| {
            Ok(rustix::net::recv(wire, rustix::buffer::spare_capacity(frame), RecvFlags::DONTWAIT)?.0)
        };
        match self.transfer(Interest::READABLE, receive).await {
            Ok(length @ 1..) => self.outward.lock().await.pay(length).await,
            // A broken wire is always ready.
            _ => tokio::time::sleep(std::time::Duration::from_millis(100)).await,
        }
    }
}
