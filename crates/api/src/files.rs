use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct DirEntry {
    pub name: String,
    pub is_dir: bool,
    pub is_symlink: bool,
    pub size: u64,
    /// Permission bits only.
    pub mode: u32,
    pub mtime_unix: i64,
    pub uid: u32,
    pub gid: u32,
}
