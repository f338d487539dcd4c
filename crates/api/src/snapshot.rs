use serde::{Deserialize, Serialize};

use crate::Map;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Snapshot {
    pub id: String,
    pub name: Option<String>,
    pub tags: Map,
    pub source_sandbox_id: String,
    pub parent_snapshot_id: Option<String>,
    pub created_at_unix: u64,
    /// Set once a resume has moved it to history.
    pub retired_at_unix: Option<u64>,
    /// Always null: snapshots never move to other storage.
    pub archived_at_unix: Option<u64>,
    /// The newest live fork.
    pub forked_into: Option<String>,
    /// What it stores beyond its parent.
    pub size_bytes: u64,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SnapshotFilter {
    pub source_sandbox_id: Option<String>,
    pub parent_snapshot_id: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SnapshotList {
    pub snapshots: Vec<Snapshot>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SnapshotHistory {
    pub checkpoints: Vec<Snapshot>,
}

/// The reply to a snapshot or an import, and the request for a rollback.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SnapshotId {
    pub snapshot_id: String,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ForkSandbox {
    pub count: Option<u32>,
    pub keep_snapshot: Option<bool>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SandboxForks {
    pub ids: Vec<String>,
    pub snapshot_id: String,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ForkSnapshot {
    pub count: Option<u32>,
    pub name: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SnapshotForks {
    /// The first of `ids`.
    pub id: String,
    pub ids: Vec<String>,
}
