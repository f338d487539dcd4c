use anyhow::Result;
use rusqlite::params;
use sandfork_engine::Shape;
use serde::{Deserialize, Serialize};

use super::Records;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PoolRecord {
    pub id: String,
    /// What its sandboxes know it by. A later pool with the same id has another.
    pub key: String,
    pub image_id: Option<String>,
    pub shape: Shape,
    pub warm_count: u32,
    pub max_count: Option<u32>,
    pub wait_secs: u32,
}

impl Records<'_> {
    pub fn add_pool(&self, record: &PoolRecord) -> Result<()> {
        let values = params![record.id, serde_json::to_string(record)?];
        self.execute("INSERT INTO pools (id, record) VALUES (?, ?)", values).map(drop)
    }

    pub fn delete_pool(&self, id: &str) -> Result<()> {
        self.execute("DELETE FROM pools WHERE id = ?", [id]).map(drop)
    }

    /// Oldest first.
    pub fn pools(&self) -> Result<Vec<PoolRecord>> {
        self.records("SELECT record FROM pools ORDER BY position", [])
    }
}
