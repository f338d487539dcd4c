//! The one task that changes a sandbox. Each change is recorded before it is published or acknowledged.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use sandfork_api::{Code, Egress, EndReason, EventKind, Origin, PatchSandbox, Result};
use sandfork_net::{Network, Policy};
use sandfork_store::{Capture, Durability, Pin, SandboxRecord};
use tokio::sync::{OwnedSemaphorePermit, mpsc};

use super::{Published, Purpose, Request, Sandbox, ended, expiry, metadata};
use crate::drives::{Hold, has_writer};
use crate::errors::Coded;
use crate::locks::hold;
use crate::machine::{Agent, Machine, interrupted};
use crate::{Core, crash, since_epoch, validate};

/// Between attempts at a timed stop or suspension that failed.
const RETRY_AFTER: Duration = Duration::from_secs(10);

pub struct Running {
    pub machine: Machine,
    pub slot: OwnedSemaphorePermit,
}

pub struct Owner {
    pub(super) core: Core,
    pub(super) sandbox: Arc<Sandbox>,
    pub(super) record: SandboxRecord,
    /// What its machine descends from, or what it sleeps as. `None` once it has ended.
    pub(super) base: Option<Pin>,
    pub(super) running: Option<Running>,
    drives: Option<Hold>,
    no_timer_before: Instant,
}

impl Owner {
    /// Makes a recorded sandbox known, and starts its task.
    pub fn spawn(
        core: &Core,
        record: SandboxRecord,
        base: Pin,
        running: Option<Running>,
        network: Arc<Network>,
        drives: Option<Hold>,
    ) {
        let (requests, queue) = mpsc::unbounded_channel();
        let published = Published {
            record: Arc::new(record.clone()),
            machine: None,
            users: 0,
            last_used: Instant::now(),
        };
        let sandbox =
            Arc::new(Sandbox { id: record.id.clone(), network, requests, published: Mutex::new(published) });
        let owner = Self {
            core: core.clone(),
            sandbox,
            record,
            base: Some(base),
            running,
            drives,
            no_timer_before: Instant::now(),
        };
        owner.publish();
        core.0.registry.add(owner.sandbox.clone());
        tokio::spawn(owner.run(queue));
    }

    async fn run(mut self, mut queue: mpsc::UnboundedReceiver<Request>) {
        while self.base.is_some() {
            let guest_ended = async { Some(self.running.as_ref()?.machine.ended().await) };
            let timer = tokio::time::sleep(self.next_timer().unwrap_or(Duration::MAX));
            tokio::select! {
                biased;
                Some(why) = guest_ended => {
                    self.core.0.host.metrics.count_exit();
                    self.discard(EndReason::VmExited, Some(why)).await;
                }
                () = timer => self.on_timer().await,
                Some(request) = queue.recv() => self.handle(request).await,
            }
        }
    }

    async fn handle(&mut self, request: Request) {
        match request {
            Request::Wake(reply) => drop(reply.send(self.wake().await)),
            Request::Patch(patch, reply) => drop(reply.send(self.patch(patch).await)),
            Request::SetEgress(egress, reply) => drop(reply.send(self.set_egress(egress).await)),
            Request::Snapshot(purpose, reply) => drop(reply.send(self.snapshot(purpose).await)),
            Request::Suspend { sync_disks, reply } => {
                // It may be deleted as it sleeps, and its drives must be whole without it.
                let sync_disks = sync_disks || has_writer(&self.record.settings.drives);
                drop(reply.send(self.suspend(sync_disks).await))
            }
            Request::Rollback { snapshot_id, capture, reply } => {
                drop(reply.send(self.rollback(snapshot_id, capture).await))
            }
            Request::Destroy(reply) => {
                self.discard(EndReason::Destroyed, None).await;
                let _ = reply.send(Ok(()));
            }
        }
    }

    pub(super) fn publish(&self) {
        let mut published = hold(&self.sandbox.published);
        published.record = Arc::new(self.record.clone());
        published.machine =
            self.running.as_ref().map(|running| (running.machine.agent.clone(), running.machine.vm.clone()));
    }

