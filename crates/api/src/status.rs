use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Status {
    pub version: String,
    pub uptime_secs: u64,
    pub auth_enabled: bool,
    pub jailer_enabled: bool,
    pub engine: EngineStatus,
    pub counts: Counts,
    /// sandkiln's name for the limit on running sandboxes.
    pub tap_pool: Slots,
    pub sandboxes_created_total: u64,
    pub rootfs_clones: DiskClones,
    pub disk: Vec<DiskSpace>,
    pub warnings: Vec<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct EngineStatus {
    pub name: String,
    pub version: String,
    pub emulated: bool,
    /// Why this engine runs.
    pub reason: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Counts {
    pub sandboxes: u64,
    pub held_snapshots: u64,
    pub retired_checkpoints: u64,
    pub pools: u64,
    pub pool_warm_ready: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Slots {
    pub size: u64,
    pub free: u64,
    pub in_use: u64,
}

/// Writable disks made so far, by method.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct DiskClones {
    pub reflink: u64,
    pub copy: u64,
    pub overlay: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct DiskSpace {
    pub path: String,
    pub total_bytes: u64,
    pub free_bytes: u64,
}
