use serde::{Deserialize, Serialize};

/// One source is given. Beside `path`, `ref` picks among the images that it holds.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CreateImage {
    pub id: String,
    /// An image in a registry, such as `python:3.12-slim`.
    pub r#ref: Option<String>,
    /// On the daemon's host: an ext4 file, an OCI layout, a `docker save` tar or a tar of a root file system.
    pub path: Option<String>,
    /// Makes a warm image, whose sandboxes start as this snapshot.
    pub snapshot_id: Option<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Image {
    pub id: String,
    pub size_mib: u64,
    pub created_at_unix: u64,
    /// One of the sandboxes, held snapshots or pools that keep it from being deleted.
    pub in_use_by: Option<String>,
    /// Always false: an image needs no agent, so none is looked for.
    pub guest_agent_verified: bool,
    pub verification_hint: String,
    /// In full, such as `docker.io/library/python:3.12-slim`.
    pub r#ref: Option<String>,
    pub path: Option<String>,
    pub snapshot_id: Option<String>,
    pub digest: Option<String>,
    /// Where and as whom its commands run unless they say otherwise.
    pub workdir: Option<String>,
    pub user: Option<String>,
}

/// An image that is being added.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ImageImport {
    pub id: String,
    pub done_bytes: u64,
    /// Zero until it is known.
    pub total_bytes: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ImageList {
    pub images: Vec<Image>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub imports: Vec<ImageImport>,
}
