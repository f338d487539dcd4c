//! QEMU and Firecracker behind one trait. Nothing above it asks which of them runs.
//!
//! An engine keeps no state: each operation reaches the VMM through the sockets in its directory, so a
//! restarted daemon can carry on with a machine that its predecessor started.

mod bundle;
mod console;
mod firecracker;
mod qemu;
mod select;
mod vm;

use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::Result;
use async_trait::async_trait;
pub use bundle::Bundle;
pub use firecracker::download::{RELEASE as FIRECRACKER_RELEASE, download as download_firecracker};
use sandfork_blocks::Layered;
use sandfork_jail::Jail;
pub use select::{EngineChoice, Installed, Plan, cpu_name, hardware_virtualization};
use serde::{Deserialize, Serialize};
use tokio::io::BufReader;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
pub use vm::Vm;

/// Kernel parameters for every guest. A panic or reboot ends the VMM. Huge pages would turn one touched byte
/// into 2 MiB of private memory in every fork. The security modules left out have no policy to enforce.
/// Interrupts go to the processor that the agent runs on.
const KERNEL_PARAMETERS: &str = "console=ttyS0 quiet panic=-1 cryptomgr.notests init_on_alloc=0 audit=0 nowatchdog \
    swiotlb=noforce transparent_hugepage=madvise lsm=landlock,yama rcupdate.rcu_expedited=1 noautogroup irqaffinity=0";

/// Raise it when kernel parameters or devices change, so that templates boot anew.
pub const MACHINE_REVISION: u32 = 2;

fn mac_address() -> String {
    sandfork_protocol::network::GUEST_MAC.map(|byte| format!("{byte:02x}")).join(":")
}

/// What cannot change once a guest has booted.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Shape {
    pub vcpus: u32,
    pub memory_mib: u32,
    pub disk_mib: u32,
    pub drives: DriveSlots,
}

pub type DriveSlots = [Option<DriveSlot>; 8];
pub const NO_DRIVES: DriveSlots = [None; _];

/// A device for a user's drive. A guest boots with a placeholder in it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum DriveSlot {
    Writable,
    /// QEMU cannot tell a guest that a read-only disk has a new size.
    ReadOnly {
        size_mib: u32,
    },
}

impl Shape {
    /// The name that each drive's file and device have for the engine, and whether it is read-only.
    fn drive_names(self) -> impl Iterator<Item = (String, bool)> {
        self.drives
            .into_iter()
            .flatten()
            .enumerate()
            .map(|(index, slot)| (drive_name(index), slot != DriveSlot::Writable))
    }

    pub fn memory_blocks(self) -> u64 {
        u64::from(self.memory_mib) << 8
    }

    pub fn disk_blocks(self) -> u64 {
        u64::from(self.disk_mib) << 8
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    Firecracker,
    QemuKvm,
    QemuEmulated,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Firecracker => "firecracker",
            Self::QemuKvm | Self::QemuEmulated => "qemu",
        }
    }

    pub fn engine(self) -> &'static dyn Engine {
        match self {
            Self::Firecracker => &firecracker::Firecracker,
            Self::QemuKvm => &qemu::Qemu { emulated: false },
            Self::QemuEmulated => &qemu::Qemu { emulated: true },
        }
    }
}

/// Saved state loads only where all of this is the same.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub kind: Kind,
    pub version: String,
    /// The host's processor, which a guest sees unless it is emulated.
    pub cpu: Option<String>,
}

impl std::fmt::Display for Identity {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "{} {} ", self.kind.name(), self.version)?;
        self.cpu.as_ref().map_or(Ok(()), |_| write!(out, "with KVM on "))?;
        write!(out, "{}", self.cpu.as_deref().unwrap_or("under emulation"))
    }
}

