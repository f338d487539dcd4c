use anyhow::Result;
use rusqlite::{OptionalExtension, params};
use sandfork_api::{Egress, Map};
use sandfork_engine::Shape;
use serde::{Deserialize, Serialize};

use super::Records;
use crate::Pin;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct ImageRecord {
    pub id: String,
    pub created_at: u64,
    pub size_bytes: u64,
    /// The file that its guests mount, relative to the data directory.
    pub root: String,
    /// The only shape that a warm image's sandboxes can have.
    pub shape: Option<Shape>,
    pub env: Map,
    pub workdir: Option<String>,
    pub user: Option<String>,
    /// For sandboxes that are created without a policy.
    pub egress: Egress,
    /// Where it came from.
    pub reference: Option<String>,
    pub path: Option<String>,
    pub snapshot_id: Option<String>,
    pub digest: Option<String>,
}

impl Records<'_> {
    /// A warm image has a capture.
    pub fn add_image(&self, record: &ImageRecord, capture: Option<&Pin>) -> Result<()> {
        let values =
            params![record.id, capture.map(|pin| &pin.manifest_file().path), serde_json::to_string(record)?];
        self.execute("INSERT INTO images VALUES (?, ?, ?)", values).map(drop)
    }

    pub fn delete_image(&self, id: &str) -> Result<()> {
        self.execute("DELETE FROM images WHERE id = ?", [id]).map(drop)
    }

    pub fn images(&self) -> Result<Vec<(ImageRecord, Option<Pin>)>> {
        let cold = self.records("SELECT record FROM images WHERE capture IS NULL", [])?;
        let warm =
            self.pinned_records("SELECT record, layer FROM images JOIN captures ON capture = path", [])?;
        let cold = cold.into_iter().map(|record| (record, None));
        Ok(cold.chain(warm.into_iter().map(|(record, pin)| (record, Some(pin)))).collect())
    }

    /// The id of one of them, if there is any.
    pub fn held_snapshot_of_image(&self, image_id: &str) -> Result<Option<String>> {
        let query = "SELECT id FROM snapshots
                     WHERE record ->> '$.settings.image_id' = ? AND record ->> 'retired_at' IS NULL";
        Ok(self.sql.prepare_cached(query)?.query_row([image_id], |row| row.get(0)).optional()?)
    }
}
