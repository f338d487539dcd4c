use serde::{Deserialize, Serialize};

use crate::Map;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Exec {
    pub command: String,
    pub args: Option<Vec<String>>,
    pub env: Option<Map>,
    pub cwd: Option<String>,
    /// A name or uid, optionally followed by `:` and a group name or gid.
    pub user: Option<String>,
    pub stdin: Option<String>,
    pub stdin_base64: Option<String>,
    /// Lets a background process be fed later.
    pub keep_stdin_open: Option<bool>,
    pub timeout_secs: Option<u64>,
    pub encoding: Option<Encoding>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Encoding {
    #[default]
    #[serde(alias = "utf-8")]
    Utf8,
    Base64,
}

/// How a process ended.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Exit {
    /// -1 after a signal.
    pub exit_code: i32,
    pub signal: Option<i32>,
    pub oom_killed: bool,
    pub timed_out: bool,
    pub duration_ms: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ExecOutput {
    pub stdout: String,
    pub stderr: String,
    pub truncated: bool,
    #[serde(flatten)]
    pub exit: Exit,
}
