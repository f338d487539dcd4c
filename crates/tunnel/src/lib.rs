//! Many TCP connections over one WebSocket. The daemon and `sandfork tunnel` each run a [`Relay`], and move
//! its messages to and from their socket.

mod frame;
mod link;
mod relay;

pub use relay::{Outbox, Relay};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Dialect {
    /// Open, data and close. Nothing slows a sender, so a connection that falls far behind is closed.
    Sandkiln,
    /// Adds a window for each connection, and half-close.
    Sandfork,
}
