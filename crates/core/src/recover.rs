//! Picking up where the last daemon stopped, however it stopped.

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::Result;
use futures_util::{StreamExt, TryStreamExt, stream};
use sandfork_api::{EndReason, SnapshotFilter};
use sandfork_engine::Vm;
use sandfork_net::Network;
use sandfork_store::{Durability, Pin, SandboxRecord, Shelf};

use crate::machine::Machine;
use crate::sandbox::{Owner, Running, ended};
use crate::{Core, host};

impl Core {
    pub(crate) async fn recover(&self) -> Result<()> {
        let (host, store) = (&self.0.host, &self.0.host.store);
        let snapshots = store.read(|records| records.snapshots(&SnapshotFilter::default())).await?;
        for snapshot in snapshots.iter().filter(|snapshot| snapshot.shelf() == Shelf::Held) {
            snapshot
                .name
                .iter()
                .for_each(|name| self.0.registry.give_name(name.clone(), snapshot.id.clone()));
        }
        let live = store.read(|records| records.live_sandboxes()).await?;
        let adoptions: Vec<_> = live.into_iter().map(|(record, pin)| self.adopt(record, pin)).collect();
        let found: Vec<_> = stream::iter(adoptions).buffered(4 * host::parallelism()).try_collect().await?;
        let found: Vec<_> = found.into_iter().flatten().collect();

        let claimed: HashSet<_> = found.iter().filter_map(|(record, ..)| record.machine.as_deref()).collect();
        for entry in std::fs::read_dir(store.directory().vms())? {
            let entry = entry?;
            if !claimed.contains(&*entry.file_name().to_string_lossy()) {
                Vm::sweep(&host.jail, &entry.path()).await;
            }
        }
        let mut owed = 0;
        for (record, pin, machine, network) in found {
            // What already runs is kept even under a lower limit, which then lets nothing new start.
            if machine.is_some() && self.0.slots.available_permits() == 0 {
                self.0.slots.add_permits(1);
                owed += 1;
            }
            let slot = machine.as_ref().map(|_| self.0.slots.clone().try_acquire_owned()).transpose()?;
            let running = machine.zip(slot).map(|(machine, slot)| Running { machine, slot });
            let drives = self.0.drives.hold(&record.id, &record.settings.drives);
            Owner::spawn(self, record, pin, running, network, drives);
        }
        let slots = self.0.slots.clone();
        tokio::spawn(async move { slots.acquire_many(owed).await.map(|repaid| repaid.forget()) });
        for snapshot in snapshots.iter().filter(|snapshot| snapshot.transient) {
            self.drop_if_childless(&snapshot.id).await;
        }
        if let Err(error) = self.prune(true).await {
            tracing::warn!("cannot remove unused images, guests, engines or templates: {error:#}");
        }
        Ok(())
    }

    /// `None` if its machine is gone, which is then recorded.
    async fn adopt(
        &self,
        record: SandboxRecord,
        pin: Pin,
    ) -> Result<Option<(SandboxRecord, Pin, Option<Machine>, Arc<Network>)>> {
        let (host, settings) = (&self.0.host, &record.settings);
        let network = host.network(settings)?;
        let Some(name) = &record.machine else { return Ok(Some((record, pin, None, network))) };
        let detail = match pin.load().await {
            Ok(base) => match Machine::adopt(
                host,
                &host.store.directory().vms().join(name),
                &base,
                settings,
                &network,
            )
            .await
            {
                Some(machine) => return Ok(Some((record, pin, Some(machine), network))),
                None => "its machine ended while no daemon ran".into(),
            },
            Err(error) if error.is::<sandfork_store::Damaged>() => format!("{error:#}"),
            Err(error) => return Err(error),
        };
        for drive in settings.drives.iter().filter(|drive| !drive.read_only) {
            let _ = host.store.unstamp_drive(&drive.id);
        }
        let record = ended(&record, EndReason::OrphanedByRestart, Some(detail), None);
        host.store.transact(Durability::Synced, move |records| records.put_sandbox(&record, None)).await?;
        Ok(None)
    }
}
