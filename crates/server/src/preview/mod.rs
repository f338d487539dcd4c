//! HTTP requests to servers in sandboxes. What such a server sends is hostile.
//!
//! A preview has two addresses. Its own origin is for browsers: it needs a grant, and is closed to the pages of
//! every other origin. The path form is on the API's origin, under the API's access rules, and is for programs:
//! a browser that navigates there is sent to the own origin, so a guest's page never runs beside the API.

mod cookies;
mod domain;
mod own_origin;
mod path_form;
mod pool;
mod proxy;
mod target;

use axum::http::{HeaderMap, header};
pub use domain::PreviewDomain;
pub use path_form::is_path_form;
use sandfork_api::{GrantPreview, PreviewUrl, Result};
use sandfork_core::Core;

/// The query parameter and the cookie that carry a grant.
const GRANT: &str = "sandfork_grant";

/// What a request for one of a sandbox's ports may do without a preview link.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Admission {
    None,
    /// The caller could use the API, but a page of another origin may be speaking through their browser.
    AsTheUser,
    Open,
}

pub struct Previews {
    core: Core,
    domain: PreviewDomain,
    /// The daemon's own, for clients that leave it out of `Host`.
    listening_port: Option<u16>,
    pool: pool::Pool,
}

impl Previews {
    pub fn new(core: Core, domain: PreviewDomain, listening_port: Option<u16>) -> Self {
        Self { core, domain, listening_port, pool: pool::Pool::default() }
    }

    fn reached_at(&self, headers: &HeaderMap) -> Option<u16> {
        host(headers).rsplit_once(':').and_then(|(_, port)| port.parse().ok()).or(self.listening_port)
    }

    /// What follows `PORT-ID.` in a preview's `Host`.
    pub fn domain_as_reached(&self, headers: &HeaderMap) -> String {
        self.domain.authority(self.reached_at(headers))
    }

    pub fn are_local(&self) -> bool {
        self.domain.is_localhost()
    }

    /// A link to `target`, a path and query, on a preview's own origin.
    pub fn link(
        &self,
        key: &str,
        request: &GrantPreview,
        target: &str,
        headers: &HeaderMap,
    ) -> Result<PreviewUrl> {
        let grant = self.core.grant_preview(key, request)?;
        let origin = self.domain.origin(&grant.sandbox_id, request.port, self.reached_at(headers));
        let url = origin + &target::with_parameter(target, &format!("{GRANT}={}", grant.token));
        Ok(PreviewUrl { url, expires_at_unix: grant.expires_at_unix })
    }
}

fn host(headers: &HeaderMap) -> &str {
    headers.get(header::HOST).and_then(|host| host.to_str().ok()).unwrap_or_default()
}

/// Whether a browser will show the reply as a page.
fn is_navigation(headers: &HeaderMap) -> bool {
    // Plain-HTTP origins other than localhost get no Sec-Fetch headers, but they do get the second.
    headers.get("sec-fetch-mode").is_some_and(|mode| mode == "navigate")
        || headers.contains_key(header::UPGRADE_INSECURE_REQUESTS)
}
