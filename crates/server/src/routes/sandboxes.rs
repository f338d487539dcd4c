//! The life of a sandbox.

use axum::extract::State;
use sandfork_api::{
    Code, CreateSandbox, ForkSandbox, History, Map, PatchSandbox, SandboxId, SandboxList, SnapshotId,
};
use sandfork_core::Core;
use serde::Deserialize;

use crate::reply::{Reply, json, no_content};
use crate::request::{IdempotencyKey, Json, Key, NoBody, NoQuery, Query, UnlabelledJson};

const DEFAULT_HISTORY_LIMIT: u32 = 100;

pub async fn create(
    State(core): State<Core>,
    _: NoQuery,
    IdempotencyKey(once): IdempotencyKey,
    UnlabelledJson(request): UnlabelledJson<CreateSandbox>,
) -> Reply {
    json(SandboxId { id: core.create(request, once).await? })
}

pub async fn get_or_create(
    State(core): State<Core>,
    _: NoQuery,
    Json(request): Json<CreateSandbox>,
) -> Reply {
    json(core.get_or_create(request).await?)
}

pub async fn list(State(core): State<Core>, Query(filters): Query<Vec<(String, String)>>) -> Reply {
    let mut tags = Map::new();
    let mut contradictory = false;
    for (filter, value) in &filters {
        let tag = filter.strip_prefix("tag.").ok_or_else(|| {
            Code::InvalidRequest.because(format!("bad query: unknown field `{filter}`, expected `tag.<key>`"))
        })?;
        contradictory |= tags.insert(tag.to_owned(), value.clone()).is_some_and(|earlier| earlier != *value);
    }
    json(SandboxList { sandboxes: if contradictory { Vec::new() } else { core.list(&tags) } })
}

/// Both are text, because sandkiln gives a meaning to every value.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct HistoryQuery {
    limit: Option<String>,
    live_only: Option<String>,
}

pub async fn history(State(core): State<Core>, Query(query): Query<HistoryQuery>) -> Reply {
    let limit = query.limit.and_then(|limit| limit.parse().ok()).unwrap_or(DEFAULT_HISTORY_LIMIT);
    json(History { history: core.history(limit, query.live_only.map(|value| value == "true")).await? })
}

pub async fn by_name(State(core): State<Core>, Key(name): Key, _: NoQuery) -> Reply {
    json(SandboxId { id: core.by_name(&name).await? })
}

pub async fn describe(State(core): State<Core>, Key(key): Key, _: NoQuery) -> Reply {
    json(core.describe(&key).await?)
}

pub async fn patch(
    State(core): State<Core>,
    Key(key): Key,
    _: NoQuery,
    Json(patch): Json<PatchSandbox>,
) -> Reply {
    json(core.patch(&key, patch).await?)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StopQuery {
    keep: Option<bool>,
}

pub async fn stop(
    State(core): State<Core>,
    Key(key): Key,
    Query(query): Query<StopQuery>,
    _: NoBody,
) -> Reply {
    if query.keep.unwrap_or(true) {
        return json(core.stop(&key).await?);
    }
    core.destroy(&key).await?;
    no_content()
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SnapshotQuery {
    stop: Option<bool>,
}

pub async fn snapshot(
    State(core): State<Core>,
    Key(key): Key,
    Query(query): Query<SnapshotQuery>,
    _: NoBody,
) -> Reply {
    json(SnapshotId { snapshot_id: core.snapshot(&key, query.stop.unwrap_or(true)).await? })
}

pub async fn suspend(State(core): State<Core>, Key(key): Key, _: NoQuery, _: NoBody) -> Reply {
    core.suspend(&key).await?;
    no_content()
}

pub async fn fork(
    State(core): State<Core>,
    Key(key): Key,
    _: NoQuery,
    IdempotencyKey(once): IdempotencyKey,
    Json(request): Json<ForkSandbox>,
) -> Reply {
    json(core.fork_sandbox(&key, request, once).await?)
}

pub async fn rollback(
    State(core): State<Core>,
    Key(key): Key,
    _: NoQuery,
    Json(to): Json<SnapshotId>,
) -> Reply {
    core.rollback(&key, &to.snapshot_id).await?;
    no_content()
}
