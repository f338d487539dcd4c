//! Calls into a running guest. Whatever comes back is bounded, since root in the guest can replace the agent.

mod exec;
mod files;
mod home;
mod interpreter;
mod ports;
mod streams;

use std::sync::Arc;

pub(crate) use exec::rehearse;
pub use exec::{DEFAULT_EXEC_TIMEOUT_SECS, MAX_TIMEOUT_SECS, ProcessEvent, ProcessInput, ProcessOutput};
pub use files::{Body, Download};
pub use home::{Home, Watch};
pub(crate) use interpreter::preload as interpreter_preload;
pub use interpreter::{Cell, DEFAULT_CODE_TIMEOUT_SECS, Interpreter};
pub use ports::Connection;
use sandfork_api::Result;
use sandfork_protocol::Request;
pub use sandfork_protocol::{Details, FileEvent, FileEventKind, Gauges, ProcessInfo, Selector};
use sandfork_store::SandboxRecord;
pub use streams::{Keyboard, Log, LogEvent, to_the_end};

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

impl Guest {
    /// Takes a fifth of a second, over which it samples the processors.
    pub async fn measure(&self) -> Result<Gauges> {
        self.ask(Request::Measure).await
    }
}

impl Core {
    /// Does not wake the sandbox.
    pub fn summary(&self, key: &str) -> Result<sandfork_api::Sandbox> {
        Ok(self.0.registry.find(key)?.summary())
    }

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
