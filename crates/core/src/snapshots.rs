//! Listing, starting from and deleting snapshots.

use std::collections::HashMap;

use sandfork_api::{EventKind, ForkSnapshot, Origin, Result, Snapshot, SnapshotFilter, SnapshotForks};
use sandfork_engine::Shape;
use sandfork_store::{Durability, Pin, Shelf, SnapshotRecord};

use crate::birth::{Also, Birth};
use crate::errors::{Coded, no_snapshot};
use crate::locks::Kind;
use crate::machine::boot_and_capture;
use crate::{Core, crash, new_id, since_epoch, validate};

/// What to start from a snapshot.
struct Offspring {
    ids: Vec<String>,
    origin: Origin,
    name: Option<String>,
    memory: bool,
    also: Option<Also>,
}

impl Core {
    pub async fn snapshots(&self, shelf: Shelf, filter: SnapshotFilter) -> Result<Vec<Snapshot>> {
        let rows = self
            .0
            .host
            .store
            .read(move |records| records.snapshots(&filter))
            .await
            .internal("list snapshots")?;
        let newest_forks = self.newest_forks();
        let listed = rows.into_iter().filter(|row| row.shelf() == shelf).map(|row| Snapshot {
            forked_into: newest_forks.get(&row.id).cloned(),
            id: row.id,
            name: row.name,
            tags: row.settings.tags,
            source_sandbox_id: row.source_sandbox_id,
            parent_snapshot_id: row.parent_snapshot_id,
            created_at_unix: row.created_at,
            retired_at_unix: row.retired_at,
            archived_at_unix: None,
            size_bytes: row.size_bytes,
        });
        Ok(listed.collect())
    }

    /// The newest live fork of each snapshot that has one.
    fn newest_forks(&self) -> HashMap<String, String> {
        let forks = self
            .0
            .registry
            .all()
            .into_iter()
            .map(|sandbox| sandbox.record())
            .filter(|record| record.origin == Origin::Fork);
        forks.filter_map(|record| Some((record.source_snapshot_id.clone()?, record.id.clone()))).collect()
    }

    /// From `shelf`, or from either.
    pub(crate) async fn find_snapshot(
        &self,
        shelf: Option<Shelf>,
        id: &str,
    ) -> Result<(SnapshotRecord, Pin)> {
        let sought = id.to_owned();
        let found = self
            .0
            .host
            .store
            .read(move |records| records.snapshot(&sought))
            .await
            .internal("read the snapshot")?;
        found
            .filter(|(record, _)| shelf.is_none_or(|shelf| record.shelf() == shelf))
            .ok_or_else(|| no_snapshot(id))
    }

    async fn start_from(&self, snapshot: SnapshotRecord, pin: &Pin, offspring: Offspring) -> Result<()> {
        let Offspring { ids, origin, name, memory, also } = offspring;
        let slots = self.reserve(u32::try_from(ids.len()).unwrap_or(u32::MAX))?;
        let saved = pin.load().await.internal("read the snapshot")?;
        let mut settings = snapshot.settings;
        let (capture, unclaimed_bytes) = if memory {
            (saved, 0)
        } else {
            let (image, disk) = (saved.manifest.guest.image.clone(), saved.manifest.disk.clone());
            settings.drives = self.remaining_drives(settings.drives).await?;
            let shape = Shape { drives: self.drive_slots(&settings.drives).await?, ..saved.manifest.shape };
            boot_and_capture(&self.0.host, shape, image, disk, None, async |_| {}).await?
        };
        let snapshot_id = Some(snapshot.id);
        self.bear(
            Birth {
                ids,
                origin,
                name,
                pool_key: None,
                settings,
                capture,
                snapshot_id,
                unclaimed_bytes,
                also,
            },
            slots,
        )
        .await
    }

    pub async fn resume(&self, id: &str, retain_history: bool, memory: bool) -> Result<String> {
        let id = id.to_owned();
        self.detached(async move |core| core.resume_now(&id, retain_history, memory).await).await
    }

