//! The same work on other sandboxes. These limits are goals, and have no allowance.

use std::fs;

use super::fork::time_fork;
use super::snapshot::time_snapshot;
use super::{Findings, time_start};
use crate::bench::{Bench, SHAPE};
use crate::daemon::LIGHT_USE;
use crate::finding::{Finding, interleave, time, timed};
use crate::peers::microsandbox::{self, Microsandbox};
use crate::peers::runsc::Runsc;

pub async fn runsc(bench: &Bench) -> Findings {
    let (daemon, runsc) = (bench.daemon(), Runsc::prepare(&bench.inputs, bench.path("runsc"))?);
    let (id, mut container) = (daemon.create().await?, runsc.start().await?);
    daemon.settle().await?;
    let mut round =
        async || Ok([time(daemon.exec_true(&id)).await?, time(container.run("/bin/true")).await?]);
    interleave(3, &mut round).await?;
    let [exec, their_exec] = interleave(bench.rounds(20), round).await?;
    container.close().await?;

    let round = async || {
        let create = time_start(daemon, daemon.create()).await?;
        let (start, mut container) = timed(runsc.start()).await?;
        container.run(LIGHT_USE).await?;
        let image = bench.path("checkpoint");
        let checkpoint = time(async { runsc.checkpoint(&container, &image) }).await?;
        container.close().await?;
        fs::remove_dir_all(image)?;
        Ok([create, start, time_snapshot(daemon, SHAPE.memory_mib).await?, checkpoint])
    };
    let [create, start, snapshot, checkpoint] = interleave(bench.rounds(5), round).await?;
    let name = &runsc.version;
    Ok(vec![
        Finding::new("Create, pool warm", create, format!("{name}: start"), start).goal_times_better(3.0),
        Finding::new("Exec of true", exec, format!("{name}: from a shell inside"), their_exec),
        Finding::new("Snapshot", snapshot, format!("{name}: checkpoint, unsynced"), checkpoint)
            .goal_times_better(2.0),
    ])
}

pub async fn microsandbox(bench: &Bench) -> Findings {
    let mut peer = Microsandbox::open(&bench.inputs, &bench.path("msb")).await?;
    let (daemon, without_pool) = (bench.daemon(), bench.daemon_without_pool().await?);
    // The first sandbox on either side does work that the others are spared.
    time_start(without_pool, without_pool.create()).await?;
    peer.time("create").await?;
    let id = daemon.create().await?;
    daemon.settle().await?;
    let mut round = async || Ok([time(daemon.exec_true(&id)).await?, peer.time("exec").await?]);
    interleave(3, &mut round).await?;
    let [exec, their_exec] = interleave(bench.rounds(20), round).await?;
    peer.time("clear").await?;

    let round = async || {
        let warm = time_start(daemon, daemon.create()).await?;
        let empty = time_start(without_pool, without_pool.create()).await?;
        let [fork, _] = time_fork(daemon, 1).await?;
        let their_create = peer.time("create").await?;
        peer.time(&format!("shell {LIGHT_USE}")).await?;
        let their_fork = peer.time("fork").await?;
        peer.time("clear").await?;
        Ok([warm, empty, fork, their_create, their_fork])
    };
    let [warm, empty, fork, their_create, their_fork] = interleave(bench.rounds(5), round).await?;
    peer.close().await?;
    let name = format!("microsandbox {}", microsandbox::VERSION);
    Ok(vec![
        Finding::new("Create, pool warm", warm, &name, their_create.clone()).goal_times_better(50.0),
        Finding::new("Create, pool empty", empty, &name, their_create).goal_times_better(20.0),
        Finding::new("Exec of true", exec, &name, their_exec).goal_times_better(2.0),
        Finding::new("Live fork, 1 child", fork, &name, their_fork).goal_times_better(5.0),
    ])
}
