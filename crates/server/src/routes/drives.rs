//! Disks that outlive sandboxes.

use axum::extract::State;
use sandfork_api::{CreateDrive, DriveList};
use sandfork_core::Core;

use crate::reply::{Reply, json, no_content};
use crate::request::{Json, Key, NoBody, NoQuery};

pub async fn create(State(core): State<Core>, _: NoQuery, Json(request): Json<CreateDrive>) -> Reply {
    json(core.create_drive(request).await?)
}

pub async fn list(State(core): State<Core>, _: NoQuery) -> Reply {
    json(DriveList { drives: core.drives().await? })
}

pub async fn delete(State(core): State<Core>, Key(id): Key, _: NoQuery, _: NoBody) -> Reply {
    core.delete_drive(&id).await?;
    no_content()
}
