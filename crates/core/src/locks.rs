//! One at a time for each name, snapshot, image, pool and idempotency key.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use tokio::sync::OwnedMutexGuard;

/// Every critical section here leaves its data whole, so a panic elsewhere need not spread.
pub fn hold<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Take them in this order.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Kind {
    /// Several operations on one sandbox that a face makes one of.
    Sequence,
    IdempotencyKey,
    Image,
    Pool,
    /// Of one sandbox.
    Mounts,
    Name,
    Snapshot,
}

type Lock = tokio::sync::Mutex<()>;

#[derive(Default)]
pub struct Locks(Mutex<HashMap<(Kind, String), Weak<Lock>>>);

impl Locks {
    pub async fn lock(&self, kind: Kind, key: &str) -> OwnedMutexGuard<()> {
        let lock = {
            let mut locks = hold(&self.0);
            locks.retain(|_, lock| lock.strong_count() > 0);
            let slot = locks.entry((kind, key.into())).or_default();
            let lock = slot.upgrade().unwrap_or_default();
            *slot = Arc::downgrade(&lock);
            lock
        };
        lock.lock_owned().await
    }
}
