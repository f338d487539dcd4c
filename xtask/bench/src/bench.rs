//! What rows share: the daemons, the bare engine, and how much to measure.

use std::cell::Cell;
use std::io::PipeWriter;
use std::path::{Path, PathBuf};
use std::{env, fs, thread};

use anyhow::{Context, Result, ensure};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sandfork_engine::{Kind, Plan, Shape};
use tempfile::TempDir;
use tokio::sync::OnceCell;

use crate::bare::{Bare, Guest};
use crate::daemon::Daemon;
use crate::finding::{interleave, time};
use crate::inputs::{Inputs, note, share};
use crate::report::Setting;
use crate::{Options, janitor};

/// The daemon's default, which set-up checks.
pub const SHAPE: Shape =
    Shape { vcpus: 2, memory_mib: 512, disk_mib: 8 << 10, drives: sandfork_engine::NO_DRIVES };

pub struct Bench {
    pub options: Options,
    pub inputs: Inputs,
    daemon: OnceCell<Daemon>,
    without_pool: OnceCell<Daemon>,
    bare: OnceCell<Bare>,
    /// A bare guest that has run commands before.
    resident: OnceCell<Guest>,
    /// One `/healthz` and one bare echo, measured before each row.
    call_allowance: Cell<f64>,
    directory: TempDir,
    /// Dropped last, so that after an orderly end the janitor finds nothing to do.
    _janitor: PipeWriter,
}

pub fn in_lab() -> bool {
    env::var_os("SANDFORK_LAB").is_some()
}

impl Bench {
    pub fn new(options: Options, inputs: Inputs) -> Result<Self> {
        let limit = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit })?;
        let directory = fs::create_dir_all(&inputs.parent)
            .and_then(|()| TempDir::with_prefix_in("bench-", &inputs.parent))
            .with_context(|| format!("cannot create a directory in {}", inputs.parent.display()))?;
        Ok(Self {
            options,
            inputs,
            daemon: OnceCell::new(),
            without_pool: OnceCell::new(),
            bare: OnceCell::new(),
            resident: OnceCell::new(),
            call_allowance: Cell::default(),
            _janitor: janitor::hire(directory.path())?,
            directory,
        })
    }

    /// A name in the run's own directory.
    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub async fn set_up(&self) -> Result<Setting> {
        note("booting the templates");
        let (data, bare) = (self.path("daemon"), self.path("bare"));
        share(&self.inputs.guest, &data.join("guest"))?;
        share(&data.join("guest"), &bare.join("guest"))?;
        // The daemon finds this copy of the engine, and runs the very same files.
        let engines = data.join("engines");
        let plan = Plan::make(self.options.engine, self.options.firecracker.as_deref(), &engines)?;
        let engine = plan.install(&engines, &note).await?;
        let identity = engine.identity.clone();
        // One boot at a time: side by side in a busy lab, they outlast the daemon's patience.
        let daemon = self.start_daemon(&self.daemon, &data, identity.kind, true).await?;
        let bare =
            self.bare.get_or_try_init(|| Bare::prepare(&bare, engine, &self.inputs.bare_agent)).await?;
        self.resident.get_or_try_init(|| bare.start()).await?;

        let sandbox = daemon.describe(&daemon.create().await?).await?.sandbox;
        let shape = Shape {
            vcpus: sandbox.vcpu_count,
            memory_mib: sandbox.mem_size_mib,
            disk_mib: sandbox.disk_size_mib,
            ..SHAPE
        };
        ensure!(shape == SHAPE, "the daemon's default is {shape:?}, but the bare guest is {SHAPE:?}");
        Ok(Setting {
            engine: format!("{} {}", identity.kind.name(), identity.version),
            emulated: identity.kind == Kind::QemuEmulated || in_lab(),
            in_lab: in_lab(),
            cpu: sandfork_engine::cpu_name()?,
            cores: thread::available_parallelism()?.get(),
            memory_mib: rustix::system::sysinfo().totalram >> 20,
            kernel: rustix::system::uname().release().to_string_lossy().into(),
            file_system: file_system(&data)?,
            quick: self.options.quick,
        })
    }

    /// The daemon is in `slot` before anything is awaited, so that [`Self::close`] always finds it.
    async fn start_daemon<'a>(
        &self,
        slot: &'a OnceCell<Daemon>,
        data: &Path,
        kind: Kind,
        pooled: bool,
    ) -> Result<&'a Daemon> {
        let firecracker = self.options.firecracker.as_deref();
        let spawn = async || Daemon::spawn(&self.inputs.sandfork, data, kind, firecracker, pooled);
        let daemon = slot.get_or_try_init(spawn).await?;
        daemon.settle().await?;
        Ok(daemon)
    }

    /// With default settings.
    pub fn daemon(&self) -> &Daemon {
        self.daemon.get().expect("rows run after set-up")
    }

    pub async fn daemon_without_pool(&self) -> Result<&Daemon> {
        let data = self.path("no-pool");
        if !data.exists() {
            for part in ["guest", "engines", "templates"] {
                share(&self.daemon().data_dir.join(part), &data.join(part))?;
            }
        }
        self.start_daemon(&self.without_pool, &data, self.bare().kind(), false).await
    }

    pub fn bare(&self) -> &Bare {
        self.bare.get().expect("rows run after set-up")
    }

    pub fn resident(&self) -> &Guest {
        self.resident.get().expect("rows run after set-up")
    }

    fn daemons(&self) -> impl Iterator<Item = &Daemon> {
        [&self.daemon, &self.without_pool].into_iter().filter_map(OnceCell::get)
    }

    /// Removes what the row before left, and measures the allowance.
    pub async fn begin_row(&self) -> Result<()> {
        for daemon in self.daemons() {
            daemon.clear().await?;
        }
        // Or the row's first sync would pay for it.
        rustix::fs::syncfs(fs::File::open(self.directory.path())?)?;
        self.daemon().settle().await?;
        self.resident().exec().await?;
        let round = async || Ok([time(self.daemon().health()).await?, time(self.resident().echo()).await?]);
        let [health, echo] = interleave(self.load(100, 20), round).await?;
        self.call_allowance.set(health.median() + echo.median());
        Ok(())
    }

    /// In milliseconds, for a ratio to bare of work that takes this many HTTP calls.
    pub fn allowance(&self, calls: u32) -> f64 {
        self.call_allowance.get() * f64::from(calls)
    }

    /// How many samples to take, in a row that usually takes `usual`.
    pub fn rounds(&self, usual: u32) -> u32 {
        self.options.samples.unwrap_or(self.load(usual, usual.div_ceil(5)))
    }

    pub fn load<T>(&self, usual: T, quick: T) -> T {
        if self.options.quick { quick } else { usual }
    }

    pub async fn close(mut self) {
        for daemon in [self.daemon.take(), self.without_pool.take()].into_iter().flatten() {
            daemon.close().await;
        }
        if let Some(bare) = self.bare.take() {
            bare.close().await;
        }
    }
}

fn file_system(path: &Path) -> Result<String> {
    let device = rustix::fs::stat(path)?.st_dev;
    let device = format!("{}:{}", rustix::fs::major(device), rustix::fs::minor(device));
    let mounts = fs::read_to_string("/proc/self/mountinfo")?;
    let mount = mounts.lines().find(|line| line.split(' ').nth(2) == Some(&device));
    Ok(mount
        .and_then(|line| line.split_once(" - ")?.1.split(' ').next())
        .unwrap_or("an unknown file system")
        .into())
}
