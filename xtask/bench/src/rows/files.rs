//! Small calls, and bulk transfers.

use std::cell::Cell;
use std::fs;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use futures_util::{TryStreamExt, stream};
use serde_json::json;

use super::Findings;
use crate::bench::Bench;
use crate::daemon::Daemon;
use crate::finding::{Finding, Samples, interleave, time};

const SMALL_FILE: &str = "/root/small";
const LARGE_FILE: &str = "/root/large";
const SMALL_CALLS: [&str; 3] = ["write-file", "read-file", "stat"];
const PIECE: usize = 256 << 10;
/// Between rounds of small calls, so that they sample an upload without starving it.
const SPACING: Duration = Duration::from_millis(50);
/// What "flat" is taken to mean.
const MEMORY_GROWTH_MIB: f64 = 32.0;

/// Times each of [`SMALL_CALLS`], on a file of 768 bytes.
async fn small_calls(daemon: &Daemon, id: &str) -> Result<[f64; 3]> {
    let content = json!({ "path": SMALL_FILE, "content_base64": "YWJj".repeat(256) });
    let path = json!({ "path": SMALL_FILE });
    let mut times = [0.0; _];
    for ((route, body), took) in SMALL_CALLS.into_iter().zip([&content, &path, &path]).zip(&mut times) {
        *took = time(daemon.post(id, route, body)).await?;
    }
    Ok(times)
}

async fn warmed_up(daemon: &Daemon) -> Result<String> {
    let id = daemon.create().await?;
    interleave(3, async || small_calls(daemon, &id).await).await?;
    daemon.settle().await?;
    Ok(id)
}

async fn upload(daemon: &Daemon, id: &str, mib: usize) -> Result<()> {
    let pieces = std::iter::repeat_n(Bytes::from(vec![1; PIECE]), (mib << 20) / PIECE);
    Ok(daemon.client().upload(id, LARGE_FILE, stream::iter(pieces.map(Ok))).await?)
}

async fn download(daemon: &Daemon, id: &str, mib: usize) -> Result<()> {
    let pieces = daemon.client().download(id, LARGE_FILE).await?;
    let received = pieces.try_fold(0, async |sum, piece| Ok(sum + piece.len())).await?;
    ensure!(received == mib << 20, "{received} bytes came back, not {mib} MiB");
    Ok(())
}

pub async fn small(bench: &Bench) -> Findings {
    let daemon = bench.daemon();
    let id = warmed_up(daemon).await?;
    let round = async || {
        let [write, read, stat] = small_calls(daemon, &id).await?;
        Ok([write, read, stat, time(bench.resident().exec()).await?])
    };
    let [calls @ .., bare] = interleave(bench.rounds(50), round).await?;
    let finding = |(route, ours)| {
        Finding::new(format!("Small {route}"), ours, "bare exec", bare.clone())
            .at_most(0.1)
            .plus(bench.allowance(1))
    };
    Ok(SMALL_CALLS.into_iter().zip(calls).map(finding).collect())
}

pub async fn during_upload(bench: &Bench) -> Findings {
    let (daemon, mib) = (bench.daemon(), bench.load(1024, 32));
    let id = warmed_up(daemon).await?;
    let round = async || {
        tokio::time::sleep(SPACING).await;
        small_calls(daemon, &id).await
    };
    let idle = interleave(bench.rounds(20), round).await?;
    let uploading = Cell::new(true);
    let calls = async {
        let mut rounds = vec![round().await?];
        while uploading.get() {
            rounds.push(round().await?);
        }
        Ok(rounds)
    };
    let (rounds, ()) =
        tokio::try_join!(calls, async { upload(daemon, &id, mib).await.map(|()| uploading.set(false)) })?;
    let finding = |(index, idle)| {
        let busy = Samples(rounds.iter().map(|round| round[index]).collect());
        let title = format!("Small {} during a {mib} MiB upload", SMALL_CALLS[index]);
        Finding::new(title, busy, "the same when idle", idle)
            .at_most(20.0)
            .by_p95()
            .note("the p95 is judged".into())
    };
    Ok(idle.into_iter().enumerate().map(finding).collect())
}

pub async fn bulk(bench: &Bench) -> Findings {
    let (daemon, mib) = (bench.daemon(), bench.load(1024, 32));
    let round = async || {
        let (id, raw) = (warmed_up(daemon).await?, bench.bare().start().await?);
        // This sets the kernel's record of the peak back to the present size.
        fs::write(daemon.proc_path("clear_refs"), "5")?;
        let before = peak_mib(daemon)?;
        let figures = [
            time(raw.upload(mib << 20)).await?,
            time(upload(daemon, &id, mib)).await?,
            time(download(daemon, &id, mib)).await?,
            time(raw.download(mib << 20)).await?,
            before,
            peak_mib(daemon)?,
        ];
        raw.destroy().await;
        daemon.client().destroy(&id).await?;
        Ok(figures)
    };
    let [raw_up, up, down, raw_down, before, peak] = interleave(bench.rounds(1), round).await?;
    let transfer = |title, ours: Samples, raw: Samples| {
        let rate = |samples: &Samples| mib as f64 * 1000.0 / samples.median();
        let rates = format!("{:.0} against {:.0} MiB/s", rate(&ours), rate(&raw));
        let finding = Finding::new(format!("{title} of {mib} MiB"), ours, "the raw channel", raw);
        finding.at_most(2.0).plus(bench.allowance(1)).note(rates)
    };
    let memory = Finding::new("The daemon's peak memory during both", peak, "its size before", before);
    Ok(vec![
        transfer("Upload", up, raw_up),
        transfer("Download", down, raw_down),
        memory.in_mib().at_most(1.0).plus(MEMORY_GROWTH_MIB),
    ])
}

pub(super) fn peak_mib(daemon: &Daemon) -> Result<f64> {
    let status = fs::read_to_string(daemon.proc_path("status"))?;
    let kib = status.lines().find_map(|line| line.strip_circumfix("VmHWM:", "kB")).context("no VmHWM")?;
    Ok(kib.trim().parse::<f64>()? / 1024.0)
}
