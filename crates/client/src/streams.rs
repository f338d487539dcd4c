//! Background processes, terminals and previews.

use reqwest::Method;
use sandfork_api::{Exec, GrantPreview, PreviewUrl, Process, ProcessStarted, Processes};
use serde::Serialize;

use crate::{Client, ProcessInput, ProcessOutput, Result};

/// A new login shell, unless `attach` names a running one.
#[derive(Default, Serialize)]
pub struct Terminal {
    pub cols: Option<u16>,
    pub rows: Option<u16>,
    pub user: Option<String>,
    pub cwd: Option<String>,
    pub attach: Option<String>,
}

impl Client {
    /// Starts a background process, and returns its id.
    pub async fn start(&self, key: &str, exec: &Exec) -> Result<String> {
        let request = self.request(Method::POST, &["sandboxes", key, "exec-stream"]).json(exec);
        self.fetch(request).await.map(|ProcessStarted { id }| id)
    }

    /// Background processes, or else terminals.
    pub async fn processes(&self, key: &str, terminals: bool) -> Result<Vec<Process>> {
        let request = self.request(Method::GET, &["sandboxes", key, "exec-stream"]);
        self.fetch(request.query(&[("terminals", terminals)])).await.map(|Processes { sessions }| sessions)
    }

    pub async fn signal(&self, key: &str, id: &str, signal: i32) -> Result<()> {
        let request = self.request(Method::DELETE, &["sandboxes", key, "exec-stream", id]);
        self.perform(request.query(&[("signal", signal)])).await
    }

    /// What the guest still holds of a process's output, and then the rest as it comes.
    pub async fn logs(&self, key: &str, id: &str) -> Result<ProcessOutput> {
        let request = self.request(Method::GET, &["sandboxes", key, "exec-stream", id, "logs"]);
        Ok(self.open_process(request).await?.1)
    }

    /// Dropping both halves without a detach hangs the terminal up.
    pub async fn terminal(&self, key: &str, terminal: &Terminal) -> Result<(ProcessInput, ProcessOutput)> {
        self.open_process(self.request(Method::GET, &["sandboxes", key, "pty"]).query(terminal)).await
    }

    pub async fn preview_url(&self, key: &str, grant: &GrantPreview) -> Result<PreviewUrl> {
        self.fetch(self.request(Method::POST, &["sandboxes", key, "preview-url"]).json(grant)).await
    }
}
