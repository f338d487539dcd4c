//! Held snapshots, and the history that resuming moves them to.

use axum::body::Body;
use axum::extract::State;
use sandfork_api::{ForkSnapshot, SandboxId, SnapshotFilter, SnapshotHistory, SnapshotId, SnapshotList};
use sandfork_core::{Core, Shelf};
use serde::Deserialize;

use crate::reply::{self, Reply, json, no_content};
use crate::request::{self, IdempotencyKey, Json, Key, NoBody, NoQuery, Query};

pub async fn list(State(core): State<Core>, Query(filter): Query<SnapshotFilter>) -> Reply {
    json(SnapshotList { snapshots: core.snapshots(Shelf::Held, filter).await? })
}

pub async fn history(State(core): State<Core>, Query(filter): Query<SnapshotFilter>) -> Reply {
    json(SnapshotHistory { checkpoints: core.snapshots(Shelf::History, filter).await? })
}

pub async fn delete(State(core): State<Core>, Key(id): Key, _: NoQuery, _: NoBody) -> Reply {
    core.delete_snapshot(Shelf::Held, &id).await?;
    no_content()
}

pub async fn delete_from_history(State(core): State<Core>, Key(id): Key, _: NoQuery, _: NoBody) -> Reply {
    core.delete_snapshot(Shelf::History, &id).await?;
    no_content()
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ResumeQuery {
    retain_history: Option<bool>,
    memory: Option<bool>,
}

pub async fn resume(
    State(core): State<Core>,
    Key(id): Key,
    Query(query): Query<ResumeQuery>,
    _: NoBody,
) -> Reply {
    let id = core.resume(&id, query.retain_history.unwrap_or(true), query.memory.unwrap_or(true)).await?;
    json(SandboxId { id })
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StartQuery {
    memory: Option<bool>,
}

pub async fn restore(
    State(core): State<Core>,
    Key(id): Key,
    Query(query): Query<StartQuery>,
    _: NoBody,
) -> Reply {
    json(SandboxId { id: core.restore(&id, query.memory.unwrap_or(true)).await? })
}

pub async fn fork(
    State(core): State<Core>,
    Key(id): Key,
    Query(query): Query<StartQuery>,
    IdempotencyKey(once): IdempotencyKey,
    Json(request): Json<ForkSnapshot>,
) -> Reply {
    json(core.fork_snapshot(&id, request, query.memory.unwrap_or(true), once).await?)
}

pub async fn export(State(core): State<Core>, Key(id): Key, _: NoQuery) -> Reply {
    reply::raw("application/octet-stream", core.export(&id).await?).await
}

pub async fn import(State(core): State<Core>, _: NoQuery, archive: Body) -> Reply {
    json(SnapshotId { snapshot_id: core.import(request::raw(archive)).await? })
}
