//! QEMU's command line. Saved state loads only into the same devices in the same order, so the list of them
//! is part of the snapshot format.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use sandfork_jail::{PROGRAM_END, Spec};
use sandfork_protocol::SERIAL_PARAMETER;
use sandfork_protocol::network::{GATEWAY, GUEST};
use sandfork_protocol::serial::{BELL_PORT, DATA_PORT};
use serde_json::{Value, json};

use super::{BELL_SOCKET, DATA_SOCKET, overlay_name, qmp};
use crate::bundle::NAME as BUNDLE;
use crate::vm::{WORK, read_only};
use crate::{KERNEL_PARAMETERS, Launch, Origin, mac_address};

/// Without the features that the emulator pays for on every branch, system call or context switch. It also
/// copies memory a byte at a time if the guest thinks `rep movsb` fast.
const EMULATED_CPU: &str = "max,-erms,-fsrm,-mpx,-smap,-pku,-pks,-la57,-svm,-monitor";
/// The emulator does not speculate. It translates a program again for each address that it is loaded at, so
/// address randomisation would make every process start several times slower.
const EMULATED_PARAMETERS: &str = "mitigations=off norandmaps tsc=reliable no_timer_check";

/// An emulated guest sees the host's time stamp counter, and cannot measure its rate when the host is busy.
static TSC_KHZ: LazyLock<u128> = LazyLock::new(|| {
    let sample = || {
        // SAFETY: every x86-64 processor has this instruction.
        let bracketed = || (Instant::now(), unsafe { std::arch::x86_64::_rdtsc() }, Instant::now());
        let tightest =
            std::iter::repeat_with(bracketed).take(32).min_by_key(|(before, _, after)| *after - *before);
        tightest.expect("there are 32 samples")
    };
    let (began, first, _) = sample();
    std::thread::sleep(Duration::from_millis(50));
    let (ended, last, _) = sample();
    u128::from(last - first) * 1_000_000 / (ended - began).as_nanos()
});

/// Flushes are left to a capture, which syncs the frozen layer while the guest already runs again.
pub fn disk_node(name: &str, driver: &str, path: &str, read_only: bool, backing: Option<&str>) -> Value {
    // After a migration QEMU would otherwise evict the files from the page cache that all machines share.
    let file = json!({ "driver": "file", "filename": path, "locking": "off", "drop-cache": false });
    let cache = json!({ "no-flush": true });
    let mut node =
        json!({ "node-name": name, "driver": driver, "read-only": read_only, "cache": cache, "file": file });
    if driver == "qcow2" {
        node["backing"] = json!(backing);
        node["overlap-check"] = json!("none");
    }
    node
}

