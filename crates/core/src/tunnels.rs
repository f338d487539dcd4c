//! Ports on which guests listen for the host.
//!
//! A tunnel is open, then perhaps attached, once. It ends when it is closed, when whoever attached it lets go,
//! or with its sandbox's session. One task for each waits for that, and cleans up.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use sandfork_api::{Code, Error, Result};
use tokio_util::sync::CancellationToken;

use crate::locks::hold;
use crate::{Connection, Core, Guest, new_id};

const MAX_PER_SANDBOX: usize = 64;

#[derive(Default)]
pub(crate) struct Tunnels(Mutex<HashMap<String, Entry>>);

struct Entry {
    sandbox_id: String,
    port: u16,
    attached: bool,
    closing: CancellationToken,
    /// Cancelled once the guest has been told to free the port.
    closed: CancellationToken,
}

/// An attached tunnel, which keeps its sandbox awake. Dropping it closes it.
pub struct Tunnel {
    guest: Guest,
    port: u16,
    closing: CancellationToken,
}

impl Core {
    /// Returns the tunnel's id once the guest listens.
    pub async fn open_tunnel(&self, key: &str, port: u16) -> Result<String> {
        let guest = self.guest(key).await?;
        let listener = guest.listen(port).await?;
        let (id, sandbox_id) = (new_id(), guest.sandbox_id().to_owned());
        let (closing, closed) = (CancellationToken::new(), CancellationToken::new());
        let mut entries = hold(&self.0.tunnels.0);
        if entries.values().filter(|entry| entry.sandbox_id == sandbox_id).count() >= MAX_PER_SANDBOX {
            return Err(Code::Conflict.because(format!("{MAX_PER_SANDBOX} tunnels are open already")));
        }
        let entry =
            Entry { sandbox_id, port, attached: false, closing: closing.clone(), closed: closed.clone() };
        entries.insert(id.clone(), entry);
        let (core, tunnel_id) = (self.clone(), id.clone());
        tokio::spawn(async move {
            closing.run_until_cancelled(listener.closed()).await;
            closing.cancel();
            drop(listener);
            hold(&core.0.tunnels.0).remove(&tunnel_id);
            closed.cancel();
        });
        Ok(id)
    }

    pub async fn attach_tunnel(&self, key: &str, id: &str) -> Result<Tunnel> {
        let guest = self.guest(key).await?;
        let mut entries = hold(&self.0.tunnels.0);
        let entry = entries.get_mut(id).filter(|entry| entry.sandbox_id == guest.sandbox_id());
        let entry = entry.ok_or_else(|| Code::Conflict.because(format!("no tunnel {id} is open")))?;
        if std::mem::replace(&mut entry.attached, true) {
            return Err(Code::Conflict.because(format!("tunnel {id} is attached already")));
        }
        Ok(Tunnel { guest, port: entry.port, closing: entry.closing.clone() })
    }

    /// An unknown tunnel counts as closed.
    pub async fn close_tunnel(&self, key: &str, id: &str) -> Result<()> {
        let sandbox = self.0.registry.find(key)?;
        let closed =
            hold(&self.0.tunnels.0).get(id).filter(|entry| entry.sandbox_id == sandbox.id).map(|entry| {
                entry.closing.cancel();
                entry.closed.clone()
            });
        if let Some(closed) = closed {
            closed.cancelled().await;
        }
        Ok(())
    }
}

impl Tunnel {
    /// Each call is a round trip to the guest; several may overlap.
    pub async fn accept(&self) -> Result<Connection> {
        let accept = async {
            loop {
                match self.guest.accept(self.port).await {
                    // Such as the guest's limit on open files, which passes.
                    Err(Error { code: Code::GuestError, .. }) => {
                        tokio::time::sleep(Duration::from_millis(100)).await;
                    }
                    accepted => return accepted,
                }
            }
        };
        tokio::select! { biased; why = self.closed() => Err(why), accepted = accept => accepted }
    }

    /// Waits until the tunnel is over, and says why.
    pub async fn closed(&self) -> Error {
        self.closing.cancelled().await;
        self.guest.why_ended().unwrap_or_else(|| Code::Interrupted.because("the tunnel was closed"))
    }
}

impl Drop for Tunnel {
    fn drop(&mut self) {
        self.closing.cancel();
    }
}
