//! Wire types of the HTTP API, shared by the server, the core and the client.
//!
//! Requests refuse unknown fields, so a mistyped setting is never ignored. Replies always carry their
//! nullable keys, because sandkiln's clients index them directly.

mod code;
mod drives;
mod error;
mod exec;
mod file_calls;
mod files;
mod images;
mod mounts;
mod network;
mod pools;
mod sandbox;
mod snapshot;
mod socket;
mod status;
mod streams;

pub use code::*;
pub use drives::*;
pub use error::*;
pub use exec::*;
pub use file_calls::*;
pub use files::*;
pub use images::*;
pub use mounts::*;
pub use network::*;
pub use pools::*;
pub use sandbox::*;
pub use snapshot::*;
pub use socket::*;
pub use status::*;
pub use streams::*;

/// Tags or environment variables.
pub type Map = std::collections::BTreeMap<String, String>;
