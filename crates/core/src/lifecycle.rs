//! Looking at and changing one live sandbox. `key` is its id or its name.

use sandfork_api::{
    Code, ForkSandbox, HistoryEntry, Map, Origin, PatchSandbox, Result, Sandbox, SandboxDetail, SandboxForks,
    Stopped, Usage,
};

use crate::birth::Birth;
use crate::drives::require_forkable;
use crate::errors::{Coded, no_sandbox};
use crate::registry::Holder;
use crate::sandbox::Purpose;
use crate::{Core, new_id, validate};

impl Core {
    /// Those that have all of `tags`, oldest first.
    pub fn list(&self, tags: &Map) -> Vec<Sandbox> {
        let summaries = self.0.registry.all().into_iter().map(|sandbox| sandbox.summary());
        summaries
            .filter(|sandbox| tags.iter().all(|(key, value)| sandbox.tags.get(key) == Some(value)))
            .collect()
    }

    pub async fn describe(&self, key: &str) -> Result<SandboxDetail> {
        let sandbox = self.0.registry.find(key)?;
        let usage = sandbox.vm().and_then(|vm| vm.process().usage());
        let usage = usage
            .map(|usage| Usage { cpu_ms: usage.cpu_ms, private_memory_bytes: usage.private_memory_bytes });
        Ok(SandboxDetail { sandbox: sandbox.summary(), usage })
    }

    pub async fn by_name(&self, name: &str) -> Result<String> {
        match self.0.registry.holder(name).ok_or_else(|| no_sandbox(name))? {
            Holder::Sandbox(id) => Ok(id),
            Holder::Snapshot(id) => Err(Code::Conflict.because(format!(
                "the name {name} is held by snapshot {id}; resume it, or use get-or-create"
            ))),
        }
    }

    pub async fn history(&self, limit: u32, live_only: Option<bool>) -> Result<Vec<HistoryEntry>> {
        let rows = self
            .0
            .host
            .store
            .read(move |records| records.history(limit, live_only))
            .await
            .internal("read history")?;
        let entries = rows.into_iter().map(|row| HistoryEntry {
            id: row.id,
            name: row.name,
            tags: row.settings.tags,
            image_id: row.settings.image_id,
            created_at_unix: row.created_at,
            ended_at_unix: row.ending.as_ref().map(|ending| ending.at),
            end_reason: row.ending.as_ref().map(|ending| ending.reason),
            end_detail: row.ending.as_ref().and_then(|ending| ending.detail.clone()),
            final_snapshot_id: row.ending.and_then(|ending| ending.snapshot_id),
        });
        Ok(entries.collect())
    }

    pub async fn patch(&self, key: &str, patch: PatchSandbox) -> Result<Sandbox> {
        let sandbox = self.0.registry.find(key)?;
        sandbox.patch(patch).await.map(|()| sandbox.summary())
    }

    pub async fn destroy(&self, key: &str) -> Result<()> {
        self.0.registry.find(key)?.destroy().await
    }

    /// Keeps it as a snapshot, unless it is ephemeral.
    pub async fn stop(&self, key: &str) -> Result<Stopped> {
        let sandbox = self.0.registry.find(key)?;
        if sandbox.record().settings.ephemeral {
            return sandbox.destroy().await.map(|()| Stopped { kept: false, snapshot_id: None });
        }
        Ok(Stopped { kept: true, snapshot_id: Some(sandbox.snapshot(Purpose::Stop).await?.0.id) })
    }

    pub async fn snapshot(&self, key: &str, stop: bool) -> Result<String> {
        let purpose = if stop { Purpose::Stop } else { Purpose::Checkpoint };
        Ok(self.0.registry.find(key)?.snapshot(purpose).await?.0.id)
    }

    pub async fn suspend(&self, key: &str) -> Result<()> {
        self.0.registry.find(key)?.suspend(false).await
    }

    pub async fn rollback(&self, key: &str, snapshot_id: &str) -> Result<()> {
        let sandbox = self.0.registry.find(key)?;
        let (snapshot, pin) = self.find_snapshot(None, snapshot_id).await?;
        // Its user, directory and variables would not fit the files that it woke up with.
        (snapshot.settings.image_id == sandbox.record().settings.image_id).ok_or_else(|| {
            Code::Conflict.because(format!("snapshot {snapshot_id} is of another image; fork it instead"))
        })?;
        (snapshot.settings.drives == sandbox.record().settings.drives).ok_or_else(|| {
            Code::Conflict.because(format!("snapshot {snapshot_id} has other drives than the sandbox"))
        })?;
        sandbox.rollback(snapshot_id.into(), pin.load().await.internal("read the snapshot")?).await
    }

    pub async fn fork_sandbox(
        &self,
        key: &str,
        request: ForkSandbox,
        once: Option<String>,
    ) -> Result<SandboxForks> {
        let (count, key) = (validate::count(request.count)?, key.to_owned());
        let purpose = if request.keep_snapshot == Some(true) { Purpose::Checkpoint } else { Purpose::Fork };
        self.once(once, &("fork sandbox", key.clone(), request), async move |core, unanswered| {
            let (parent, slots) = (core.0.registry.find(&key)?, core.reserve(count)?);
            require_forkable(&parent.record().settings.drives)?;
            let (snapshot, pin) = parent.snapshot(purpose).await?;
            let forks = SandboxForks {
                ids: (0..count).map(|_| new_id()).collect(),
                snapshot_id: snapshot.id.clone(),
            };
            let born = async {
                let birth = Birth {
                    ids: forks.ids.clone(),
                    origin: Origin::Fork,
                    name: None,
                    pool_key: None,
                    settings: snapshot.settings,
                    capture: pin.load().await.internal("read the snapshot")?,
                    snapshot_id: Some(snapshot.id),
                    unclaimed_bytes: 0,
                    also: unanswered.answered_with(&forks),
                };
                core.bear(birth, slots).await
            };
            let born = born.await;
            if born.is_err() {
                core.drop_if_childless(&forks.snapshot_id).await;
            }
            born.map(|()| forks)
        })
        .await
    }
}
