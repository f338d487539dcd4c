//! A sandbox's files.

use std::io;

use bytes::Bytes;
use futures_util::Stream;
use reqwest::{Body, Method, RequestBuilder};
use sandfork_api::{Chmod, DirEntry, GuestPath};

use crate::{Client, Download, Result};

impl Client {
    /// Does not follow a final symbolic link.
    pub async fn stat(&self, key: &str, path: &str) -> Result<DirEntry> {
        let file = GuestPath { path: path.to_owned() };
        self.fetch(self.request(Method::POST, &["sandboxes", key, "stat"]).json(&file)).await
    }

    pub async fn chmod(&self, key: &str, path: &str, mode: u32) -> Result<()> {
        let change = Chmod { path: path.to_owned(), mode };
        self.perform(self.request(Method::POST, &["sandboxes", key, "chmod"]).json(&change)).await
    }

    pub async fn download(&self, key: &str, path: &str) -> Result<Download> {
        self.stream(self.transfer(Method::GET, key, "files", path)).await
    }

    /// Replaces the file once all of `content` has arrived, and makes missing parents.
    pub async fn upload(
        &self,
        key: &str,
        path: &str,
        content: impl Stream<Item = io::Result<Bytes>> + Send + 'static,
    ) -> Result<()> {
        self.perform(self.transfer(Method::PUT, key, "files", path).body(Body::wrap_stream(content))).await
    }

    /// A directory's content as a tar stream. The guest makes it, so it may hold anything.
    pub async fn pack(&self, key: &str, path: &str) -> Result<Download> {
        self.stream(self.transfer(Method::GET, key, "archive", path)).await
    }

    pub async fn unpack(
        &self,
        key: &str,
        path: &str,
        tar: impl Stream<Item = io::Result<Bytes>> + Send + 'static,
    ) -> Result<()> {
        self.perform(self.transfer(Method::PUT, key, "archive", path).body(Body::wrap_stream(tar))).await
    }

    fn transfer(&self, method: Method, key: &str, route: &str, path: &str) -> RequestBuilder {
        self.request(method, &["sandboxes", key, route]).query(&[("path", path)])
    }
}
