use anyhow::Result;
use rusqlite::params;
use serde::{Deserialize, Serialize};

use super::{Records, SnapshotRecord};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct DriveRecord {
    pub id: String,
    pub size_mib: u32,
    pub created_at: u64,
}

impl Records<'_> {
    pub fn add_drive(&self, record: &DriveRecord) -> Result<()> {
        let values = params![record.id, serde_json::to_string(record)?];
        self.execute("INSERT INTO drives (id, record) VALUES (?, ?)", values).map(drop)
    }

    pub fn delete_drive(&self, id: &str) -> Result<()> {
        self.execute("DELETE FROM drives WHERE id = ?", [id]).map(drop)
    }

    pub fn drive(&self, id: &str) -> Result<Option<DriveRecord>> {
        Ok(self.records("SELECT record FROM drives WHERE id = ?", [id])?.pop())
    }

    /// Oldest first.
    pub fn drives(&self) -> Result<Vec<DriveRecord>> {
        self.records("SELECT record FROM drives ORDER BY position", [])
    }

    /// A snapshot in history has let go of its drives.
    pub fn snapshots_holding_drives(&self) -> Result<Vec<SnapshotRecord>> {
        let query = "SELECT record FROM snapshots INDEXED BY snapshots_with_drives
                     WHERE record ->> '$.settings.drives' != '[]' AND record ->> 'retired_at' IS NULL";
        self.records(query, [])
    }
}
