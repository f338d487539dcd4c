use serde::{Deserialize, Serialize};

/// It has no `Debug`, which would print the keys.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CreateMount {
    /// Optionally followed by `/` and a prefix.
    pub bucket: String,
    /// The URL of an S3-compatible service, as the guest reaches it.
    pub endpoint: String,
    pub access_key: String,
    pub secret_key: String,
    pub mount_path: String,
    pub read_only: Option<bool>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Mount {
    pub id: String,
    pub bucket: String,
    pub endpoint: String,
    pub mount_path: String,
    pub read_only: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct MountList {
    pub mounts: Vec<Mount>,
}
