//! Drives, and who holds each: one writer, or any number of readers.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use sandfork_api::{AttachDrive, Code, CreateDrive, Drive, DriveHolder, Error, Origin, Result};
use sandfork_engine::{DriveSlot, DriveSlots};
use sandfork_store::{DriveRecord, Durability};

use crate::errors::Coded;
use crate::locks::hold;
use crate::{Core, new_id, since_epoch, validate};

const SIZE_MIB: std::ops::RangeInclusive<u32> = 16..=4 << 20;

#[derive(Default)]
pub struct Drives {
    /// By sandbox. A snapshot's hold is in its row.
    attached: Mutex<HashMap<String, Vec<AttachDrive>>>,
    /// Held from looking at the holders until having become one.
    turn: tokio::sync::Mutex<()>,
}

/// A sandbox's hold on its drives, which ends when this is dropped.
pub struct Hold {
    drives: Arc<Drives>,
    sandbox: String,
}

impl Drop for Hold {
    fn drop(&mut self) {
        hold(&self.drives.attached).remove(&self.sandbox);
    }
}

impl Drives {
    /// Without any check, for a sandbox that had them before.
    pub fn hold(self: &Arc<Self>, sandbox: &str, drives: &[AttachDrive]) -> Option<Hold> {
        (!drives.is_empty()).then(|| {
            hold(&self.attached).insert(sandbox.into(), drives.into());
            Hold { drives: self.clone(), sandbox: sandbox.into() }
        })
    }
}

fn no_drive(id: &str) -> Error {
    Code::DriveNotFound.because(format!("drive not found: {id:.80}"))
}

pub fn has_writer(drives: &[AttachDrive]) -> bool {
    drives.iter().any(|drive| !drive.read_only)
}

pub fn require_forkable(drives: &[AttachDrive]) -> Result<()> {
    (!has_writer(drives))
        .ok_or_else(|| Code::Conflict.because("a writable drive has one holder, so it cannot be forked"))
}

fn validate(drives: &[AttachDrive]) -> Result<()> {
    validate::within("the number of drives", drives.len(), 0..=DriveSlots::default().len())?;
    for (index, AttachDrive { id, mount_path, .. }) in drives.iter().enumerate() {
        if drives[..index].iter().any(|earlier| earlier.id == *id) {
            return validate::invalid(format!("drive {id:.80} is listed twice"));
        }
        let is_usable = |path: &str| {
            let mut names = path.split('/').filter(|name| !["", "."].contains(name));
            let is_free = names.next().is_some_and(|first| !["..", "dev", "proc", "sys"].contains(&first));
            path.starts_with('/')
                && is_free
                && names.all(|name| name != "..")
                && !path.contains(char::is_control)
        };
        if let Some(path) = mount_path.as_ref().filter(|path| !is_usable(path)) {
            return validate::invalid(format!(
                "mount_path {path:.200?} must be a plain absolute path, outside /dev, /proc and /sys"
            ));
        }
    }
    Ok(())
}

impl Core {
    pub async fn create_drive(&self, request: CreateDrive) -> Result<Drive> {
        let size_mib = validate::within("size_mib", request.size_mib, SIZE_MIB)?;
        self.0.host.admit(0)?;
        self.detached(async move |core| {
            let (store, record) = (
                &core.0.host.store,
                DriveRecord { id: new_id(), size_mib, created_at: since_epoch().as_secs() },
            );
            let made = async {
                let (maker, id, row) = (store.clone(), record.id.clone(), record.clone());
                let make = move || maker.make_drive(&id, |path| sandfork_image::format_disk(path, size_mib));
                tokio::task::spawn_blocking(make).await??;
                store.transact(Durability::Synced, move |records| records.add_drive(&row)).await
            };
            made.await
                .inspect_err(|_| drop(std::fs::remove_file(store.drive_path(&record.id))))
                .internal("make the drive")?;
            Ok(Drive { id: record.id, size_mib, created_at_unix: record.created_at, attached_to: Vec::new() })
        })
        .await
    }

