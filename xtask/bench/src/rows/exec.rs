//! One command in a running sandbox.

use std::process::Stdio;

use anyhow::{Result, ensure};
use tokio::process::Command;

use super::Findings;
use crate::bench::Bench;
use crate::finding::{Finding, interleave, time};

pub async fn against_bare(bench: &Bench) -> Findings {
    let daemon = bench.daemon();
    let id = daemon.create().await?;
    daemon.settle().await?;
    let round = async || Ok([time(daemon.exec_true(&id)).await?, time(bench.resident().exec()).await?]);
    interleave(3, round).await?;
    let [ours, bare] = interleave(bench.rounds(50), round).await?;
    Ok(vec![Finding::new("Exec of true", ours, "bare exec", bare).at_most(1.15).plus(bench.allowance(1))])
}

pub async fn from_cli(bench: &Bench) -> Findings {
    let daemon = bench.daemon();
    let id = daemon.create().await?;
    daemon.settle().await?;
    let round = async || {
        let own_start = time(cli(bench, &["--version"])).await?;
        let whole = time(cli(bench, &["exec", &id, "--", "true"])).await?;
        Ok([whole - own_start, own_start, time(daemon.exec_true(&id)).await?])
    };
    round().await?;
    let [ours, own_start, http] = interleave(bench.rounds(30), round).await?;
    let finding = Finding::new("CLI exec, less its own start", ours, "exec over HTTP", http).at_most(1.25);
    Ok(vec![finding.note(format!("--version takes {:.1} ms", own_start.median()))])
}

async fn cli(bench: &Bench, arguments: &[&str]) -> Result<()> {
    let mut command = Command::new(&bench.inputs.sandfork);
    command.args(arguments).env_clear().env("SANDFORK_URL", bench.daemon().url());
    let output = command.stdin(Stdio::null()).kill_on_drop(true).output().await?;
    ensure!(output.status.success(), "the CLI failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}