pub fn complete(spec: &mut Spec, launch: &Launch, emulated: bool) -> Result<()> {
    let version = launch.bundle.version()?;
    let numbers: Vec<u32> = version.split('.').map_while(|number| number.parse().ok()).collect();
    ensure!(numbers >= vec![7, 2], "QEMU {version} is too old; 7.2 or later is needed");
    let mut arguments = Vec::new();
    let mut add = |flag: &str, value: &str| arguments.extend([flag, value].map(str::to_owned));

    let (accelerator, cpu) = match (emulated, &launch.origin) {
        // A booting kernel patches its own code thousands of times. With a thread for each processor, QEMU
        // can run a stale copy of it, and on a busy host the guest now and then panics.
        (true, Origin::Boot { .. }) => ("tcg,tb-size=128,thread=single", EMULATED_CPU),
        (true, Origin::Snapshot { .. }) => ("tcg,tb-size=128", EMULATED_CPU),
        (false, _) => ("kvm", "host"),
    };
    add(
        "-machine",
        "microvm,memory-backend=ram,acpi=on,suppress-vmdesc=on,dump-guest-core=off,mem-merge=off",
    );
    add("-accel", accelerator);
    add("-cpu", cpu);
    add("-smp", &launch.shape.vcpus.to_string());
    add("-m", &launch.shape.memory_mib.to_string());
    add("-L", BUNDLE);
    add("-display", "none");
    add("-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny");
    add("-qmp", &format!("unix:{WORK}/{},server=on,wait=off", qmp::SOCKET));
    add("-serial", "stdio");

    let mut memory = format!("memory-backend-file,id=ram,size={}M,share=off", launch.shape.memory_mib);
    match launch.origin {
        Origin::Boot { .. } => {
            memory += &format!(",mem-path={WORK}/memory");
            let mut parameters = format!("{KERNEL_PARAMETERS} reboot=t {SERIAL_PARAMETER}=1");
            if emulated {
                parameters += &format!(" {EMULATED_PARAMETERS} tsc_early_khz={}", *TSC_KHZ);
            }
            add("-kernel", "kernel");
            add("-initrd", "initrd");
            add("-append", &parameters);
        }
        Origin::Snapshot { .. } => {
            memory += ",mem-path=memory";
            if numbers >= vec![8, 2] {
                memory += ",readonly=on,rom=off";
            } else {
                spec.opened_for_writing = Some("memory".into());
            }
            add("-incoming", "defer");
            add("-global", "migration.send-configuration=off");
            // No switch needs to learn where the card is.
            add("-global", "migration.announce-rounds=0");
        }
    }
    add("-object", &memory);

    let mut below = None;
    for (index, layer) in launch.disk.iter().enumerate() {
        let name = format!("layer{index}");
        spec.files.push(read_only(layer, &name));
        let driver = if index == 0 { "raw" } else { "qcow2" };
        add("-blockdev", &disk_node(&name, driver, &name, true, below.as_deref()).to_string());
        below = Some(name);
    }
    let (top, below) = (overlay_name(0), below.context("a disk has no layer")?);
    add("-blockdev", &disk_node(&top, "qcow2", &format!("{WORK}/{top}"), false, Some(&below)).to_string());

    add("-global", "virtio-mmio.force-legacy=false");
    let files = [("image".into(), true)]
        .into_iter()
        .chain(launch.shape.drive_names())
        .chain([("modules".into(), true)]);
    for (name, read_only) in files {
        let mut node = disk_node(&name, "raw", &name, read_only, None);
        // No capture syncs a drive on the guest's behalf.
        node["cache"]["no-flush"] = json!(read_only);
        add("-blockdev", &node.to_string());
        add("-device", &format!("virtio-blk-device,id={name},drive={name},werror=report"));
    }
    add("-device", &format!("virtio-blk-device,id=disk,drive={top},werror=report"));
    add("-device", "virtio-serial-device,max_ports=3");
    for (port, socket) in [(DATA_PORT, DATA_SOCKET), (BELL_PORT, BELL_SOCKET)] {
        add("-chardev", &format!("socket,id=port{port},path={WORK}/{socket},server=on,wait=off"));
        add("-device", &format!("virtserialport,chardev=port{port},nr={port}"));
    }
    if launch.engines_own_network {
        add("-netdev", &format!("user,id=net,net={GUEST}/24,host={GATEWAY},ipv6=off"));
    } else {
        add("-netdev", &format!("dgram,id=net,local.type=fd,local.str={PROGRAM_END}"));
    }
    // With no announcements to make, a card that could make them crashes QEMU 7.2 when the guest resets it.
    add("-device", &format!("virtio-net-device,netdev=net,mac={},guest_announce=off", mac_address()));
    add("-device", "virtio-balloon-device,deflate-on-oom=on");

    spec.command.extend(
        ["-nodefaults", "-no-user-config", "-no-reboot"].map(str::to_owned).into_iter().chain(arguments),
    );
    spec.env.push(("QEMU_MODULE_DIR".into(), BUNDLE.into()));
    spec.kvm = !emulated;
    Ok(())
}
