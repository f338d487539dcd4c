//! What a connection says in TLS and HTTP: the names that it asks for, and the placeholders of secrets.

mod authority;
mod http;
mod mask;
mod opening;
mod secrets;

pub use authority::{Authority, encode_certificate};
pub use http::{intercept, relay as relay_http};
pub use opening::{Opening, read as opening};
pub use secrets::Secrets;
