//! TCP connections to and from the guest's loopback address. They ride the control channel, so they need no
//! network, and live through a checkpoint.

use sandfork_api::{Code, Error, Result};
use sandfork_protocol::{ByteStream, Call, Request};

use super::Guest;
use crate::machine::CALL_PATIENCE;
use crate::validate;

/// It does not keep its sandbox awake, so an unused one can be kept: hold a [`Guest`] while it is in use.
pub type Connection = ByteStream;

/// A port on which the guest listens until this is dropped, or the sandbox stops running.
pub(crate) struct Listener {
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

    pub(crate) async fn listen(&self, port: u16) -> Result<Listener> {
        let port = validate::within("guest_port", port, 1..=u16::MAX)?;
        let ((), call) = self.agent.open(&Request::Listen { port }, CALL_PATIENCE).await?;
        Ok(Listener { call })
    }

    /// A connection to a port that a [`Listener`] holds. They wait in the guest until they are accepted.
    pub(crate) async fn accept(&self, port: u16) -> Result<Connection> {
        let mut call = self.agent.begin(&Request::Accept { port }).await?;
        call.sender.flush();
        self.agent.reply(&mut call.receiver, None).await.map(|()| call.into())
    }

    /// Why every connection is broken, if that is so.
    pub fn why_ended(&self) -> Option<Error> {
        self.agent.why_ended().cloned()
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
    /// Waits until the guest listens no more.
    pub async fn closed(&self) {
        self.call.sender.gone().await;
    }
}
