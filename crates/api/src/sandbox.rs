use serde::{Deserialize, Serialize};

use crate::{AttachDrive, Egress, Map, RateLimit, Secret};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct CreateSandbox {
    pub name: Option<String>,
    pub tags: Option<Map>,
    pub env: Option<Map>,
    pub image_id: Option<String>,
    pub vcpu_count: Option<u32>,
    pub mem_size_mib: Option<u32>,
    pub disk_size_mib: Option<u32>,
    pub idle_suspend_secs: Option<u32>,
    pub ttl_secs: Option<u32>,
    pub ephemeral: Option<bool>,
    pub drives: Option<Vec<AttachDrive>>,
    pub rate_limit: Option<RateLimit>,
    pub egress: Option<Egress>,
    pub secrets: Option<Vec<Secret>>,
}

/// An absent field stays as it is; `null` switches a timer off.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct PatchSandbox {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tags: Option<Map>,
    #[serde(deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub idle_suspend_secs: Option<Option<u32>>,
    #[serde(deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub ttl_secs: Option<Option<u32>>,
}

fn present<'de, D: serde::Deserializer<'de>>(field: D) -> Result<Option<Option<u32>>, D::Error> {
    Option::deserialize(field).map(Some)
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SandboxId {
    pub id: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct FoundOrCreated {
    pub id: String,
    pub created: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Stopped {
    pub kept: bool,
    pub snapshot_id: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Running,
    Suspended,
}

/// How a sandbox came to be.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Origin {
    Create,
    Resume,
    Fork,
    Restore,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Sandbox {
    pub id: String,
    pub name: Option<String>,
    pub tags: Map,
    pub created_at_unix: u64,
    pub state: State,
    pub vcpu_count: u32,
    pub mem_size_mib: u32,
    pub disk_size_mib: u32,
    pub image_id: Option<String>,
    pub origin: Origin,
    /// The snapshot it started from, was rolled back to or last checkpointed as.
    pub parent_snapshot_id: Option<String>,
    pub ephemeral: bool,
    pub idle_suspend_secs: Option<u32>,
    pub ttl_secs: Option<u32>,
    pub expires_at_unix: Option<u64>,
    pub drives: Vec<AttachDrive>,
    pub rate_limit: Option<RateLimit>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SandboxDetail {
    #[serde(flatten)]
    pub sandbox: Sandbox,
    /// Null while suspended.
    pub usage: Option<Usage>,
}

/// What a running sandbox costs the host.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Usage {
    pub cpu_ms: u64,
    pub private_memory_bytes: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SandboxList {
    pub sandboxes: Vec<Sandbox>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EndReason {
    Destroyed,
    Snapshotted,
    OrphanedByRestart,
    VmExited,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct HistoryEntry {
    pub id: String,
    pub name: Option<String>,
    pub tags: Map,
    pub image_id: Option<String>,
    pub created_at_unix: u64,
    pub ended_at_unix: Option<u64>,
    pub end_reason: Option<EndReason>,
    /// The reason in words, such as the guest kernel's panic message.
    pub end_detail: Option<String>,
    pub final_snapshot_id: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct History {
    pub history: Vec<HistoryEntry>,
}

/// One entry of `GET /events`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Event {
    #[serde(rename = "type")]
    pub kind: EventKind,
    pub at_unix: u64,
    pub sandbox_id: Option<String>,
    pub snapshot_id: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EventKind {
    SandboxStarted,
    SandboxChanged,
    SandboxSuspended,
    SandboxWoke,
    SandboxRolledBack,
    SandboxEnded,
    SnapshotCreated,
    SnapshotRetired,
    SnapshotDeleted,
}
