//! What sandboxes are created from.

use axum::extract::State;
use sandfork_api::{CreateImage, ImageList};
use sandfork_core::Core;

use crate::reply::{Reply, json, no_content};
use crate::request::{Json, Key, NoBody, NoQuery};

pub async fn add(State(core): State<Core>, _: NoQuery, Json(request): Json<CreateImage>) -> Reply {
    json(core.add_image(request).await?)
}

pub async fn list(State(core): State<Core>, _: NoQuery) -> Reply {
    json(ImageList { imports: core.image_imports(), images: core.images().await? })
}

pub async fn delete(State(core): State<Core>, Key(id): Key, _: NoQuery, _: NoBody) -> Reply {
    core.delete_image(&id).await?;
    no_content()
}
