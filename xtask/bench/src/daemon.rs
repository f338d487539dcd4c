//! A real `sandfork serve`, and the calls that rows make of it.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use reqwest::{Method, RequestBuilder};
use rustix::process::{Pid, Signal, kill_process};
use sandfork_api::{CreateSandbox, ExecOutput, SandboxDetail, SnapshotFilter, Status};
use sandfork_client::Client;
use sandfork_engine::Kind;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, ChildStdout};
use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};

use crate::{bare, tether};

/// What "lightly used" means: a shell, two programs and a small file.
pub const LIGHT_USE: &str = "sort /etc/passwd >/tmp/users && cat /tmp/users";
/// The daemon's default `--warm-count`.
const POOL: u64 = 2;
/// For what a reply or a refill leaves to do, such as freeing a machine's memory.
const CALM: Duration = Duration::from_millis(30);
const STOP_PATIENCE: Duration = Duration::from_mins(1);

pub struct Daemon {
    pub data_dir: PathBuf,
    process: Child,
    stdout: Mutex<ChildStdout>,
    api: tokio::sync::OnceCell<Api>,
    pooled: bool,
}

struct Api {
    url: String,
    client: Client,
    /// For the routes that `client` lacks.
    http: reqwest::Client,
}

impl Daemon {
    /// Call [`Self::settle`] next.
    pub fn spawn(
        program: &Path,
        data_dir: &Path,
        kind: Kind,
        firecracker: Option<&Path>,
        pooled: bool,
    ) -> Result<Self> {
        let mut command = tether::command(program);
        command
            .args(["serve", "--listen", "127.0.0.1:0", "--engine", kind.name(), "--data-dir"])
            .arg(data_dir);
        command.args((!pooled).then_some("--warm-count=0"));
        command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        command.envs(firecracker.map(|path| ("SANDFORK_FIRECRACKER", path)));
        command.stdout(Stdio::piped()).stderr(File::create(data_dir.with_extension("log"))?);
        let mut process = command.spawn().with_context(|| format!("cannot run {}", program.display()))?;
        let stdout = Mutex::new(process.stdout.take().expect("it is piped"));
        Ok(Self { data_dir: data_dir.into(), process, stdout, api: Default::default(), pooled })
    }

    async fn connect(&self) -> Result<Api> {
        let mut line = String::new();
        BufReader::new(&mut *self.stdout.lock().await).read_line(&mut line).await?;
        let Some(url) = line.trim().strip_prefix("listening on ") else {
            bail!(
                "the daemon did not start: {}",
                fs::read_to_string(self.data_dir.with_extension("log"))?.trim()
            );
        };
        let http = reqwest::Client::builder().no_proxy().tls_certs_only([]).build()?;
        Ok(Api { url: url.into(), client: Client::new(url, None)?, http })
    }

    /// Returns once the pool is full and nothing goes on, so that no sample pays for another's work.
    pub async fn settle(&self) -> Result<()> {
        self.api.get_or_try_init(|| self.connect()).await?;
        loop {
            let status: Status = serde_json::from_slice(&self.get("status").await?)?;
            ensure!(status.warnings.is_empty(), "the daemon warns: {}", status.warnings.join("; "));
            sleep(CALM).await;
            if !self.pooled || status.counts.pool_warm_ready >= POOL {
                return Ok(());
            }
        }
    }

    fn api(&self) -> &Api {
        self.api.get().expect("the daemon has settled once")
    }

    pub fn client(&self) -> &Client {
        &self.api().client
    }

    pub fn url(&self) -> &str {
        &self.api().url
    }

    /// One of its files under `/proc`.
    pub fn proc_path(&self, name: &str) -> PathBuf {
        format!("/proc/{}/{name}", self.process.id().unwrap_or_default()).into()
    }

    fn request(&self, method: Method, route: &str) -> RequestBuilder {
        self.api().http.request(method, format!("{}/{route}", self.url()))
    }

    pub async fn get(&self, route: &str) -> Result<bytes::Bytes> {
        send(self.request(Method::GET, route)).await.with_context(|| format!("GET /{route}"))
    }

    /// Posts to one of a sandbox's routes.
    pub async fn post(&self, id: &str, route: &str, body: &Value) -> Result<bytes::Bytes> {
        let request = self.request(Method::POST, &format!("sandboxes/{id}/{route}")).json(body);
        send(request).await.with_context(|| format!("POST {route}"))
    }

    pub async fn health(&self) -> Result<()> {
        self.get("healthz").await.map(drop)
    }

    pub async fn describe(&self, id: &str) -> Result<SandboxDetail> {
        Ok(serde_json::from_slice(&self.get(&format!("sandboxes/{id}")).await?)?)
    }

    pub async fn create(&self) -> Result<String> {
        Ok(self.client().create(&CreateSandbox::default()).await?)
    }

    /// Fails unless the command succeeds.
    pub async fn exec(&self, id: &str, command: &str, args: &[&str]) -> Result<()> {
        let reply = self.post(id, "exec", &json!({ "command": command, "args": args })).await?;
        let output: ExecOutput = serde_json::from_slice(&reply)?;
        ensure!(output.exit.exit_code == 0, "{command} failed: {output:?}");
        Ok(())
    }

    pub async fn exec_true(&self, id: &str) -> Result<()> {
        self.exec(id, "true", &[]).await
    }

    pub async fn shell(&self, id: &str, script: &str) -> Result<()> {
        self.exec(id, "sh", &["-ec", script]).await
    }

    pub async fn use_lightly(&self, id: &str) -> Result<()> {
        self.shell(id, LIGHT_USE).await
    }

    /// A new sandbox of the default shape that has been used lightly.
    pub async fn lightly_used(&self) -> Result<String> {
        let id = self.create().await?;
        self.use_lightly(&id).await?;
        Ok(id)
    }

    /// Deletes every sandbox and snapshot.
    pub async fn clear(&self) -> Result<()> {
        let (client, all) = (self.client(), SnapshotFilter::default());
        for sandbox in client.sandboxes(&[]).await? {
            client.destroy(&sandbox.id).await?;
        }
        for snapshot in client.snapshots(&all).await? {
            client.delete_snapshot(&snapshot.id).await?;
        }
        for snapshot in client.snapshot_history(&all).await? {
            client.delete_from_history(&snapshot.id).await?;
        }
        Ok(())
    }

    /// Machines outlive a daemon that is killed, so those that it leaves are ended too.
    pub async fn close(mut self) {
        if self.api.initialized() {
            let _ = timeout(STOP_PATIENCE, self.clear()).await;
        }
        if let Some(pid) = self.process.id().and_then(|pid| Pid::from_raw(pid.cast_signed())) {
            let _ = kill_process(pid, Signal::TERM);
        }
        let _ = timeout(STOP_PATIENCE, self.process.wait()).await;
        let _ = self.process.kill().await;
        bare::sweep(&self.data_dir).await;
    }
}

async fn send(request: RequestBuilder) -> Result<bytes::Bytes> {
    let response = request.send().await?;
    let (status, body) = (response.status(), response.bytes().await?);
    ensure!(status.is_success(), "{status}: {}", String::from_utf8_lossy(&body));
    Ok(body)
}
