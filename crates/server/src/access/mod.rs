//! Who may call.
//!
//! With a token, whoever presents it. Without one the listener is local, and two things stand in for it: the
//! kernel says which user opened the connection, and the headers say whether a web page is speaking through
//! that user's browser.

mod origin;
mod peer;
mod users;

use std::io;

use axum::http::{HeaderMap, Uri, header};
use sandfork_api::{Code, Result};
use subtle::ConstantTimeEq;

pub use peer::tcp_peer_uid;
use users::TrustedUsers;

use crate::preview::is_path_form;

pub enum Access {
    Token(String),
    Local(TrustedUsers),
}

impl Access {
    pub fn new(token: Option<String>) -> io::Result<Self> {
        match token {
            None => Ok(Self::Local(TrustedUsers::of_this_process())),
            Some(token) if !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic()) => {
                Ok(Self::Token(token))
            }
            Some(_) => Err(io::Error::other("the token must be one or more visible ASCII characters")),
        }
    }

    pub fn has_token(&self) -> bool {
        matches!(self, Self::Token(_))
    }

    /// Judges a connection's owner. The verdict goes to [`Access::check`] with each of its requests.
    pub async fn admit(&self, peer_uid: impl FnOnce() -> io::Result<u32>) -> Result<()> {
        let Self::Local(users) = self else { return Ok(()) };
        let uid = peer_uid().map_err(|error| {
            Code::Forbidden.because(format!(
                "cannot tell which user is calling ({error}); start the daemon with --token instead"
            ))
        })?;
        users.admit(uid).await
    }

    pub fn check(&self, caller: &Result<()>, uri: &Uri, headers: &HeaderMap) -> Result<()> {
        let open_to_all = matches!(uri.path(), "/healthz" | "/metrics");
        match self {
            Self::Token(_) if open_to_all || self.is_bearer(headers) || self.is_in_query(uri, headers) => {
                Ok(())
            }
            Self::Token(_) => {
                Err(Code::Unauthorized
                    .because("missing or wrong token: send `Authorization: Bearer <token>`"))
            }
            Self::Local(_) => {
                origin::check(headers)?;
                if !open_to_all && !is_path_form(uri.path()) {
                    origin::refuse_address_bar(headers)?;
                }
                if open_to_all { Ok(()) } else { caller.clone() }
            }
        }
    }

    pub fn is_token(&self, given: &[u8]) -> bool {
        matches!(self, Self::Token(token) if bool::from(given.ct_eq(token.as_bytes())))
    }

    pub fn is_bearer(&self, headers: &HeaderMap) -> bool {
        let given =
            headers.get(header::AUTHORIZATION).and_then(|value| value.as_bytes().strip_prefix(b"Bearer "));
        given.is_some_and(|given| self.is_token(given))
    }

    /// Browsers cannot put headers on a WebSocket or a link.
    fn is_in_query(&self, uri: &Uri, headers: &HeaderMap) -> bool {
        (headers.contains_key(header::SEC_WEBSOCKET_KEY) || is_path_form(uri.path()))
            && form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes())
                .any(|(key, value)| key == "token" && self.is_token(value.as_bytes()))
    }
}
