//! Carries one request to a guest's server, and its reply or WebSocket back.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::extract::Request;
use axum::http::{HeaderMap, HeaderValue, StatusCode, Version, header};
use axum::response::Response;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::client::conn::http1;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use sandfork_api::{Code, Error, Result};
use sandfork_core::Guest;
use tokio::io::{AsyncWriteExt, BufReader, copy_buf, split};
use tokio::sync::Notify;

use super::Previews;

/// For the head of a reply, counted from the last byte of the request.
const PATIENCE: Duration = Duration::from_secs(30);
const SPLICE_BUFFER_BYTES: usize = 64 << 10;
const HOP_BY_HOP: [&str; 9] = [
    "connection",
    "expect",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "te",
    "trailers",
    "transfer-encoding",
    "upgrade",
];

impl Previews {
    /// The guest sees a request for `localhost:PORT`. `origin` is what the client calls that.
    pub(super) async fn forward(
        &self,
        key: &str,
        port: u16,
        target: &str,
        origin: &str,
        mut request: Request,
    ) -> Result<Response> {
        let guest = self.core.guest(key).await?;
        let client_socket = is_websocket(request.headers()).then(|| hyper::upgrade::on(&mut request));
        *request.uri_mut() =
            target.parse().map_err(|error| Code::InvalidRequest.because(format!("bad path: {error}")))?;
        *request.version_mut() = Version::HTTP_11;
        let headers = request.headers_mut();
        next_hop(headers, client_socket.is_some());
        let ascii = |text: String| HeaderValue::try_from(text).expect("it is ASCII");
        headers.insert(header::HOST, ascii(format!("localhost:{port}")));
        // Servers compare the two to refuse forged requests.
        if headers.get(header::ORIGIN).is_some_and(|given| given == origin) {
            headers.insert(header::ORIGIN, ascii(format!("http://localhost:{port}")));
        }

        let progress = Arc::new(Notify::new());
        let request = request.map(|body| report_progress(body, progress.clone()));
        let stalled = async { while tokio::time::timeout(PATIENCE, progress.notified()).await.is_ok() {} };
        let mut response = tokio::select! {
            biased;
            response = self.exchange(&guest, port, request) => response?,
            () = stalled => Err(Code::TimedOut.because(format!(
                "the server on port {port} did not answer within {} s", PATIENCE.as_secs()
            )))?,
        };

        let switched = response.status() == StatusCode::SWITCHING_PROTOCOLS;
        if switched {
            let client_socket =
                client_socket.ok_or_else(|| bad_reply(&guest, port, "it switched protocols unasked"))?;
            tokio::spawn(splice(client_socket, hyper::upgrade::on(&mut response), guest.clone()));
        }
        *response.version_mut() = Version::HTTP_11;
        next_hop(response.headers_mut(), switched);
        // It would clear the cookies of every preview on the domain.
        response.headers_mut().remove("clear-site-data");
        Ok(response.map(|body| {
            Body::new(body.map_frame(move |frame| {
                let _awake_until_the_body_ends = &guest;
                frame
            }))
        }))
    }

    async fn exchange(&self, guest: &Guest, port: u16, mut request: Request) -> Result<Response<Incoming>> {
        let destination = (guest.session(), port);
        let failed = |error: hyper::Error| bad_reply(guest, port, &error.to_string());
        // The server may close an idle connection just as it is used.
        if let Some(mut connection) = self.pool.take(destination) {
            let spare = repeatable(&request);
            match connection.try_send_request(request).await {
                Ok(response) => {
                    self.pool.give_back(destination, connection);
                    return Ok(response);
                }
                Err(mut error) => {
                    request = error.take_message().or(spare).ok_or_else(|| failed(error.into_error()))?
                }
            }
        }
        let stream = TokioIo::new(guest.connect(port).await?);
        let (mut connection, driver) = http1::handshake(stream).await.map_err(failed)?;
        tokio::spawn(driver.with_upgrades());
        let response = connection.send_request(request).await.map_err(failed)?;
        self.pool.give_back(destination, connection);
        Ok(response)
    }
}

fn bad_reply(guest: &Guest, port: u16, cause: &str) -> Error {
    let bad =
        || Code::BadReply.because(format!("the server on port {port} gave no valid HTTP reply: {cause}"));
    guest.why_ended().unwrap_or_else(bad)
}

fn is_websocket(headers: &HeaderMap) -> bool {
    headers
        .get(header::UPGRADE)
        .is_some_and(|protocol| protocol.as_bytes().eq_ignore_ascii_case(b"websocket"))
}

fn next_hop(headers: &mut HeaderMap, websocket: bool) {
    if headers.contains_key(header::TRANSFER_ENCODING) {
        headers.remove(header::CONTENT_LENGTH);
    }
    for name in HOP_BY_HOP {
        headers.remove(name);
    }
    if websocket {
        headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
        headers.insert(header::UPGRADE, HeaderValue::from_static("websocket"));
    }
}

fn report_progress(body: Body, progress: Arc<Notify>) -> Body {
    if body.is_end_stream() {
        return body;
    }
    Body::new(body.map_frame(move |frame| {
        progress.notify_one();
        frame
    }))
}

/// A copy of a request that does no harm if it arrives twice.
fn repeatable(request: &Request) -> Option<Request> {
    (request.method().is_idempotent() && request.body().is_end_stream()).then(|| {
        let mut copy = Request::new(Body::empty());
        *copy.method_mut() = request.method().clone();
        *copy.uri_mut() = request.uri().clone();
        *copy.headers_mut() = request.headers().clone();
        copy
    })
}

/// A WebSocket has no half-close, so the end of either direction is the end of both.
async fn splice(client: OnUpgrade, server: OnUpgrade, _awake: Guest) {
    let Ok(sockets) = tokio::try_join!(client, server) else { return };
    let [(mut from_client, mut to_client), (mut from_server, mut to_server)] =
        <[_; 2]>::from(sockets).map(|socket| {
            let (reader, writer) = split(TokioIo::new(socket));
            (BufReader::with_capacity(SPLICE_BUFFER_BYTES, reader), writer)
        });
    let inward = async {
        // A server that has left may still have messages on their way out.
        if copy_buf(&mut from_client, &mut to_server).await.is_err() {
            tokio::time::sleep(Duration::from_secs(5)).await;
        }
        to_server.shutdown().await
    };
    tokio::select! {
        _ = inward => {}
        _ = copy_buf(&mut from_server, &mut to_client) => {}
    }
}
