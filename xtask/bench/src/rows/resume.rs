//! The ways back to a saved sandbox. Every sample starts from a snapshot of its own.

use anyhow::Result;
use sandfork_api::ForkSnapshot;

use super::{Findings, time_start};
use crate::bench::Bench;
use crate::daemon::Daemon;
use crate::finding::{Finding, interleave};

/// `sample` gets a new, lightly used sandbox, and times a start that takes `calls` HTTP calls.
async fn against_bare(
    bench: &Bench,
    title: &str,
    calls: u32,
    sample: impl AsyncFn(String) -> Result<f64>,
) -> Findings {
    let round =
        async || Ok([sample(bench.daemon().lightly_used().await?).await?, bench.bare().time_start().await?]);
    let [ours, bare] = interleave(bench.rounds(7), round).await?;
    Ok(vec![Finding::new(title, ours, "bare start", bare).at_most(1.2).plus(bench.allowance(calls))])
}

async fn stop_and_time_resume(daemon: &Daemon, id: &str) -> Result<f64> {
    let snapshot = daemon.client().snapshot(id, true).await?;
    time_start(daemon, daemon.client().resume(&snapshot, true, true)).await
}

pub async fn resume(bench: &Bench) -> Findings {
    against_bare(bench, "Resume", 2, async |id| stop_and_time_resume(bench.daemon(), &id).await).await
}

pub async fn restore(bench: &Bench) -> Findings {
    let (daemon, client) = (bench.daemon(), bench.daemon().client());
    against_bare(bench, "Restore", 2, async |id| {
        // Only a resume puts a snapshot into history.
        let snapshot = client.snapshot(&id, true).await?;
        client.destroy(&client.resume(&snapshot, true, true).await?).await?;
        time_start(daemon, client.restore(&snapshot, true)).await
    })
    .await
}

pub async fn rollback(bench: &Bench) -> Findings {
    let (daemon, client) = (bench.daemon(), bench.daemon().client());
    against_bare(bench, "Rollback", 2, async |id| {
        let snapshot = client.snapshot(&id, false).await?;
        daemon.use_lightly(&id).await?;
        time_start(daemon, async { client.rollback(&id, &snapshot).await.map(|()| id.clone()) }).await
    })
    .await
}

pub async fn wake(bench: &Bench) -> Findings {
    against_bare(bench, "Wake", 1, async |id| {
        bench.daemon().client().suspend(&id).await?;
        time_start(bench.daemon(), async { anyhow::Ok(id) }).await
    })
    .await
}

/// Each generation adds a synced file, so that it has a disk layer as well as one of memory.
async fn add_file(daemon: &Daemon, id: &str, generation: u32) -> Result<()> {
    let target = format!("of=/root/generation-{generation}");
    daemon.exec(id, "dd", &["if=/dev/urandom", &target, "bs=4k", "count=1", "conv=fsync"]).await
}

pub async fn generations(bench: &Bench) -> Findings {
    let (daemon, client, last) = (bench.daemon(), bench.daemon().client(), bench.load(200, 20));
    let id = daemon.create().await?;
    let mut line = Vec::new();
    for generation in 1..last {
        add_file(daemon, &id, generation).await?;
        line.push(client.snapshot(&id, false).await?);
    }
    client.destroy(&id).await?;
    // A resume uses its snapshot up, so each sample makes the last step anew.
    let sample = async |generation: u32| {
        let parent = &line[generation as usize - 2];
        let id = client.fork_snapshot(parent, &ForkSnapshot::default(), true).await?.id;
        add_file(daemon, &id, generation).await?;
        stop_and_time_resume(daemon, &id).await
    };
    let [late, early] =
        interleave(bench.rounds(5), async || Ok([sample(last).await?, sample(2).await?])).await?;
    Ok(vec![
        Finding::new(format!("Resume at generation {last}"), late, "at generation 2", early).at_most(1.5),
    ])
}
