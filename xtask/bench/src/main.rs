//! Measures sandfork through its HTTP API, each figure beside a baseline from the same run.
//!
//! ```text
//! rows/       what is measured, and its limit        daemon.rs   a real `sandfork serve`
//! bench.rs    what rows share                        bare/       the same engine with no daemon: the floor
//! finding.rs  samples, and the verdict on them       report.rs   tables and JSON
//! inputs.rs   what a run starts from                 peers/      runsc and microsandbox
//! ```

mod bare;
mod bench;
mod daemon;
mod finding;
mod inputs;
mod janitor;
mod peers;
mod report;
mod rows;
mod tether;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use clap::Parser;
use sandfork_engine::EngineChoice;
use tokio::signal::unix::{SignalKind, signal};

use crate::bench::Bench;
use crate::report::Report;
use crate::rows::Row;

const PATIENCE: Duration = Duration::from_mins(30);
const OWN_FAILURE: u8 = 125;

/// Measure the speed and memory targets, each beside its baseline
///
/// Exits 0 if every target holds, 1 if one is missed, and 125 if a row could not be measured. Goals against
/// peers do not count. For Firecracker on a host without KVM, run `cargo xtask bench --prepare`, then
/// `cargo xtask lab -- target/release/xtask bench --quick`.
#[derive(Parser)]
#[command(bin_name = "cargo xtask bench", after_help = rows::listing())]
pub struct Options {
    /// Only these rows; `fork` also selects `fork-one` and the like
    #[arg(value_name = "ROW")]
    rows: Vec<String>,
    /// Fewer samples and smaller loads, which the titles state
    #[arg(long)]
    quick: bool,
    /// This many samples in every row
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u32).range(1..=10_000))]
    samples: Option<u32>,
    /// Also write every sample to this file, which in the lab should be /dev/stdout
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Print the table as Markdown
    #[arg(long)]
    markdown: bool,
    /// Only build, and fetch microsandbox, for a run in the lab
    #[arg(long)]
    prepare: bool,
    /// Work in a temporary directory below this one, on its file system [default: target/test-data]
    #[arg(long, env = "SANDFORK_TEST_DIR", value_name = "DIR")]
    dir: Option<PathBuf>,
    /// A prepared guest [default: $SANDFORK_DATA_DIR/guest, else DIR/base/guest, which is made if need be]
    #[arg(long, value_name = "DIR")]
    guest: Option<PathBuf>,
    /// auto, firecracker or qemu
    #[arg(long, env = "SANDFORK_ENGINE", default_value = "auto")]
    engine: EngineChoice,
    /// The Firecracker binary
    #[arg(long, env = "SANDFORK_FIRECRACKER", value_name = "FILE")]
    firecracker: Option<PathBuf>,
}

// One thread, so that a reply wakes its caller directly, and children can be tied to the thread's life.
#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let outcome = match janitor::assignment() {
        Some(directory) => janitor::work(&directory).await.map(|()| 0),
        None => run(Options::parse()).await,
    };
    ExitCode::from(outcome.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        OWN_FAILURE
    }))
}

async fn run(options: Options) -> Result<u8> {
    let rows = rows::select(&options.rows)?;
    let inputs = inputs::Inputs::find(&options)?;
    if options.prepare {
        peers::prepare(&inputs);
        return Ok(0);
    }
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let bench = Bench::new(options, inputs)?;
    let outcome = tokio::select! {
        outcome = measure(&bench, &rows) => outcome,
        _ = interrupt.recv() => Err(anyhow!("interrupted")),
        _ = terminate.recv() => Err(anyhow!("terminated")),
    };
    bench.close().await;
    outcome
}

async fn measure(bench: &Bench, rows: &[&Row]) -> Result<u8> {
    let began = Instant::now();
    let setting = bounded(bench.set_up()).await.context("cannot set up")?;
    let mut report = Report::begin(setting, bench.options.markdown)?;
    for row in rows {
        let row_began = Instant::now();
        let outcome = bounded(async {
            bench.begin_row().await?;
            (row.measure)(bench).await
        });
        report.add(row.name, outcome.await, row_began.elapsed())?;
    }
    report.end(began.elapsed(), bench.options.json.as_deref())?;
    Ok(if report.has_failures() { OWN_FAILURE } else { report.has_misses().into() })
}

async fn bounded<T>(step: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(PATIENCE, step).await.with_context(|| format!("not done after {PATIENCE:?}"))?
}