    pub(crate) async fn resume_now(&self, id: &str, retain_history: bool, memory: bool) -> Result<String> {
        let _turn = self.0.locks.lock(Kind::Snapshot, id).await;
        let (snapshot, pin) = self.find_snapshot(Some(Shelf::Held), id).await?;
        let retired = SnapshotRecord {
            retired_at: Some(since_epoch().as_secs()),
            transient: false,
            ..snapshot.clone()
        };
        let kept = pin.clone();
        let consume: Also = Box::new(move |records| match retain_history {
            true => records.put_snapshot(&retired, &kept),
            false => records.delete_snapshot(&retired.id),
        });
        let (sandbox, name) = (new_id(), snapshot.name.clone());
        let offspring = Offspring {
            ids: vec![sandbox.clone()],
            origin: Origin::Resume,
            name,
            memory,
            also: Some(consume),
        };
        self.start_from(snapshot, &pin, offspring).await?;
        self.announce(
            if retain_history { EventKind::SnapshotRetired } else { EventKind::SnapshotDeleted },
            None,
            Some(id),
        );
        Ok(sandbox)
    }

    pub async fn restore(&self, id: &str, memory: bool) -> Result<String> {
        let (snapshot, pin) = self.find_snapshot(Some(Shelf::History), id).await?;
        self.detached(async move |core| {
            let turn = core.turn_for(snapshot.name.as_deref()).await?;
            let name = snapshot.name.clone().filter(|name| core.0.registry.holder(name).is_none());
            let (_turn, sandbox) = (turn.filter(|_| name.is_some()), new_id());
            let offspring =
                Offspring { ids: vec![sandbox.clone()], origin: Origin::Restore, name, memory, also: None };
            core.start_from(snapshot, &pin, offspring).await.map(|()| sandbox)
        })
        .await
    }

    pub async fn fork_snapshot(
        &self,
        id: &str,
        request: ForkSnapshot,
        memory: bool,
        once: Option<String>,
    ) -> Result<SnapshotForks> {
        let (count, id, name) = (validate::count(request.count)?, id.to_owned(), request.name.clone());
        if name.is_some() && count > 1 {
            return validate::invalid("a name has one holder, so name needs a count of 1".into());
        }
        self.once(once, &("fork snapshot", id.clone(), request, memory), async move |core, unanswered| {
            let _turn = core.turn_for(name.as_deref()).await?;
            let (snapshot, pin) = core.find_snapshot(Some(Shelf::Held), &id).await?;
            name.iter().try_for_each(|name| core.0.registry.require_free(name))?;
            let ids: Vec<_> = (0..count).map(|_| new_id()).collect();
            let forks = SnapshotForks { id: ids[0].clone(), ids: ids.clone() };
            let offspring =
                Offspring { ids, origin: Origin::Fork, name, memory, also: unanswered.answered_with(&forks) };
            core.start_from(snapshot, &pin, offspring).await.map(|()| forks)
        })
        .await
    }

    /// What came from it is not harmed. Returns once the space that only it took is free.
    pub async fn delete_snapshot(&self, shelf: Shelf, id: &str) -> Result<()> {
        let id = id.to_owned();
        self.detached(async move |core| core.delete_if(&id, |snapshot| snapshot.shelf() == shelf).await)
            .await?;
        self.0.host.store.settle().await;
        Ok(())
    }

    pub(crate) async fn delete_if(
        &self,
        id: &str,
        applies: impl FnOnce(&SnapshotRecord) -> bool,
    ) -> Result<()> {
        let _turn = self.0.locks.lock(Kind::Snapshot, id).await;
        let (snapshot, _pin) = self.find_snapshot(None, id).await?;
        applies(&snapshot).ok_or_else(|| no_snapshot(id))?;
        let deleted = self
            .0
            .host
            .store
            .transact(Durability::Synced, move |records| records.delete_snapshot(&snapshot.id));
        deleted.await.internal("delete the snapshot")?;
        crash::point("delete.committed");
        snapshot.name.iter().for_each(|name| self.0.registry.free_name(name, id));
        self.announce(EventKind::SnapshotDeleted, None, Some(id));
        Ok(())
    }

    /// Deletes a snapshot that was made only for a live fork, once no child of it is left.
    pub(crate) async fn drop_if_childless(&self, id: &str) {
        if !self.newest_forks().contains_key(id) {
            let _ = self.delete_if(id, |snapshot| snapshot.transient).await;
        }
    }
}
