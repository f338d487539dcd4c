//! Making, pausing, resuming and ending sandboxes.

use axum::Extension;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::response::IntoResponse;
use futures_util::future::join_all;
use sandfork_api::{Code, CreateSandbox, ForkSandbox, Map};
use sandfork_core::{Scope, to_the_end};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::credentials::Addressee;
use super::lease::{self, DEFAULT_TEMPLATE, DEFAULT_TIMEOUT_SECS, Lease, Terms};
use super::network::Network;
use super::unsupported::Rest;
use super::{Context, ENVD_VERSION, snapshots};
use crate::reply::{Reply, json, no_content};
use crate::request::{IdempotencyKey, Json, Key};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Create {
    #[serde(rename = "templateID")]
    template: Option<String>,
    timeout: Option<u32>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
    metadata: Option<Map>,
    env_vars: Option<Map>,
    auto_pause: Option<bool>,
    auto_pause_memory: Option<bool>,
    auto_resume: Option<AutoResume>,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    network: Option<Network>,
    /// Every sandbox has a token.
    #[serde(rename = "secure")]
    _secure: Option<bool>,
    /// The SDK itself runs the gateway, if the image has one.
    #[serde(rename = "mcp")]
    _mcp: Option<IgnoredAny>,
    #[serde(flatten)]
    rest: Rest,
}

#[derive(Deserialize)]
struct AutoResume {
    enabled: bool,
}

#[derive(Deserialize)]
pub struct Connect {
    timeout: Option<u32>,
    memory: Option<bool>,
    #[serde(flatten)]
    rest: Rest,
}

#[derive(Deserialize)]
pub struct Timeout {
    timeout: u32,
}

#[derive(Deserialize)]
pub struct Pause {
    memory: Option<bool>,
}

#[derive(Deserialize)]
pub struct Fork {
    count: Option<u32>,
    timeout: Option<u32>,
    #[serde(flatten)]
    rest: Rest,
}

/// What an SDK needs to talk to a sandbox.
fn handle(Context { core, previews }: &Context, id: &str, template: &str, headers: &HeaderMap) -> Value {
    json!({
        "templateID": template,
        "sandboxID": id,
        "clientID": "sandfork",
        "envdVersion": ENVD_VERSION,
        "envdAccessToken": core.token(id, Scope::Everything),
        "trafficAccessToken": core.token(id, Scope::Ports),
        "domain": previews.domain_as_reached(headers),
    })
}

pub async fn create(
    State(context): State<Context>,
    IdempotencyKey(once): IdempotencyKey,
    headers: HeaderMap,
    Json(request): Json<Create>,
) -> Reply {
    request.rest.refuse()?;
    let network = request.network.unwrap_or_default();
    let terms = Terms {
        template: request.template.unwrap_or_else(|| DEFAULT_TEMPLATE.into()),
        auto_pause: request.auto_pause == Some(true),
        auto_pause_drops_memory: request.auto_pause == Some(true) && request.auto_pause_memory == Some(false),
        auto_resume: request.auto_resume.is_some_and(|resume| resume.enabled),
        public_traffic: network.allow_public_traffic,
        pause_drops_memory: None,
    };
    let timeout = Some(request.timeout.unwrap_or(DEFAULT_TIMEOUT_SECS));
    let settings = CreateSandbox {
        image_id: snapshots::image_of(&terms.template),
        tags: Some(terms.added_to(request.metadata.unwrap_or_default())),
        env: request.env_vars,
        vcpu_count: request.cpu_count,
        mem_size_mib: request.memory_mb,
        idle_suspend_secs: timeout.filter(|_| terms.auto_pause),
        ttl_secs: timeout.filter(|_| !terms.auto_pause),
        ephemeral: Some(true),
        // Without any rule, a snapshot keeps its own.
        egress: Some(network.egress(request.allow_internet_access)?)
            .filter(|egress| *egress != Default::default()),
        ..CreateSandbox::default()
    };
    let id = context.core.create(settings, once).await.map_err(|error| match error.code {
        Code::ImageNotFound => error.code.because(format!(
            "{error}; a template is `base`, a snapshot, or the id of an image added with `sandfork image`"
        )),
        _ => error,
    })?;
    Ok((StatusCode::CREATED, json(handle(&context, &id, &terms.template, &headers))).into_response())
}

pub async fn connect(
    State(context): State<Context>,
    Key(id): Key,
    headers: HeaderMap,
    Json(request): Json<Connect>,
) -> Reply {
    request.rest.refuse()?;
    let (core, lease) = (context.core.clone(), Lease::find(&context.core, &id)?);
    let status = if lease.is_paused() { StatusCode::CREATED } else { StatusCode::OK };
    let handle = handle(&context, &lease.sandbox.id, lease.template(), &headers);
    let (timeout, memory) = (request.timeout.unwrap_or(DEFAULT_TIMEOUT_SECS), request.memory != Some(false));
    to_the_end(async move { lease.resume(&core, timeout, memory).await.map(drop) }).await?;
    Ok((status, json(handle)).into_response())
}

pub async fn kill(State(Context { core, .. }): State<Context>, Key(id): Key) -> Reply {
    core.destroy(&id).await?;
    no_content()
}

pub async fn set_timeout(
    State(Context { core, .. }): State<Context>,
    Key(id): Key,
    Json(request): Json<Timeout>,
) -> Reply {
    Lease::find(&core, &id)?.restart_timer(&core, request.timeout).await?;
    no_content()
}

pub async fn pause(
    State(Context { core, .. }): State<Context>,
    Key(id): Key,
    Json(request): Json<Pause>,
) -> Reply {
    to_the_end(async move { Lease::find(&core, &id)?.pause(&core, request.memory != Some(false)).await })
        .await?;
    no_content()
}

pub async fn fork(
    State(context): State<Context>,
    Key(id): Key,
    IdempotencyKey(once): IdempotencyKey,
    headers: HeaderMap,
    Json(request): Json<Fork>,
) -> Reply {
    request.rest.refuse()?;
    let timeout = request.timeout.unwrap_or(DEFAULT_TIMEOUT_SECS).max(1);
    let forks = to_the_end(async move {
        let fork = ForkSandbox { count: request.count, ..ForkSandbox::default() };
        let ids = context.core.fork_sandbox(&id, fork, once).await?.ids;
        let begin = async |id: String| {
            let lease = Lease::find(&context.core, &id)?;
            lease
                .begin(&context.core, timeout)
                .await
                .map(|()| handle(&context, &id, lease.template(), &headers))
        };
        let begun: Vec<_> = ids.into_iter().map(&begin).collect();
        let results = join_all(begun).await.into_iter().map(|begun| match begun {
            Ok(handle) => json!({ "sandbox": handle }),
            Err(error) => json!({ "error": { "code": error.code.http_status(), "message": error.message } }),
        });
        Ok(results.collect::<Vec<_>>())
    });
    Ok((StatusCode::CREATED, json(forks.await?)).into_response())
}

/// Neither wakes the sandbox nor counts as use.
pub async fn health(State(context): State<Context>, Extension(Addressee(id)): Extension<Addressee>) -> Reply {
    (!Lease::find(&context.core, &id)?.is_paused()).ok_or_else(lease::paused)?;
    no_content()
}
