//! New sandboxes, from a template or a snapshot. However many are asked for, all start or none does.

use std::mem::DropGuard;
use std::sync::Arc;
use std::time::Instant;

use futures_util::{StreamExt, stream};
use sandfork_api::{Code, CreateSandbox, EventKind, FoundOrCreated, Origin, Result};
use sandfork_engine::Shape;
use sandfork_net::Network;
use sandfork_store::{Answer, Capture, Durability, Records, SandboxRecord, Settings};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::OwnedSemaphorePermit;

use crate::drives::has_writer;
use crate::errors::Coded;
use crate::locks::Kind;
use crate::machine::{Machine, interrupted};
use crate::registry::Holder;
use crate::sandbox::{Owner, Running, expiry, metadata};
use crate::{Core, crash, host, network, new_id, since_epoch, validate};

/// A further change that is recorded in the same transaction as the new sandboxes.
pub type Also = Box<dyn FnOnce(&Records<'_>) -> anyhow::Result<()> + Send>;

pub struct Birth {
    pub ids: Vec<String>,
    pub origin: Origin,
    pub name: Option<String>,
    /// Of the pool in which the one sandbox has a place.
    pub pool_key: Option<String>,
    pub settings: Settings,
    pub capture: Capture,
    pub snapshot_id: Option<String>,
    /// What `capture` stores beyond that snapshot.
    pub unclaimed_bytes: u64,
    pub also: Option<Also>,
}

/// An Idempotency-Key that has no answer yet.
pub struct Unanswered(Option<Answer>);

impl Unanswered {
    pub fn answered_with(self, answer: &impl Serialize) -> Option<Also> {
        let answer = Answer { answer: serde_json::to_string(answer).ok()?, ..self.0? };
        Some(Box::new(move |records| records.add_answer(&answer)))
    }
}

impl Core {
    pub async fn create(&self, request: CreateSandbox, once: Option<String>) -> Result<String> {
        self.once(once, &("create", request.clone()), async move |core, unanswered| {
            let _turn = core.turn_for(request.name.as_deref()).await?;
            core.create_anew(request, unanswered).await
        })
        .await
    }

    pub async fn get_or_create(&self, request: CreateSandbox) -> Result<FoundOrCreated> {
        let name = request.name.clone().ok_or_else(|| Code::InvalidRequest.because("name is required"))?;
        self.detached(async move |core| {
            let _turn = core.turn_for(Some(&name)).await?;
            loop {
                let (id, created) = match core.0.registry.holder(&name) {
                    Some(Holder::Sandbox(id)) => (id, false),
                    Some(Holder::Snapshot(id)) => match core.resume_now(&id, true, true).await {
                        // Someone resumed or deleted it first.
                        Err(error) if error.code == Code::SnapshotNotFound => continue,
                        resumed => (resumed?, false),
                    },
                    None => (core.create_anew(request, Unanswered(None)).await?, true),
                };
                return Ok(FoundOrCreated { id, created });
            }
        })
        .await
    }

    async fn create_anew(&self, request: CreateSandbox, unanswered: Unanswered) -> Result<String> {
        let (began, config) = (Instant::now(), &self.0.config);
        let image = self.0.images.find(request.image_id.as_deref())?;
        let drives = request.drives.clone().unwrap_or_default();
        let shape = Shape { drives: self.drive_slots(&drives).await?, ..image.shape(config, &request)? };
        let settings = Settings {
            tags: request.tags.unwrap_or_default(),
            env: request.env.unwrap_or_default(),
            idle_suspend_secs: request.idle_suspend_secs.or(config.idle_suspend_secs),
            ttl_secs: request.ttl_secs,
            ephemeral: request.ephemeral.unwrap_or_default(),
            drives,
            rate_limit: request.rate_limit,
            egress: request.egress.unwrap_or_else(|| image.egress()),
            ..Settings::default()
        };
        let mut settings = image.under(settings);
        network::add_secrets(&mut settings, request.secrets.unwrap_or_default())?;
        validate::settings(&settings)?;
        self.0.host.network(&settings)?;
        request.name.iter().try_for_each(|name| self.0.registry.require_free(name))?;
        let id = new_id();
        let pool_key = self.take_place(&id, &image, shape).await?;
        let place = DropGuard::new(id, |id| self.0.pools.release(&id));
        let (id, slots) = (place.clone(), self.reserve(1)?);
        let (capture, also) = (self.template(&image, shape).await?, unanswered.answered_with(&id));
        let (ids, origin, name) = (vec![id.clone()], Origin::Create, request.name);
        self.bear(
            Birth {
                ids,
                origin,
                name,
                pool_key,
                settings,
                capture,
                snapshot_id: None,
                unclaimed_bytes: 0,
                also,
            },
            slots,
        )
        .await?;
        DropGuard::dismiss(place);
        self.0.host.metrics.time_create(began);
        Ok(id)
    }

    /// While this is held, nobody else can take the name.
    pub(crate) async fn turn_for(&self, name: Option<&str>) -> Result<Option<impl Send + use<>>> {
        let Some(name) = name else { return Ok(None) };
        validate::name(name)?;
        Ok(Some(self.0.locks.lock(Kind::Name, name).await))
    }

    /// Runs `operation`, unless `key` has been answered for this very request before.
    pub(crate) async fn once<T, F>(
        &self,
        key: Option<String>,
        request: &impl Serialize,
        operation: impl FnOnce(Self, Unanswered) -> F + Send + 'static,
    ) -> Result<T>
    where
        T: DeserializeOwned + Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let Some(key) = key else { return self.detached(|core| operation(core, Unanswered(None))).await };
        validate::within("the length of an Idempotency-Key", key.len(), 1..=255)?;
        let request =
            format!("{:x}", xxhash_rust::xxh3::xxh3_128(&serde_json::to_vec(request).unwrap_or_default()));
        self.detached(async move |core| {
            let (_turn, sought) = (core.0.locks.lock(Kind::IdempotencyKey, &key).await, key.clone());
            match core
                .0
                .host
                .store
                .read(move |records| records.answer(&sought))
                .await
                .internal("look the key up")?
            {
                None => {
                    operation(core, Unanswered(Some(Answer { key, request, answer: String::new() }))).await
                }
                Some(first) if first.request == request => serde_json::from_str(&first.answer)
                    .map_err(anyhow::Error::from)
                    .internal("read the first answer"),
                Some(_) => {
                    Err(Code::Conflict.because("this Idempotency-Key was used for a different request"))
                }
            }
        })
        .await
    }

    /// Room for `count` more running sandboxes.
    pub(crate) fn reserve(&self, count: u32) -> Result<Vec<OwnedSemaphorePermit>> {
        self.0.host.admit(count)?;
        let mut slots = self.0.slots.clone().try_acquire_many_owned(count).map_err(|_| {
            let limit = self.0.config.max_sandboxes;
            Code::OutOfCapacity
                .because(format!("at most {limit} sandboxes run at once; suspend or delete some"))
        })?;
        Ok(std::iter::from_fn(|| slots.split(1)).collect())
    }

    pub(crate) async fn bear(&self, birth: Birth, slots: Vec<OwnedSemaphorePermit>) -> Result<()> {
        let Birth { ids, origin, name, pool_key, settings, capture, snapshot_id, unclaimed_bytes, also } =
            birth;
        let holds = self.take_drives(&ids, &settings.drives, origin).await?;
        let networks: Vec<_> = ids.iter().map(|_| self.0.host.network(&settings)).collect::<Result<_>>()?;
        let model = SandboxRecord {
            id: String::new(),
            name,
            created_at: since_epoch().as_secs(),
            origin,
            expires_at_ms: None,
            settings,
            shape: capture.manifest.shape,
            pool_key,
            source_snapshot_id: snapshot_id.clone(),
            parent_snapshot_id: snapshot_id,
            unclaimed_bytes,
            machine: None,
            ending: None,
        };
        let mut records: Vec<_> = ids.into_iter().map(|id| SandboxRecord { id, ..model.clone() }).collect();
        let (machines, started) = self.start_all(&records, &networks, &capture).await;
        for (record, machine) in records.iter_mut().zip(&machines) {
            (record.machine, record.expires_at_ms) = (Some(machine.name()), expiry(record.settings.ttl_secs));
        }
        // A loss of power ends the machines anyway, so a row is synced only if it gives a snapshot up, or tells
        // the next daemon that a drive was being written.
        let must_last = origin == Origin::Resume || has_writer(&model.settings.drives);
        let durability = if must_last { Durability::Synced } else { Durability::Cached };
        let (rows, pinned) = (records.clone(), capture.clone());
        let write = move |records: &Records<'_>| {
            records.add_capture(&pinned)?;
            rows.iter().try_for_each(|row| records.put_sandbox(row, Some(&pinned.pin)))?;
            also.map_or(Ok(()), |also| also(records))
        };
        let recorded = async {
            self.0
                .host
                .store
                .transact(durability, started.map(|()| write)?)
                .await
                .internal("record the sandbox")
        };
        if let Err(error) = recorded.await {
            futures_util::future::join_all(
                machines.into_iter().map(|machine| machine.destroy(interrupted("discarded"))),
            )
            .await;
            return Err(error);
        }
        crash::point("start.committed");
        let running = machines.into_iter().zip(slots).map(|(machine, slot)| Running { machine, slot });
        for ((record, running), (network, drives)) in
            records.into_iter().zip(running).zip(networks.into_iter().zip(holds))
        {
            let id = record.id.clone();
            Owner::spawn(self, record, capture.pin.clone(), Some(running), network, drives);
            self.0.host.metrics.count_birth();
            self.announce(EventKind::SandboxStarted, Some(&id), model.source_snapshot_id.as_deref());
        }
        Ok(())
    }

    /// The machines that started, in order. After the first failure no further one is begun.
    async fn start_all(
        &self,
        records: &[SandboxRecord],
        networks: &[Arc<Network>],
        capture: &Capture,
    ) -> (Vec<Machine>, Result<()>) {
        let (failure, siblings) =
            (std::sync::OnceLock::new(), u32::try_from(records.len()).unwrap_or(u32::MAX));
        let start = async |index: usize| {
            let (record, metadata) = (&records[index], metadata(&records[index]));
            if failure.get().is_some() {
                return None;
            }
            let started = async {
                let machine = match self.claim(record, &metadata).await {
                    Some(machine) => machine,
                    None => {
                        Machine::start(&self.0.host, capture, record.settings.drive_ids(), siblings, metadata)
                            .await?
                    }
                };
                machine.outfitted(&record.settings, &networks[index]).await
            };
            started.await.map_err(|error| failure.set(error)).ok()
        };
        let starts: Vec<_> = (0..records.len()).map(&start).collect();
        let machines: Vec<_> = stream::iter(starts).buffered(host::parallelism()).collect().await;
        (machines.into_iter().flatten().collect(), failure.get().cloned().map_or(Ok(()), Err))
    }
}
