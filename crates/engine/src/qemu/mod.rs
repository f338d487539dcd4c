//! QEMU's `microvm` machine, emulated or with KVM.
//!
//! A capture saves devices without memory, and freezes the top disk layer. A start maps the base memory
//! privately, writes the patch into the process, and feeds it the devices as an incoming migration.

mod command;
mod memory;
mod qmp;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use async_trait::async_trait;
use sandfork_blocks::{Layered, bytes, qcow2};
use sandfork_jail::{Jail, SCRATCH};
use sandfork_protocol::serial::Marker;
use serde_json::json;
use tokio::io::{AsyncWriteExt, BufReader};

use self::memory::Memory;
use self::qmp::Qmp;
use crate::vm::WORK;
use crate::{
    DiskChange, DiskMethod, Engine, Launch, Link, Origin, Paused, Shape, Vm, blocking, bundle,
    create_writable, drive_name, throttled_disks,
};

pub const PROGRAM: &str = "qemu-system-x86_64";
const DATA_SOCKET: &str = "data.sock";
const BELL_SOCKET: &str = "bell.sock";
const OVERLAY: &str = "overlay";
/// A process keeps every layer that it ever had open, and reads recurse through them.
const MAX_OVERLAYS: u32 = 48;

pub struct Qemu {
    pub emulated: bool,
}

/// The firmware that `microvm` loads, and the emulator where a distribution ships it as a module.
pub fn extras(program: &Path) -> Result<Vec<PathBuf>> {
    let directories = bundle::output(program, &["-L".as_ref(), "help".as_ref()])?;
    let mut files = Vec::new();
    for name in ["bios-microvm.bin", "pvh.bin", "linuxboot_dma.bin", "kvmvapic.bin"] {
        let found =
            directories.lines().map(|directory| Path::new(directory).join(name)).find(|path| path.exists());
        files.push(found.with_context(|| format!("QEMU's firmware {name} is missing"))?);
    }
    let prefix = fs::canonicalize(program)?.with_file_name("..");
    let modules =
        ["lib/x86_64-linux-gnu", "lib64", "lib"].map(|lib| prefix.join(lib).join("qemu/accel-tcg-x86_64.so"));
    files.extend(modules.into_iter().find(|path| path.exists()));
    Ok(files)
}

/// Both the file and its node in QEMU.
fn overlay_name(number: u32) -> String {
    format!("{OVERLAY}{number}")
}

fn create_overlay(path: &Path, shape: Shape) -> Result<()> {
    let written =
        create_writable(path).and_then(|file| qcow2::write(&file, shape.disk_blocks(), &Layered::default()));
    written.inspect_err(|_| drop(fs::remove_file(path))).context("make a disk layer")
}

/// The layers that no snapshot has taken over, oldest first. One that a failed capture made and never put
/// to use is empty, and so does no harm.
fn overlays(vm: &Vm) -> Result<Vec<u32>> {
    let names = fs::read_dir(vm.work(""))?
        .take(4096)
        .flatten()
        .filter_map(|entry| entry.file_name().into_string().ok());
    let mut numbers: Vec<u32> = names.filter_map(|name| name.strip_prefix(OVERLAY)?.parse().ok()).collect();
    numbers.sort_unstable();
    Ok(numbers)
}

async fn load(vm: &Vm, launch: Launch) -> Result<()> {
    let mut qmp = Qmp::connect(vm).await?;
    tracing::trace!("engine ready");
    let Origin::Snapshot { state, patch, .. } = launch.origin else { return Ok(()) };
    // Devices read their rings from memory as they load.
    if let Some(patch) = patch {
        let memory = Memory::open(vm)?;
        blocking(move || Ok(patch.content.copy_to(&patch.blocks, &memory.file, memory.origin)?)).await?;
    }
    qmp.run(
        "migrate-set-capabilities",
        json!({ "capabilities": [{ "capability": "events", "state": true }] }),
    )
    .await?;
    qmp.run("migrate-incoming", json!({ "uri": format!("unix:{WORK}/state.sock") })).await?;
    let mut incoming = vm.dial("state.sock").await?;
    incoming.write_all(&state).await?;
    incoming.shutdown().await?;
    tracing::trace!("state sent");
    qmp.loaded().await?;
    qmp.run("cont", json!({})).await.map(drop)
}

