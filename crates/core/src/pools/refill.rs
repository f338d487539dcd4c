//! One task for each pool starts its machines, one at a time.

use std::sync::Arc;
use std::time::{Duration, Instant};

use sandfork_api::Result;

use super::{Pool, Stock};
use crate::guest::rehearse;
use crate::locks::hold;
use crate::machine::{Machine, interrupted};
use crate::{Core, crash};

/// A refill takes a core for a while, so it waits for callers to pause this long, but not for ever.
const QUIET: Duration = Duration::from_millis(15);
const MAX_DELAY: Duration = Duration::from_millis(500);
/// A failed boot may have taken a core for seconds.
const MIN_BACKOFF: Duration = Duration::from_secs(2);
const MAX_BACKOFF: Duration = Duration::from_mins(5);

impl Pool {
    fn wants_more(&self, stock: &Stock) -> bool {
        stock.ready.len() < self.free_places(stock).min(self.record.warm_count as usize)
    }

    /// Gives `machine` back if creates took the last places while it started.
    fn shelve(&self, machine: Machine) -> Option<Machine> {
        let mut stock = hold(&self.stock);
        stock.trouble = None;
        if !self.wants_more(&stock) {
            return Some(machine);
        }
        stock.ready.push_back(machine);
        None
    }
}

impl Core {
    pub(super) async fn keep_warm(self, pool: Arc<Pool>) {
        let (_closed, mut backoff) = (pool.closed.clone().drop_guard(), Duration::ZERO);
        loop {
            let due = async {
                tokio::time::sleep(backoff).await;
                while !pool.wants_more(&hold(&pool.stock)) {
                    pool.changed.notified().await;
                }
                self.wait_for_quiet().await;
            };
            if pool.closing.run_until_cancelled(due).await.is_none() {
                break;
            }
            match crash::exempt(self.warm_machine(&pool)).await {
                Ok(machine) => {
                    backoff = Duration::ZERO;
                    if let Some(surplus) = pool.shelve(machine) {
                        surplus.destroy(interrupted("discarded")).await;
                    }
                }
                Err(error) => {
                    backoff = (backoff * 2).clamp(MIN_BACKOFF, MAX_BACKOFF);
                    tracing::warn!(
                        pool = pool.record.id,
                        "cannot refill; trying again in {backoff:?}: {error}"
                    );
                    hold(&pool.stock).trouble = Some(error.message);
                }
            }
        }
        let ready = std::mem::take(&mut hold(&pool.stock).ready);
        futures_util::future::join_all(
            ready.into_iter().map(|machine| machine.destroy(interrupted("discarded"))),
        )
        .await;
        // Whoever waits for the end may go on to delete the image.
        drop(pool);
    }

    async fn wait_for_quiet(&self) {
        let began = Instant::now();
        loop {
            tokio::time::sleep(QUIET).await;
            // The housekeeper is always counted.
            let busy = self.0.operations.len() > 1
                || self.0.registry.all().iter().any(|sandbox| sandbox.idle_for() < QUIET);
            if !busy || began.elapsed() > MAX_DELAY {
                return;
            }
        }
    }

    async fn warm_machine(&self, pool: &Pool) -> Result<Machine> {
        let template = self.template(&pool.image, pool.record.shape).await?;
        self.0.host.admit(1)?;
        let machine = Machine::start(&self.0.host, &template, Vec::new(), 1, "{}".into()).await?;
        // It costs about as much again as the start, which callers who are waiting for a core need more.
        if self.0.host.starts.is_empty() {
            rehearse(machine.agent.clone(), "true").await;
            // The same for a first capture.
            let _ = machine.freeze(false).await;
            machine.carry_on().await;
        }
        Ok(machine)
    }
}
