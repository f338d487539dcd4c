//! What happens to every request, whatever its route.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Router;
use axum::body::Body;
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
use crate::e2b::E2b;
use crate::preview::{Previews, is_path_form};
use crate::reply::Reply;
use crate::unread_body;

const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
/// Longer than clients keep idle connections, so that they close first and never lose a request to us.
const IDLE_CONNECTION: Duration = Duration::from_mins(2);

pub struct Api {
    pub router: Router,
    pub e2b: E2b,
    pub access: Access,
    pub previews: Arc<Previews>,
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

    async fn dispatch(&self, mut request: Request<Body>, caller: &Result<()>) -> Reply {
        if let Some(preview) = self.previews.addressee(request.headers()) {
            // Behind a proxy, which any other domain needs, the connection's owner says nothing.
            let is_local_user = !self.access.has_token() && caller.is_ok() && self.previews.are_local();
            let trusted = is_local_user || self.access.is_bearer(request.headers());
            let admission = self.e2b.admit_visitor(&preview.0, trusted, request.headers_mut()).await?;
            return self.previews.answer_own_origin(preview, &self.access, admission, request).await;
        }
        if E2b::serves(request.uri().path()) {
            return Ok(self.e2b.answer(&self.access, caller, request).await);
        }
        self.access.check(caller, request.uri(), request.headers())?;
        if is_path_form(request.uri().path()) {
            return self.previews.answer_path_form(request).await;
        }
        let Ok(response) = self.router.clone().call(request).await;
        Ok(response)
    }

    async fn answer(&self, request: Request<Incoming>, caller: &Result<()>) -> Result<Response, Infallible> {
        let started = Instant::now();
        let id = request_id(request.headers());
        let (method, uri) = (request.method().clone(), request.uri().clone());
        let request = unread_body::drain_on_drop(request).map(Body::new);
        let mut response = self.dispatch(request, caller).await.into_response();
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