pub struct Launch {
    /// Made by the launch, and removed by [`Vm::destroy`].
    pub directory: PathBuf,
    pub bundle: Bundle,
    pub shape: Shape,
    pub image: PathBuf,
    pub modules: PathBuf,
    /// A raw file, then the qcow2 layers above it. The guest writes to a disk of its own that starts as this.
    pub disk: Vec<PathBuf>,
    /// The files for the shape's slots. A slot without one gets a placeholder.
    pub drives: Vec<PathBuf>,
    pub origin: Origin,
    /// Gives the guest QEMU's own user-space network in place of ours, as a baseline for benchmarks.
    pub engines_own_network: bool,
}

pub enum Origin {
    Boot {
        kernel: PathBuf,
        initrd: PathBuf,
    },
    /// `memory` is mapped privately, and `patch` is written over it.
    Snapshot {
        state: Vec<u8>,
        memory: PathBuf,
        patch: Option<Patch>,
    },
}

pub struct Patch {
    pub content: Layered,
    pub blocks: Vec<Range<u64>>,
}

/// How a machine came by its writable disk.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DiskMethod {
    Reflink,
    Copy,
    Overlay,
}

/// A paused machine. Its files are valid until it resumes.
pub struct Paused {
    /// Processors and devices.
    pub state: Vec<u8>,
    /// Guest block 0 lies at byte `memory_origin` of this file.
    pub memory: File,
    pub memory_origin: u64,
    /// Holds every block that changed since the start or the last [`Engine::forget_changes`], and maybe more.
    pub touched: Vec<Range<u64>>,
    pub disk: DiskChange,
    /// The process has piled up so much that it should be replaced by one started from this capture.
    pub worn: bool,
}

pub enum DiskChange {
    /// The raw disk, which the guest goes on writing when it resumes.
    Whole(File),
    /// Frozen qcow2 layers, oldest first, that lie above the disk as it was at that same point.
    Layers(Vec<PathBuf>),
}

pub struct Link {
    pub reader: BufReader<OwnedReadHalf>,
    pub writer: OwnedWriteHalf,
    /// Closing it would only disturb the guest.
    _bell: Option<tokio::net::UnixStream>,
}

#[async_trait]
pub trait Engine: Send + Sync {
    /// Whether a start takes a [`Patch`] and disk layers. If not, memory and disk must each be one file.
    fn starts_from_layers(&self) -> bool;

    /// Whether a guest's code is slow the first time that each machine runs it.
    fn translates_code(&self) -> bool;

    /// Returns once the guest runs. On failure nothing is left behind.
    async fn start(&self, jail: &Jail, launch: Launch) -> Result<(Vm, DiskMethod)>;

    /// A new byte stream to the agent, which replaces the one before. Fails while the agent is not yet up.
    async fn connect(&self, vm: &Vm) -> Result<Link>;

    /// After a failure the machine may be paused or not: call [`Engine::resume`].
    async fn pause(&self, vm: &Vm) -> Result<Paused>;

    /// Lets the machine run, whatever state a pause, a failed one or a crashed daemon left it in.
    async fn resume(&self, vm: &Vm) -> Result<()>;

    /// Limits the image, the writable disk and each drive, every one by itself.
    async fn throttle(&self, vm: &Vm, bytes_per_sec: Option<u64>, ops_per_sec: Option<u64>) -> Result<()>;

    /// Tells the guest that a writable drive is not the size of its placeholder.
    async fn announce_size(&self, vm: &Vm, drive: usize, bytes: u64) -> Result<()>;

    /// What the last pause reported is stored for good; the next need not report it again.
    fn forget_changes(&self, vm: &Vm, disk_layers: &[PathBuf]) -> Result<()>;
}

fn drive_name(index: usize) -> String {
    format!("drive{index}")
}

fn throttled_disks(shape: Shape) -> impl Iterator<Item = String> {
    ["image".into(), "disk".into()].into_iter().chain(shape.drive_names().map(|(name, _)| name))
}

/// A file that the VMM's user may write, whoever that is. The directories above keep others out.
fn create_writable(path: &Path) -> std::io::Result<File> {
    let file = File::create_new(path)?;
    rustix::fs::fchmod(&file, rustix::fs::Mode::from(0o666))?;
    Ok(file)
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await?
}
