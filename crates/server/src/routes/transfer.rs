//! Files and directories as raw streams of any size.

use axum::body::Body;
use axum::extract::State;
use axum::http::HeaderMap;
use sandfork_api::GuestPath;
use sandfork_core::Core;

use crate::range;
use crate::reply::{self, Reply, no_content};
use crate::request::{self, Key, Query};

pub async fn download(
    State(core): State<Core>,
    Key(key): Key,
    Query(file): Query<GuestPath>,
    headers: HeaderMap,
) -> Reply {
    let wanted = range::requested(&headers)?;
    let download = core.guest(&key).await?.download(file.path, wanted).await?;
    reply::download(download).await
}

pub async fn upload(
    State(core): State<Core>,
    Key(key): Key,
    Query(file): Query<GuestPath>,
    body: Body,
) -> Reply {
    core.guest(&key).await?.upload(file.path, request::raw(body)).await?;
    no_content()
}

pub async fn pack(State(core): State<Core>, Key(key): Key, Query(dir): Query<GuestPath>) -> Reply {
    reply::raw("application/x-tar", core.guest(&key).await?.pack(dir.path).await?).await
}

pub async fn unpack(
    State(core): State<Core>,
    Key(key): Key,
    Query(dir): Query<GuestPath>,
    body: Body,
) -> Reply {
    core.guest(&key).await?.unpack(dir.path, request::raw(body)).await?;
    no_content()
}
