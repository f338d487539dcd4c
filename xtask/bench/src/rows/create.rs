//! New sandboxes.

use sandfork_api::{AttachDrive, CreateSandbox, RateLimit};

use super::{AT_A_TIME, Findings, batch, time_bare_starts, time_start};
use crate::bench::Bench;
use crate::finding::{Finding, interleave, time};

pub async fn warm(bench: &Bench) -> Findings {
    let daemon = bench.daemon();
    let round =
        async || Ok([time_start(daemon, daemon.create()).await?, time(bench.resident().exec()).await?]);
    let [ours, bare] = interleave(bench.rounds(15), round).await?;
    Ok(vec![Finding::new("Create, pool warm", ours, "bare exec", bare).at_most(1.5).plus(bench.allowance(2))])
}

pub async fn empty(bench: &Bench) -> Findings {
    let daemon = bench.daemon_without_pool().await?;
    // A daemon's first create also checks the template.
    time_start(daemon, daemon.create()).await?;
    let round = async || Ok([time_start(daemon, daemon.create()).await?, bench.bare().time_start().await?]);
    let [ours, bare] = interleave(bench.rounds(10), round).await?;
    Ok(vec![
        Finding::new("Create, pool empty", ours, "bare start", bare).at_most(1.2).plus(bench.allowance(2)),
    ])
}

pub async fn equipped(bench: &Bench) -> Findings {
    let daemon = bench.daemon_without_pool().await?;
    let id = daemon.client().create_drive(1024).await?.id;
    let drive = |mount_path| CreateSandbox {
        drives: Some(vec![AttachDrive { id: id.clone(), read_only: false, mount_path }]),
        ..CreateSandbox::default()
    };
    let limit = RateLimit { bandwidth_bytes_per_sec: Some(100 << 20), ops_per_sec: Some(10_000) };
    let kinds = [
        ("a rate limit", CreateSandbox { rate_limit: Some(limit), ..CreateSandbox::default() }),
        ("a drive", drive(None)),
        ("a mounted drive", drive(Some("/data".into()))),
    ];
    let mut findings = Vec::new();
    for (title, settings) in kinds {
        let round = async || {
            Ok([
                time_start(daemon, daemon.client().create(&settings)).await?,
                bench.bare().time_start().await?,
            ])
        };
        // The first of a shape boots its template.
        round().await?;
        let [ours, bare] = interleave(bench.rounds(7), round).await?;
        let finding = Finding::new(format!("Create with {title}, pool empty"), ours, "bare start", bare);
        findings.push(finding.at_most(1.2).plus(bench.allowance(2)));
    }
    Ok(findings)
}

pub async fn burst(bench: &Bench) -> Findings {
    let (daemon, count) = (bench.daemon(), bench.load(50, 10));
    let round = async || {
        let create = async |_| daemon.exec_true(&daemon.create().await?).await;
        let ours = time(batch((0..count).map(create))).await?;
        daemon.clear().await?;
        daemon.settle().await?;
        Ok([ours, time_bare_starts(bench, count).await?])
    };
    let [ours, bare] = interleave(bench.rounds(1), round).await?;
    let rate = format!("{:.0}% of its rate", 100.0 * bare.median() / ours.median());
    let finding =
        Finding::new(format!("{count} creates, {AT_A_TIME} at a time"), ours, "as many bare starts", bare);
    Ok(vec![finding.at_most(1.0 / 0.8).plus(bench.allowance(2 * count)).note(rate)])
}
