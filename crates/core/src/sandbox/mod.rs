//! A sandbox as the rest of the core sees it: a queue to its owning task, and what that task last published.
//!
//! ```text
//!             suspend, idleness            stop, destroy, the end of its time,
//!   running  ------------------>  suspended        or the guest's own end
//!            <------------------               ---------------------------->  ended
//!              any guest call
//! ```
//!
//! Only the owner moves it, one request at a time. A request that fails leaves it in the state it was in.

mod owner;
mod saving;

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

pub use owner::{Owner, Running};
use sandfork_api::{Egress, EndReason, PatchSandbox, Result, State};
use sandfork_engine::Vm;
use sandfork_net::Network;
use sandfork_store::{Capture, Ending, Pin, SandboxRecord, SnapshotRecord};
pub use saving::Purpose;
use tokio::sync::{mpsc, oneshot};

use crate::errors::no_sandbox;
use crate::locks::hold;
use crate::machine::Agent;

type Reply<T> = oneshot::Sender<Result<T>>;

enum Request {
    Wake(Reply<Arc<Agent>>),
    Patch(PatchSandbox, Reply<()>),
    SetEgress(Egress, Reply<()>),
    Snapshot(Purpose, Reply<(SnapshotRecord, Pin)>),
    Suspend { sync_disks: bool, reply: Reply<()> },
    Rollback { snapshot_id: String, capture: Capture, reply: Reply<()> },
    Destroy(Reply<()>),
}

pub struct Sandbox {
    pub id: String,
    pub network: Arc<Network>,
    requests: mpsc::UnboundedSender<Request>,
    published: Mutex<Published>,
}

struct Published {
    record: Arc<SandboxRecord>,
    /// Absent while calls must go through the owner: it is suspended, or about to stop running.
    machine: Option<(Arc<Agent>, Arc<Vm>)>,
    users: usize,
    last_used: Instant,
}

/// Keeps a sandbox from counting as idle.
pub struct Activity(Arc<Sandbox>);

impl Drop for Activity {
    fn drop(&mut self) {
        let mut published = hold(&self.0.published);
        published.users -= 1;
        published.last_used = Instant::now();
    }
}

impl Published {
    fn idle_for(&self) -> Duration {
        if self.users > 0 { Duration::ZERO } else { self.last_used.elapsed() }
    }
}

impl Sandbox {
    pub fn record(&self) -> Arc<SandboxRecord> {
        hold(&self.published).record.clone()
    }

    pub fn idle_for(&self) -> Duration {
        hold(&self.published).idle_for()
    }

    pub fn vm(&self) -> Option<Arc<Vm>> {
        hold(&self.published).machine.as_ref().map(|(_, vm)| vm.clone())
    }

    pub fn summary(&self) -> sandfork_api::Sandbox {
        let record = self.record();
        let (settings, shape) = (&record.settings, record.shape);
        sandfork_api::Sandbox {
            id: record.id.clone(),
            name: record.name.clone(),
            tags: settings.tags.clone(),
            created_at_unix: record.created_at,
            state: if record.machine.is_some() { State::Running } else { State::Suspended },
            vcpu_count: shape.vcpus,
            mem_size_mib: shape.memory_mib,
            disk_size_mib: shape.disk_mib,
            image_id: settings.image_id.clone(),
            origin: record.origin,
            parent_snapshot_id: record.parent_snapshot_id.clone(),
            ephemeral: settings.ephemeral,
            idle_suspend_secs: settings.idle_suspend_secs,
            ttl_secs: settings.ttl_secs,
            expires_at_unix: record.expires_at_ms.map(|milliseconds| milliseconds.div_ceil(1000)),
            drives: settings.drives.clone(),
            rate_limit: settings.rate_limit,
        }
    }

    /// A request that waits while the sandbox ends finds it gone.
    async fn ask<T>(&self, request: impl FnOnce(Reply<T>) -> Request) -> Result<T> {
        let (reply, replied) = oneshot::channel();
        let _ = self.requests.send(request(reply));
        replied.await.unwrap_or_else(|_| Err(no_sandbox(&self.id)))
    }

    /// Its agent, after waking it if need be.
    pub async fn engage(self: &Arc<Self>) -> Result<(Arc<Agent>, Activity)> {
        let running = {
            let mut published = hold(&self.published);
            published.users += 1;
            published.machine.as_ref().map(|(agent, _)| agent.clone())
        };
        let activity = Activity(self.clone());
        match running {
            Some(agent) => Ok((agent, activity)),
            None => Ok((self.ask(Request::Wake).await?, activity)),
        }
    }

    pub async fn patch(&self, patch: PatchSandbox) -> Result<()> {
        self.ask(|reply| Request::Patch(patch, reply)).await
    }

    pub async fn set_egress(&self, egress: Egress) -> Result<()> {
        self.ask(|reply| Request::SetEgress(egress, reply)).await
    }

    pub async fn snapshot(&self, purpose: Purpose) -> Result<(SnapshotRecord, Pin)> {
        self.ask(|reply| Request::Snapshot(purpose, reply)).await
    }

    pub async fn suspend(&self, sync_disks: bool) -> Result<()> {
        self.ask(|reply| Request::Suspend { sync_disks, reply }).await
    }

    pub async fn rollback(&self, snapshot_id: String, capture: Capture) -> Result<()> {
        self.ask(|reply| Request::Rollback { snapshot_id, capture, reply }).await
    }

    pub async fn destroy(&self) -> Result<()> {
        self.ask(Request::Destroy).await
    }
}

/// What the guest finds in `/run/sandfork/metadata.json`.
pub fn metadata(record: &SandboxRecord) -> String {
    serde_json::json!({ "id": record.id, "name": record.name, "tags": record.settings.tags }).to_string()
}

/// When a sandbox whose time starts now runs out of it.
pub fn expiry(ttl_secs: Option<u32>) -> Option<u64> {
    u64::try_from((crate::since_epoch() + Duration::from_secs(ttl_secs?.into())).as_millis()).ok()
}

/// `record` as history keeps it.
pub fn ended(
    record: &SandboxRecord,
    reason: EndReason,
    detail: Option<String>,
    snapshot_id: Option<String>,
) -> SandboxRecord {
    let ending = Some(Ending { at: crate::since_epoch().as_secs(), reason, detail, snapshot_id });
    let mut record = SandboxRecord { machine: None, ending, ..record.clone() };
    // History is kept for good, and variables often hold credentials.
    record.settings.env.clear();
    record.settings.secrets.clear();
    record
}
