//! Refusals of what E2B has and we lack. Each names what to use instead.

use std::collections::BTreeMap;

use axum::http::{Method, Uri};
use sandfork_api::{Code, Error, Result};
use serde::Deserialize;
use serde_json::Value;

use crate::reply::Failure;

const VOLUMES: &str = "attach a drive through the main API (POST /drives), or copy files in";
const SECRETS: &str = "create the sandbox through the main API, with `secrets`";
const RETENTION: &str = "a paused sandbox is kept until it is killed";

pub fn refusal(what: &str, instead: &str) -> Error {
    Code::InvalidRequest.because(format!("sandfork does not support {what:.200}: {instead}"))
}

/// Not a 404, which the SDKs would take for an answer.
pub async fn route(method: Method, uri: Uri) -> Failure {
    let has = |segment| uri.path().split('/').any(|found| found == segment);
    Failure(if has("templates") {
        refusal(
            "building or tagging templates",
            "a template is an image, so add one with `sandfork image` (POST /images) and pass its id as the \
             template, or set a sandbox up and call create_snapshot(name=...)",
        )
    } else if has("volumes") {
        refusal("volumes", VOLUMES)
    } else if has("secrets") {
        refusal("stored secrets", SECRETS)
    } else if has("paused-retention") {
        refusal("a retention for paused sandboxes", RETENTION)
    } else {
        refusal(&format!("{method} {}", uri.path()), "see docs/e2b.md")
    })
}

/// The fields of a request that nothing else took.
#[derive(Default, Deserialize)]
pub struct Rest(BTreeMap<String, Value>);

impl Rest {
    /// A field that asks for nothing passes, so that a newer SDK's defaults do.
    pub fn refuse(&self) -> Result<()> {
        let asks = |value: &Value| match value {
            Value::Null => false,
            Value::Bool(on) => *on,
            Value::Array(items) => !items.is_empty(),
            Value::Object(fields) => !fields.is_empty(),
            Value::Number(_) | Value::String(_) => true,
        };
        let Some((field, _)) = self.0.iter().find(|(_, value)| asks(value)) else { return Ok(()) };
        let instead = match field.as_str() {
            "volumeMounts" => VOLUMES,
            "iam" | "rules" => SECRETS,
            "pausedRetentionSeconds" => RETENTION,
            "cpuCount" | "memoryMB" => "a sandbox keeps the size that it was created with",
            "egressProxy" => "start the daemon with --upstream-proxy",
            "dnsServers" => "the host resolves every name",
            "maskRequestHost" => "a server in the sandbox always sees `Host: localhost:PORT`",
            _ => "leave it out",
        };
        Err(refusal(&format!("`{field}` here"), instead))
    }
}
