use serde::{Deserialize, Serialize};

/// Where a sandbox may connect. The default is the public internet.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Egress {
    pub mode: EgressMode,
    #[serde(default, deserialize_with = "or_empty")]
    pub allow_cidrs: Vec<String>,
    #[serde(default, deserialize_with = "or_empty")]
    pub deny_cidrs: Vec<String>,
    #[serde(default, deserialize_with = "or_empty")]
    pub allow_domains: Vec<String>,
    #[serde(default, deserialize_with = "or_empty")]
    pub deny_domains: Vec<String>,
}

fn or_empty<'de, D: serde::Deserializer<'de>>(list: D) -> Result<Vec<String>, D::Error> {
    Option::deserialize(list).map(Option::unwrap_or_default)
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EgressMode {
    #[default]
    AllowAll,
    DenyAll,
}

/// The guest finds a placeholder in `env`. HTTPS requests to `domains` carry `value` in its place.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Secret {
    pub env: String,
    pub value: String,
    pub domains: Vec<String>,
}

impl std::fmt::Debug for Secret {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("Secret").field("env", &self.env).finish_non_exhaustive()
    }
}

/// For each disk, and each direction of the network.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct RateLimit {
    pub bandwidth_bytes_per_sec: Option<u64>,
    pub ops_per_sec: Option<u64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Protocol {
    Tcp,
    Udp,
    Dns,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Allowed,
    Denied,
    /// The policy allowed it, and the other side did not.
    Failed,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Verdict {
    /// Of the latest, if `count` is above 1.
    pub at_unix: u64,
    pub protocol: Protocol,
    /// `IP:PORT`. Null for a lookup.
    pub address: Option<String>,
    pub domain: Option<String>,
    pub verdict: Outcome,
    pub reason: Option<String>,
    pub count: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct EgressLog {
    pub verdicts: Vec<Verdict>,
}
