//! Sends requests and reads replies.

use std::io;
use std::net::IpAddr;
use std::path::Path;

use bytes::Bytes;
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderValue};
use reqwest::{ClientBuilder, Method, RequestBuilder, Response, Url, redirect};
use serde::de::DeserializeOwned;

use crate::error::root_cause;
use crate::{Error, Result};

/// A streamed reply. It ends in an error unless all of it arrived.
pub type Download = BoxStream<'static, io::Result<Bytes>>;

#[derive(Clone)]
pub struct Client {
    http: reqwest::Client,
    base: Url,
}

impl Client {
    pub fn new(url: &str, token: Option<&str>) -> Result<Self> {
        let base = Url::parse(url)
            .ok()
            .filter(|base| matches!(base.scheme(), "http" | "https"))
            .ok_or_else(|| Error::Settings(format!("{url:?} is not an http:// or https:// URL")))?;
        let mut builder = reqwest::Client::builder();
        if let Some(token) = token {
            let mut value = HeaderValue::try_from(format!("Bearer {token}"))
                .map_err(|_| Error::Settings("the token holds a control character".into()))?;
            value.set_sensitive(true);
            builder = builder.default_headers(HeaderMap::from_iter([(AUTHORIZATION, value)]));
        }
        Self::build(builder, base)
    }

    pub fn over_unix_socket(socket: &Path) -> Result<Self> {
        let base = Url::parse("http://localhost").expect("a valid URL");
        Self::build(reqwest::Client::builder().unix_socket(socket), base)
    }

    fn build(mut builder: ClientBuilder, base: Url) -> Result<Self> {
        if base.scheme() == "http" {
            // Loading the system's roots would take longer than most calls.
            builder = builder.tls_certs_only([]);
        }
        if base.host_str().is_some_and(is_local) {
            builder = builder.no_proxy();
        }
        let http = builder.http1_only().redirect(redirect::Policy::none()).build();
        Ok(Self { http: http.map_err(|error| Error::Settings(root_cause(&error)))?, base })
    }

    pub(crate) fn request(&self, method: Method, segments: &[&str]) -> RequestBuilder {
        let mut url = self.base.clone();
        url.path_segments_mut().expect("an HTTP URL has a path").pop_if_empty().extend(segments);
        self.http.request(method, url)
    }

    /// Sends a request, and turns a refusal into an error.
    pub(crate) async fn send(&self, request: RequestBuilder) -> Result<Response> {
        let response = request.send().await.map_err(|error| {
            if error.is_connect() {
                Error::Unreachable {
                    url: self.base.origin().ascii_serialization(),
                    cause: root_cause(&error),
                }
            } else {
                Error::broken(error)
            }
        })?;
        let status = response.status();
        if status.is_success() || status.is_informational() {
            return Ok(response);
        }
        let body = response.bytes().await.map_err(Error::broken)?;
        Err(serde_json::from_slice(&body)
            .map_or_else(|_| Error::Unexpected(format!("status {status}")), Error::Api))
    }

    pub(crate) async fn perform(&self, request: RequestBuilder) -> Result<()> {
        self.send(request).await.map(drop)
    }

    pub(crate) async fn fetch<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T> {
        let body = self.send(request).await?.bytes().await.map_err(Error::broken)?;
        serde_json::from_slice(&body).map_err(|error| Error::Unexpected(error.to_string()))
    }

    pub(crate) async fn stream(&self, request: RequestBuilder) -> Result<Download> {
        let body = self.send(request).await?.bytes_stream();
        Ok(body.map_err(|error| io::Error::other(Error::broken(error))).boxed())
    }
}

fn is_local(host: &str) -> bool {
    let address = host.strip_circumfix('[', ']').unwrap_or(host).parse::<IpAddr>();
    host == "localhost" || address.is_ok_and(|ip| ip.is_loopback() || ip.is_unspecified())
}
