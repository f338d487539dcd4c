//! Machines of the default shape, started ahead of need. No user code has ever run in one.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use sandfork_api::Result;
use sandfork_engine::Shape;
use tokio::sync::Notify;

use crate::guest::rehearse;
use crate::locks::hold;
use crate::machine::{Machine, interrupted};
use crate::{Core, crash};

/// A refill takes a core for a while, so it waits for callers to pause this long, but not for ever.
const QUIET: Duration = Duration::from_millis(15);
const MAX_DELAY: Duration = Duration::from_millis(500);
const MAX_BACKOFF: Duration = Duration::from_mins(1);

pub struct Pool {
    shape: Shape,
    pub size: u32,
    ready: Mutex<VecDeque<Machine>>,
    claimed: Notify,
    pub trouble: Mutex<Option<String>>,
}

impl Pool {
    pub fn new(shape: Shape, size: u32) -> Self {
        Self { shape, size, ready: Mutex::default(), claimed: Notify::new(), trouble: Mutex::default() }
    }

    pub fn ready(&self) -> usize {
        hold(&self.ready).len()
    }

    fn take(&self) -> Option<Machine> {
        self.claimed.notify_one();
        hold(&self.ready).pop_front()
    }
}

impl Core {
    /// A ready machine that has been given `metadata` and the time, if there is one of this shape. Its
    /// entropy has been its own since it started.
    pub(crate) async fn claim(&self, shape: Shape, metadata: &str) -> Option<Machine> {
        let (pool, metrics) = (&self.0.pool, &self.0.host.metrics);
        if shape != pool.shape || pool.size == 0 {
            return None;
        }
        while let Some(machine) = pool.take() {
            let renewed = machine.renewed(None, metadata.into()).await;
            metrics.count_claim(if renewed.is_ok() { "warm" } else { "warm_failed" });
            if let Ok(machine) = renewed {
                return Some(machine);
            }
        }
        metrics.count_claim("cold_slot");
        None
    }

    pub(crate) async fn keep_pool_warm(self) {
        let (pool, mut backoff) = (&self.0.pool, Duration::ZERO);
        loop {
            let due = async {
                tokio::time::sleep(backoff).await;
                while pool.ready() >= pool.size as usize {
                    pool.claimed.notified().await;
                }
                self.wait_for_quiet().await;
            };
            if self.0.closing.run_until_cancelled(due).await.is_none() {
                break;
            }
            let warmed = crash::exempt(self.warm_machine()).await;
            *hold(&pool.trouble) =
                warmed.as_ref().err().map(|error| format!("the pool cannot be filled: {error}"));
            backoff = warmed.as_ref().map_or((backoff * 2).clamp(MAX_DELAY, MAX_BACKOFF), |_| Duration::ZERO);
            hold(&pool.ready).extend(warmed);
        }
        while let Some(machine) = pool.take() {
            machine.destroy(interrupted("discarded")).await;
        }
    }

    async fn wait_for_quiet(&self) {
        let began = Instant::now();
        loop {
            tokio::time::sleep(QUIET).await;
            // This task and the housekeeper are always counted.
            let busy = self.0.operations.len() > 2
                || self.0.registry.all().iter().any(|sandbox| sandbox.idle_for() < QUIET);
            if !busy || began.elapsed() > MAX_DELAY {
                return;
            }
        }
    }

    async fn warm_machine(&self) -> Result<Machine> {
        let template = self.0.templates.get(self.0.pool.shape).await?;
        self.0.host.admit(1)?;
        let machine = Machine::start(&self.0.host, &template, 1, "{}".into()).await?;
        rehearse(machine.agent.clone(), "true").await;
        Ok(machine)
    }
}
