//! Turns the core's results into responses.

use axum::body::Body;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use sandfork_api::{Code, Error, Result};
use sandfork_core::Download;
use serde::Serialize;
use serde_json::Value;

pub type Reply = Result<Response, Failure>;

pub struct Failure(pub Error);

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let mut response = (status_of(self.0.code), axum::Json(&self.0)).into_response();
        let headers = response.headers_mut();
        if self.0.code == Code::OutOfCapacity {
            headers.insert(header::RETRY_AFTER, HeaderValue::from_static("1"));
        } else if self.0.code == Code::Unauthorized {
            headers.insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        // For the request log.
        response.extensions_mut().insert(self.0);
        response
    }
}

pub fn status_of(code: Code) -> StatusCode {
    StatusCode::from_u16(code.http_status()).expect("every code has a three-digit status")
}

pub fn json(body: impl Serialize) -> Reply {
    Ok(axum::Json(body).into_response())
}

pub fn no_content() -> Reply {
    Ok(StatusCode::NO_CONTENT.into_response())
}

/// Streams bytes that a browser must not interpret. A failure before the first byte is an ordinary error
/// reply; a later one breaks the connection, so that the body never looks complete.
pub async fn raw(
    content_type: &'static str,
    body: impl Stream<Item = Result<Bytes>> + Send + 'static,
) -> Reply {
    let mut body = Box::pin(body.fuse());
    let first = body.try_next().await?;
    let rest = body.inspect_err(|error| tracing::info!(error = error.message, "a download was cut short"));
    let headers = [(header::CONTENT_TYPE, content_type), (header::X_CONTENT_TYPE_OPTIONS, "nosniff")];
    Ok((headers, Body::from_stream(stream::iter(first.map(Ok)).chain(rest))).into_response())
}

/// A file, or the range of it that was asked for.
pub async fn download(download: Download) -> Reply {
    let mut response = raw("application/octet-stream", download.body).await?;
    let Some(size) = download.file_size else { return Ok(response) };
    let mut length = size;
    if let Some(range) = download.range.filter(|range| !range.is_empty()) {
        length = range.end - range.start;
        let position = format!("bytes {}-{}/{size}", range.start, range.end - 1);
        response.headers_mut().insert(header::CONTENT_RANGE, position.try_into().expect("digits are ASCII"));
        *response.status_mut() = StatusCode::PARTIAL_CONTENT;
    }
    response.headers_mut().insert(header::ACCEPT_RANGES, HeaderValue::from_static("bytes"));
    response.headers_mut().insert(header::CONTENT_LENGTH, length.into());
    Ok(response)
}

/// One value a line. A failure breaks the connection.
pub fn json_lines(values: impl Stream<Item = Result<Value>> + Send + 'static) -> Reply {
    let lines = Body::from_stream(values.map_ok(|value| format!("{value}\n")));
    Ok(([(header::CONTENT_TYPE, "application/x-ndjson")], lines).into_response())
}

/// Runs a conversion of `size` bytes, on a thread of its own if it could hold up other requests.
pub async fn convert<T: Send + 'static>(size: usize, work: impl FnOnce() -> T + Send + 'static) -> T {
    if size < 256 * 1024 {
        return work();
    }
    tokio::task::spawn_blocking(work)
        .await
        .unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
}
