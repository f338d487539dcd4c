//! Calls into a running guest. Whatever comes back is bounded, since root in the guest can replace the agent.

mod exec;
mod files;
mod ports;
mod streams;

use std::sync::Arc;

pub(crate) use exec::rehearse;
pub use exec::{DEFAULT_EXEC_TIMEOUT_SECS, ProcessEvent, ProcessInput, ProcessOutput};
pub use files::{Body, Download};
pub use ports::Connection;
use sandfork_api::Result;
use sandfork_store::SandboxRecord;
pub use streams::{Keyboard, Log, LogEvent};

use crate::Core;
use crate::host::Host;
use crate::machine::Agent;
use crate::sandbox::Activity;

/// While any clone of it lives, its sandbox is not idle.
#[derive(Clone)]
pub struct Guest {
    agent: Arc<Agent>,
    record: Arc<SandboxRecord>,
    host: Arc<Host>,
    _activity: Arc<Activity>,
}

impl Core {
    /// Wakes the sandbox if it is suspended.
    pub async fn guest(&self, key: &str) -> Result<Guest> {
        let sandbox = self.0.registry.find(key)?;
        let (agent, activity) = sandbox.engage().await?;
        Ok(Guest {
            agent,
            record: sandbox.record(),
            host: self.0.host.clone(),
            _activity: Arc::new(activity),
        })
    }
}
