use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CreatePool {
    pub id: String,
    pub warm_count: u32,
    pub image_id: Option<String>,
    pub vcpu_count: Option<u32>,
    pub mem_size_mib: Option<u32>,
    pub disk_size_mib: Option<u32>,
    /// Of ready and claimed sandboxes together.
    pub max_count: Option<u32>,
    /// How long a create waits at `max_count`.
    pub wait_secs: Option<u32>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Pool {
    pub id: String,
    pub image_id: Option<String>,
    pub vcpu_count: u32,
    pub mem_size_mib: u32,
    pub disk_size_mib: u32,
    pub warm_count: u32,
    pub max_count: Option<u32>,
    pub wait_secs: u32,
    pub warm_ready: u64,
    /// Sandboxes that were created through it and have not ended.
    pub claimed: u64,
    /// Why its last refill failed.
    pub last_error: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PoolList {
    pub pools: Vec<Pool>,
}
