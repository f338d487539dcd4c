//! One conversation between the guest and a peer, from its verdict to its end.

mod connection;
mod tcp;
mod udp;

use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::{Arc, Mutex};

pub use connection::Connection;
use sandfork_api::{Outcome, Protocol};
use sandfork_protocol::network::GATEWAY;
pub use tcp::serve as serve_tcp;
use tokio::sync::watch;
pub use udp::{Datagram, serve as serve_udp};

use crate::policy::{Facts, Grant, Policy, Refusal};
use crate::{Network, domain, hold};

pub struct Flow {
    pub network: Arc<Network>,
    protocol: Protocol,
    /// As the host sees it.
    pub peer: SocketAddrV4,
    standing: Mutex<Standing>,
}

struct Standing {
    policy: Arc<Policy>,
    grant: Grant,
    /// The names that had the address when the flow began, the latest first.
    names: Vec<String>,
    /// Once it has spoken TLS or HTTP: the name that it asked for, if any.
    asked_for: Option<Option<String>>,
    /// It may ask for further names that nobody reads.
    is_unread: bool,
}

impl Flow {
    /// `None` if it is denied. The receiver is for [`Flow::revoked`].
    async fn admit(
        network: &Arc<Network>,
        protocol: Protocol,
        mut peer: SocketAddrV4,
    ) -> Option<(Arc<Self>, watch::Receiver<Arc<Policy>>)> {
        if *peer.ip() == GATEWAY {
            peer.set_ip(Ipv4Addr::LOCALHOST);
        }
        let mut policies = network.policy.subscribe();
        let (policy, names) =
            (policies.borrow_and_update().clone(), hold(&network.resolved).names(*peer.ip()));
        let standing = Mutex::new(Standing {
            policy: policy.clone(),
            grant: Grant::Name,
            names,
            asked_for: None,
            is_unread: false,
        });
        let flow = Arc::new(Self { network: network.clone(), protocol, peer, standing });
        let judged = flow.judge(policy).await;
        judged.map_err(|refusal| flow.log(Outcome::Denied, Some(refusal))).ok().map(|()| (flow, policies))
    }

    async fn judge(&self, policy: Arc<Policy>) -> Result<(), Refusal> {
        let (uplink, ip) = (&self.network.uplink, *self.peer.ip());
        if self.protocol == Protocol::Tcp && uplink.may_be_api(self.peer) {
            return Err("the daemon's own port is never reachable".into());
        }
        let mut names = hold(&self.standing).names.clone();
        for name in self.network.listed.having(ip, policy.names_to_resolve(&names), uplink).await {
            if !names.contains(&name) {
                names.push(name);
            }
        }
        let grant = policy.judge(&Facts { ip, private: uplink.private_range(ip), names: &names })?;
        if self.protocol == Protocol::Udp && self.peer.port() == 443 && policy.checks_names(grant) {
            return Err("QUIC is refused under domain rules; clients fall back to TCP".into());
        }
        let mut standing = hold(&self.standing);
        if standing.is_unread && policy.checks_names(grant) {
            return Err("its requests began unread, and domain rules need them read".into());
        }
        standing.asked_for.iter().try_for_each(|name| policy.judge_name(grant, name.as_deref()))?;
        (standing.policy, standing.grant, standing.names) = (policy, grant, names);
        Ok(())
    }

    /// Waits for a policy that does not allow it.
    async fn revoked(&self, mut policies: watch::Receiver<Arc<Policy>>) {
        while policies.changed().await.is_ok() {
            let policy = policies.borrow_and_update().clone();
            if let Err(refusal) = self.judge(policy).await {
                return self.log(Outcome::Denied, Some(format!("cut by a new policy: {refusal}")));
            }
        }
    }

    pub fn checks_names(&self) -> bool {
        let standing = hold(&self.standing);
        standing.policy.checks_names(standing.grant)
    }

    /// Whether the rest of it may pass unread. If so, it ends when a policy no longer allows that.
    pub fn leave_unread(&self) -> bool {
        let mut standing = hold(&self.standing);
        standing.is_unread = !standing.policy.checks_names(standing.grant);
        standing.is_unread
    }

    /// Judges the name in a TLS greeting or an HTTP request, and logs a refusal.
    pub fn asks_for(&self, name: Option<&str>) -> Result<(), Refusal> {
        let judged = {
            let mut standing = hold(&self.standing);
            standing.asked_for = Some(name.map(str::to_owned));
            standing.policy.judge_name(standing.grant, name)
        };
        judged.inspect_err(|refusal| self.log(Outcome::Denied, Some(refusal.clone())))
    }

    /// Of the names that have the address, `preferred` or else the latest that may be looked up.
    pub fn resolved_name(&self, preferred: Option<&str>) -> Option<String> {
        let Standing { policy, names, .. } = &*hold(&self.standing);
        let usable = names.iter().filter(|name| domain::is_wordy(name) && policy.judge_lookup(name).is_ok());
        usable.min_by_key(|name| Some(name.as_str()) != preferred).cloned()
    }

    pub fn log(&self, outcome: Outcome, reason: Option<String>) {
        let name = {
            let standing = hold(&self.standing);
            standing.asked_for.clone().flatten().or_else(|| standing.names.first().cloned())
        };
        self.network.log.add(self.protocol, Some(self.peer), name.as_deref(), outcome, reason);
    }

    fn log_dial<T>(&self, dialled: std::io::Result<T>) -> Option<T> {
        match &dialled {
            Ok(_) => self.log(Outcome::Allowed, None),
            Err(error) => self.log(Outcome::Failed, Some(error.to_string())),
        }
        dialled.ok()
    }
}
