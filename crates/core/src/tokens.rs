//! Tokens that open one sandbox and nothing else. Each is a MAC of its id, so none is recorded, a fork's differ
//! from its parent's, and they outlive the daemon.

use crate::Core;

#[derive(Clone, Copy)]
pub enum Scope {
    /// Its commands and files.
    Everything,
    /// The servers that it runs.
    Ports,
}

impl Core {
    pub fn token(&self, sandbox_id: &str, scope: Scope) -> String {
        // No preview is granted for port 0, or with an expiry in 1970.
        self.0.grant_key.sign(sandbox_id, 0, scope as u64)
    }
}
