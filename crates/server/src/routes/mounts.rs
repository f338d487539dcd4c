//! Buckets that are mounted in a sandbox.

use axum::extract::State;
use sandfork_api::{CreateMount, MountList};
use sandfork_core::Core;

use crate::reply::{Reply, json, no_content};
use crate::request::{Json, Key, NoBody, NoQuery};

pub async fn add(
    State(core): State<Core>,
    Key(key): Key,
    _: NoQuery,
    Json(request): Json<CreateMount>,
) -> Reply {
    json(core.mount(&key, request).await?)
}

pub async fn list(State(core): State<Core>, Key(key): Key, _: NoQuery) -> Reply {
    json(MountList { mounts: core.mounts(&key).await? })
}

pub async fn delete(
    State(core): State<Core>,
    Key((key, id)): Key<(String, String)>,
    _: NoQuery,
    _: NoBody,
) -> Reply {
    core.unmount(&key, &id).await?;
    no_content()
}
