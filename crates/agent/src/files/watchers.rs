//! Watches that stream their events to one call, and those that stay in the guest to be polled.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::{Arc, Mutex, PoisonError};

use sandfork_protocol::{Call, CallError, Failure, FailureKind, Reply, Sender, WatcherId};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::task::{AbortHandle, spawn_blocking, spawn_local};

use super::watcher::Watcher;

/// Half of the kernel's limit for one user.
const MAX_POLLED: usize = 64;

#[derive(Default)]
pub struct Watchers(RefCell<BTreeMap<WatcherId, (Rc<Watch>, AbortHandle)>>);

struct Watch {
    watcher: Arc<Mutex<Watcher>>,
    inotify: AsyncFd<OwnedFd>,
}

async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    spawn_blocking(work).await.expect("a panic ends the agent")
}

impl Watch {
    fn new(watcher: Watcher) -> Reply<Self> {
        let inotify = watcher.inotify.try_clone().and_then(|copy| crate::watch(copy, Interest::READABLE));
        let inotify = inotify.map_err(|error| Failure::os("start a watch", error))?;
        Ok(Self { watcher: Arc::new(Mutex::new(watcher)), inotify })
    }

    async fn with<T: Send + 'static>(&self, work: fn(&mut Watcher) -> T) -> T {
        let watcher = self.watcher.clone();
        off_thread(move || work(&mut watcher.lock().unwrap_or_else(PoisonError::into_inner))).await
    }

    /// Waits for events and takes them in. False once the watch has failed.
    async fn gather(&self) -> bool {
        let Ok(mut ready) = self.inotify.readable().await else { return false };
        ready.clear_ready();
        self.with(Watcher::gather).await
    }

    /// Sends batches up to and including an empty one or a failure.
    async fn send_waiting(&self, sender: &Sender) -> Result<(), CallError> {
        loop {
            let batch = self.with(Watcher::take).await;
            sender.send_message(&batch).await?;
            if !batch.is_ok_and(|events| !events.is_empty()) {
                return Ok(());
            }
        }
    }

    async fn stream(&self, sender: &Sender) -> Result<(), CallError> {
        sender.send_message(&Reply::Ok(())).await?;
        loop {
            let sound = self.gather().await;
            self.send_waiting(sender).await?;
            if !sound {
                return Ok(());
            }
        }
    }
}

fn unknown() -> Failure {
    FailureKind::NoSuchFile.because("no such watcher")
}

impl Watchers {
    pub(super) async fn watch(
        &self,
        Call { sender, .. }: Call,
        root: impl FnOnce() -> Reply<PathBuf> + Send + 'static,
        recursive: bool,
        with_details: bool,
        id: Option<WatcherId>,
    ) -> Result<(), CallError> {
        let opened = off_thread(move || Watcher::open(root()?, recursive, with_details)).await;
        match (opened.and_then(Watch::new), id) {
            (Ok(watch), None) => {
                tokio::select! { sent = watch.stream(&sender) => sent, gone = sender.gone() => Err(gone) }
            }
            (Ok(watch), Some(id)) => sender.send_message(&self.keep(id, watch)).await,
            (Err(failure), _) => sender.send_message(&Reply::<()>::Err(failure)).await,
        }
    }

    fn keep(&self, id: WatcherId, watch: Watch) -> Reply<()> {
        let (mut kept, watch) = (self.0.borrow_mut(), Rc::new(watch));
        (kept.len() < MAX_POLLED)
            .ok_or_else(|| FailureKind::Conflict.because(format!("{MAX_POLLED} watchers exist already")))?;
        // New directories must be watched as they appear, and not only at the next poll.
        let gathering = spawn_local({
            let watch = watch.clone();
            async move { while watch.gather().await {} }
        });
        kept.insert(id, (watch, gathering.abort_handle()));
        Ok(())
    }

    pub async fn poll(&self, Call { sender, .. }: Call, id: WatcherId) -> Result<(), CallError> {
        let Some(watch) = self.0.borrow().get(&id).map(|(watch, _)| watch.clone()) else {
            return sender.send_message(&Reply::<()>::Err(unknown())).await;
        };
        watch.with(Watcher::gather).await;
        watch.send_waiting(&sender).await
    }

    pub fn remove(&self, id: WatcherId) -> Reply<()> {
        self.0.borrow_mut().remove(&id).map(|(_, gathering)| gathering.abort()).ok_or_else(unknown)
    }
}
