//! Templates and snapshots, which share their names. A template is an image, and a snapshot a warm one.

use std::collections::HashMap;

use axum::extract::State;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use sandfork_api::{Code, CreateImage, INTERPRETER_IMAGE, Image, Result, SnapshotFilter};
use sandfork_core::{Core, Shelf, to_the_end};
use serde::Deserialize;
use serde_json::{Value, json};

use super::Context;
use super::lease::DEFAULT_TEMPLATE;
use super::listing::{Listed, page};
use super::unsupported::refusal;
use crate::reply::{Reply, json, no_content};
use crate::request::{Json, Key, Query};

const INTERPRETER_TEMPLATE: &str = "code-interpreter-v1";

#[derive(Deserialize)]
pub struct Create {
    name: Option<String>,
    memory: Option<bool>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Filter {
    #[serde(rename = "sandboxID")]
    sandbox_id: Option<String>,
    name: Option<String>,
    limit: Option<usize>,
    next_token: Option<String>,
}

/// `None` is the default image.
pub fn image_of(template: &str) -> Option<String> {
    match template {
        DEFAULT_TEMPLATE => None,
        INTERPRETER_TEMPLATE => Some(INTERPRETER_IMAGE.into()),
        id => Some(id.into()),
    }
}

fn is_built_in(template: &str) -> bool {
    image_of(template).is_none_or(|id| id == INTERPRETER_IMAGE)
}

async fn find(core: &Core, id: &str) -> Result<Image> {
    let found = core.images().await?.into_iter().find(|image| image.id == id);
    found.ok_or_else(|| Code::ImageNotFound.because(format!("no template or snapshot is called {id:.100}")))
}

/// One without a name has the id of the checkpoint that it was made from.
fn info(image: &Image) -> Value {
    let name = (image.snapshot_id.as_ref() != Some(&image.id)).then_some(&image.id);
    json!({ "snapshotID": image.id, "names": name.as_slice() })
}

async fn remove(core: &Core, image: Image) -> Result<()> {
    let checkpoint = image.snapshot_id.ok_or_else(|| {
        Code::Conflict
            .because(format!("{} is an image and no snapshot; `sandfork image` removes those", image.id))
    })?;
    core.delete_image(&image.id).await?;
    // It may have been deleted through the main API.
    let _ = core.delete_snapshot(Shelf::Held, &checkpoint).await;
    Ok(())
}

pub async fn create(
    State(Context { core, .. }): State<Context>,
    Key(id): Key,
    Json(request): Json<Create>,
) -> Reply {
    (request.memory != Some(false)).ok_or_else(|| {
        refusal("a snapshot without memory", "keep it: it costs only the pages that changed")
    })?;
    if let Some(name) = request.name.as_deref().filter(|name| is_built_in(name)) {
        Err(Code::NameTaken.because(format!("{name} is a built-in template")))?;
    }
    let image = to_the_end(async move {
        let checkpoint = core.snapshot(&id, false).await?;
        let id = request.name.unwrap_or_else(|| checkpoint.clone());
        let added = async {
            if let Ok(namesake) = find(&core, &id).await {
                remove(&core, namesake).await?;
            }
            core.add_image(CreateImage {
                id,
                snapshot_id: Some(checkpoint.clone()),
                ..CreateImage::default()
            })
            .await
        };
        let added = added.await;
        if added.is_err() {
            let _ = core.delete_snapshot(Shelf::Held, &checkpoint).await;
        }
        added
    });
    Ok((StatusCode::CREATED, json(info(&image.await?))).into_response())
}

pub async fn list(State(Context { core, .. }): State<Context>, Query(filter): Query<Filter>) -> Reply {
    let checkpoints = core.snapshots(Shelf::Held, SnapshotFilter::default()).await?;
    let sources: HashMap<_, _> = checkpoints.into_iter().map(|one| (one.id, one.source_sandbox_id)).collect();
    let entries = core.images().await?.into_iter().filter_map(|image| {
        let source = sources.get(image.snapshot_id.as_ref()?);
        let wanted = filter.sandbox_id.as_ref().is_none_or(|id| source == Some(id))
            && filter.name.as_ref().is_none_or(|name| *name == image.id);
        Some(Listed { at: image.created_at_unix, value: wanted.then(|| info(&image)), id: image.id })
    });
    page(entries.collect(), false, filter.limit, filter.next_token.as_deref())
}

pub async fn delete(State(Context { core, .. }): State<Context>, Key(id): Key) -> Reply {
    to_the_end(async move { remove(&core, find(&core, &id).await?).await }).await?;
    no_content()
}

pub async fn find_template(State(Context { core, .. }): State<Context>, Key(id): Key) -> Reply {
    if !is_built_in(&id) {
        find(&core, &id).await?;
    }
    json(json!({ "templateID": id, "public": false }))
}
