//! Extractors whose refusals are API errors that name the cause. Nothing a caller sends is ignored, so a
//! route without a query or body says so with [`NoQuery`] and [`NoBody`].

use std::error::Error as _;
use std::io;

use axum::body::{Body, HttpBody};
use axum::extract::{FromRequest, FromRequestParts, Path, Request};
use axum::http::request::Parts;
use axum::http::{HeaderMap, header};
use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use sandfork_api::{Code, Error, Result};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::reply::{Failure, convert};

pub const MAX_JSON_BYTES: usize = 128 << 20;
/// serde quotes the offending value, which may be as large as the body.
const MAX_COMPLAINT_BYTES: usize = 500;

pub type NoQuery = Query<Nothing>;
pub type NoBody = Json<Nothing>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Nothing {}

/// The id or name in the route's path, or a pair of them.
pub struct Key<T = String>(pub T);

impl<S: Send + Sync, T: DeserializeOwned + Send> FromRequestParts<S> for Key<T> {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Failure> {
        match Path::from_request_parts(parts, state).await {
            Ok(Path(key)) => Ok(Self(key)),
            Err(rejection) => Err(Code::InvalidRequest.because(rejection.body_text()).into()),
        }
    }
}

pub struct Query<T>(pub T);

impl<S: Send + Sync, T: DeserializeOwned> FromRequestParts<S> for Query<T> {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Failure> {
        match axum::extract::Query::try_from_uri(&parts.uri) {
            Ok(query) => Ok(Self(query.0)),
            Err(rejection) => {
                let cause = rejection.source().unwrap_or(&rejection);
                Err(Code::InvalidRequest.because(format!("bad query: {cause}")).into())
            }
        }
    }
}

pub struct IdempotencyKey(pub Option<String>);

impl<S: Send + Sync> FromRequestParts<S> for IdempotencyKey {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Failure> {
        let key = parts.headers.get("idempotency-key").map(|key| key.to_str().map(str::to_owned)).transpose();
        Ok(Self(key.map_err(|_| Code::InvalidRequest.because("Idempotency-Key must be ASCII"))?))
    }
}

/// A JSON object. No body at all counts as `{}`.
pub struct Json<T>(pub T);

impl<S: Send + Sync, T: DeserializeOwned + Send + 'static> FromRequest<S> for Json<T> {
    type Rejection = Failure;

    async fn from_request(request: Request, _: &S) -> Result<Self, Failure> {
        let labelled = is_json(request.headers());
        let body = collect(request.into_body()).await?;
        if !labelled && !body.is_empty() {
            return Err(Code::UnsupportedMediaType
                .because("send the body as `Content-Type: application/json`")
                .into());
        }
        Ok(Self(convert(body.len(), move || parse(&body)).await?))
    }
}

/// A JSON object as `POST /sandboxes` takes it in sandkiln: of any content type, and 400 for every fault.
pub struct UnlabelledJson<T>(pub T);

impl<S: Send + Sync, T: DeserializeOwned + Send + 'static> FromRequest<S> for UnlabelledJson<T> {
    type Rejection = Failure;

    async fn from_request(request: Request, _: &S) -> Result<Self, Failure> {
        let body = collect(request.into_body()).await?;
        let parsed = convert(body.len(), move || parse(&body)).await;
        Ok(Self(parsed.map_err(|error| Code::InvalidRequest.because(error.message))?))
    }
}

/// A raw body, which ends in an error if the client breaks off.
pub fn raw(body: Body) -> impl Stream<Item = io::Result<Bytes>> + Send + Unpin + 'static {
    body.into_data_stream().map(|chunk| chunk.map_err(io::Error::other))
}

fn is_json(headers: &HeaderMap) -> bool {
    let content_type = headers.get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok());
    let essence = content_type.and_then(|value| value.split(';').next());
    essence.is_some_and(|essence| essence.trim().eq_ignore_ascii_case("application/json"))
}

async fn collect(body: Body) -> Result<Bytes> {
    let too_large = || {
        let limit = MAX_JSON_BYTES >> 20;
        Code::TooLarge.because(format!(
            "a JSON body may hold {limit} MiB; send large files to PUT /sandboxes/:id/files"
        ))
    };
    if body.size_hint().lower() > MAX_JSON_BYTES as u64 {
        return Err(too_large());
    }
    match Limited::new(body, MAX_JSON_BYTES).collect().await {
        Ok(collected) => Ok(collected.to_bytes()),
        Err(error) if error.is::<LengthLimitError>() => Err(too_large()),
        Err(error) => Err(Code::InvalidRequest.because(format!("cannot read the request body: {error}"))),
    }
}

pub fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    let body = match body.trim_ascii() {
        [] => b"{}",
        [b'{', ..] => body,
        // serde would fill a struct from an array, by position.
        _ => return Err(Code::InvalidRequest.because("the body must be a JSON object")),
    };
    serde_json::from_slice(body).map_err(|error| explain::<T>(body, &error))
}

fn explain<T: DeserializeOwned>(body: &[u8], error: &serde_json::Error) -> Error {
    let mut complaint = error.to_string();
    complaint.truncate(complaint.floor_char_boundary(MAX_COMPLAINT_BYTES));
    if !error.is_data() {
        return Code::InvalidRequest.because(format!("malformed JSON: {complaint}"));
    }
    if complaint.starts_with("unknown field") {
        return Code::InvalidRequest.because(complaint);
    }
    // Tracking the path slows parsing, so only a body already known to be bad pays for it.
    match serde_path_to_error::deserialize::<_, T>(&mut serde_json::Deserializer::from_slice(body)) {
        // serde would quote what it found there.
        Err(located)
            if located.path().to_string().starts_with("secrets") && complaint.starts_with("invalid") =>
        {
            Code::InvalidField
                .because("secrets must be a list of {env: string, value: string, domains: [string]}")
        }
        Err(located) if located.path().iter().len() > 0 => Code::InvalidField
            .because(format!("{:.MAX_COMPLAINT_BYTES$}: {complaint}", located.path().to_string())),
        _ => Code::InvalidField.because(complaint),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use sandfork_api::Exec;
    use serde_json::json;

    use super::*;

    fn refusal(body: &serde_json::Value) -> Error {
        parse::<Exec>(body.to_string().as_bytes()).unwrap_err()
    }

    #[test]
    fn a_mistyped_field_is_named_and_not_quoted_whole() {
        let error = refusal(&json!({"command": "true", "timeout_secs": "é".repeat(100_000)}));
        assert_eq!(error.code, Code::InvalidField);
        assert!(error.message.starts_with("timeout_secs: ") && error.message.len() < 1000);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn any_unknown_field_is_named(field in "x[a-z_]{0,20}") {
            let error = refusal(&json!({"command": "true", &field: 1}));
            prop_assert_eq!(error.code, Code::InvalidRequest);
            prop_assert!(error.message.contains(&field));
        }

        #[test]
        fn a_body_cut_anywhere_is_malformed(command in ".*", cut in any::<prop::sample::Index>()) {
            let body = json!({"command": command, "args": ["a"]}).to_string().into_bytes();
            let error = parse::<Exec>(&body[..=cut.index(body.len() - 1)]).unwrap_err();
            prop_assert_eq!(error.code, Code::InvalidRequest);
        }
    }
}
