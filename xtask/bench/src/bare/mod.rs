//! The floor: the daemon's engine, flags, kernel, image and template format, with no daemon, jail or cgroup,
//! and with the bare agent as PID 1.

mod full_snapshot;
mod guest;
#[path = "../../../bare-agent/src/order.rs"]
mod order;

use std::cell::Cell;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
pub use guest::Guest;
use sandfork_engine::{Installed, Kind, Launch, Origin, Shape, Vm};
use sandfork_jail::Jail;
use sandfork_store::{Capture, DataDir, GuestFiles, Manifest, Role, Store, View};

use crate::bench::SHAPE;
use crate::finding::timed;
use crate::inputs::note;

const SHELF: &str = "templates";
/// For a guest to finish what it was doing, and go idle.
const CALM: Duration = Duration::from_millis(300);

pub struct Bare {
    host: Host,
    template: Template,
}

struct Host {
    store: Store,
    jail: Jail,
    engine: Installed,
    files: GuestFiles,
    launches: Cell<u32>,
    engines_own_network: Cell<bool>,
}

/// All that a start needs, found beforehand so that no start pays for it.
pub struct Template {
    capture: Capture,
    memory: Arc<View>,
    disk: Vec<PathBuf>,
}

fn no_jail(root: &Path) -> Jail {
    Jail { confined: false, tethered: true, base: root.into(), cgroups: None }
}

/// Ends every machine that still runs in a data directory.
pub async fn sweep(root: &Path) {
    for machine in fs::read_dir(root.join("state/vms")).into_iter().flatten().flatten() {
        Vm::sweep(&no_jail(root), &machine.path()).await;
    }
}

impl Bare {
    /// `root` becomes a data directory, and already holds a guest.
    pub async fn prepare(root: &Path, engine: Installed, agent: &[u8]) -> Result<Self> {
        let directory = DataDir::claim(root, Role::Daemon)?;
        fs::create_dir(root.join(SHELF))?;
        let guest = sandfork_image::prepare(&directory.root().join("guest"), agent, &|_| {})?;
        let files = GuestFiles {
            kernel: directory.relative(&guest.kernel)?,
            initrd: directory.relative(&guest.initrd)?,
            modules: directory.relative(&guest.modules)?,
            image: directory.relative(&guest.image)?,
        };
        let jail = no_jail(directory.root());
        let host = Host {
            store: Store::open(directory)?,
            jail,
            engine,
            files,
            launches: Cell::default(),
            engines_own_network: Cell::default(),
        };
        Ok(Self { template: host.boot(SHAPE).await.context("cannot boot the bare guest")?, host })
    }

    pub fn kind(&self) -> Kind {
        self.host.engine.identity.kind
    }

    /// A template of another shape than the default.
    pub async fn boot(&self, shape: Shape) -> Result<Template> {
        note(&format!("booting a bare guest with {} MiB", shape.memory_mib));
        self.host.boot(shape).await
    }

    /// Returns when its first command has.
    pub async fn start_from(&self, template: &Template) -> Result<Guest> {
        let manifest = &template.capture.manifest;
        let origin = Origin::Snapshot {
            state: manifest.state.clone(),
            memory: template.memory.path.clone(),
            patch: None,
        };
        self.host.launch(manifest.shape, template.disk.clone(), origin).await
    }

    pub async fn start(&self) -> Result<Guest> {
        self.start_from(&self.template).await
    }

    pub async fn start_on_engines_own_network(&self) -> Result<Guest> {
        self.host.engines_own_network.set(true);
        let started = self.start().await;
        self.host.engines_own_network.set(false);
        started
    }

    pub async fn time_start(&self) -> Result<f64> {
        let (took, guest) = timed(self.start()).await?;
        guest.destroy().await;
        Ok(took)
    }

    pub async fn close(self) {
        sweep(self.host.store.directory().root()).await;
    }
}

impl Host {
    async fn launch(&self, shape: Shape, disk: Vec<PathBuf>, origin: Origin) -> Result<Guest> {
        self.launches.update(|count| count + 1);
        let launch = Launch {
            directory: self.store.directory().vms().join(self.launches.get().to_string()),
            bundle: self.engine.bundle.clone(),
            shape,
            image: self.store.path(&self.files.image),
            modules: self.store.path(&self.files.modules),
            disk,
            drives: Vec::new(),
            origin,
            engines_own_network: self.engines_own_network.get(),
        };
        let kind = self.engine.identity.kind;
        let guest = Guest::connect(kind, kind.engine().start(&self.jail, launch).await?.0).await?;
        guest.exec().await?;
        Ok(guest)
    }

    async fn boot(&self, shape: Shape) -> Result<Template> {
        let (store, engine) = (&self.store, self.engine.identity.kind.engine());
        let format = |path: &Path| sandfork_image::format_disk(path, shape.disk_mib);
        let blank = store.adopt_disk(SHELF, format)?;
        let origin =
            Origin::Boot { kernel: store.path(&self.files.kernel), initrd: store.path(&self.files.initrd) };
        let guest = self.launch(shape, vec![store.path(&blank.path)], origin).await?;
        // Or every start would have to write out what the boot left dirty.
        guest.sync().await?;
        guest.hang_up().await?;
        tokio::time::sleep(CALM).await;
        let base = Manifest {
            shape,
            engine: self.engine.identity.clone(),
            bundle: String::new(),
            guest: self.files.clone(),
            state: Vec::new(),
            memory: Default::default(),
            memory_layers: Vec::new(),
            disk: vec![blank],
            surroundings: Default::default(),
        };
        let (capture, _) =
            store.copy(base, engine.pause(&guest.vm).await?, Some(SHELF.into())).await?.seal().await?;
        guest.destroy().await;
        let (memory, _) = store.view(capture.manifest.clone(), 0).await?;
        let (disk, _) = store.disk_paths(capture.manifest.clone(), false).await?;
        Ok(Template { capture, memory, disk })
    }
}
