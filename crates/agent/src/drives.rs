//! Users' drives, which follow the image as `/dev/vdb`, `/dev/vdc` and so on.

use std::fs::{self, File};
use std::io::{self, Seek};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use rustix::mount::MountFlags;
use sandfork_protocol::{DriveSetup, FailureKind, Reply};

const RESIZE_PATIENCE: Duration = Duration::from_secs(20);
const FIFREEZE: libc::Ioctl = 0xc004_5877;
const FITHAW: libc::Ioctl = 0xc004_5878;

fn devices() -> impl Iterator<Item = String> {
    ('b'..='z').map(|letter| format!("/dev/vd{letter}"))
}

/// The guest booted with placeholders, and learns each real size through an interrupt.
pub fn set_up(drives: &[DriveSetup]) -> Reply<()> {
    for (device, DriveSetup { bytes, read_only, mount_path }) in devices().zip(drives) {
        let began = Instant::now();
        while File::open(&device).and_then(|mut device| device.seek(io::SeekFrom::End(0))).ok()
            != Some(*bytes)
        {
            (began.elapsed() < RESIZE_PATIENCE)
                .ok_or_else(|| FailureKind::Other.because(format!("{device} did not appear")))?;
            std::thread::sleep(Duration::from_micros(200));
        }
        let Some(path) = mount_path else { continue };
        let flags = if *read_only { MountFlags::RDONLY } else { MountFlags::NOATIME };
        crate::boot::mount(&device, path, "ext4", flags, c"noinit_itable").map_err(|error| {
            let unclean = error.downcast_ref() == Some(&rustix::io::Errno::ROFS);
            let hint = if unclean { "; its last writer crashed, so mount it writable once" } else { "" };
            FailureKind::Other.because(format!("{error:#}{hint}"))
        })?;
    }
    Ok(())
}

/// A file system that is whole on its drive, journal and all, and takes no write until this is dropped.
pub struct Frozen(File);

impl Drop for Frozen {
    fn drop(&mut self) {
        // SAFETY: it takes no argument.
        unsafe { libc::ioctl(self.0.as_raw_fd(), FITHAW, 0) };
    }
}

/// Whoever mounted them. The machine's own disks are either read-only or out of sight.
pub fn freeze_all() -> Vec<Frozen> {
    let mounts = String::from_utf8_lossy_owned(fs::read("/proc/self/mounts").unwrap_or_default());
    let frozen = mounts.lines().filter_map(|line| {
        let [source, path, _, options, ..] = line.split(' ').collect::<Vec<_>>()[..] else { return None };
        (source.starts_with("/dev/vd") && options.starts_with("rw")).then_some(())?;
        let root = File::open(path.replace("\\040", " ").replace("\\134", "\\")).ok()?;
        // SAFETY: it takes no argument.
        (unsafe { libc::ioctl(root.as_raw_fd(), FIFREEZE, 0) } == 0).then(|| Frozen(root))
    });
    frozen.collect()
}
