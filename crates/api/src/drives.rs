use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CreateDrive {
    pub size_mib: u32,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Drive {
    pub id: String,
    pub size_mib: u32,
    pub created_at_unix: u64,
    pub attached_to: Vec<DriveHolder>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct DriveHolder {
    /// `sandbox ID` or `snapshot ID`.
    pub holder: String,
    pub read_only: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct DriveList {
    pub drives: Vec<Drive>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AttachDrive {
    pub id: String,
    #[serde(default)]
    pub read_only: bool,
    pub mount_path: Option<String>,
}
