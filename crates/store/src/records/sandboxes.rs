use anyhow::Result;
use rusqlite::params;
use sandfork_api::{EndReason, Origin};
use sandfork_engine::Shape;
use serde::{Deserialize, Serialize};

use super::{Records, Settings};
use crate::Pin;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SandboxRecord {
    pub id: String,
    pub name: Option<String>,
    pub created_at: u64,
    pub origin: Origin,
    pub settings: Settings,
    pub shape: Shape,
    /// Of the pool in which it has a place.
    pub pool_key: Option<String>,
    /// The snapshot that it was started from.
    pub source_snapshot_id: Option<String>,
    /// What its next snapshot descends from.
    pub parent_snapshot_id: Option<String>,
    /// What its suspensions have stored since then.
    pub unclaimed_bytes: u64,
    pub expires_at_ms: Option<u64>,
    /// The name of its machine's directory, unless it is suspended.
    pub machine: Option<String>,
    pub ending: Option<Ending>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Ending {
    pub at: u64,
    pub reason: EndReason,
    pub detail: Option<String>,
    pub snapshot_id: Option<String>,
}

impl Records<'_> {
    /// A sandbox that has ended needs no capture.
    pub fn put_sandbox(&self, record: &SandboxRecord, capture: Option<&Pin>) -> Result<()> {
        let values =
            params![record.id, capture.map(|pin| &pin.manifest_file().path), serde_json::to_string(record)?];
        let statement = "INSERT INTO sandboxes (id, capture, record) VALUES (?1, ?2, ?3)
                         ON CONFLICT (id) DO UPDATE SET capture = ?2, record = ?3";
        self.execute(statement, values).map(drop)
    }

    pub fn live_sandboxes(&self) -> Result<Vec<(SandboxRecord, Pin)>> {
        self.pinned_records(
            "SELECT record, layer FROM sandboxes JOIN captures ON capture = path WHERE capture IS NOT NULL",
            [],
        )
    }

    /// Newest first.
    pub fn history(&self, limit: u32, live: Option<bool>) -> Result<Vec<SandboxRecord>> {
        let rows = match live {
            None => "",
            Some(true) => "INDEXED BY live_sandboxes WHERE capture IS NOT NULL",
            Some(false) => "WHERE capture IS NULL",
        };
        self.records(&format!("SELECT record FROM sandboxes {rows} ORDER BY position DESC LIMIT ?"), [limit])
    }
}
