//! Named instants at which `SANDFORK_CRASH_AT` makes the daemon kill itself, to test what a crash leaves.

use std::sync::OnceLock;

use rustix::process::{Signal, getpid, kill_process};

static ARMED: OnceLock<Option<String>> = OnceLock::new();

tokio::task_local! {
    static EXEMPT: ();
}

pub fn arm() {
    ARMED.get_or_init(|| std::env::var("SANDFORK_CRASH_AT").ok());
}

/// For work in the background, whose timing no test controls.
pub async fn exempt<T>(work: impl Future<Output = T>) -> T {
    EXEMPT.scope((), work).await
}

pub fn point(name: &str) {
    tracing::debug!("{name}");
    if ARMED.get().is_some_and(|armed| armed.as_deref() == Some(name)) && EXEMPT.try_get().is_err() {
        let _ = kill_process(getpid(), Signal::KILL);
    }
}