/// Puts a new layer on top if the guest has written to the present one, and returns the layers below the top.
async fn freeze_disk(vm: &Vm, qmp: &mut Qmp) -> Result<(Vec<PathBuf>, u32)> {
    let mut numbers = overlays(vm)?;
    // After a failed capture the top layer need not be the newest file, so QEMU is asked.
    let mut top = *numbers.first().context("the disk has no layer")?;
    if numbers.len() > 1 {
        let disks = qmp.run("query-block", json!({})).await?;
        let mut nodes =
            disks.as_array().into_iter().flatten().filter_map(|disk| disk["inserted"]["node-name"].as_str());
        top = nodes
            .find_map(|node| node.strip_prefix(OVERLAY)?.parse().ok())
            .context("QEMU lists no writable disk")?;
    }
    let path = |number| vm.work(&overlay_name(number));
    if qcow2::is_empty(&vm.open_work(&overlay_name(top))?, vm.shape.disk_blocks())? {
        numbers.retain(|&number| number != top);
    } else {
        let next =
            numbers.last().and_then(|last| last.checked_add(1)).context("the disk has too many layers")?;
        let name = overlay_name(next);
        create_overlay(&path(next), vm.shape)?;
        qmp.run("blockdev-add", command::disk_node(&name, "qcow2", &format!("{WORK}/{name}"), false, None))
            .await?;
        qmp.run("blockdev-snapshot", json!({ "node": overlay_name(top), "overlay": name })).await?;
        top = next;
    }
    Ok((numbers.into_iter().map(path).collect(), top))
}

async fn pause(vm: &Vm) -> Result<Paused> {
    let memory = Memory::open(vm)?;
    let mut qmp = Qmp::connect(vm).await?;
    // This also completes and flushes all disk writes.
    qmp.run("stop", json!({})).await?;
    // Despite its name this needs no Xen. Without `live` it leaves the disks active.
    qmp.run("xen-save-devices-state", json!({ "filename": format!("{SCRATCH}/state"), "live": false }))
        .await?;
    let scan = blocking(move || Ok((memory.private_blocks()?, memory)));
    let ((touched, memory), (layers, top)) = tokio::try_join!(scan, freeze_disk(vm, &mut qmp))?;
    let (state, disk) = (vm.read_state("state")?, DiskChange::Layers(layers));
    Ok(Paused {
        state,
        memory: memory.file,
        memory_origin: memory.origin,
        touched,
        disk,
        worn: top >= MAX_OVERLAYS,
    })
}

#[async_trait]
impl Engine for Qemu {
    fn starts_from_layers(&self) -> bool {
        true
    }

    fn translates_code(&self) -> bool {
        self.emulated
    }

    async fn start(&self, jail: &Jail, launch: Launch) -> Result<(Vm, DiskMethod)> {
        let emulated = self.emulated;
        let prepare = move |launch: &Launch, work: &Path, spec: &mut _| {
            create_overlay(&work.join(overlay_name(0)), launch.shape)?;
            if matches!(launch.origin, Origin::Boot { .. }) {
                create_writable(&work.join("memory"))?.set_len(bytes(launch.shape.memory_blocks()))?;
            }
            command::complete(spec, launch, emulated).map(|()| DiskMethod::Overlay)
        };
        Vm::launch(jail, launch, prepare, load).await
    }

    async fn connect(&self, vm: &Vm) -> Result<Link> {
        let (reader, mut writer) = vm.dial(DATA_SOCKET).await?.into_split();
        let (mut reader, mut bell) = (BufReader::new(reader), BufReader::new(vm.dial(BELL_SOCKET).await?));
        let marker = Marker::new(uuid::Uuid::new_v4().as_u128());
        marker.write(&mut bell).await?;
        marker.skip_past(&mut bell).await?;
        marker.write(&mut writer).await?;
        marker.skip_past(&mut reader).await?;
        Ok(Link { reader, writer, _bell: Some(bell.into_inner()) })
    }

    async fn pause(&self, vm: &Vm) -> Result<Paused> {
        vm.bounded(pause(vm)).await
    }

    async fn resume(&self, vm: &Vm) -> Result<()> {
        vm.bounded(async { Qmp::connect(vm).await?.run("cont", json!({})).await.map(drop) }).await
    }

    async fn throttle(&self, vm: &Vm, bytes_per_sec: Option<u64>, ops_per_sec: Option<u64>) -> Result<()> {
        let (bps, iops) = (bytes_per_sec.unwrap_or(0), ops_per_sec.unwrap_or(0));
        vm.bounded(async {
            let mut qmp = Qmp::connect(vm).await?;
            for id in throttled_disks(vm.shape) {
                let limits =
                    json!({ "id": id, "bps": bps, "bps_rd": 0, "bps_wr": 0, "iops": iops, "iops_rd": 0, "iops_wr": 0 });
                qmp.run("block_set_io_throttle", limits).await?;
            }
            Ok(())
        })
        .await
    }

    async fn announce_size(&self, vm: &Vm, drive: usize, bytes: u64) -> Result<()> {
        let size = json!({ "node-name": drive_name(drive), "size": bytes });
        vm.bounded(async { Qmp::connect(vm).await?.run("block_resize", size).await.map(drop) }).await
    }

    /// Oldest first: if a crash leaves the newer ones, laying them over themselves again changes nothing.
    fn forget_changes(&self, _: &Vm, disk_layers: &[PathBuf]) -> Result<()> {
        Ok(disk_layers.iter().try_for_each(fs::remove_file)?)
    }
}
