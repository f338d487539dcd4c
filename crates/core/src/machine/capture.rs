//! Freeze, pause, copy what changed, carry on, sync.
//!
//! Whatever fails, the guest runs again, and the next capture covers all that this one would have.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use sandfork_api::{Code, Result};
use sandfork_engine::{DiskChange, Vm};
use sandfork_protocol::Request;
use sandfork_store::{Capture, Manifest, Surroundings, View};

use super::{Machine, engine_of, load, renew};
use crate::crash;
use crate::errors::Coded;

const FREEZE_PATIENCE: Duration = Duration::from_secs(40);
/// For writing out a memory full of unsynced data.
const DRIVE_PATIENCE: Duration = Duration::from_mins(5);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Afterwards {
    /// The guest runs again as soon as its changes are copied.
    Run,
    /// It stays paused, since it is about to be destroyed.
    Stop { sync_disks: bool },
}

/// Safe on disk, but named by no row yet. Pass it to [`Machine::commit`], or call [`Machine::carry_on`].
pub struct Captured {
    pub capture: Capture,
    /// What it stores that the capture before does not.
    pub bytes: u64,
    /// The guest is still paused, and should go on in a new process: see [`Machine::successor`].
    pub worn: bool,
    disk_layers: Vec<PathBuf>,
}

impl Machine {
    /// `shared` names a template's directory to write to.
    pub async fn capture(&self, afterwards: Afterwards, shared: Option<String>) -> Result<Captured> {
        let began = Instant::now();
        let captured = self.try_capture(afterwards, shared).await;
        match captured {
            Ok(_) => self.host.metrics.time_capture(began),
            Err(_) => self.carry_on().await,
        }
        captured
    }

    /// With `sync_disks` it also leaves its drives as an unmount would, if the guest obliges.
    pub async fn freeze(&self, sync_disks: bool) -> Result<()> {
        let has_drives = sync_disks && !self.drives.is_empty();
        if has_drives && self.limit.is_some() {
            let _ = engine_of(&self.base).throttle(&self.vm, None, None).await;
        }
        self.agent
            .ask(&Request::Freeze { sync_disks }, if has_drives { DRIVE_PATIENCE } else { FREEZE_PATIENCE })
            .await
    }

    async fn try_capture(&self, afterwards: Afterwards, shared: Option<String>) -> Result<Captured> {
        let sync_disks = afterwards == Afterwards::Stop { sync_disks: true };
        let frozen = self.freeze(sync_disks).await;
        // A hung or hostile guest must not be able to outstay its time, and its disk is still worth keeping.
        if afterwards == Afterwards::Run || self.agent.why_ended().is_some() {
            frozen?;
        }
        crash::point("capture.frozen");
        let paused =
            engine_of(&self.base).pause(&self.vm).await.or_code(Code::SandboxFailed, "pause the machine")?;
        crash::point("capture.paused");
        let disk_layers =
            if let DiskChange::Layers(layers) = &paused.disk { layers.clone() } else { Vec::new() };
        let worn = paused.worn;
        let mut base = Manifest::clone(&self.base);
        base.surroundings = self.surroundings().await.internal("examine the drives")?;
        if let Ok(bundle) = self.host.bundle_for(&base) {
            base.bundle =
                self.host.store.directory().relative(&bundle.directory).internal("name the engine")?;
        }
        let draft = self.host.store.copy(base, paused, shared).await.internal("save the machine")?;
        crash::point("capture.copied");
        let carry_on = async {
            if afterwards == Afterwards::Run && !worn {
                self.carry_on().await;
            }
        };
        let (sealed, ()) = tokio::join!(draft.seal(), carry_on);
        let (capture, bytes) = sealed.internal("save the machine")?;
        crash::point("capture.synced");
        Ok(Captured { capture, bytes, worn, disk_layers })
    }

    /// While it is paused.
    async fn surroundings(&self) -> anyhow::Result<Surroundings> {
        let mut drive_stamps = Vec::new();
        for id in self.drives.clone() {
            let store = self.host.store.clone();
            drive_stamps.push(tokio::task::spawn_blocking(move || store.stamp_drive(&id)).await??);
        }
        let had_connections = self.attachment.as_ref().is_some_and(|attachment| attachment.has_connections());
        let lookups = self.attachment.as_ref().map_or_default(|attachment| attachment.lookups());
        Ok(Surroundings { drive_stamps, was_throttled: self.limit.is_some(), had_connections, lookups })
    }

    /// Resumes and thaws the guest, over a new link. Harmless if it already runs.
    pub async fn carry_on(&self) {
        if let Err(error) = engine_of(&self.base).resume(&self.vm).await {
            tracing::warn!(machine = self.name(), "cannot resume: {error:#}");
        }
        if !self.drives.is_empty() {
            let _ = self.throttle().await;
        }
        self.thaw().await;
    }

    /// The guest takes calls in order, so the next one finds it thawed without anyone waiting here.
    async fn thaw(&self) {
        self.agent.relink(self.vm.clone());
        let agent = self.agent.clone();
        let mut thaw = Box::pin(async move { renew(&agent, Default::default()).await });
        if futures_util::poll!(&mut thaw).is_pending() {
            tokio::spawn(thaw);
        }
    }

    /// A row now names `captured` as what this machine descends from.
    pub fn commit(&mut self, captured: &Captured) {
        self.base = captured.capture.manifest.clone();
        // What is not forgotten is merely stored again.
        if let Err(error) = engine_of(&self.base).forget_changes(&self.vm, &captured.disk_layers) {
            tracing::warn!(machine = self.name(), "cannot drop captured changes: {error:#}");
        }
    }

    /// A new process for the paused guest, started from its last capture. Failing that, the old one goes on.
    pub async fn successor(&self) -> Option<Successor> {
        let loaded = load(&self.host, &self.base, &self.drives, 1).await;
        if loaded.is_err() {
            self.carry_on().await;
        }
        loaded.ok().map(|(vm, memory)| Successor { vm, memory })
    }

    /// Goes on in `successor` if a row names it now, and else as before. No call notices either.
    pub async fn hand_over(&mut self, successor: Successor, recorded: bool) {
        if !recorded {
            successor.vm.destroy().await;
            return self.carry_on().await;
        }
        let old = std::mem::replace(&mut self.vm, successor.vm);
        self._memory = Some(successor.memory);
        let rewired = self
            .attachment
            .iter()
            .try_for_each(|attachment| Ok(attachment.rewire(self.vm.process().wire()?)?));
        if let Err(error) = rewired.internal("connect the network").and(self.throttle().await) {
            tracing::warn!(machine = self.name(), "{error}");
        }
        self.thaw().await;
        old.destroy().await;
    }
}

pub struct Successor {
    vm: Arc<Vm>,
    memory: Arc<View>,
}

impl Successor {
    pub fn name(&self) -> String {
        self.vm.name()
    }
}
