//! What happens to every request, whatever its route.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Router;
use axum::http::{HeaderMap, HeaderName, HeaderValue, Request};
use axum::response::{IntoResponse, Response};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use sandfork_api::{Code, Error, Result};
use tokio::io::{AsyncRead, AsyncWrite};
use tower_service::Service;
use uuid::Uuid;

use crate::access::Access;
use crate::reply::Failure;
use crate::unread_body;

const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
/// Longer than clients keep idle connections, so that they close first and never lose a request to us.
const IDLE_CONNECTION: Duration = Duration::from_mins(2);

pub struct Api {
    pub router: Router,
    pub access: Access,
}

impl Api {
    pub async fn converse<S>(self: Arc<Self>, stream: S, peer_uid: impl FnOnce(&S) -> io::Result<u32>)
    where
        S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    {
        let caller = self.access.admit(|| peer_uid(&stream)).await;
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(IDLE_CONNECTION)
            .serve_connection(TokioIo::new(stream), service_fn(|request| self.answer(request, &caller)))
            .with_upgrades();
        if let Err(error) = connection.await {
            tracing::debug!("a connection ended early: {error}");
        }
    }

    async fn answer(&self, request: Request<Incoming>, caller: &Result<()>) -> Result<Response, Infallible> {
        let started = Instant::now();
        let id = request_id(request.headers());
        let (method, uri) = (request.method().clone(), request.uri().clone());
        let request = unread_body::drain_on_drop(request);
        let mut response = match self.access.check(caller, &uri, request.headers()) {
            Ok(()) => self.router.clone().call(request).await?,
            Err(refusal) => Failure(refusal).into_response(),
        };
        // Only the path is logged, because the query may hold the token.
        let (path, status) = (uri.path(), response.status().as_u16());
        match response.extensions().get::<Error>().filter(|error| error.code.http_status() >= 500) {
            Some(error) if error.code != Code::TimedOut => {
                tracing::warn!(?id, status, error = error.message, "{method} {path}");
            }
            _ => tracing::debug!(?id, status, elapsed = ?started.elapsed(), "{method} {path}"),
        }
        response.headers_mut().insert(REQUEST_ID, id);
        Ok(response)
    }
}

fn request_id(headers: &HeaderMap) -> HeaderValue {
    let usable =
        |id: &&HeaderValue| (1..=200).contains(&id.len()) && id.as_bytes().iter().all(u8::is_ascii_graphic);
    headers.get(REQUEST_ID).filter(usable).cloned().unwrap_or_else(|| {
        let mut buffer = Uuid::encode_buffer();
        HeaderValue::from_str(Uuid::new_v4().hyphenated().encode_lower(&mut buffer)).expect("a UUID is ASCII")
    })
}
