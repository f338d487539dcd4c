//! Sandboxes, snapshots, images and pools, behind [`Core`]. The HTTP faces only translate to it.
//!
//! A sandbox is a fork of a capture. Create, resume, fork, restore, rollback and waking are all
//! `Machine::start`; stop, suspend, checkpoint and live fork are all `Machine::capture`.

mod birth;
mod config;
mod crash;
mod diagnose;
mod drives;
mod errors;
mod grants;
mod guest;
mod host;
mod housekeeping;
mod images;
mod lifecycle;
mod locks;
mod machine;
mod metrics;
mod mounts;
mod network;
mod pools;
mod reboot;
mod recover;
mod registry;
mod sandbox;
mod snapshots;
mod status;
mod templates;
mod tokens;
mod transfer;
mod tunnels;
mod validate;

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

pub use config::Config;
pub use diagnose::{Finding, Level, diagnose, is_prepared};
use futures_util::StreamExt;
pub use grants::Grant;
pub use guest::*;
use sandfork_api::{Code, Event, EventKind, Result};
pub use sandfork_engine::EngineChoice;
pub use sandfork_jail::run_helper_if_asked as run_jail_helper_if_asked;
pub use sandfork_net::{Ipv4Net, Proxy, UplinkConfig, parse_cidr};
pub use sandfork_protocol::{ByteRange, FileChange, WindowSize};
pub use sandfork_store::{Role, Shelf};
pub use tokens::Scope;
use tokio::sync::{Notify, Semaphore, broadcast};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
pub use tunnels::Tunnel;

/// The guest's PID 1, as a static executable.
pub const AGENT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/agent"));

/// Receives one short line for each step of slow set-up work.
pub type Progress = Arc<dyn Fn(&str) + Send + Sync>;

#[derive(Clone)]
pub struct Core(Arc<Inner>);

struct Inner {
    config: Config,
    host: Arc<host::Host>,
    templates: templates::Templates,
    images: images::Images,
    pools: pools::Pools,
    drives: Arc<drives::Drives>,
    registry: registry::Registry,
    /// One permit for each running sandbox.
    slots: Arc<Semaphore>,
    locks: locks::Locks,
    tunnels: tunnels::Tunnels,
    grant_key: grants::GrantKey,
    events: broadcast::Sender<Event>,
    snapshot_added: Notify,
    /// Operations that outlive their request.
    operations: TaskTracker,
    closing: CancellationToken,
    started: Instant,
}

fn since_epoch() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

fn new_id() -> String {
    uuid::Uuid::new_v4().to_string()
}

impl Core {
    /// Prepares whatever is missing, and takes over the sandboxes that an earlier daemon left.
    pub async fn open(config: Config, progress: Progress) -> anyhow::Result<Self> {
        let shape = validate::shape(&config, &Default::default())
            .map_err(|error| anyhow::anyhow!("bad defaults: {error}"))?;
        let host = Arc::new(host::Host::prepare(&config, &progress).await?);
        let images = host.store.read(|records| records.images()).await?;
        let core = Self(Arc::new(Inner {
            templates: templates::Templates::new(host.clone(), progress)?,
            images: images::Images::new(host.guest.image.clone(), images),
            pools: pools::Pools::default(),
            drives: Arc::default(),
            registry: registry::Registry::default(),
            slots: Arc::new(Semaphore::new(config.max_sandboxes as usize)),
            locks: locks::Locks::default(),
            tunnels: tunnels::Tunnels::default(),
            grant_key: grants::GrantKey::open(&host.store.directory().state().join("preview-key"))?,
            events: broadcast::Sender::new(4096),
            snapshot_added: Notify::new(),
            operations: TaskTracker::new(),
            closing: CancellationToken::new(),
            started: Instant::now(),
            config,
            host,
        }));
        if core.0.config.role == Role::Daemon {
            core.recover().await?;
            core.0.operations.spawn(core.clone().keep_house());
        }
        if core.0.config.boot_default
            && let Err(error) = core.0.templates.get(&core.0.host.guest.image, shape).await
        {
            // Sandboxes that already run must stay within reach, whatever ails new ones.
            anyhow::ensure!(!core.0.registry.all().is_empty(), error);
            tracing::error!("no new sandbox can start: {error}");
        }
        core.open_pools(shape).await?;
        crash::arm();
        Ok(core)
    }

    /// A daemon suspends every sandbox, to wake under its id later. A private core leaves nothing.
    pub async fn shutdown(&self) {
        self.0.closing.cancel();
        self.0.operations.close();
        self.0.operations.wait().await;
        self.0.pools.refills.close();
        self.0.pools.refills.wait().await;
        let private = self.0.config.role == Role::Private;
        let each = futures_util::stream::iter(self.0.registry.all()).for_each_concurrent(
            host::parallelism(),
            async |sandbox| {
                let done = if private { sandbox.destroy().await } else { sandbox.suspend(true).await };
                if let Err(error) = done {
                    tracing::warn!(sandbox = sandbox.id, "left running for the next daemon: {error}");
                }
            },
        );
        each.await;
        self.0.operations.wait().await;
        self.0.host.store.settle().await;
        if private {
            let _ = tokio::fs::remove_dir_all(self.0.host.store.directory().state()).await;
        }
    }

    pub fn events(&self) -> broadcast::Receiver<Event> {
        self.0.events.subscribe()
    }

    fn announce(&self, kind: EventKind, sandbox: Option<&str>, snapshot: Option<&str>) {
        tracing::info!(sandbox, snapshot, "{kind:?}");
        let (sandbox_id, snapshot_id) = (sandbox.map(str::to_owned), snapshot.map(str::to_owned));
        let _ = self.0.events.send(Event { kind, at_unix: since_epoch().as_secs(), sandbox_id, snapshot_id });
    }

    fn refuse_if_closing(&self) -> Result<()> {
        (!self.0.closing.is_cancelled())
            .ok_or_else(|| Code::OutOfCapacity.because("the daemon is shutting down"))
    }

    /// Runs `operation` to its end even if the caller goes away, so that nothing is left half done.
    async fn detached<T: Send + 'static, F>(&self, operation: impl FnOnce(Self) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>> + Send + 'static,
    {
        self.refuse_if_closing()?;
        self.0
            .operations
            .spawn(operation(self.clone()))
            .await
            .map_err(|error| Code::Internal.because(error.to_string()))?
    }
}
