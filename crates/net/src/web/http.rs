//! Passes a guest's HTTP requests on one by one, since each may ask for another name.

use std::io;
use std::pin::pin;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use hyper::client::conn::http1::{self as client, SendRequest};
use hyper::ext::ReasonPhrase;
use hyper::header::{self, HeaderValue};
use hyper::server::conn::http1 as server;
use hyper::service::service_fn;
use hyper::upgrade::OnUpgrade;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use sandfork_api::Outcome;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::mask::{Mask, Masked};
use super::opening::host_name;
use crate::flows::{Connection, Flow};
use crate::hold;
use crate::uplink::Route;

/// Also the limit on a request's head.
const BUFFER: usize = 64 << 10;

type Reply = Response<Either<Masked, Full<Bytes>>>;

trait Stream: AsyncRead + AsyncWrite + Unpin + Send + 'static {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send + 'static> Stream for T {}

struct Relay {
    flow: Arc<Flow>,
    /// The name that the server has proved, if the connection is intercepted.
    verified: Option<String>,
    server: tokio::sync::Mutex<SendRequest<Incoming>>,
    upgrade: Mutex<Option<[OnUpgrade; 2]>>,
}

pub async fn relay(flow: &Arc<Flow>, guest: Connection, server: TcpStream) -> io::Result<()> {
    run(flow, None, Box::new(guest), Box::new(server)).await
}

/// Ends the guest's TLS as `name`, and begins its own with the real server.
pub async fn intercept(
    flow: &Arc<Flow>,
    name: String,
    guest: Connection,
    server: TcpStream,
) -> io::Result<()> {
    let authority = &flow.network.uplink.authority;
    let failed = |error: anyhow::Error| {
        flow.log(Outcome::Failed, Some(format!("{error:#}")));
        io::Error::other(error)
    };
    let verified = async {
        let connecting = TlsConnector::from(authority.client()?).connect(name.clone().try_into()?, server);
        anyhow::Context::context(connecting.await, "cannot verify the server")
    };
    let server = verified.await.map_err(failed)?;
    let accepting = TlsAcceptor::from(authority.pose_as(&name).map_err(failed)?).accept(guest);
    let accepted =
        anyhow::Context::context(accepting.await, "the guest's program broke off TLS for a secret's domain");
    run(flow, Some(name), Box::new(accepted.map_err(failed)?), Box::new(server)).await
}

async fn run(
    flow: &Arc<Flow>,
    verified: Option<String>,
    guest: Box<dyn Stream>,
    server: Box<dyn Stream>,
) -> io::Result<()> {
    let handshake = client::Builder::new()
        .preserve_header_case(true)
        .max_buf_size(BUFFER)
        .handshake(TokioIo::new(server));
    let (sender, to_server) = handshake.await.map_err(io::Error::other)?;
    let relay =
        Arc::new(Relay { flow: flow.clone(), verified, server: sender.into(), upgrade: Mutex::default() });
    let service = service_fn(|request| relay.clone().forward(request));
    let mut options = server::Builder::new();
    options.preserve_header_case(true).auto_date_header(false).half_close(true).max_buf_size(BUFFER);
    let mut to_guest = pin!(options.serve_connection(TokioIo::new(guest), service).with_upgrades());
    let mut to_server = pin!(to_server.with_upgrades());
    let served = tokio::select! {
        biased;
        _ = &mut to_server => {
            to_guest.as_mut().graceful_shutdown();
            to_guest.await
        }
        served = &mut to_guest => served,
    };
    served.map_err(io::Error::other)?;
    let Some([guest, server]) = hold(&relay.upgrade).take() else { return Ok(()) };
    let (guest, server) = tokio::try_join!(guest, server).map_err(io::Error::other)?;
    tokio::io::copy_bidirectional(&mut TokioIo::new(guest), &mut TokioIo::new(server)).await.map(drop)
}

fn refusal(reason: &str) -> Reply {
    let mut reply = Response::new(Either::Right(format!("sandfork denied this request: {reason}\n").into()));
    *reply.status_mut() = StatusCode::FORBIDDEN;
    reply.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    reply
}

impl Relay {
    /// The one name that the request asks for, if the flow may ask for it.
    fn judge(&self, request: &Request<Incoming>) -> Result<Option<String>, String> {
        let denied = |reason: &str| {
            self.flow.log(Outcome::Denied, Some(reason.into()));
            reason.to_owned()
        };
        let hosts = request.headers().get_all(header::HOST).iter().map(HeaderValue::as_bytes);
        let mut names =
            hosts.chain(request.uri().authority().map(|given| given.as_str().as_bytes())).map(host_name);
        let name = names.next();
        if name == Some(None) || names.any(|other| Some(other) != name) || request.method() == Method::CONNECT
        {
            return Err(denied("it does not ask for one plain name"));
        }
        let name = name.flatten();
        // Others may be served at the same address.
        if self.verified.is_some() && name != self.verified {
            return Err(denied("its Host is not the name in its TLS greeting"));
        }
        self.flow.asks_for(name.as_deref()).map(|()| name)
    }

    async fn forward(self: Arc<Self>, mut request: Request<Incoming>) -> anyhow::Result<Reply> {
        let name = match self.judge(&request) {
            Ok(name) => name,
            Err(reason) => return Ok(refusal(&reason)),
        };
        // After any other upgrade, such as to HTTP/2, names could no longer be seen.
        if !request
            .headers()
            .get_all(header::UPGRADE)
            .iter()
            .all(|to| to.as_bytes().eq_ignore_ascii_case(b"websocket"))
        {
            request.headers_mut().remove(header::UPGRADE);
        }
        let (network, mut mask) = (&self.flow.network, Mask::default());
        if let Some(name) = &self.verified {
            let swapped;
            (swapped, mask) = network.secrets.swap(name, request.headers_mut());
            if swapped {
                // A compressed reply could not be masked.
                request.headers_mut().insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
            }
        } else if let Some(proxy) =
            network.uplink.proxy().filter(|_| network.uplink.route(self.flow.peer) == Route::Forwarded)
        {
            // The proxy goes where the request says, so that must be the address which was judged.
            let host =
                self.flow.resolved_name(name.as_deref()).unwrap_or_else(|| self.flow.peer.ip().to_string());
            let path = request.uri().path_and_query().map_or("/", |path| path.as_str());
            *request.uri_mut() =
                hyper::Uri::builder().scheme("http").authority(host).path_and_query(path).build()?;
            if let Some(credentials) = proxy.authorization() {
                request.headers_mut().insert(header::PROXY_AUTHORIZATION, credentials.try_into()?);
                mask = Mask::new(vec![credentials.trim_prefix("Basic ").into()]);
            }
        }
        let guest_upgrade = hyper::upgrade::on(&mut request);
        let wants_upgrade = request.headers().contains_key(header::UPGRADE);
        let mut server = self.server.lock().await;
        server.ready().await?;
        let mut reply = server.send_request(request).await?;
        if reply.status() == StatusCode::SWITCHING_PROTOCOLS {
            anyhow::ensure!(wants_upgrade, "the server switched protocols unasked");
            *hold(&self.upgrade) = Some([guest_upgrade, hyper::upgrade::on(&mut reply)]);
        }
        mask.cover_headers(reply.headers_mut());
        if let Some(reason) = reply.extensions_mut().get_mut::<ReasonPhrase>() {
            *reason = mask.cover(reason.as_bytes()).try_into()?;
        }
        Ok(reply.map(|body| Either::Left(Masked::new(body, mask))))
    }
}
