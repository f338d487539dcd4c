//! What a started machine gets from its sandbox's settings: drives, a rate limit, authorities and a network.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::Arc;
use std::time::Duration;

use sandfork_api::{Code, Error, Result};
use sandfork_net::{Network, Uplink};
use sandfork_protocol::network::GUEST;
use sandfork_protocol::{DriveSetup, Opened, Request};
use sandfork_store::{Manifest, Settings};

use super::{Agent, Machine, START_PATIENCE, engine_of};
use crate::drives::has_writer;
use crate::errors::Coded;
use crate::host::Host;

/// A guest cannot hold a start up for longer by hiding its connections.
const LISTING_PATIENCE: Duration = Duration::from_secs(5);
const MAX_LISTING: usize = 8 << 20;

impl Host {
    /// The guest in `manifest` has the file systems of `drives` in its memory, as they were then.
    pub fn require_unchanged(&self, manifest: &Manifest, drives: &[String]) -> Result<()> {
        for (index, stamp) in manifest.surroundings.drive_stamps.iter().enumerate() {
            let id = drives
                .get(index)
                .ok_or_else(|| Code::Conflict.because("the snapshot needs drives that are not attached"))?;
            if self.store.drive_stamp(id).internal("start the machine")? != Some(*stamp) {
                return Err(Code::Conflict.because(format!(
                    "drive {id} has changed since the snapshot, whose memory would corrupt it; `?memory=false` \
                     starts from the snapshot's disk, with the drive as it is now"
                )));
            }
        }
        Ok(())
    }
}

impl Machine {
    /// Or else destroys it.
    pub async fn outfitted(mut self, settings: &Settings, network: &Arc<Network>) -> Result<Self> {
        match self.outfit(settings, network).await {
            Ok(()) => Ok(self),
            Err(error) => {
                if has_writer(&settings.drives) {
                    let _ = self.freeze(true).await;
                }
                self.destroy(error.clone()).await;
                Err(error)
            }
        }
    }

    async fn outfit(&mut self, settings: &Settings, network: &Arc<Network>) -> Result<()> {
        self.limit = settings.rate_limit;
        self.throttle().await?;
        if !settings.drives.is_empty() && self.base.surroundings.drive_stamps.is_empty() {
            self.set_drives_up(settings).await?;
        }
        let certificates =
            self.host.uplink.certificates(!settings.secrets.is_empty()).internal("vouch for secrets")?;
        if !certificates.is_empty() {
            match self.trust(certificates).await {
                // A user who filled the disk must not make the sandbox unable to start.
                Err(Error { code: Code::GuestError | Code::FileNotFound, message }) => {
                    tracing::info!("{message:?}")
                }
                trusted => trusted?,
            }
        }
        network.recall(&self.base.surroundings.lookups);
        self.connect(network, self.base.surroundings.had_connections).await
    }

    async fn trust(&self, certificates: String) -> Result<()> {
        let ask = async |roots| {
            self.agent
                .ask::<bool>(&Request::Trust { certificates: certificates.clone(), roots }, START_PATIENCE)
                .await
        };
        // Programs will be pointed at the guest's list, which must not hold ours alone.
        if !ask(None).await? {
            ask(tokio::task::spawn_blocking(Uplink::hosts_roots).await.ok()).await?;
        }
        Ok(())
    }

    /// An engine may have saved the limit of another sandbox with the machine.
    pub(super) async fn throttle(&self) -> Result<()> {
        if self.limit.is_none() && !self.base.surroundings.was_throttled {
            return Ok(());
        }
        let limit = self.limit.unwrap_or_default();
        let throttled =
            engine_of(&self.base).throttle(&self.vm, limit.bandwidth_bytes_per_sec, limit.ops_per_sec);
        throttled.await.or_code(Code::SandboxFailed, "limit the disks")
    }

    async fn set_drives_up(&self, settings: &Settings) -> Result<()> {
        let (mut drives, engine) = (Vec::new(), engine_of(&self.base));
        for (index, drive) in settings.drives.iter().enumerate() {
            let sized = async {
                let bytes = std::fs::metadata(self.host.store.drive_path(&drive.id))?.len();
                if !drive.read_only {
                    engine.announce_size(&self.vm, index, bytes).await?;
                }
                Ok(bytes)
            };
            let bytes = sized.await.or_code(Code::SandboxFailed, "attach a drive")?;
            drives.push(DriveSetup {
                bytes,
                read_only: drive.read_only,
                mount_path: drive.mount_path.clone(),
            });
        }
        self.agent.ask(&Request::SetUpDrives(drives), START_PATIENCE).await
    }

    /// `has_stale` says that the guest may be waiting on connections which ended with another machine or daemon.
    pub(super) async fn connect(&mut self, network: &Arc<Network>, has_stale: bool) -> Result<()> {
        let attached = self.vm.process().wire().and_then(|wire| Ok(network.attach(wire)?));
        let attachment =
            self.attachment.insert(attached.or_code(Code::SandboxFailed, "connect the network")?);
        if has_stale {
            let listing =
                futures_util::future::join_all(["tcp", "tcp6"].map(|table| read_table(&self.agent, table)));
            let tables = tokio::time::timeout(LISTING_PATIENCE, listing).await.unwrap_or_default();
            attachment.reset_stale(
                tables.iter().flatten().flat_map(|table| table.lines()).filter_map(connection).collect(),
            );
        }
        Ok(())
    }
}

async fn read_table(agent: &Agent, name: &str) -> Option<String> {
    let request = Request::Read { path: format!("/proc/net/{name}"), range: None };
    let (_, mut call): (Opened, _) = agent.open(&request, LISTING_PATIENCE).await.ok()?;
    let mut table = Vec::new();
    while table.len() < MAX_LISTING
        && let Ok(Some(data)) = call.receiver.data().await
    {
        table.extend(data);
    }
    String::from_utf8(table).ok()
}

/// The guest's port and its peer, if that line of the kernel's table is a connection through the network card.
fn connection(line: &str) -> Option<(u16, SocketAddrV4)> {
    const TIME_WAIT: &str = "06";
    const LISTEN: &str = "0A";
    let end = |field: &str| {
        let (ip, port) = field.trim_prefix("0000000000000000FFFF0000").split_once(':')?;
        let ip = Ipv4Addr::from(u32::from_str_radix(ip, 16).ok()?.to_le_bytes());
        Some(SocketAddrV4::new(ip, u16::from_str_radix(port, 16).ok().filter(|&port| port != 0)?))
    };
    let mut fields = line.split_whitespace().skip(1);
    let (local, peer, state) = (end(fields.next()?)?, end(fields.next()?)?, fields.next()?);
    (*local.ip() == GUEST && *peer.ip() != GUEST && ![TIME_WAIT, LISTEN].contains(&state))
        .then_some((local.port(), peer))
}
