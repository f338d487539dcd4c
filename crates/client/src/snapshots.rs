//! Snapshots. A start with `memory` false boots the snapshot's disk afresh.

use std::io;

use bytes::Bytes;
use futures_util::Stream;
use reqwest::{Body, Method};
use sandfork_api::{
    ForkSnapshot, SandboxId, Snapshot, SnapshotFilter, SnapshotForks, SnapshotHistory, SnapshotId,
    SnapshotList,
};

use crate::{Client, Download, Result};

impl Client {
    pub async fn snapshots(&self, filter: &SnapshotFilter) -> Result<Vec<Snapshot>> {
        Ok(self
            .fetch::<SnapshotList>(self.request(Method::GET, &["snapshots"]).query(filter))
            .await?
            .snapshots)
    }

    pub async fn snapshot_history(&self, filter: &SnapshotFilter) -> Result<Vec<Snapshot>> {
        let request = self.request(Method::GET, &["snapshots", "history"]).query(filter);
        Ok(self.fetch::<SnapshotHistory>(request).await?.checkpoints)
    }

    pub async fn resume(&self, id: &str, retain_history: bool, memory: bool) -> Result<String> {
        let options = [("retain_history", retain_history), ("memory", memory)];
        let request = self.request(Method::POST, &["snapshots", id, "resume"]).query(&options);
        Ok(self.fetch::<SandboxId>(request).await?.id)
    }

    pub async fn fork_snapshot(&self, id: &str, fork: &ForkSnapshot, memory: bool) -> Result<SnapshotForks> {
        let request = self.request(Method::POST, &["snapshots", id, "fork"]);
        self.fetch(request.query(&[("memory", memory)]).json(fork)).await
    }

    pub async fn restore(&self, id: &str, memory: bool) -> Result<String> {
        let request = self.request(Method::POST, &["snapshots", "history", id, "restore"]);
        Ok(self.fetch::<SandboxId>(request.query(&[("memory", memory)])).await?.id)
    }

    pub async fn delete_snapshot(&self, id: &str) -> Result<()> {
        self.perform(self.request(Method::DELETE, &["snapshots", id])).await
    }

    pub async fn delete_from_history(&self, id: &str) -> Result<()> {
        self.perform(self.request(Method::DELETE, &["snapshots", "history", id])).await
    }

    pub async fn export(&self, id: &str) -> Result<Download> {
        self.stream(self.request(Method::GET, &["snapshots", id, "export"])).await
    }

    pub async fn import(
        &self,
        archive: impl Stream<Item = io::Result<Bytes>> + Send + 'static,
    ) -> Result<String> {
        let request = self.request(Method::POST, &["snapshots", "import"]).body(Body::wrap_stream(archive));
        Ok(self.fetch::<SnapshotId>(request).await?.snapshot_id)
    }
}
