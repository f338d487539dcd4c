//! The operator's HTTP proxy.

use std::io;
use std::str::FromStr;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use percent_encoding::percent_decode_str;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use url::Url;

const MAX_REPLY: usize = 16 << 10;

#[derive(Clone)]
pub struct Proxy {
    address: String,
    authorization: Option<String>,
}

impl std::fmt::Debug for Proxy {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str(&self.address)
    }
}

impl FromStr for Proxy {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FORM: &str = "expected http://[USER:PASSWORD@]HOST[:PORT]";
        let url = Url::parse(text.trim()).ok().filter(|url| url.scheme() == "http").ok_or(FORM)?;
        let credentials = format!("{}:{}", url.username(), url.password().unwrap_or_default());
        let encoded = BASE64_STANDARD.encode(percent_decode_str(&credentials).collect::<Vec<_>>());
        Ok(Self {
            address: format!("{}:{}", url.host_str().ok_or(FORM)?, url.port().unwrap_or(80)),
            authorization: (credentials != ":").then(|| format!("Basic {encoded}")),
        })
    }
}

impl Proxy {
    pub(crate) fn authorization(&self) -> Option<&str> {
        self.authorization.as_deref()
    }

    pub(crate) async fn connect(&self) -> io::Result<TcpStream> {
        let unreachable = |error| io::Error::other(format!("cannot reach the upstream proxy: {error}"));
        TcpStream::connect(&self.address).await.map_err(unreachable)
    }

    pub(crate) async fn tunnel(&self, target: &str) -> io::Result<TcpStream> {
        let mut stream = self.connect().await?;
        let credentials =
            self.authorization().map_or_default(|value| format!("Proxy-Authorization: {value}\r\n"));
        stream
            .write_all(format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{credentials}\r\n").as_bytes())
            .await?;
        // A byte at a time, since what follows the reply is the server's.
        let mut reply = Vec::new();
        while !reply.ends_with(b"\r\n\r\n") && reply.len() < MAX_REPLY {
            reply.push(stream.read_u8().await?);
        }
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut parsed = httparse::Response::new(&mut headers);
        match (parsed.parse(&reply), parsed.code) {
            (Ok(httparse::Status::Complete(_)), Some(200..300)) => Ok(stream),
            (_, Some(status)) => Err(io::Error::other(format!("the upstream proxy answered {status}"))),
            (_, None) => Err(io::Error::other("the upstream proxy does not speak HTTP")),
        }
    }
}
