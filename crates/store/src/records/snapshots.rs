use anyhow::Result;
use rusqlite::{params, params_from_iter};
use sandfork_api::SnapshotFilter;
use serde::{Deserialize, Serialize};

use super::{Records, Settings};
use crate::Pin;

/// A snapshot is held until a resume moves it to history.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Shelf {
    Held,
    History,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SnapshotRecord {
    pub id: String,
    pub name: Option<String>,
    pub source_sandbox_id: String,
    pub parent_snapshot_id: Option<String>,
    pub created_at: u64,
    pub retired_at: Option<u64>,
    pub size_bytes: u64,
    pub settings: Settings,
    /// Made only to fork a running sandbox; it goes with its last child.
    pub transient: bool,
}

impl SnapshotRecord {
    pub fn shelf(&self) -> Shelf {
        if self.retired_at.is_some() { Shelf::History } else { Shelf::Held }
    }
}

impl Records<'_> {
    pub fn put_snapshot(&self, record: &SnapshotRecord, capture: &Pin) -> Result<()> {
        let values = params![record.id, capture.manifest_file().path, serde_json::to_string(record)?];
        let statement = "INSERT INTO snapshots (id, capture, record) VALUES (?1, ?2, ?3)
                         ON CONFLICT (id) DO UPDATE SET record = ?3";
        self.execute(statement, values).map(drop)
    }

    pub fn snapshot(&self, id: &str) -> Result<Option<(SnapshotRecord, Pin)>> {
        Ok(self
            .pinned_records(
                "SELECT record, layer FROM snapshots JOIN captures ON capture = path WHERE id = ?",
                [id],
            )?
            .pop())
    }

    /// Its files go when the last [`Pin`] of its capture does.
    pub fn delete_snapshot(&self, id: &str) -> Result<()> {
        self.execute("DELETE FROM snapshots WHERE id = ?", [id]).map(drop)
    }

    /// Oldest first, from both shelves.
    pub fn snapshots(&self, filter: &SnapshotFilter) -> Result<Vec<SnapshotRecord>> {
        let fields = [
            ("source_sandbox_id", &filter.source_sandbox_id),
            ("parent_snapshot_id", &filter.parent_snapshot_id),
        ];
        let given = fields.iter().filter(|(_, value)| value.is_some());
        let tests: String =
            given.clone().map(|(field, _)| format!(" AND record ->> '{field}' = ?")).collect();
        let query = format!("SELECT record FROM snapshots WHERE true{tests} ORDER BY position");
        self.records(&query, params_from_iter(given.map(|(_, value)| value)))
    }

    /// How many are held, and how many in history.
    pub fn count_snapshots(&self) -> Result<(u32, u32)> {
        let query =
            "SELECT count(*) - count(record ->> 'retired_at'), count(record ->> 'retired_at') FROM snapshots";
        Ok(self.sql.prepare_cached(query)?.query_row([], |row| Ok((row.get(0)?, row.get(1)?)))?)
    }
}
