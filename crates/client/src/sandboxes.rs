//! The life of a sandbox.

use reqwest::Method;
use sandfork_api::{
    CreateSandbox, ForkSandbox, Sandbox, SandboxForks, SandboxId, SandboxList, SnapshotId, Stopped,
};

use crate::{Client, Result};

impl Client {
    pub async fn create(&self, settings: &CreateSandbox) -> Result<String> {
        Ok(self.fetch::<SandboxId>(self.request(Method::POST, &["sandboxes"]).json(settings)).await?.id)
    }

    /// The sandboxes that have all of `tags`.
    pub async fn sandboxes(&self, tags: &[(String, String)]) -> Result<Vec<Sandbox>> {
        let filters: Vec<_> = tags.iter().map(|(key, value)| (format!("tag.{key}"), value)).collect();
        Ok(self
            .fetch::<SandboxList>(self.request(Method::GET, &["sandboxes"]).query(&filters))
            .await?
            .sandboxes)
    }

    pub async fn destroy(&self, key: &str) -> Result<()> {
        self.perform(self.request(Method::DELETE, &["sandboxes", key]).query(&[("keep", false)])).await
    }

    /// Ends a sandbox, keeping a snapshot of it unless it is ephemeral.
    pub async fn stop(&self, key: &str) -> Result<Stopped> {
        self.fetch(self.request(Method::DELETE, &["sandboxes", key])).await
    }

    pub async fn suspend(&self, key: &str) -> Result<()> {
        self.perform(self.request(Method::POST, &["sandboxes", key, "suspend"])).await
    }

    pub async fn snapshot(&self, key: &str, stop: bool) -> Result<String> {
        let request = self.request(Method::POST, &["sandboxes", key, "snapshot"]).query(&[("stop", stop)]);
        Ok(self.fetch::<SnapshotId>(request).await?.snapshot_id)
    }

    pub async fn fork(&self, key: &str, fork: &ForkSandbox) -> Result<SandboxForks> {
        self.fetch(self.request(Method::POST, &["sandboxes", key, "fork"]).json(fork)).await
    }

    pub async fn rollback(&self, key: &str, snapshot_id: &str) -> Result<()> {
        let to = SnapshotId { snapshot_id: snapshot_id.to_owned() };
        self.perform(self.request(Method::POST, &["sandboxes", key, "rollback"]).json(&to)).await
    }
}
