//! The operator's retention, and dropping caches that have gone unused.

use std::time::Duration;

use sandfork_api::SnapshotFilter;
use sandfork_store::{Shelf, SnapshotRecord};

use crate::{Core, since_epoch};

const INTERVAL_SECS: u64 = 60;

/// Somebody will ask for a stopped sandbox by its name, and a live fork's snapshot goes by itself.
fn is_expendable(snapshot: &SnapshotRecord) -> bool {
    !snapshot.transient && (snapshot.name.is_none() || snapshot.shelf() == Shelf::History)
}

impl Core {
    pub(crate) async fn keep_house(self) {
        let mut chores = tokio::time::interval(Duration::from_secs(INTERVAL_SECS));
        let retention = Duration::from_secs(
            self.0.config.retain_secs.map_or(INTERVAL_SECS, |age| (age / 4).clamp(1, INTERVAL_SECS)),
        );
        loop {
            let done = tokio::select! {
                () = self.0.closing.cancelled() => return,
                _ = chores.tick() => {
                    self.0.host.store.forget_unused_views().await;
                    self.prune(false).await.and(self.apply_retention().await)
                }
                () = self.0.snapshot_added.notified() => self.apply_retention().await,
                () = tokio::time::sleep(retention) => self.apply_retention().await,
            };
            if let Err(error) = done {
                tracing::warn!("housekeeping failed: {error:#}");
            }
        }
    }

    /// Deletes the oldest first. The newest is never deleted for its size: its id has just been handed out.
    async fn apply_retention(&self) -> anyhow::Result<()> {
        let (max_age, max_bytes) = (self.0.config.retain_secs, self.0.config.retain_bytes);
        if max_age.is_none() && max_bytes.is_none() {
            return Ok(());
        }
        let snapshots =
            self.0.host.store.read(|records| records.snapshots(&SnapshotFilter::default())).await?;
        let mut total: u64 = snapshots.iter().map(|snapshot| snapshot.size_bytes).sum();
        for (index, snapshot) in snapshots.iter().enumerate() {
            let too_old =
                max_age.is_some_and(|age| snapshot.created_at.saturating_add(age) < since_epoch().as_secs());
            let too_much = max_bytes.is_some_and(|bytes| total > bytes) && index + 1 < snapshots.len();
            if (too_old || too_much)
                && is_expendable(snapshot)
                && self.delete_if(&snapshot.id, is_expendable).await.is_ok()
            {
                total -= snapshot.size_bytes;
            }
        }
        Ok(())
    }
}
