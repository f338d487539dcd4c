//! TCP connections to and from the guest's loopback address. They ride the control channel, so they need no
//! network, and live through a checkpoint.

use std::sync::Arc;

use sandfork_api::{Code, Error, Result};
use sandfork_protocol::{ByteStream, Call, Request};

use super::Guest;
use crate::machine::{Agent, CALL_PATIENCE};
use crate::validate;

/// It does not keep its sandbox awake, so an unused one can be kept: hold a [`Guest`] while it is in use.
pub type Connection = ByteStream;

/// A port on which the guest listens until this is dropped, or the sandbox stops running.
pub struct Listener {
    agent: Arc<Agent>,
    port: u16,
    call: Call,
}

impl Guest {
    /// To `127.0.0.1`, or else `::1`.
    pub async fn connect(&self, port: u16) -> Result<Connection> {
        let port = validate::within("port", port, 1..=u16::MAX)?;
        match self.agent.open(&Request::Connect { port }, CALL_PATIENCE).await {
            Ok(((), call)) => Ok(call.into()),
            Err(Error { code: Code::GuestError, message }) => Err(Code::NotListening
                .because(format!("nothing is listening on port {port} in the sandbox ({message})"))),
            Err(error) => Err(error),
        }
    }

    pub async fn listen(&self, port: u16) -> Result<Listener> {
        let port = validate::within("guest_port", port, 1..=u16::MAX)?;
        let ((), call) = self.agent.open(&Request::Listen { port }, CALL_PATIENCE).await?;
        Ok(Listener { agent: self.agent.clone(), port, call })
    }

    /// The same for as long as connections made through this guest live.
    pub fn session(&self) -> u64 {
        self.agent.session_id()
    }

    pub fn sandbox_id(&self) -> &str {
        &self.record.id
    }
}

impl Listener {
    /// Connections wait in the guest until they are accepted. Each call is a round trip; several may overlap.
    pub async fn accept(&self) -> Result<Connection> {
        let mut call = self.agent.begin(&Request::Accept { port: self.port }).await?;
        call.sender.flush();
        self.agent.reply(&mut call.receiver, None).await.map(|()| call.into())
    }

    /// Waits until the guest listens no more, and says why.
    pub async fn closed(&self) -> Error {
        self.agent.lost(self.call.sender.gone().await)
    }
}
