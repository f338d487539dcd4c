//! What this machine offers to guests: an engine, a jail, guest files, and room.

use std::num::NonZero;
use std::sync::{Arc, LazyLock};

use anyhow::Context;
use sandfork_api::{Code, Result};
use sandfork_engine::{Bundle, Installed, Plan};
use sandfork_jail::{Cgroups, Jail};
use sandfork_net::Uplink;
use sandfork_store::{DataDir, GuestFiles, Manifest, Store};
use tokio_util::task::TaskTracker;

use crate::metrics::Metrics;
use crate::{AGENT, Config, Progress, Role};

/// What a start needs of the host's memory before its guest has done anything, and what is left to the host.
const MEMORY_PER_START: u64 = 32 << 20;
const MEMORY_RESERVE: u64 = 256 << 20;
const DISK_RESERVE: u64 = 32 << 20;

pub struct Host {
    pub store: Store,
    pub jail: Jail,
    pub engine: Installed,
    pub guest: GuestFiles,
    pub uplink: Arc<Uplink>,
    /// Those under way.
    pub starts: TaskTracker,
    pub metrics: Metrics,
}

/// Finding it out reads several files.
static CORES: LazyLock<usize> =
    LazyLock::new(|| std::thread::available_parallelism().map_or(1, NonZero::get));

/// How many starts or captures to run at once. They wait for the disk part of the time.
pub fn parallelism() -> usize {
    2 * *CORES
}

impl Host {
    pub async fn prepare(config: &Config, progress: &Progress) -> anyhow::Result<Self> {
        let directory = DataDir::claim(&config.data_dir, config.role)?;
        let (root, engines) = (directory.root().to_owned(), directory.root().join("engines"));
        let uplink =
            Arc::new(Uplink::new(config.uplink.clone(), directory.state().join("authority-v1.pem"))?);
        let plan = Plan::make(config.engine, config.firecracker.as_deref(), &engines)?;
        let daemon = config.role == Role::Daemon;
        let cgroups = (daemon && config.jail).then(|| Cgroups::find().and_then(Cgroups::claim));
        let cgroups = cgroups
            .and_then(|found| found.inspect_err(|why| tracing::info!("no cgroup limits: {why:#}")).ok());
        let engine = plan.install(&engines, &**progress).await?;

        let (guests, progress) = (root.join("guest"), progress.clone());
        let files = tokio::task::spawn_blocking(move || sandfork_image::prepare(&guests, AGENT, &*progress))
            .await??;
        let guest = GuestFiles {
            kernel: directory.relative(&files.kernel)?,
            initrd: directory.relative(&files.initrd)?,
            modules: directory.relative(&files.modules)?,
            image: directory.relative(&files.image)?,
        };
        let jail = Jail { confined: config.jail, tethered: !daemon, base: root, cgroups };
        Ok(Self {
            store: Store::open(directory)?,
            jail,
            engine,
            guest,
            uplink,
            starts: TaskTracker::new(),
            metrics: Metrics::new(),
        })
    }

    /// The engine that can load `manifest`'s memory: the one it pins, or else ours if that is the same.
    pub fn bundle_for(&self, manifest: &Manifest) -> Result<Bundle> {
        let (made_by, ours) = (&manifest.engine, &self.engine.identity);
        let pinned = Bundle { directory: self.store.path(&manifest.bundle) };
        if made_by.kind == ours.kind && made_by.cpu == ours.cpu && pinned.exists() {
            return Ok(pinned);
        }
        (made_by == ours).then(|| self.engine.bundle.clone()).ok_or_else(|| {
            Code::SnapshotIncompatible.because(format!(
                "this memory was saved by {made_by}, and {ours} cannot load it; the snapshot is intact, and \
                 `?memory=false` starts from its disk alone"
            ))
        })
    }

    pub fn has_two_cores_for_each_start(&self) -> bool {
        2 * self.starts.len() <= *CORES
    }

    /// Total and free bytes of the data directory's file system.
    pub fn disk_space(&self) -> anyhow::Result<(u64, u64)> {
        let space =
            rustix::fs::statvfs(self.store.directory().root()).context("measure the data directory")?;
        Ok((space.f_blocks * space.f_frsize, space.f_bavail * space.f_frsize))
    }

    /// Refuses `starts` more machines if the host is short of memory or disk now.
    pub fn admit(&self, starts: u32) -> Result<()> {
        let memory = std::fs::read_to_string("/proc/meminfo").unwrap_or_default();
        let available = memory
            .lines()
            .find_map(|line| line.strip_circumfix("MemAvailable:", "kB")?.trim().parse::<u64>().ok());
        if let Some(kib) =
            available.filter(|kib| kib << 10 < MEMORY_RESERVE + MEMORY_PER_START * u64::from(starts))
        {
            let message =
                format!("the host has only {} MiB of memory left; suspend or delete sandboxes", kib >> 10);
            return Err(Code::OutOfCapacity.because(message));
        }
        match self.disk_space() {
            Ok((_, free @ ..DISK_RESERVE)) => Err(Code::OutOfDisk.because(format!(
                "the data directory has only {} MiB left; free disk space, or delete snapshots or sandboxes",
                free >> 20
            ))),
            _ => Ok(()),
        }
    }
}