    /// New calls wait for the owner from now on, until the next `publish`.
    pub(super) fn withdraw(&self) {
        hold(&self.sandbox.published).machine = None;
    }

    pub(super) fn base(&self) -> Pin {
        self.base.clone().expect("no request is handled after the end")
    }

    pub(super) fn announce(&self, kind: EventKind, snapshot: Option<&str>) {
        self.core.announce(kind, Some(&self.record.id), snapshot);
    }

    fn time_left(&self) -> Option<Duration> {
        Some(Duration::from_millis(self.record.expires_at_ms?).saturating_sub(since_epoch()))
    }

    fn idle_limit(&self) -> Option<Duration> {
        self.running
            .as_ref()
            .and(self.record.settings.idle_suspend_secs)
            .map(|seconds| Duration::from_secs(seconds.into()))
    }

    fn next_timer(&self) -> Option<Duration> {
        let until_idle = self.idle_limit().map(|limit| limit.saturating_sub(self.sandbox.idle_for()));
        let soonest = until_idle
            .into_iter()
            .chain(self.time_left())
            .min()
            .filter(|_| !self.core.0.closing.is_cancelled())?;
        Some(soonest.max(self.no_timer_before.saturating_duration_since(Instant::now())))
    }

    async fn on_timer(&mut self) {
        let done = if self.time_left().is_some_and(|left| left.is_zero()) {
            if self.record.settings.ephemeral {
                return self.discard(EndReason::Destroyed, Some("its ttl_secs ran out".into())).await;
            }
            self.snapshot(Purpose::Expiry).await.map(drop)
        } else {
            {
                // Checked and withdrawn in one step, so that no call begins in between.
                let mut published = hold(&self.sandbox.published);
                if self.idle_limit().is_none_or(|limit| published.idle_for() < limit) {
                    return;
                }
                published.machine = None;
            }
            self.suspend(true).await
        };
        if let Err(error) = done {
            tracing::warn!(sandbox = self.record.id, "a timed stop or suspension failed: {error}");
            self.no_timer_before = Instant::now() + RETRY_AFTER;
        }
    }

    pub(super) async fn write(&self, record: &SandboxRecord, base: Option<Pin>) -> Result<()> {
        let record = record.clone();
        let written = self
            .core
            .0
            .host
            .store
            .transact(Durability::Synced, move |records| records.put_sandbox(&record, base.as_ref()));
        written.await.internal("record the sandbox")
    }

    async fn patch(&mut self, patch: PatchSandbox) -> Result<()> {
        let mut record = self.record.clone();
        let settings = &mut record.settings;
        settings.tags = patch.tags.unwrap_or_else(|| settings.tags.clone());
        settings.idle_suspend_secs = patch.idle_suspend_secs.unwrap_or(settings.idle_suspend_secs);
        if let Some(ttl_secs) = patch.ttl_secs {
            (settings.ttl_secs, record.expires_at_ms) = (ttl_secs, expiry(ttl_secs));
        }
        validate::settings(&record.settings)?;
        self.write(&record, Some(self.base())).await?;
        self.record = record;
        self.publish();
        if let Some(running) = &self.running {
            running.machine.inform(metadata(&self.record)).await;
        }
        self.announce(EventKind::SandboxChanged, None);
        Ok(())
    }

    async fn set_egress(&mut self, egress: Egress) -> Result<()> {
        let (policy, mut record) = (Policy::parse(&egress)?, self.record.clone());
        record.settings.egress = egress;
        self.write(&record, Some(self.base())).await?;
        self.record = record;
        self.sandbox.network.set_policy(policy);
        self.publish();
        self.announce(EventKind::SandboxChanged, None);
        Ok(())
    }

    async fn wake(&mut self) -> Result<Arc<Agent>> {
        if let Some(running) = &self.running {
            return Ok(running.machine.agent.clone());
        }
        let capture = self.base().load().await.internal("wake the sandbox")?;
        let agent = self.restart(self.record.clone(), capture).await?;
        self.announce(EventKind::SandboxWoke, None);
        Ok(agent)
    }

