//! Background processes, terminals, previews and tunnels.

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Process {
    pub id: String,
    pub command: String,
    pub args: Vec<String>,
    pub started_at_unix: u64,
    /// `None` while it runs, and -1 after a signal.
    pub exit_code: Option<i32>,
    pub signal: Option<i32>,
    pub oom_killed: bool,
    pub timed_out: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Processes {
    pub sessions: Vec<Process>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ProcessStarted {
    pub id: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct OpenTunnel {
    pub guest_port: u16,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TunnelOpened {
    pub tunnel_id: String,
    pub guest_port: u16,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GrantPreview {
    pub port: u16,
    pub ttl_secs: Option<u64>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PreviewUrl {
    pub url: String,
    pub expires_at_unix: u64,
}
