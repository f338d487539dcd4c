//! Machines that are started ahead of need. Each is handed out once, and never comes back.
//!
//! A create that matches a pool takes a *place* in it, whether or not a machine is ready, and keeps it until the
//! sandbox ends. `max_count` bounds the places and the ready machines together.

mod refill;

use std::collections::{HashSet, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use sandfork_api::{Code, CreatePool, CreateSandbox, Result};
use sandfork_engine::Shape;
use sandfork_store::{Durability, PoolRecord, SandboxRecord};
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::errors::Coded;
use crate::images::Image;
use crate::locks::{Kind, hold};
use crate::machine::Machine;
use crate::{Core, new_id, validate};

/// The id and key of the pool that `--warm-count` sets. It is not recorded.
const DEFAULT: &str = "default";
const DEFAULT_WAIT_SECS: u32 = 30;
const MAX_WAIT_SECS: u32 = 3600;
const MAX_ID_BYTES: usize = 256;

#[derive(Default)]
pub struct Pools {
    /// Oldest first.
    all: Mutex<Vec<Arc<Pool>>>,
    /// A place has come free, or a pool has come or gone.
    room: Notify,
    pub refills: TaskTracker,
}

struct Pool {
    record: PoolRecord,
    image: Arc<Image>,
    stock: Mutex<Stock>,
    /// Its stock has changed.
    changed: Notify,
    /// Creates that wait for a place hold this in the order of their arrival.
    queue: tokio::sync::Mutex<()>,
    closing: CancellationToken,
    /// Its ready machines are gone, and it will make no more.
    closed: CancellationToken,
}

#[derive(Default)]
struct Stock {
    ready: VecDeque<Machine>,
    /// The ids of the sandboxes that have a place.
    claimed: HashSet<String>,
    trouble: Option<String>,
}

impl Pool {
    fn free_places(&self, stock: &Stock) -> usize {
        self.record.max_count.map_or(usize::MAX, |max| (max as usize).saturating_sub(stock.claimed.len()))
    }

    fn summary(&self) -> sandfork_api::Pool {
        let (record, stock) = (self.record.clone(), hold(&self.stock));
        sandfork_api::Pool {
            id: record.id,
            image_id: record.image_id,
            vcpu_count: record.shape.vcpus,
            mem_size_mib: record.shape.memory_mib,
            disk_size_mib: record.shape.disk_mib,
            warm_count: record.warm_count,
            max_count: record.max_count,
            wait_secs: record.wait_secs,
            warm_ready: stock.ready.len() as u64,
            claimed: stock.claimed.len() as u64,
            last_error: stock.trouble.clone(),
        }
    }
}

impl Pools {
    fn find(&self, wanted: impl Fn(&PoolRecord) -> bool) -> Option<Arc<Pool>> {
        hold(&self.all).iter().find(|pool| wanted(&pool.record)).cloned()
    }

    /// The id of one of them, if there is any.
    pub fn of_image(&self, image_id: &str) -> Option<String> {
        self.find(|record| record.image_id.as_deref() == Some(image_id)).map(|pool| pool.record.id.clone())
    }

    /// The default pool gives way to a user's, or it would void that one's `max_count`.
    fn matching(&self, image: &Image, shape: Shape) -> Vec<Arc<Pool>> {
        let fits =
            |pool: &&Arc<Pool>| pool.record.image_id.as_deref() == image.id() && pool.record.shape == shape;
        let mut pools: Vec<_> = hold(&self.all).iter().filter(fits).cloned().collect();
        if pools.len() > 1 {
            pools.retain(|pool| pool.record.key != DEFAULT);
        }
        pools
    }

    /// Frees the place of the sandbox `id`, if it has one.
    pub fn release(&self, id: &str) {
        if let Some(pool) = hold(&self.all).iter().find(|pool| hold(&pool.stock).claimed.remove(id)) {
            pool.changed.notify_one();
            self.room.notify_waiters();
        }
    }
}

/// The key of the pool in which the sandbox `id` now has a place. One with a ready machine is preferred.
fn try_place(pools: &[Arc<Pool>], id: &str) -> Option<String> {
    [true, false].into_iter().find_map(|needs_ready| {
        pools.iter().find_map(|pool| {
            let mut stock = hold(&pool.stock);
            let fits = pool.free_places(&stock) > 0 && !(needs_ready && stock.ready.is_empty());
            (fits && stock.claimed.insert(id.into())).then(|| pool.record.key.clone())
        })
    })
}

impl Core {
    /// Gives the sandbox `id` a place in a pool that matches, if any does, and returns that pool's key.
    pub(crate) async fn take_place(&self, id: &str, image: &Image, shape: Shape) -> Result<Option<String>> {
        let pools = &self.0.pools;
        let Some(first) = pools.matching(image, shape).into_iter().next() else { return Ok(None) };
        let patience = Duration::from_secs(first.record.wait_secs.into());
        let queueing = async {
            let _turn = first.queue.lock().await;
            loop {
                let (room, matching) = (pools.room.notified(), pools.matching(image, shape));
                match try_place(&matching, id) {
                    None if !matching.is_empty() => room.await,
                    key => return key,
                }
            }
        };
        match self.0.closing.run_until_cancelled(tokio::time::timeout(patience, queueing)).await {
            Some(Ok(key)) => Ok(key),
            _ => self.refuse_if_closing().and(Err(Code::OutOfCapacity.because(format!(
                "pool {} stayed at its max_count for {} s; stop some of its sandboxes",
                first.record.id, first.record.wait_secs
            )))),
        }
    }

    /// A ready machine from the pool in which `record` has a place, given `metadata` and the time. Its entropy has
    /// been its own since it started.
    pub(crate) async fn claim(&self, record: &SandboxRecord, metadata: &str) -> Option<Machine> {
        let (key, metrics) = (record.pool_key.as_ref()?, &self.0.host.metrics);
        let pool = self.0.pools.find(|pool| pool.key == *key)?;
        let take = || {
            let machine = hold(&pool.stock).ready.pop_front();
            pool.changed.notify_one();
            machine
        };
        while let Some(machine) = take() {
            let renewed = machine.renewed(None, metadata.into()).await;
            metrics.count_claim(if renewed.is_ok() { "warm" } else { "warm_failed" });
            if let Ok(machine) = renewed {
                return Some(machine);
            }
        }
        metrics.count_claim("cold_slot");
        None
    }

    /// After the sandboxes have been recovered.
    pub(crate) async fn open_pools(&self, default_shape: Shape) -> anyhow::Result<()> {
        let mut records = self.0.host.store.read(|records| records.pools()).await?;
        let warm_count = self.0.config.warm_count;
        if warm_count > 0 && records.iter().all(|record| record.id != DEFAULT) {
            let (id, key) = (DEFAULT.into(), DEFAULT.into());
            records.insert(
                0,
                PoolRecord {
                    id,
                    key,
                    image_id: None,
                    shape: default_shape,
                    warm_count,
                    max_count: None,
                    wait_secs: DEFAULT_WAIT_SECS,
                },
            );
        }
        for record in records {
            let image = self.0.images.find(record.image_id.as_deref())?;
            self.open_pool(record, image);
        }
        Ok(())
    }

    fn open_pool(&self, record: PoolRecord, image: Arc<Image>) -> Arc<Pool> {
        let live = self.0.registry.all().into_iter();
        let claimed = live.filter(|sandbox| sandbox.record().pool_key.as_ref() == Some(&record.key));
        let stock =
            Stock { claimed: claimed.map(|sandbox| sandbox.id.clone()).collect(), ..Stock::default() };
        let pool = Arc::new(Pool {
            record,
            image,
            stock: Mutex::new(stock),
            changed: Notify::new(),
            queue: Default::default(),
            closing: self.0.closing.child_token(),
            closed: CancellationToken::new(),
        });
        hold(&self.0.pools.all).push(pool.clone());
        // One that ended just now could not find its place to free it.
        hold(&pool.stock).claimed.retain(|id| self.0.registry.find(id).is_ok());
        self.0.pools.room.notify_waiters();
        self.0.pools.refills.spawn(self.clone().keep_warm(pool.clone()));
        pool
    }

    /// Oldest first.
    pub fn pools(&self) -> Vec<sandfork_api::Pool> {
        hold(&self.0.pools.all).iter().map(|pool| pool.summary()).collect()
    }

    /// It fills in the background.
    pub async fn add_pool(&self, request: CreatePool) -> Result<sandfork_api::Pool> {
        let CreatePool {
            id,
            warm_count,
            image_id,
            vcpu_count,
            mem_size_mib,
            disk_size_mib,
            max_count,
            wait_secs,
        } = request;
        validate::within("the length of id", id.len(), 1..=MAX_ID_BYTES)?;
        validate::within("warm_count", warm_count, 0..=self.0.config.max_sandboxes)?;
        validate::within("max_count", max_count.unwrap_or(1), 1..=u32::MAX)?;
        let wait_secs =
            validate::within("wait_secs", wait_secs.unwrap_or(DEFAULT_WAIT_SECS), 1..=MAX_WAIT_SECS)?;
        let image = self.0.images.find(image_id.as_deref())?;
        let sizes = CreateSandbox { vcpu_count, mem_size_mib, disk_size_mib, ..CreateSandbox::default() };
        let shape = image.shape(&self.0.config, &sizes)?;
        let record = PoolRecord { id, key: new_id(), image_id, shape, warm_count, max_count, wait_secs };
        self.detached(async move |core| {
            let _turn = core.0.locks.lock(Kind::Pool, &record.id).await;
            if core.0.pools.find(|other| other.id == record.id).is_some() {
                return Err(Code::NameTaken.because(format!("there already is a pool {}", record.id)));
            }
            let row = record.clone();
            let recorded =
                core.0.host.store.transact(Durability::Synced, move |records| records.add_pool(&row));
            recorded.await.internal("record the pool")?;
            Ok(core.open_pool(record, image).summary())
        })
        .await
    }

    /// Its ready machines are destroyed. Its claimed sandboxes live on.
    pub async fn delete_pool(&self, id: &str) -> Result<()> {
        let id = id.to_owned();
        self.detached(async move |core| {
            let (_turn, pools) = (core.0.locks.lock(Kind::Pool, &id).await, &core.0.pools);
            let pool = pools.find(|record| record.id == id);
            let pool =
                pool.ok_or_else(|| Code::PoolNotFound.because(format!("pool not found: {id:.300}")))?;
            let deleted =
                core.0.host.store.transact(Durability::Synced, move |records| records.delete_pool(&id));
            deleted.await.internal("delete the pool")?;
            hold(&pools.all).retain(|other| !Arc::ptr_eq(other, &pool));
            pools.room.notify_waiters();
            pool.closing.cancel();
            let closed = pool.closed.clone();
            drop(pool);
            closed.cancelled().await;
            Ok(())
        })
        .await
    }
}