    /// By drive. Sandboxes are read first: one that stops is a snapshot before it is no sandbox.
    async fn drive_holders(&self, with_snapshots: bool) -> Result<HashMap<String, Vec<DriveHolder>>> {
        let attached = hold(&self.0.drives.attached).clone();
        let mut all: Vec<_> =
            attached.into_iter().map(|(id, drives)| (format!("sandbox {id}"), drives)).collect();
        if with_snapshots {
            let rows = self
                .0
                .host
                .store
                .read(|records| records.snapshots_holding_drives())
                .await
                .internal("list snapshots")?;
            all.extend(rows.into_iter().map(|row| (format!("snapshot {}", row.id), row.settings.drives)));
        }
        let mut holders = HashMap::<_, Vec<_>>::new();
        for (holder, drives) in all {
            for AttachDrive { id, read_only, .. } in drives {
                holders.entry(id).or_default().push(DriveHolder { holder: holder.clone(), read_only });
            }
        }
        Ok(holders)
    }

    pub async fn drives(&self) -> Result<Vec<Drive>> {
        let mut holders = self.drive_holders(true).await?;
        let rows = self.0.host.store.read(|records| records.drives()).await.internal("list drives")?;
        let drives = rows.into_iter().map(|DriveRecord { id, size_mib, created_at }| Drive {
            attached_to: holders.remove(&id).unwrap_or_default(),
            id,
            size_mib,
            created_at_unix: created_at,
        });
        Ok(drives.collect())
    }

    async fn find_drive(&self, id: &str) -> Result<DriveRecord> {
        let sought = id.to_owned();
        self.0
            .host
            .store
            .read(move |records| records.drive(&sought))
            .await
            .internal("read the drive")?
            .ok_or_else(|| no_drive(id))
    }

    pub async fn delete_drive(&self, id: &str) -> Result<()> {
        let id = id.to_owned();
        self.detached(async move |core| {
            let (store, turn) = (&core.0.host.store, core.0.drives.turn.lock().await);
            let path = store.drive_path(&core.find_drive(&id).await?.id);
            if let Some([DriveHolder { holder, .. }, ..]) =
                core.drive_holders(true).await?.remove(&id).as_deref()
            {
                return Err(Code::Conflict.because(format!("drive {id} is attached to {holder}")));
            }
            store
                .transact(Durability::Synced, move |records| records.delete_drive(&id))
                .await
                .internal("delete the drive")?;
            drop(turn);
            // The next start sweeps what is left.
            let _ = tokio::fs::remove_file(path).await;
            Ok(())
        })
        .await
    }

    /// The devices that a guest needs for these drives.
    pub(crate) async fn drive_slots(&self, drives: &[AttachDrive]) -> Result<DriveSlots> {
        validate(drives)?;
        let mut slots = DriveSlots::default();
        for (slot, drive) in slots.iter_mut().zip(drives) {
            let size_mib = self.find_drive(&drive.id).await?.size_mib;
            *slot =
                Some(if drive.read_only { DriveSlot::ReadOnly { size_mib } } else { DriveSlot::Writable });
        }
        Ok(slots)
    }

    /// Those of `drives` that have not been deleted.
    pub(crate) async fn remaining_drives(&self, drives: Vec<AttachDrive>) -> Result<Vec<AttachDrive>> {
        let mut remaining = Vec::new();
        for drive in drives {
            match self.find_drive(&drive.id).await {
                Err(Error { code: Code::DriveNotFound, .. }) => {}
                found => remaining.push(found.map(|_| drive)?),
            }
        }
        Ok(remaining)
    }

    /// One hold for each of `sandboxes`. A resume takes over from its snapshot, and from that one's checkpoints.
    pub(crate) async fn take_drives(
        &self,
        sandboxes: &[String],
        drives: &[AttachDrive],
        origin: Origin,
    ) -> Result<Vec<Option<Hold>>> {
        let mut _turn = None;
        if !drives.is_empty() {
            if origin == Origin::Fork {
                require_forkable(drives)?;
            }
            _turn = Some(self.0.drives.turn.lock().await);
            let mut holders = self.drive_holders(origin != Origin::Resume).await?;
            for AttachDrive { id, read_only, .. } in drives {
                self.find_drive(id).await?;
                if let Some(other) =
                    holders.remove(id).into_iter().flatten().find(|other| !(other.read_only && *read_only))
                {
                    let message = format!(
                        "drive {id} is attached to {}, and takes one writer or only readers",
                        other.holder
                    );
                    return Err(Code::Conflict.because(message));
                }
            }
        }
        Ok(sandboxes.iter().map(|sandbox| self.0.drives.hold(sandbox, drives)).collect())
    }
}
