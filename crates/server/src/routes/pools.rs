//! Sandboxes that are started ahead of need.

use axum::extract::State;
use sandfork_api::{CreatePool, PoolList};
use sandfork_core::Core;

use crate::reply::{Reply, json, no_content};
use crate::request::{Json, Key, NoBody, NoQuery};

pub async fn add(State(core): State<Core>, _: NoQuery, Json(request): Json<CreatePool>) -> Reply {
    json(core.add_pool(request).await?)
}

pub async fn list(State(core): State<Core>, _: NoQuery) -> Reply {
    json(PoolList { pools: core.pools() })
}

pub async fn delete(State(core): State<Core>, Key(id): Key, _: NoQuery, _: NoBody) -> Reply {
    core.delete_pool(&id).await?;
    no_content()
}
