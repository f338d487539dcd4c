//! The QEMU process that emulates the lab.

use std::arch::x86_64::_rdtsc;
use std::fs::File;
use std::io::{Read, Seek};
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result};
use sandfork_image::Base;

use super::process::{Tethered, hand_over};
use super::{INIT_TASK, Options, share, wire};

/// `xlevel` uncovers the CPUID leaf that describes AMD's virtualization. Without `erms` and `fsrm`,
/// programs avoid `rep movsb`, which QEMU emulates a byte at a time.
const CPU: &str = "max,xlevel=0x8000001f,erms=off,fsrm=off";

const KERNEL_OPTIONS: &str = "console=ttyS0 quiet panic=-1 root=host rootfstype=virtiofs ro \
    cryptomgr.notests tsc=reliable no_timer_check mitigations=off init_on_alloc=0 audit=0";

const LAST_LINES: usize = 40;

pub struct Machine {
    _qemu: Tethered,
    _virtiofsd: Tethered,
    /// The console, and what both processes print.
    log: File,
}

impl Machine {
    /// Boots the lab, and returns it with the port to its PID 1. `disks` become vda and vdb, the modules vdc.
    pub fn start(options: &Options, base: &Base, disks: [File; 2]) -> Result<(Self, UnixStream)> {
        let log = tempfile::tempfile().context("cannot create the lab's log")?;
        let (virtiofsd, share) = share::start(&log)?;
        let (port, far_end) = UnixStream::pair()?;
        let init = env::current_exe().context("cannot find this program")?;
        // Without the rate, the kernel often fails to calibrate its clock on a busy host.
        let command_line = format!(
            "{KERNEL_OPTIONS} tsc_early_khz={} init=\"{}\" -- {INIT_TASK}",
            tsc_khz(),
            init.display()
        );

        let mut qemu = Command::new("qemu-system-x86_64");
        let (share, far_end) = (hand_over(&mut qemu, share), hand_over(&mut qemu, far_end));
        qemu.args(["-accel", "tcg", "-cpu", CPU, "-smp", &options.cpus.to_string()])
            .args(["-machine", "q35,memory-backend=ram,sata=off,smbus=off,smm=off,i8042=off"])
            .args(["-object", &format!("memory-backend-memfd,id=ram,size={}M,share=on", options.memory)])
            .args(["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-serial", "stdio"])
            .args(["-chardev", &format!("socket,id=share,fd={share}")])
            .args(["-device", "vhost-user-fs-pci,chardev=share,tag=host"])
            .args(["-chardev", &format!("socket,id=port,fd={far_end}"), "-device", "virtio-serial-pci"])
            .args(["-device", &format!("virtserialport,chardev=port,name={}", wire::PORT_NAME)])
            .args(["-append", &command_line, "-kernel"])
            .arg(&base.kernel);
        let modules =
            File::open(&base.modules).with_context(|| format!("cannot open {}", base.modules.display()))?;
        for (disk, readonly) in disks.into_iter().map(|disk| (disk, "off")).chain([(modules, "on")]) {
            let fd = hand_over(&mut qemu, disk);
            let drive = format!(
                "file=/proc/self/fd/{fd},format=raw,if=virtio,cache=unsafe,discard=unmap,readonly={readonly}"
            );
            qemu.args(["-drive", &drive]);
        }
        let qemu =
            Tethered::spawn(qemu.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log.try_clone()?))?;
        Ok((Self { _qemu: qemu, _virtiofsd: virtiofsd, log }, port))
    }

    /// The end of the log, which says why the machine stopped.
    pub fn last_words(&mut self) -> String {
        let mut bytes = Vec::new();
        let _ = self.log.rewind().and_then(|()| self.log.read_to_end(&mut bytes));
        let text = String::from_utf8_lossy_owned(bytes);
        let lines: Vec<_> = text.lines().collect();
        lines[lines.len().saturating_sub(LAST_LINES)..].join("\n")
    }
}

/// An emulated time-stamp counter runs at the host's rate.
fn tsc_khz() -> u128 {
    // SAFETY: every x86-64 processor has the instruction, and it touches no memory.
    let sample = || (Instant::now(), unsafe { _rdtsc() });
    let (started, first) = sample();
    thread::sleep(Duration::from_millis(100));
    let (ended, last) = sample();
    u128::from(last - first) * 1_000_000 / (ended - started).as_nanos()
}
