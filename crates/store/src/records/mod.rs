//! The rows, as seen from inside one transaction. A `record` column holds JSON whose fields are only ever added.

mod drives;
mod images;
mod pools;
mod sandboxes;
mod snapshots;

use std::collections::HashSet;

use anyhow::Result;
pub use drives::DriveRecord;
pub use images::ImageRecord;
pub use pools::PoolRecord;
use rusqlite::{OptionalExtension, Params, Transaction, params};
pub use sandboxes::{Ending, SandboxRecord};
use sandfork_api::{AttachDrive, Egress, Map, RateLimit, Secret};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
pub use snapshots::{Shelf, SnapshotRecord};

use crate::{Capture, Pin, Store};

/// How long an Idempotency-Key is remembered.
const ANSWER_SECS: i64 = 24 * 60 * 60;

/// What a sandbox passes on to all that come from it.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Settings {
    pub image_id: Option<String>,
    pub tags: Map,
    pub env: Map,
    pub idle_suspend_secs: Option<u32>,
    pub ttl_secs: Option<u32>,
    pub ephemeral: bool,
    /// Where and as whom commands run unless they say otherwise.
    pub workdir: Option<String>,
    pub user: Option<String>,
    pub drives: Vec<AttachDrive>,
    pub rate_limit: Option<RateLimit>,
    pub egress: Egress,
    /// They never leave the database: not for history, nor in an export.
    pub secrets: Vec<KeptSecret>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct KeptSecret {
    pub secret: Secret,
    pub placeholder: String,
}

impl Settings {
    pub fn drive_ids(&self) -> Vec<String> {
        self.drives.iter().map(|drive| drive.id.clone()).collect()
    }
}

/// The first answer to an Idempotency-Key, and a fingerprint of what was asked.
#[derive(Debug, Clone)]
pub struct Answer {
    pub key: String,
    pub request: String,
    pub answer: String,
}

pub struct Records<'a> {
    pub(crate) sql: &'a Transaction<'a>,
    pub(crate) store: &'a Store,
}

impl Records<'_> {
    fn execute(&self, statement: &str, values: impl Params) -> Result<usize> {
        Ok(self.sql.prepare_cached(statement)?.execute(values)?)
    }

    /// The first column of each row, as JSON.
    fn records<T: DeserializeOwned>(&self, query: &str, values: impl Params) -> Result<Vec<T>> {
        let mut query = self.sql.prepare_cached(query)?;
        query.query_and_then(values, |row| Ok(serde_json::from_str(row.get_ref(0)?.as_str()?)?))?.collect()
    }

    /// Rows of a record and its capture's `layer`.
    fn pinned_records<T: DeserializeOwned>(&self, query: &str, values: impl Params) -> Result<Vec<(T, Pin)>> {
        let mut query = self.sql.prepare_cached(query)?;
        let rows = query.query_and_then(values, |row| {
            let record = serde_json::from_str(row.get_ref(0)?.as_str()?)?;
            Ok((record, self.store.pin(serde_json::from_str(row.get_ref(1)?.as_str()?)?, Vec::new())))
        })?;
        rows.collect()
    }

    /// Must precede the first row that names a new capture.
    pub fn add_capture(&self, capture: &Capture) -> Result<()> {
        let file = capture.pin.manifest_file();
        if self.execute(
            "INSERT OR IGNORE INTO captures VALUES (?, ?)",
            params![file.path, serde_json::to_string(file)?],
        )? == 1
        {
            for path in capture.manifest.files().chain([file.path.as_str()]) {
                self.execute("INSERT OR IGNORE INTO pins VALUES (?, ?)", params![file.path, path])?;
            }
        }
        Ok(())
    }

    /// Every file that some capture needs.
    pub fn pinned_paths(&self) -> Result<HashSet<String>> {
        crate::collect::pinned_paths(self.sql)
    }

    pub fn answer(&self, key: &str) -> Result<Option<Answer>> {
        let mut query = self
            .sql
            .prepare_cached("SELECT request, answer FROM answers WHERE key = ? AND at > unixepoch() - ?")?;
        let read = |row: &rusqlite::Row<'_>| {
            Ok(Answer { key: key.into(), request: row.get(0)?, answer: row.get(1)? })
        };
        Ok(query.query_row(params![key, ANSWER_SECS], read).optional()?)
    }

    pub fn add_answer(&self, answer: &Answer) -> Result<()> {
        self.execute("DELETE FROM answers WHERE at <= unixepoch() - ?", [ANSWER_SECS])?;
        let values = params![answer.key, answer.request, answer.answer];
        self.execute("INSERT INTO answers VALUES (?, ?, ?, unixepoch())", values).map(drop)
    }
}
