//! A typed client of the HTTP API, over TCP or a Unix socket.
//!
//! Wherever a method takes a `key`, it is a sandbox's id or name.

mod drives;
mod error;
mod files;
mod images;
mod network;
mod process;
mod sandboxes;
mod snapshots;
mod streams;
mod transport;
mod tunnel;

pub use error::{Error, Result};
pub use process::{ProcessEvent, ProcessInput, ProcessOutput};
pub use streams::Terminal;
pub use transport::{Client, Download};
pub use tunnel::Tunnel;
