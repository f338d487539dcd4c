//! Idle connections to guests' servers. They do not keep a sandbox awake.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use axum::body::Body;
use hyper::client::conn::http1::SendRequest;
use tokio::time::Instant;

/// Below the five seconds after which Node.js and uvicorn close theirs.
const IDLE_LIMIT: Duration = Duration::from_secs(3);
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
const MAX_IDLE_PER_PORT: usize = 16;

/// A guest's session, and a port.
pub type Destination = (u64, u16);

/// The newest last. A destination is listed for as long as its sweeper runs.
type Idle = HashMap<Destination, Vec<(Instant, SendRequest<Body>)>>;

#[derive(Clone, Default)]
pub struct Pool(Arc<Mutex<Idle>>);

impl Pool {
    fn idle(&self) -> MutexGuard<'_, Idle> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn take(&self, destination: Destination) -> Option<SendRequest<Body>> {
        let mut idle = self.idle();
        let connections = idle.get_mut(&destination)?;
        std::iter::from_fn(|| connections.pop()).map(|(_, connection)| connection).find(SendRequest::is_ready)
    }

    /// Keeps `connection` once its present exchange is over, if both sides leave it open.
    pub fn give_back(&self, destination: Destination, mut connection: SendRequest<Body>) {
        let pool = self.clone();
        tokio::spawn(async move {
            if connection.ready().await.is_ok() && pool.keep(destination, connection) {
                pool.sweep(destination).await;
            }
        });
    }

    /// Returns whether the destination is new.
    fn keep(&self, destination: Destination, connection: SendRequest<Body>) -> bool {
        let mut idle = self.idle();
        let is_new = !idle.contains_key(&destination);
        let connections = idle.entry(destination).or_default();
        if connections.len() < MAX_IDLE_PER_PORT {
            connections.push((Instant::now(), connection));
        }
        is_new
    }

    async fn sweep(&self, destination: Destination) {
        loop {
            tokio::time::sleep(SWEEP_INTERVAL).await;
            let mut idle = self.idle();
            let connections = idle.entry(destination).or_default();
            connections.retain(|(since, _)| since.elapsed() < IDLE_LIMIT);
            if connections.is_empty() {
                idle.remove(&destination);
                return;
            }
        }
    }
}