    async fn rollback(&mut self, snapshot_id: String, capture: Capture) -> Result<()> {
        let (parent_snapshot_id, shape) = (Some(snapshot_id.clone()), capture.manifest.shape);
        let must_stop = self.running.is_some() && has_writer(&self.record.settings.drives);
        if must_stop {
            // Two machines must never write a drive at once, and the old one may write until it stands still.
            self.core.0.host.require_unchanged(&capture.manifest, &self.record.settings.drive_ids())?;
            self.suspend(false).await?;
        }
        self.withdraw();
        let record = SandboxRecord { parent_snapshot_id, shape, unclaimed_bytes: 0, ..self.record.clone() };
        if let Err(error) = self.restart(record, capture).await {
            if must_stop {
                let _ = self.wake().await;
            }
            self.publish();
            return Err(error);
        }
        self.announce(EventKind::SandboxRolledBack, Some(&snapshot_id));
        Ok(())
    }

    /// Runs from `capture` as `record`. The machine before, if any, goes only once the new one is recorded.
    async fn restart(&mut self, mut record: SandboxRecord, capture: Capture) -> Result<Arc<Agent>> {
        self.core.refuse_if_closing()?;
        let spare_slot = if self.running.is_none() { self.core.reserve(1)?.pop() } else { None };
        let machine =
            Machine::start(&self.core.0.host, &capture, record.settings.drive_ids(), 1, metadata(&record))
                .await?;
        let machine = machine.outfitted(&record.settings, &self.sandbox.network).await?;
        record.machine = Some(machine.name());
        if let Err(error) = self.write(&record, Some(capture.pin.clone())).await {
            machine.destroy(error.clone()).await;
            return Err(error);
        }
        crash::point("start.committed");
        let (old, old_slot) = self.running.take().map(|Running { machine, slot }| (machine, slot)).unzip();
        let (agent, slot) =
            (machine.agent.clone(), spare_slot.or(old_slot).expect("one of the two was taken"));
        (self.record, self.base, self.running) = (record, Some(capture.pin), Some(Running { machine, slot }));
        hold(&self.sandbox.published).last_used = Instant::now();
        self.publish();
        if let Some(old) = old {
            old.agent.end(interrupted("rolled back"));
            self.core.0.operations.spawn(old.destroy(interrupted("rolled back")));
        }
        Ok(agent)
    }

    /// Ends it and keeps nothing. This works on a full disk too: the next start corrects the row.
    async fn discard(&mut self, reason: EndReason, mut detail: Option<String>) {
        self.withdraw();
        let why = detail.clone().filter(|_| reason == EndReason::VmExited);
        if let Some(running) = self.running.as_ref().filter(|_| has_writer(&self.record.settings.drives))
            && let Err(error) = running.machine.freeze(true).await
        {
            detail.get_or_insert(format!("its drives were not synced: {error}"));
        }
        if let Err(error) = self.write(&ended(&self.record, reason, detail, None), None).await {
            tracing::error!(sandbox = self.record.id, "{error}");
        }
        crash::point("delete.committed");
        self.finish(
            why.map_or_else(|| interrupted("destroyed"), |why| Code::SandboxFailed.because(why)),
            None,
        )
        .await;
    }

    /// After its end has been recorded.
    pub(super) async fn finish(&mut self, why: sandfork_api::Error, snapshot_id: Option<&str>) {
        self.core.0.registry.remove(&self.sandbox, snapshot_id);
        self.core.0.pools.release(&self.record.id);
        self.announce(EventKind::SandboxEnded, snapshot_id);
        if let Some(Running { machine, slot: _slot }) = self.running.take() {
            let destroyed = self.core.0.operations.spawn(machine.destroy(why));
            // A paused process that is being killed need not hold up the snapshot's id.
            if snapshot_id.is_none() {
                let _ = destroyed.await;
            }
        }
        (self.base, self.drives) = (None, None);
        if let (Origin::Fork, Some(source)) = (self.record.origin, &self.record.source_snapshot_id) {
            self.core.drop_if_childless(source).await;
        }
        self.core.0.host.store.settle().await;
    }
}
