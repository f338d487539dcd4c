//! The HTTP API. It parses, authorises and translates; every decision about sandboxes is the core's.
//!
//! A connection's caller is identified once ([`access`]). Each request then gets an id, is checked against
//! the access rules, and goes to a handler in [`routes`].

mod access;
mod connection;
mod listener;
mod preview;
mod range;
mod reply;
mod request;
mod routes;
mod socket;
mod unread_body;

pub use listener::Server;
pub use preview::PreviewDomain;
