//! Firecracker.
//!
//! A capture is a diff snapshot into the jail's scratch directory, which is memory, so the sync that
//! Firecracker does while the guest is paused costs nothing. Diffs pile up in that one file until they are
//! stored, because Firecracker forgets its dirty pages as soon as it has written them.

mod api;
pub mod download;

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use sandfork_blocks::sparse::{self, Cloned};
use sandfork_jail::{Jail, SCRATCH, Spec, TAP, Wire};
use sandfork_protocol::VSOCK_PORT;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};

use self::api::Api;
use crate::vm::WORK;
use crate::{
    DiskChange, DiskMethod, Engine, KERNEL_PARAMETERS, Launch, Link, Origin, Paused, Vm, blocking,
    create_writable, drive_name, mac_address, throttled_disks,
};

const VSOCK: &str = "vsock.sock";

pub struct Firecracker;

fn prepare(launch: &Launch, work: &Path, spec: &mut Spec) -> Result<DiskMethod> {
    spec.command.extend([
        "--api-sock".into(),
        format!("{WORK}/{}", api::SOCKET),
        "--level".into(),
        "Error".into(),
    ]);
    (spec.kvm, spec.wire) = (true, Wire::Tap);
    if let Origin::Snapshot { state, patch, .. } = &launch.origin {
        ensure!(patch.is_none(), "Firecracker needs memory in one file");
        std::io::Write::write_all(&mut create_writable(&work.join("state"))?, state)?;
    }
    let [disk] = &launch.disk[..] else { anyhow::bail!("Firecracker needs the disk in one file") };
    match sparse::clone(&File::open(disk)?, &create_writable(&work.join("disk"))?).context("copy the disk")? {
        Cloned::Reflink => Ok(DiskMethod::Reflink),
        Cloned::Copy => Ok(DiskMethod::Copy),
    }
}

async fn configure(vm: &Vm, launch: Launch) -> Result<()> {
    let mut api = Api::connect(vm).await?;
    if let Origin::Snapshot { .. } = launch.origin {
        let memory = json!({ "backend_type": "File", "backend_path": "memory" });
        let state = format!("{WORK}/state");
        let load = json!({ "snapshot_path": state, "mem_backend": memory, "track_dirty_pages": true, "resume_vm": true });
        return api.put("/snapshot/load", load).await;
    }
    let (vcpus, memory) = (launch.shape.vcpus, launch.shape.memory_mib);
    api.put(
        "/machine-config",
        json!({ "vcpu_count": vcpus, "mem_size_mib": memory, "track_dirty_pages": true }),
    )
    .await?;
    let parameters = format!("{KERNEL_PARAMETERS} reboot=k i8042.noaux i8042.nomux i8042.dumbkbd");
    api.put(
        "/boot-source",
        json!({ "kernel_image_path": "kernel", "initrd_path": "initrd", "boot_args": parameters }),
    )
    .await?;
    let disks = [("image".into(), true)].into_iter().chain(launch.shape.drive_names());
    for (id, read_only) in disks.chain([("modules".into(), true), ("disk".into(), false)]) {
        // A capture syncs the machine's own disk. Only the guest's flushes sync a drive.
        let (path, cache) =
            if id == "disk" { (format!("{WORK}/disk"), "Unsafe") } else { (id.clone(), "Writeback") };
        let drive = json!({
            "drive_id": id, "path_on_host": path, "is_root_device": false, "is_read_only": read_only, "cache_type": cache,
        });
        api.put(&format!("/drives/{id}"), drive).await?;
    }
    api.put("/vsock", json!({ "guest_cid": 3, "uds_path": format!("{WORK}/{VSOCK}") })).await?;
    api.put(
        "/network-interfaces/net",
        json!({ "iface_id": "net", "host_dev_name": TAP, "guest_mac": mac_address() }),
    )
    .await?;
    api.put("/balloon", json!({ "amount_mib": 0, "deflate_on_oom": true })).await?;
    api.put("/actions", json!({ "action_type": "InstanceStart" })).await
}

