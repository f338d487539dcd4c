//! Every row, in the order of the report. To add one, write an `async fn(&Bench) -> Findings` and list it.
//!
//! A row starts with no sandboxes or snapshots, and need not delete its own. A start is timed until its first
//! command has returned.

mod create;
mod exec;
mod faces;
mod files;
mod fork;
mod import;
mod network;
mod peer;
mod ports;
mod resume;
mod snapshot;

use anyhow::{Result, ensure};
use futures_util::future::LocalBoxFuture;
use futures_util::{StreamExt, TryStreamExt, stream};

use crate::bench::Bench;
use crate::daemon::Daemon;
use crate::finding::{Finding, timed};

type Findings = Result<Vec<Finding>>;

/// How many starts or commands of a batch are in flight.
const AT_A_TIME: usize = 8;

pub struct Row {
    pub name: &'static str,
    pub measure: fn(&Bench) -> LocalBoxFuture<'_, Findings>,
}

macro_rules! rows {
    ($($name:literal => $measure:path,)*) => {
        &[$(Row { name: $name, measure: |bench| Box::pin($measure(bench)) }),*]
    };
}

const ROWS: &[Row] = rows! {
    "create-warm" => create::warm,
    "create-empty" => create::empty,
    "create-equipped" => create::equipped,
    "create-burst" => create::burst,
    "exec" => exec::against_bare,
    "cli" => exec::from_cli,
    "face-wire" => faces::on_the_wire,
    "face-sdk" => faces::through_sdks,
    "code" => faces::first_cell,
    "file-small" => files::small,
    "file-busy" => files::during_upload,
    "file-bulk" => files::bulk,
    "preview" => ports::preview,
    "tunnel" => ports::tunnel,
    "network-download" => network::download,
    "network-limits" => network::limits,
    "snapshot-time" => snapshot::against_full,
    "snapshot-large" => snapshot::large,
    "snapshot-large-full" => snapshot::large_against_full,
    "snapshot-size" => snapshot::stored_size,
    "resume" => resume::resume,
    "restore" => resume::restore,
    "rollback" => resume::rollback,
    "wake" => resume::wake,
    "generations" => resume::generations,
    "fork-one" => fork::one,
    "fork-many" => fork::many,
    "fork-heavy" => fork::heavy,
    "fork-memory" => fork::idle_memory,
    "import" => import::against_tar,
    "peer-runsc" => peer::runsc,
    "peer-microsandbox" => peer::microsandbox,
};

pub fn listing() -> String {
    format!("Rows: {}", ROWS.iter().map(|row| row.name).collect::<Vec<_>>().join(", "))
}

pub fn select(filters: &[String]) -> Result<Vec<&'static Row>> {
    let selects = |filter: &str, row: &Row| row.name == filter || row.name.split('-').next() == Some(filter);
    for filter in filters {
        ensure!(ROWS.iter().any(|row| selects(filter, row)), "there is no row {filter:?}. {}", listing());
    }
    Ok(ROWS
        .iter()
        .filter(|row| filters.is_empty() || filters.iter().any(|filter| selects(filter, row)))
        .collect())
}

/// Times `start`, which gives a sandbox's id, and that sandbox's first command. Then destroys it.
async fn time_start<E: Into<anyhow::Error>>(
    daemon: &Daemon,
    start: impl Future<Output = Result<String, E>>,
) -> Result<f64> {
    daemon.settle().await?;
    let (took, id) = timed(async {
        let id = start.await.map_err(Into::into)?;
        daemon.exec_true(&id).await.map(|()| id)
    })
    .await?;
    daemon.client().destroy(&id).await?;
    daemon.settle().await?;
    Ok(took)
}

async fn batch<T>(jobs: impl IntoIterator<Item = impl Future<Output = Result<T>>>) -> Result<Vec<T>> {
    stream::iter(jobs).buffer_unordered(AT_A_TIME).try_collect().await
}

/// All of them run until the last has started, as sandboxes would.
async fn time_bare_starts(bench: &Bench, count: u32) -> Result<f64> {
    let (took, guests) = timed(batch((0..count).map(|_| bench.bare().start()))).await?;
    for guest in guests {
        guest.destroy().await;
    }
    Ok(took)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_filter_is_a_name_or_its_first_word() {
        let names = |filters: &[&str]| {
            let filters: Vec<_> = filters.iter().map(ToString::to_string).collect();
            select(&filters).map(|rows| rows.iter().map(|row| row.name).collect::<Vec<_>>())
        };
        assert_eq!(names(&["wake", "file"]).unwrap(), ["file-small", "file-busy", "file-bulk", "wake"]);
        assert_eq!(names(&["fork-one"]).unwrap(), ["fork-one"]);
        assert_eq!(names(&[]).unwrap().len(), ROWS.len());
        assert!(names(&["fil"]).unwrap_err().to_string().contains("no row \"fil\""));
    }
}
