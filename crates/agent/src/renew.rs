//! Before a capture and after every start.

use std::cell::RefCell;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use rustix::time::{ClockId, clock_settime};
use sandfork_protocol::{Failure, Renewal, Reply};
use tokio::task::spawn_blocking;

use crate::drives;
use crate::files::open_regular;
use crate::process::Cgroups;

/// A process that is still in the kernel after this long freezes before it next runs its own code.
const FREEZE_WAIT: Duration = Duration::from_millis(250);
/// Setting the clock interrupts every processor and timer, and the host's time is about this old on arrival.
const CLOCK_TOLERANCE: Duration = Duration::from_millis(20);
const METADATA: &str = "/run/sandfork/metadata.json";
const MAX_PADDED: usize = 1 << 20;
const RNDADDENTROPY: libc::Ioctl = 0x4008_5203;
const RNDRESEEDCRNG: libc::Ioctl = 0x5207;

thread_local! {
    static FROZEN_DRIVES: RefCell<Vec<drives::Frozen>> = RefCell::default();
}

pub async fn freeze(cgroups: &Cgroups, sync_disks: bool) -> Reply<()> {
    cgroups.set_frozen(true).map_err(|error| Failure::os("freeze", error))?;
    let began = Instant::now();
    while !cgroups.is_frozen() && began.elapsed() < FREEZE_WAIT {
        // The timer's tick is longer than most freezes.
        if began.elapsed() < Duration::from_millis(3) {
            std::thread::yield_now();
        } else {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }
    if sync_disks {
        let drives = spawn_blocking(drives::freeze_all).await.unwrap_or_default();
        // The host may have given up on this, and thawed the guest.
        FROZEN_DRIVES.with_borrow_mut(|frozen| {
            frozen.extend(drives.into_iter().filter(|_| cgroups.should_be_frozen()))
        });
        // A frozen FUSE server would hold a sync up for good.
        let _ = tokio::time::timeout(Duration::from_secs(20), spawn_blocking(rustix::fs::sync)).await;
    }
    Ok(())
}

pub fn renew(cgroups: &Cgroups, renewal: &Renewal) -> Reply<()> {
    if let Some(entropy) = renewal.entropy {
        reseed(entropy).map_err(|error| Failure::os("reseed", error))?;
    }
    if let Some(now) = renewal.now
        && SystemTime::now().duration_since(now).unwrap_or_else(|behind| behind.duration()) > CLOCK_TOLERANCE
        && let Ok(now) = now.duration_since(UNIX_EPOCH).unwrap_or_default().try_into()
    {
        clock_settime(ClockId::Realtime, now).map_err(|error| Failure::os("set the clock", error))?;
    }
    if let Some(metadata) = &renewal.metadata {
        // A user who filled or removed /run must not make the sandbox unable to start.
        let _ = write_metadata(metadata);
    }
    if renewal.thaw {
        FROZEN_DRIVES.take();
        cgroups.set_frozen(false).map_err(|error| Failure::os("thaw", error))?;
    }
    Ok(())
}

/// One write over the old text, padded to its length, so that a reader never finds half a document.
fn write_metadata(json: &str) -> io::Result<()> {
    let (mut file, old) = open_regular(File::options().write(true).create(true).truncate(false), METADATA)?;
    let mut text = json.as_bytes().to_vec();
    match usize::try_from(old.len()) {
        Ok(length @ ..=MAX_PADDED) => text.resize(length.max(text.len()), b' '),
        _ => file.set_len(0)?,
    }
    file.write_all(&text)
}

fn reseed(entropy: [u8; 32]) -> io::Result<()> {
    #[repr(C)]
    struct PoolInfo {
        bits: i32,
        length: i32,
        bytes: [u8; 32],
    }
    // Opened by the first start, which no user code precedes, and kept: users may remove the node.
    static RANDOM: std::sync::LazyLock<io::Result<File>> =
        std::sync::LazyLock::new(|| File::open("/dev/urandom"));
    let random = RANDOM.as_ref().map_err(io::Error::kind)?.as_raw_fd();
    let info = PoolInfo { bits: 256, length: 32, bytes: entropy };
    // SAFETY: the first ioctl reads a `rand_pool_info` with `length` bytes behind it; the second takes nothing.
    if unsafe { libc::ioctl(random, RNDADDENTROPY, &info) < 0 || libc::ioctl(random, RNDRESEEDCRNG, 0) < 0 } {
        return Err(io::Error::last_os_error());
    }
    Ok(())
}
