//! Booting a sandbox afresh from its own disk.

use sandfork_api::{ForkSnapshot, Result};

use crate::locks::Kind;
use crate::{Core, Shelf};

impl Core {
    /// While this is held, no other caller of it acts on that sandbox.
    pub async fn take_turn(&self, id: &str) -> impl Send + use<> {
        self.0.locks.lock(Kind::Sequence, id).await
    }

    /// Suspends it with all that it has written on its disk, so that a reboot loses no file.
    pub async fn suspend_synced(&self, key: &str) -> Result<()> {
        self.0.registry.find(key)?.suspend(true).await
    }

    /// It keeps its id, and loses its memory and unsynced writes. On failure it is as it was.
    pub async fn reboot(&self, key: &str) -> Result<()> {
        let id = self.0.registry.find(key)?.id.clone();
        self.detached(async move |core| {
            let before = core.snapshot(&id, false).await?;
            let double = core.fork_snapshot(&before, ForkSnapshot::default(), false, None).await;
            let _ = core.delete_snapshot(Shelf::Held, &before).await;
            let double = double?.id;
            let booted = core.snapshot(&double, true).await;
            let _ = core.destroy(&double).await;
            let booted = booted?;
            let done = core.rollback(&id, &booted).await;
            let _ = core.delete_snapshot(Shelf::Held, &booted).await;
            done
        })
        .await
    }
}
