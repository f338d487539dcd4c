//! The control channel between the host and a guest's agent.
//!
//! ```text
//! call      a request, then data and messages both ways, with a window of its own    call.rs, message.rs
//! session   numbers every frame and keeps it until the peer acknowledges it          session.rs, ledger.rs
//! link      one byte stream, thrown away at any instant, even mid-frame              frame.rs, serial.rs
//! ```
//!
//! A capture breaks the link but not the session: the next link replays what was not acknowledged and the
//! receiver drops what it already has, so a call neither notices nor runs twice. A fork, a resume or a new
//! daemon starts a new session, which ends every call of the old one.

mod call;
mod frame;
mod ledger;
mod message;
pub mod network;
pub mod serial;
mod session;
mod stream;

pub use call::{Call, CallError, Channel, Part, Receiver, Sender};
pub use frame::{Hello, MAX_PAYLOAD};
pub use message::*;
pub use session::Session;
pub use stream::ByteStream;

/// Snapshots keep their agent, so the host must speak every version that was ever released. Appending a
/// variant to [`Request`] needs no new version: an older agent refuses that one call.
pub const VERSION: u32 = 1;

/// The vsock port on which the agent listens.
pub const VSOCK_PORT: u32 = 1024;

/// The kernel parameter that tells the agent to use serial ports in place of vsock.
pub const SERIAL_PARAMETER: &str = "SANDFORK_SERIAL";
