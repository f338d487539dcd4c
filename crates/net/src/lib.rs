//! A guest's network. Its frames end here, and what its policy allows goes on through ordinary sockets.
//!
//! ```text
//! guest -- link -- switch --+-- dns                      names, and which addresses they gave
//!                           +-- flows::udp
//!                           +-- flows::tcp --+-- bytes as they are
//!                                            +-- web     names in TLS and HTTP; secrets
//! ```
//!
//! A machine has no network until it is attached to a [`Network`], which has a policy from the start.

mod bucket;
mod dns;
mod domain;
mod flows;
mod link;
mod listed;
mod packet;
mod policy;
mod resolved;
mod switch;
mod uplink;
mod verdicts;
mod web;

use std::net::SocketAddrV4;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub use ipnet::Ipv4Net;
pub use policy::{Policy, parse_cidr};
pub use resolved::Lookup;
use sandfork_api::{RateLimit, Verdict};
use tokio::sync::{Semaphore, watch};
pub use uplink::{Proxy, Uplink, UplinkConfig};
pub use web::Secrets;

use crate::switch::Switch;

/// Of a guest at once.
const MAX_LOOKUPS: usize = 128;

/// What a sandbox keeps from one machine to the next.
pub struct Network {
    uplink: Arc<Uplink>,
    policy: watch::Sender<Arc<Policy>>,
    secrets: Secrets,
    limit: RateLimit,
    resolved: Mutex<resolved::Resolved>,
    listed: listed::Listed,
    lookups: Arc<Semaphore>,
    log: verdicts::Log,
}

impl Network {
    pub fn new(uplink: Arc<Uplink>, policy: Policy, secrets: Secrets, limit: RateLimit) -> Arc<Self> {
        let (policy, resolved, log) =
            (watch::Sender::new(Arc::new(policy)), Mutex::default(), Default::default());
        let (listed, lookups) = (Default::default(), Arc::new(Semaphore::new(MAX_LOOKUPS)));
        Arc::new(Self { uplink, policy, secrets, limit, resolved, listed, lookups, log })
    }

    /// Also cuts the connections that it does not allow.
    pub fn set_policy(&self, policy: Policy) {
        self.policy.send_replace(Arc::new(policy));
    }

    fn policy(&self) -> Arc<Policy> {
        self.policy.borrow().clone()
    }

    /// Oldest first.
    pub fn verdicts(&self) -> Vec<Verdict> {
        self.log.entries()
    }

    /// Takes over what [`Attachment::lookups`] gave, since the guest's programs may have kept those answers.
    pub fn recall(&self, lookups: &[Lookup]) {
        lookups.iter().for_each(|lookup| hold(&self.resolved).note(lookup.clone()));
    }

    /// Serves the guest behind `wire`, a socket with one Ethernet frame in each datagram.
    pub fn attach(self: &Arc<Self>, wire: OwnedFd) -> std::io::Result<Attachment> {
        let switch = Switch::new(self.clone(), link::Link::new(wire, self.limit)?);
        switch.spawn(switch.clone().run());
        Ok(Attachment(switch))
    }
}

/// Dropping it ends every connection.
pub struct Attachment(Arc<Switch>);

impl Attachment {
    /// The same guest goes on behind another wire, and so do its connections.
    pub fn rewire(&self, wire: OwnedFd) -> std::io::Result<()> {
        self.0.link.replace(wire)
    }

    /// The latest, oldest first.
    pub fn lookups(&self) -> Vec<Lookup> {
        hold(&self.0.network.resolved).latest()
    }

    pub fn has_connections(&self) -> bool {
        self.0.has_connections()
    }

    /// Resets those of the guest's connections that were made through another attachment. Each is the guest's
    /// port and its peer.
    pub fn reset_stale(&self, connections: Vec<(u16, SocketAddrV4)>) {
        self.0.spawn(self.0.clone().reset_stale(connections));
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        self.0.detached.cancel();
    }
}

/// Every critical section here leaves its data whole, so a panic elsewhere need not spread.
fn hold<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
