//! The owner's requests that capture the machine.

use sandfork_api::{EndReason, EventKind, Result};
use sandfork_store::{Durability, Pin, SandboxRecord, SnapshotRecord};

use super::{Owner, Running, ended};
use crate::drives::has_writer;
use crate::errors::Coded;
use crate::machine::{Afterwards, Captured, interrupted};
use crate::{crash, new_id, since_epoch};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// The sandbox ends, and its name goes to the snapshot.
    Stop,
    /// A stop that nobody waits for, and so has time to sync the guest's disks.
    Expiry,
    Checkpoint,
    /// Only to fork it: the snapshot goes with its last child, and is no part of the sandbox's own line.
    Fork,
}

impl Owner {
    /// Captures the machine if it runs, and records the rows that `rows` makes from the bytes newly stored.
    /// On failure the sandbox is as it was.
    async fn save(
        &mut self,
        afterwards: Afterwards,
        rows: impl FnOnce(&Self, u64) -> (SandboxRecord, Option<SnapshotRecord>),
    ) -> Result<(Option<SnapshotRecord>, Pin, bool)> {
        if afterwards != Afterwards::Run {
            self.withdraw();
        }
        let captured = match &self.running {
            Some(running) => {
                Some(running.machine.capture(afterwards, None).await.inspect_err(|_| self.publish())?)
            }
            None => None,
        };
        let (record, snapshot) = rows(self, captured.as_ref().map_or(0, |captured| captured.bytes));
        let capture = captured.as_ref().map(|captured| captured.capture.clone());
        let pin = capture.as_ref().map_or_else(|| self.base(), |capture| capture.pin.clone());
        let written = self.core.0.host.store.transact(Durability::Synced, {
            let (record, snapshot, pin) = (record.clone(), snapshot.clone(), pin.clone());
            move |records| {
                capture.iter().try_for_each(|capture| records.add_capture(capture))?;
                snapshot.iter().try_for_each(|snapshot| records.put_snapshot(snapshot, &pin))?;
                records.put_sandbox(&record, record.ending.is_none().then_some(&pin))
            }
        });
        if let Err(error) = written.await.internal("record the snapshot") {
            if let Some(running) = &self.running {
                running.machine.carry_on().await;
            }
            self.publish();
            return Err(error);
        }
        crash::point("capture.committed");
        if let (Some(running), Some(captured)) = (&mut self.running, &captured) {
            running.machine.commit(captured);
        }
        (self.record, self.base) = (record, Some(pin.clone()));
        Ok((snapshot, pin, captured.is_some_and(|Captured { worn, .. }| worn)))
    }

    pub(super) async fn snapshot(&mut self, purpose: Purpose) -> Result<(SnapshotRecord, Pin)> {
        let afterwards = match purpose {
            // The snapshot may be deleted, and its drives must be whole without it.
            Purpose::Stop => Afterwards::Stop { sync_disks: has_writer(&self.record.settings.drives) },
            Purpose::Expiry => Afterwards::Stop { sync_disks: true },
            Purpose::Checkpoint | Purpose::Fork => Afterwards::Run,
        };
        let ends = afterwards != Afterwards::Run;
        let rows = |owner: &Self, bytes| {
            let record = owner.record.clone();
            let snapshot = SnapshotRecord {
                id: new_id(),
                name: record.name.clone().filter(|_| ends),
                source_sandbox_id: record.id.clone(),
                parent_snapshot_id: record.parent_snapshot_id.clone(),
                created_at: since_epoch().as_secs(),
                retired_at: None,
                size_bytes: record.unclaimed_bytes + bytes,
                settings: record.settings.clone(),
                transient: purpose == Purpose::Fork,
            };
            let id = Some(snapshot.id.clone());
            let record = match purpose {
                Purpose::Stop | Purpose::Expiry => ended(&record, EndReason::Snapshotted, None, id),
                Purpose::Checkpoint => SandboxRecord { parent_snapshot_id: id, unclaimed_bytes: 0, ..record },
                Purpose::Fork => SandboxRecord { unclaimed_bytes: snapshot.size_bytes, ..record },
            };
            (record, Some(snapshot))
        };
        let (snapshot, pin, worn) = self.save(afterwards, rows).await?;
        let snapshot = snapshot.expect("`rows` made one");
        self.announce(EventKind::SnapshotCreated, Some(&snapshot.id));
        self.core.0.snapshot_added.notify_one();
        if ends {
            self.finish(interrupted("stopped"), Some(&snapshot.id)).await;
        } else {
            if worn {
                self.replace_process().await;
            }
            self.publish();
        }
        Ok((snapshot, pin))
    }

    async fn replace_process(&mut self) {
        let Some(mut running) = self.running.take() else { return };
        if let Some(successor) = running.machine.successor().await {
            let record = SandboxRecord { machine: Some(successor.name()), ..self.record.clone() };
            let recorded = self.write(&record, Some(self.base())).await.is_ok();
            running.machine.hand_over(successor, recorded).await;
            self.record.machine = Some(running.machine.name());
        }
        self.running = Some(running);
    }

    pub(super) async fn suspend(&mut self, sync_disks: bool) -> Result<()> {
        if self.running.is_none() {
            return Ok(());
        }
        let rows = |owner: &Self, bytes| {
            let unclaimed_bytes = owner.record.unclaimed_bytes + bytes;
            (SandboxRecord { machine: None, unclaimed_bytes, ..owner.record.clone() }, None)
        };
        self.save(Afterwards::Stop { sync_disks }, rows).await?;
        if let Some(Running { machine, slot: _slot }) = self.running.take() {
            machine.destroy(interrupted("suspended")).await;
        }
        self.publish();
        self.announce(EventKind::SandboxSuspended, None);
        Ok(())
    }
}
