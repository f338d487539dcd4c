//! Who may call. The daemon's token is the API key. Each sandbox has two tokens of its own: one for its
//! commands and files, which also signs URLs, and one for its ports.

use axum::extract::{FromRequestParts, Request};
use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderValue, Method, header};
use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD};
use jiff::Timestamp;
use sandfork_api::{Code, Map, Result};
use sandfork_core::{Core, Guest, Home, Scope};
use serde::Deserialize;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::lease::{self, Lease};
use super::{Context, PREFIX};
use crate::access::Access;
use crate::preview::Admission;
use crate::reply::Failure;

const TRAFFIC_TOKEN: &str = "e2b-traffic-access-token";

/// The sandbox that a request to envd is for, and may use.
#[derive(Clone)]
pub struct Addressee(pub String);

#[derive(Deserialize)]
struct SignedUrl {
    #[serde(default)]
    path: String,
    #[serde(default)]
    username: String,
    signature: String,
    signature_expiration: Option<i64>,
}

impl SignedUrl {
    fn is_signed_with(&self, token: &str, method: &Method) -> bool {
        let operation = if method == Method::POST { "write" } else { "read" };
        let expiry = self.signature_expiration.map_or_default(|expiry| format!(":{expiry}"));
        let digest = Sha256::digest(format!("{}:{operation}:{}:{token}{expiry}", self.path, self.username));
        let expected = format!("v1_{}", BASE64_STANDARD_NO_PAD.encode(digest));
        expected.as_bytes().ct_eq(self.signature.as_bytes()).into()
    }

    /// Nothing in the URL names a sandbox, so each one's token is tried.
    fn signer(&self, core: &Core, method: &Method) -> Result<Addressee> {
        // A form would then name any paths that it liked.
        (!self.path.is_empty()).ok_or_else(|| Code::InvalidRequest.because("a signed URL needs a path"))?;
        let mut ids = core.list(&Map::new()).into_iter().map(|sandbox| sandbox.id);
        let id = ids.find(|id| self.is_signed_with(&core.token(id, Scope::Everything), method));
        let id = id.ok_or_else(|| Code::Unauthorized.because("the signature fits no sandbox"))?;
        if self.signature_expiration.is_some_and(|expiry| expiry < Timestamp::now().as_second()) {
            return Err(Code::Unauthorized.because("signature is already expired"));
        }
        Ok(Addressee(id))
    }
}

fn is_token(core: &Core, id: &str, scope: Scope, given: &HeaderValue) -> bool {
    core.token(id, scope).as_bytes().ct_eq(given.as_bytes()).into()
}

pub fn check_api_key(access: &Access, caller: &Result<()>, request: &Request) -> Result<()> {
    if request.headers().get("x-api-key").is_some_and(|key| access.is_token(key.as_bytes())) {
        return Ok(());
    }
    access.check(caller, request.uri(), request.headers()).map_err(|error| match error.code {
        Code::Unauthorized => {
            error.code.because("missing or wrong API key: set E2B_API_KEY to the daemon's token")
        }
        _ => error,
    })
}

pub fn addressee(core: &Core, access: &Access, caller: &Result<()>, request: &Request) -> Result<Addressee> {
    let (headers, path) = (request.headers(), request.uri().path().trim_prefix(PREFIX));
    if path == "/files"
        && let Ok(url) = axum::extract::Query::<SignedUrl>::try_from_uri(request.uri())
    {
        return url.signer(core, request.method());
    }
    let id = headers.get("e2b-sandbox-id").and_then(|id| id.to_str().ok());
    let id = id.ok_or_else(|| {
        Code::Unauthorized.because("send E2b-Sandbox-Id and X-Access-Token, or sign the URL")
    })?;
    let proven = match (headers.get("x-access-token"), headers.get(TRAFFIC_TOKEN)) {
        (Some(token), _) => is_token(core, id, Scope::Everything, token),
        // The SDKs send nothing else with these.
        (None, Some(token)) => path.starts_with("/contexts") && is_token(core, id, Scope::Ports, token),
        (None, None) => return check_api_key(access, caller, request).map(|()| Addressee(id.into())),
    };
    proven
        .then(|| Addressee(id.into()))
        .ok_or_else(|| Code::Unauthorized.because("that is not this sandbox's access token"))
}

/// `trusted` says that the caller could use the API.
pub fn admit_visitor(core: &Core, id: &str, trusted: bool, headers: &mut HeaderMap) -> Admission {
    if headers.remove(TRAFFIC_TOKEN).is_some_and(|token| is_token(core, id, Scope::Ports, &token)) {
        return Admission::Open;
    }
    match Lease::find(core, id).ok().and_then(|lease| lease.terms).map(|terms| terms.public_traffic) {
        Some(Some(true)) => Admission::Open,
        Some(None) if trusted => Admission::AsTheUser,
        _ => Admission::None,
    }
}

/// The addressed sandbox, awake, and the guest's user that an RPC names.
pub struct Envd {
    pub guest: Guest,
    pub user: Option<String>,
}

impl Envd {
    pub fn home(&self) -> Home {
        self.guest.home(self.user.clone())
    }
}

impl FromRequestParts<Context> for Envd {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, context: &Context) -> Result<Self, Failure> {
        let Addressee(id) =
            parts.extensions.get().ok_or_else(|| Code::Internal.because("no sandbox is addressed"))?;
        let basic = parts
            .headers
            .get(header::AUTHORIZATION)
            .and_then(|value| value.as_bytes().strip_prefix(b"Basic "));
        let user = basic.map(|encoded| {
            let pair = BASE64_STANDARD.decode(encoded).ok().and_then(|pair| String::from_utf8(pair).ok());
            let user = pair.and_then(|pair| Some(pair.rsplit_once(':')?.0.to_owned()));
            user.ok_or_else(|| {
                Code::InvalidRequest.because("Authorization must be Basic, with `USER:` in base64")
            })
        });
        Ok(Self { user: user.transpose()?, guest: lease::engage(&context.core, id).await? })
    }
}
