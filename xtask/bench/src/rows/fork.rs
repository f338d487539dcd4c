//! Forks of running sandboxes, and of snapshots.

use std::time::Duration;

use anyhow::{Context, Result};
use sandfork_api::{ForkSandbox, ForkSnapshot};
use sandfork_engine::Kind;

use super::{AT_A_TIME, Findings, batch, time_bare_starts};
use crate::bench::Bench;
use crate::daemon::Daemon;
use crate::finding::{Finding, MIB, Samples, interleave, timed};

/// Returns when each child has run a command.
async fn fork(daemon: &Daemon, parent: &str, count: u32) -> Result<Vec<String>> {
    let request = ForkSandbox { count: Some(count), ..ForkSandbox::default() };
    let children = daemon.client().fork(parent, &request).await?.ids;
    batch(children.iter().map(|child| daemon.exec_true(child))).await?;
    Ok(children)
}

/// The time of a live fork of a new, lightly used sandbox, and that of the parent's capture.
pub async fn time_fork(daemon: &Daemon, count: u32) -> Result<[f64; 2]> {
    let parent = daemon.lightly_used().await?;
    daemon.settle().await?;
    let before = time_in_captures(daemon).await?;
    let (took, _) = timed(fork(daemon, &parent, count)).await?;
    let capture = time_in_captures(daemon).await? - before;
    daemon.clear().await?;
    daemon.settle().await?;
    Ok([took, capture])
}

/// From outside, a paused parent cannot be told from one that waits for a core behind its children. So this
/// is the daemon's own figure, which runs from the freeze until the parent runs again and all is synced.
async fn time_in_captures(daemon: &Daemon) -> Result<f64> {
    let metrics = daemon.get("metrics").await?;
    let sum =
        str::from_utf8(&metrics)?.lines().find_map(|line| line.strip_prefix("capture_duration_ms_sum "));
    Ok(sum.context("the metrics have no capture_duration_ms")?.parse()?)
}

pub async fn one(bench: &Bench) -> Findings {
    let round = async || Ok([time_fork(bench.daemon(), 1).await?[0], bench.bare().time_start().await?]);
    let [ours, bare] = interleave(bench.rounds(7), round).await?;
    Ok(vec![
        Finding::new("Live fork, 1 child", ours, "bare start", bare).at_most(1.5).plus(bench.allowance(2)),
    ])
}

pub async fn many(bench: &Bench) -> Findings {
    let (daemon, count) = (bench.daemon(), bench.load(32, 8));
    let round = async || {
        let [ours, capture] = time_fork(daemon, count).await?;
        Ok([ours, capture, time_bare_starts(bench, count).await?])
    };
    let [ours, capture, bare] = interleave(bench.rounds(1), round).await?;
    let [_, for_one] = interleave(bench.rounds(5), async || time_fork(daemon, 1).await).await?;
    let starts = format!("as many bare starts, {AT_A_TIME} at a time");
    Ok(vec![
        Finding::new(format!("Live fork, {count} children"), ours, starts, bare)
            .at_most(1.2)
            .plus(bench.allowance(1 + count)),
        // Against the median, two equal pauses would miss half the time.
        Finding::new("The parent's capture for them", capture, "the p95 for 1 child", for_one.p95().into())
            .at_most(1.0)
            .note("both by the daemon's own clock".into()),
    ])
}

pub async fn heavy(bench: &Bench) -> Findings {
    let (daemon, client) = (bench.daemon(), bench.daemon().client());
    let (files_mib, memory_mib) = bench.load((1024, 200), (32, 32));
    let program = format!(
        "import os, signal
piece = os.urandom(1 << 20)
for number in range({files_mib}):
    with open(f'/root/file-{{number}}', 'wb') as file:
        file.write(piece)
os.sync()
state = piece * {memory_mib}
if os.fork() == 0:
    signal.pause()"
    );
    let id = daemon.create().await?;
    daemon.exec(&id, "python3", &["-c", &program]).await?;
    let (full, empty) =
        (client.snapshot(&id, true).await?, client.snapshot(&daemon.create().await?, true).await?);
    let sample = async |snapshot: &str| {
        let request = ForkSnapshot::default();
        let fork = async { client.fork_snapshot(snapshot, &request, true).await.map(|forks| forks.id) };
        super::time_start(daemon, fork).await
    };
    let [ours, baseline] =
        interleave(bench.rounds(7), async || Ok([sample(&full).await?, sample(&empty).await?])).await?;
    let first = format!("the first took {:.0} ms", ours.0[0]);
    let title = format!("Fork with {files_mib} MiB of files, {memory_mib} of memory");
    Ok(vec![Finding::new(title, ours, "fork of an empty snapshot", baseline).at_most(2.0).note(first)])
}

pub async fn idle_memory(bench: &Bench) -> Findings {
    const IDLE: Duration = Duration::from_secs(1);
    const GOAL_MIB: f64 = 10.0;
    let (daemon, count) = (bench.daemon(), bench.rounds(4).min(32));
    let children = fork(daemon, &daemon.lightly_used().await?, count).await?;
    let guests = batch((0..count).map(|_| bench.bare().start())).await?;
    tokio::time::sleep(IDLE).await;
    let (mut ours, mut bare) = (Samples::default(), Samples::default());
    for (child, guest) in children.iter().zip(guests) {
        let usage = daemon.describe(child).await?.usage.context("a fork is not running")?;
        ours.0.push(usage.private_memory_bytes as f64 / MIB);
        bare.0.push(guest.private_memory_bytes()? as f64 / MIB);
        guest.destroy().await;
    }
    let title = "Private memory of an idle fork";
    let mut findings =
        vec![Finding::new(title, ours.clone(), "an idle bare guest", bare).in_mib().at_most(1.15)];
    if bench.bare().kind() == Kind::Firecracker {
        findings
            .push(Finding::new(title, ours, "a fixed goal", GOAL_MIB.into()).in_mib().goal_times_better(1.0));
    }
    Ok(findings)
}
