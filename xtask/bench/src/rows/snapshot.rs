//! What a snapshot costs in time and space. The sandbox keeps running, and the reply comes once all is synced.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result};
use sandfork_api::{CreateSandbox, SnapshotFilter};
use sandfork_engine::Shape;

use super::Findings;
use crate::bare::Guest;
use crate::bench::{Bench, SHAPE};
use crate::daemon::Daemon;
use crate::finding::{Finding, MIB, interleave, time};

const LARGE_MIB: u32 = 4096;
const FULL: &str = "the engine's full snapshot";

/// The first snapshot of a new, lightly used sandbox.
pub async fn time_snapshot(daemon: &Daemon, memory_mib: u32) -> Result<f64> {
    let settings = CreateSandbox { mem_size_mib: Some(memory_mib), ..CreateSandbox::default() };
    let id = daemon.client().create(&settings).await?;
    daemon.use_lightly(&id).await?;
    daemon.settle().await?;
    let took = time(async { Ok(daemon.client().snapshot(&id, false).await?) }).await?;
    daemon.clear().await?;
    Ok(took)
}

async fn time_full(bench: &Bench, guest: Guest) -> Result<f64> {
    let file = bench.path("full-snapshot");
    let took = time(guest.full_snapshot(&file)).await;
    guest.destroy().await;
    let removed = fs::remove_file(file);
    let took = took?;
    removed?;
    // Freeing its blocks must not fall to the next sample's sync.
    rustix::fs::syncfs(fs::File::open(bench.path(""))?)?;
    Ok(took)
}

pub async fn against_full(bench: &Bench) -> Findings {
    // The first also reads the template's holes into the page cache, and would flatter us several times over.
    time_full(bench, bench.bare().start().await?).await?;
    let round = async || {
        let ours = time_snapshot(bench.daemon(), SHAPE.memory_mib).await?;
        Ok([ours, time_full(bench, bench.bare().start().await?).await?])
    };
    let [ours, full] = interleave(bench.rounds(5), round).await?;
    let title = format!("Snapshot, {} MiB", SHAPE.memory_mib);
    Ok(vec![Finding::new(title, ours, FULL, full).at_most(0.1).plus(bench.allowance(1))])
}

pub async fn large(bench: &Bench) -> Findings {
    let daemon = bench.daemon();
    // The first sandbox of a shape boots its template.
    time_snapshot(daemon, LARGE_MIB).await?;
    let round = async || {
        Ok([time_snapshot(daemon, LARGE_MIB).await?, time_snapshot(daemon, SHAPE.memory_mib).await?])
    };
    let [ours, small] = interleave(bench.rounds(5), round).await?;
    let baseline = format!("ours of {} MiB", SHAPE.memory_mib);
    Ok(vec![Finding::new(format!("Snapshot, {LARGE_MIB} MiB"), ours, baseline, small).at_most(2.0)])
}

pub async fn large_against_full(bench: &Bench) -> Findings {
    let shape = Shape { memory_mib: bench.load(LARGE_MIB, 1024), ..SHAPE };
    let template = bench.bare().boot(shape).await?;
    time_full(bench, bench.bare().start_from(&template).await?).await?;
    let round = async || {
        let ours = time_snapshot(bench.daemon(), shape.memory_mib).await?;
        Ok([ours, time_full(bench, bench.bare().start_from(&template).await?).await?])
    };
    let [ours, full] = interleave(bench.rounds(1), round).await?;
    Ok(vec![Finding::new(format!("Snapshot, {} MiB", shape.memory_mib), ours, FULL, full)])
}

/// What changed is what the guest was told to write. Its own bookkeeping must fit in the limit's margin.
pub async fn stored_size(bench: &Bench) -> Findings {
    const MEMORY_MIB: u32 = 16;
    const FILE_MIB: u32 = 8;
    let (daemon, client) = (bench.daemon(), bench.daemon().client());
    let round = async || {
        let id = daemon.lightly_used().await?;
        client.snapshot(&id, false).await?;
        let random = "dd if=/dev/urandom bs=1M iflag=fullblock conv=fsync";
        let script =
            format!("{random} count={MEMORY_MIB} of=/dev/shm/new; {random} count={FILE_MIB} of=/root/new");
        daemon.shell(&id, &script).await?;
        let before = layers(daemon)?;
        let snapshot = client.snapshot(&id, false).await?;
        let mut written = layers(daemon)?;
        written.retain(|name, _| !before.contains_key(name));
        let listed = client.snapshots(&SnapshotFilter::default()).await?;
        let listed =
            listed.iter().find(|listed| listed.id == snapshot).context("the snapshot is not listed")?;
        Ok([listed.size_bytes, written.values().sum()].map(|bytes| bytes as f64 / MIB))
    };
    let [stored, files] = interleave(bench.rounds(1), round).await?;
    // A file changes both the page cache and the disk.
    let changed = f64::from(MEMORY_MIB + 2 * FILE_MIB);
    let finding = Finding::new("Stored size of a snapshot", stored, "what the guest wrote", changed.into());
    let note = format!("its new files hold {:.1} MiB, any reflinked blocks included", files.median());
    Ok(vec![finding.in_mib().at_most(1.2).plus(1.0).note(note)])
}

/// The allocated bytes of each of the store's files, by name.
fn layers(daemon: &Daemon) -> Result<HashMap<std::ffi::OsString, u64>> {
    let entries = fs::read_dir(daemon.data_dir.join("state/layers"))?.flatten();
    Ok(entries.filter_map(|entry| Some((entry.file_name(), entry.metadata().ok()?.blocks() * 512))).collect())
}
