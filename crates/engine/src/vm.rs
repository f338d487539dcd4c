//! A VMM process and its directory: what both engines have in common.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use rustix::fs::{Mode, OFlags};
use sandfork_jail::{Jail, Process, Shared, Spec};
use tokio::net::UnixStream;
use tokio::sync::watch;

use crate::{DriveSlot, Launch, Shape, blocking, console, create_writable, drive_name};

/// The one directory on disk that the VMM can write, under this name on both sides of the jail.
pub(crate) const WORK: &str = "work";
/// For any one operation. Generous, since a capture writes memory and a host can be very busy.
const PATIENCE: Duration = Duration::from_mins(2);

/// Dropping it leaves the machine running, for a later daemon to adopt.
pub struct Vm {
    pub shape: Shape,
    directory: PathBuf,
    process: Arc<Process>,
    ended: watch::Receiver<Option<String>>,
}

impl Vm {
    /// Makes the directory, lets `prepare` fill `work/` and name the rest, starts the process, and lets
    /// `configure` bring the guest to run. Removes everything if any of that fails.
    pub(crate) async fn launch<T: Send + 'static>(
        jail: &Jail,
        launch: Launch,
        prepare: impl FnOnce(&Launch, &Path, &mut Spec) -> Result<T> + Send + 'static,
        configure: impl AsyncFnOnce(&Self, Launch) -> Result<()>,
    ) -> Result<(Self, T)> {
        let directory = launch.directory.clone();
        let spawned = async {
            let (launch, spec, console, prepared) = blocking(move || {
                let work = launch.directory.join(WORK);
                fs::create_dir_all(&work).with_context(|| format!("make {}", work.display()))?;
                fs::set_permissions(&work, Permissions::from_mode(0o777))?;
                let mut spec = base_spec(&launch)?;
                let prepared = prepare(&launch, &work, &mut spec)?;
                let console = console::create(&launch.directory)?;
                Ok((launch, spec, console, prepared))
            })
            .await?;
            let reader = console::open(&directory)?;
            tracing::trace!("files ready");
            let process = jail.spawn(&spec, console).await?;
            tracing::trace!("process spawned");
            anyhow::Ok((Self::watch(process, &directory, launch.shape, reader), launch, prepared))
        };
        let (vm, launch, prepared) = spawned.await.inspect_err(|_| drop(fs::remove_dir_all(&directory)))?;
        match vm.bounded(configure(&vm, launch)).await {
            Ok(()) => Ok((vm, prepared)),
            Err(error) => {
                vm.destroy().await;
                Err(error)
            }
        }
    }

    /// The machine in `directory`, if its process still runs.
    pub fn adopt(jail: &Jail, directory: &Path, shape: Shape) -> Option<Self> {
        Some(Self::watch(jail.adopt(directory)?, directory, shape, console::open(directory).ok()?))
    }

    /// Ends the process of a directory that no record claims, and removes the directory.
    pub async fn sweep(jail: &Jail, directory: &Path) {
        if let Some(process) = jail.adopt(directory) {
            process.kill();
            process.wait().await;
        }
        remove(directory.into()).await;
    }

    fn watch(process: Process, directory: &Path, shape: Shape, reader: console::Reader) -> Self {
        let process = Arc::new(process);
        let (report, ended) = watch::channel(None);
        let watched = process.clone();
        tokio::spawn(async move { report.send_replace(Some(console::follow(reader, &watched).await)) });
        Self { shape, directory: directory.into(), process, ended }
    }

    /// The name of its directory.
    pub fn name(&self) -> String {
        self.directory.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    pub fn process(&self) -> &Process {
        &self.process
    }

    pub(crate) fn work(&self, name: &str) -> PathBuf {
        self.directory.join(WORK).join(name)
    }

    /// Opens a file in `work/`, which the VMM may have replaced with something else.
    pub(crate) fn open_work(&self, name: &str) -> Result<File> {
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        Ok(rustix::fs::open(self.work(name), flags, Mode::empty())
            .with_context(|| format!("open {name}"))?
            .into())
    }

    /// Waits until the machine is gone, and says why.
    pub async fn ended(&self) -> String {
        self.ended
            .clone()
            .wait_for(Option::is_some)
            .await
            .ok()
            .and_then(|why| why.clone())
            .unwrap_or_default()
    }

    pub async fn destroy(&self) {
        self.process.kill();
        self.ended().await;
        remove(self.directory.clone()).await;
    }

    /// Gives up on an operation when the machine ends or stays silent.
    pub(crate) async fn bounded<T>(&self, operation: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            biased;
            done = operation => match done {
                // A closed socket says less than the exit that follows it.
                Err(error) if error.is::<io::Error>() => {
                    let ended = tokio::time::timeout(Duration::from_millis(200), self.ended()).await;
                    Err(ended.map_or(error, |why| anyhow!(why)))
                }
                done => done,
            },
            why = self.ended() => Err(anyhow!(why)),
            () = tokio::time::sleep(PATIENCE) => Err(anyhow!("the engine did not answer for {PATIENCE:?}")),
        }
    }

    /// Connects to a socket in `work/`, waiting for the VMM to make it.
    pub(crate) async fn dial(&self, name: &str) -> Result<UnixStream> {
        use io::ErrorKind::{ConnectionRefused, NotFound, WouldBlock};
        loop {
            let attempt = async {
                // Through a descriptor: no link is followed, and the path fits a socket address.
                let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
                let socket = rustix::fs::open(self.work(name), flags, Mode::empty())?;
                UnixStream::connect(format!("/proc/self/fd/{}", socket.as_raw_fd())).await
            };
            match attempt.await {
                Err(error) if matches!(error.kind(), NotFound | ConnectionRefused | WouldBlock) => {
                    tokio::time::sleep(Duration::from_micros(500)).await;
                }
                connected => return connected.with_context(|| format!("connect to {name}")),
            }
        }
    }

    /// Reads the state file that the VMM wrote in its scratch directory.
    pub(crate) fn read_state(&self, name: &str) -> Result<Vec<u8>> {
        const LIMIT: u64 = 16 << 20;
        let mut state = Vec::new();
        let file: File = self.process.open_scratch(name).context("open the saved state")?;
        io::Read::read_to_end(&mut io::Read::take(&file, LIMIT), &mut state)?;
        anyhow::ensure!((state.len() as u64) < LIMIT, "the saved state is larger than {LIMIT} bytes");
        file.set_len(0)?;
        Ok(state)
    }
}

