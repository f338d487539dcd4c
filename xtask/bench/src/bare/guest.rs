//! A running bare guest, and the raw channel to its agent.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use sandfork_engine::{Kind, Link, Vm};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::Mutex;

use super::{full_snapshot, order};

const PIECE: usize = 256 << 10;
/// Between attempts to reach a guest that is still booting.
const MAX_PAUSE: Duration = Duration::from_millis(50);
/// For the engine to say why a link broke.
const LAST_WORDS: Duration = Duration::from_secs(3);

pub struct Guest {
    kind: Kind,
    pub(super) vm: Vm,
    link: Mutex<Option<Link>>,
}

impl Guest {
    /// The caller bounds the wait.
    pub(super) async fn connect(kind: Kind, vm: Vm) -> Result<Self> {
        let retry = async {
            let mut pause = Duration::from_millis(1);
            loop {
                if let Ok(link) = kind.engine().connect(&vm).await {
                    return link;
                }
                tokio::time::sleep(pause).await;
                pause = MAX_PAUSE.min(pause * 2);
            }
        };
        let link = tokio::select! { link = retry => link, why = vm.ended() => bail!(why) };
        Ok(Self { kind, vm, link: Mutex::new(Some(link)) })
    }

    async fn order(&self, verb: u8, length: usize) -> Result<()> {
        self.order_with(verb, length, &[]).await
    }

    async fn order_with(&self, verb: u8, length: usize, text: &[u8]) -> Result<()> {
        let Err(error) = self.exchange(verb, length, text).await else { return Ok(()) };
        let why = tokio::time::timeout(LAST_WORDS, self.vm.ended()).await;
        Err(error.context(format!("the bare guest: {}", why.unwrap_or_else(|_| "it still runs".into()))))
    }

    async fn exchange(&self, verb: u8, length: usize, text: &[u8]) -> Result<()> {
        let mut link = self.link.lock().await;
        let Link { reader, writer, .. } = link.as_mut().context("it has hung up")?;
        let mut request = [verb; order::SIZE];
        request[1..].copy_from_slice(&(length as u64).to_le_bytes());
        writer.write_all(&[&request, text].concat()).await?;
        let mut buffer = vec![1; length.min(PIECE)];
        for done in (text.len()..length).step_by(PIECE) {
            let piece = &mut buffer[..(length - done).min(PIECE)];
            match verb {
                order::SINK => writer.write_all(piece).await?,
                _ => drop(reader.read_exact(piece).await?),
            }
        }
        ensure!(reader.read_u8().await? == verb, "the bare agent is out of step");
        Ok(())
    }

    pub async fn echo(&self) -> Result<()> {
        self.order(order::ECHO, 0).await
    }

    /// Runs `/bin/true`.
    pub async fn exec(&self) -> Result<()> {
        self.order(order::SPAWN, 0).await
    }

    pub async fn shell(&self, script: &str) -> Result<()> {
        self.order_with(order::SHELL, script.len(), script.as_bytes()).await
    }

    pub async fn upload(&self, bytes: usize) -> Result<()> {
        self.order(order::SINK, bytes).await
    }

    pub async fn download(&self, bytes: usize) -> Result<()> {
        self.order(order::SOURCE, bytes).await
    }

    pub(super) async fn sync(&self) -> Result<()> {
        self.order(order::SYNC, 0).await
    }

    /// Leaves the agent waiting for a link, as it should be in a template.
    pub(super) async fn hang_up(&self) -> Result<()> {
        self.order(order::HANG_UP, 0).await?;
        *self.link.lock().await = None;
        Ok(())
    }

    /// The engine's own snapshot of all memory, synced to `file`. The guest is left paused.
    pub async fn full_snapshot(&self, file: &Path) -> Result<()> {
        match self.kind {
            Kind::Firecracker => full_snapshot::firecracker(&self.vm, file).await,
            Kind::QemuKvm | Kind::QemuEmulated => full_snapshot::qemu(&self.vm, file).await,
        }
    }

    /// Measured as the daemon measures a sandbox's.
    pub fn private_memory_bytes(&self) -> Result<u64> {
        Ok(self.vm.process().usage().context("the bare guest is gone")?.private_memory_bytes)
    }

    pub async fn destroy(self) {
        self.vm.destroy().await;
    }
}

/// A row that fails must not leave a guest to slow the next.
impl Drop for Guest {
    fn drop(&mut self) {
        self.vm.process().kill();
    }
}
