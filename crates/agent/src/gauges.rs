//! How much of its processors, memory and disk the guest uses.

use std::time::Duration;
use std::{fs, io, thread};

use sandfork_protocol::{Failure, Gauges, Reply};

const CPU_SAMPLE: Duration = Duration::from_millis(200);

/// Blocks while it samples.
pub fn read() -> Reply<Gauges> {
    measure().map_err(|error| Failure::os("measure the guest", error))
}

fn measure() -> io::Result<Gauges> {
    let (idle_before, all_before) = ticks()?;
    thread::sleep(CPU_SAMPLE);
    let (idle, all) = ticks()?;
    let (idle, all) = (idle.saturating_sub(idle_before), all.saturating_sub(all_before));
    let memory = fs::read_to_string("/proc/meminfo")?;
    let bytes = |field| {
        let kib =
            memory.lines().find_map(|line| line.strip_circumfix(field, "kB")?.trim().parse::<u64>().ok());
        kib.unwrap_or(0) << 10
    };
    let disk = rustix::fs::statvfs("/")?;
    Ok(Gauges {
        cpu_percent: (all.saturating_sub(idle) * 100).checked_div(all).unwrap_or(0),
        memory_total: bytes("MemTotal:"),
        memory_used: bytes("MemTotal:").saturating_sub(bytes("MemAvailable:")),
        memory_cached: bytes("Cached:"),
        disk_total: disk.f_blocks * disk.f_frsize,
        disk_used: disk.f_blocks.saturating_sub(disk.f_bfree) * disk.f_frsize,
    })
}

/// Those spent idle or waiting for a disk, and all, over every processor.
fn ticks() -> io::Result<(u64, u64)> {
    let stat = fs::read_to_string("/proc/stat")?;
    let ticks = stat.split_whitespace().skip(1).take(8).map(|number| number.parse().unwrap_or(0u64));
    Ok((ticks.clone().skip(3).take(2).sum(), ticks.sum()))
}
