//! Firecracker's control API: JSON over HTTP on a Unix socket.

use anyhow::{Result, anyhow, ensure};
use http_body_util::{BodyExt, Limited};
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper_util::rt::TokioIo;
use serde_json::Value;

use crate::Vm;

pub const SOCKET: &str = "api.sock";
const MAX_REPLY: usize = 1 << 20;

pub struct Api(SendRequest<String>);

impl Api {
    pub async fn connect(vm: &Vm) -> Result<Self> {
        let (sender, connection) = handshake(TokioIo::new(vm.dial(SOCKET).await?)).await?;
        tokio::spawn(connection);
        Ok(Self(sender))
    }

    pub async fn send(&mut self, method: &str, path: &str, body: Option<Value>) -> Result<Value> {
        let request = hyper::Request::builder()
            .method(method)
            .uri(path)
            .body(body.map_or_default(|body| body.to_string()))?;
        let sent = async { self.0.ready().await.map(|()| self.0.send_request(request))?.await };
        let (head, body) = sent.await.map_err(std::io::Error::other)?.into_parts();
        let body = Limited::new(body, MAX_REPLY).collect().await.map_err(|error| anyhow!(error))?.to_bytes();
        let reply: Value = serde_json::from_slice(&body).unwrap_or_default();
        ensure!(head.status.is_success(), "Firecracker refused {method} {path}: {}", reply["fault_message"]);
        Ok(reply)
    }

    pub async fn put(&mut self, path: &str, body: Value) -> Result<()> {
        self.send("PUT", path, Some(body)).await.map(drop)
    }
}
