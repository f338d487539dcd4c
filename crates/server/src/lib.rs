//! The HTTP API. It parses, authorises and translates; every decision about sandboxes is the core's.
//!
//! A connection's caller is identified once ([`access`]). Each request then gets an id, is checked against
//! the access rules, and goes to a handler in [`routes`], or to one of the other faces: [`e2b`] and [`mcp`].

mod access;
mod code;
mod connection;
mod e2b;
mod listener;
mod mcp;
mod preview;
mod range;
mod reply;
mod request;
mod routes;
mod socket;
mod unread_body;

pub use listener::Server;
pub use mcp::{Backend as McpBackend, serve as serve_mcp};
pub use preview::PreviewDomain;