async fn change_drives(
    vm: &Vm,
    ids: impl Iterator<Item = String>,
    change: impl Fn(&str) -> Value,
) -> Result<()> {
    let mut api = Api::connect(vm).await?;
    for id in ids {
        let mut body = change(&id);
        body["drive_id"] = json!(id);
        api.send("PATCH", &format!("/drives/{id}"), Some(body)).await?;
    }
    Ok(())
}

async fn save(api: &mut Api) -> Result<()> {
    let (state, memory) = (format!("{SCRATCH}/state"), format!("{SCRATCH}/memory"));
    api.put(
        "/snapshot/create",
        json!({ "snapshot_type": "Diff", "snapshot_path": state, "mem_file_path": memory }),
    )
    .await
}

async fn pause(vm: &Vm) -> Result<Paused> {
    let disk = vm.open_work("disk")?;
    let mut api = Api::connect(vm).await?;
    api.send("PATCH", "/vm", Some(json!({ "state": "Paused" }))).await?;
    save(&mut api).await?;
    let memory = vm.process().open_scratch("memory").context("open the saved memory")?;
    let (touched, memory) = blocking(move || Ok((sparse::data_blocks(&memory)?, memory))).await?;
    Ok(Paused {
        state: vm.read_state("state")?,
        memory,
        memory_origin: 0,
        touched,
        disk: DiskChange::Whole(disk),
        worn: false,
    })
}

/// In 1.16, vsock hangs for good after a resume that follows no snapshot, or of a machine that was running.
async fn resume(vm: &Vm) -> Result<()> {
    let mut api = Api::connect(vm).await?;
    if api.send("GET", "/", None).await?["state"] != "Paused" {
        return Ok(());
    }
    // The state file is removed on each resume, so it stands for a snapshot during this pause.
    if !vm.process().remove_scratch("state") {
        save(&mut api).await?;
        vm.process().remove_scratch("state");
    }
    api.send("PATCH", "/vm", Some(json!({ "state": "Resumed" }))).await.map(drop)
}

#[async_trait]
impl Engine for Firecracker {
    fn starts_from_layers(&self) -> bool {
        false
    }

    fn translates_code(&self) -> bool {
        false
    }

    async fn start(&self, jail: &Jail, launch: Launch) -> Result<(Vm, DiskMethod)> {
        Vm::launch(jail, launch, prepare, configure).await
    }

    async fn connect(&self, vm: &Vm) -> Result<Link> {
        let (reader, mut writer) = vm.dial(VSOCK).await?.into_split();
        writer.write_all(format!("CONNECT {VSOCK_PORT}\n").as_bytes()).await?;
        let (mut reader, mut answer) = (BufReader::new(reader), String::new());
        (&mut reader).take(32).read_line(&mut answer).await?;
        ensure!(answer.starts_with("OK "), "the agent is not listening");
        Ok(Link { reader, writer, _bell: None })
    }

    async fn pause(&self, vm: &Vm) -> Result<Paused> {
        vm.bounded(pause(vm)).await
    }

    async fn resume(&self, vm: &Vm) -> Result<()> {
        vm.bounded(resume(vm)).await
    }

    async fn throttle(&self, vm: &Vm, bytes_per_sec: Option<u64>, ops_per_sec: Option<u64>) -> Result<()> {
        // A size of zero lifts the limit.
        let bucket = |rate: Option<u64>| json!({ "size": rate.unwrap_or(0), "refill_time": 1000 });
        let limiter = json!({ "bandwidth": bucket(bytes_per_sec), "ops": bucket(ops_per_sec) });
        vm.bounded(change_drives(vm, throttled_disks(vm.shape), |_| json!({ "rate_limiter": limiter }))).await
    }

    /// Opening the same path again has Firecracker measure it.
    async fn announce_size(&self, vm: &Vm, drive: usize, _: u64) -> Result<()> {
        vm.bounded(change_drives(vm, [drive_name(drive)].into_iter(), |id| json!({ "path_on_host": id })))
            .await
    }

    fn forget_changes(&self, vm: &Vm, _: &[PathBuf]) -> Result<()> {
        vm.process().remove_scratch("memory").ok_or_else(|| anyhow::anyhow!("cannot remove the saved memory"))
    }
}