async fn remove(directory: PathBuf) {
    if let Err(error) = tokio::fs::remove_dir_all(&directory).await {
        tracing::warn!(directory = %directory.display(), %error, "cannot remove a machine's files");
    }
}

pub(crate) fn read_only(source: &Path, name: impl Into<String>) -> Shared {
    Shared { source: source.into(), name: name.into(), writable: false }
}

fn base_spec(launch: &Launch) -> Result<Spec> {
    let mut files = vec![
        Shared { source: launch.directory.join(WORK), name: WORK.into(), writable: true },
        read_only(&launch.bundle.directory, crate::bundle::NAME),
        read_only(&launch.image, "image"),
        read_only(&launch.modules, "modules"),
    ];
    match &launch.origin {
        crate::Origin::Boot { kernel, initrd } => {
            files.extend([read_only(kernel, "kernel"), read_only(initrd, "initrd")])
        }
        crate::Origin::Snapshot { memory, .. } => files.push(read_only(memory, "memory")),
    }
    for (index, slot) in launch.shape.drives.into_iter().flatten().enumerate() {
        let name = drive_name(index);
        let source = launch.drives.get(index).cloned().unwrap_or_else(|| launch.directory.join(&name));
        if index >= launch.drives.len() {
            let size_mib = if let DriveSlot::ReadOnly { size_mib } = slot { size_mib } else { 1 };
            create_writable(&source)?.set_len(u64::from(size_mib) << 20)?;
        }
        files.push(Shared { source, name, writable: slot == DriveSlot::Writable });
    }
    Ok(Spec {
        directory: launch.directory.clone(),
        command: launch.bundle.command(),
        files,
        vcpus: launch.shape.vcpus,
        memory_mib: launch.shape.memory_mib,
        ..Spec::default()
    })
}
