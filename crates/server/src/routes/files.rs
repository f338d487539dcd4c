//! File operations with JSON bodies.

use std::sync::LazyLock;

use axum::extract::State;
use base64::Engine;
use base64::engine::{Simd, general_purpose::PAD};
use sandfork_api::{
    Chmod, Chown, Code, DirListing, FileContent, FromTo, GuestPath, LinkTarget, Mkdir, Remove, Symlink,
    Truncate, WriteFile,
};
use sandfork_core::{Core, FileChange};

use crate::reply::{Reply, convert, json, no_content};
use crate::request::{Json, Key, NoQuery};

static BASE64: LazyLock<Simd> = LazyLock::new(|| Simd::standard(PAD));

pub async fn read(State(core): State<Core>, Key(key): Key, _: NoQuery, Json(file): Json<GuestPath>) -> Reply {
    let content = core.guest(&key).await?.read_file(file.path).await?;
    convert(content.len(), move || json(FileContent { content_base64: BASE64.encode(content) })).await
}

pub async fn write(
    State(core): State<Core>,
    Key(key): Key,
    _: NoQuery,
    Json(file): Json<WriteFile>,
) -> Reply {
    let WriteFile { path, content_base64 } = file;
    let content = convert(content_base64.len(), move || BASE64.decode(content_base64))
        .await
        .map_err(|error| Code::InvalidRequest.because(format!("content_base64 is not base64: {error}")))?;
    core.guest(&key).await?.write_file(path, content.into()).await?;
    no_content()
}

pub async fn read_link(
    State(core): State<Core>,
    Key(key): Key,
    _: NoQuery,
    Json(link): Json<GuestPath>,
) -> Reply {
    json(LinkTarget { target: core.guest(&key).await?.read_link(link.path).await? })
}

pub async fn stat(State(core): State<Core>, Key(key): Key, _: NoQuery, Json(file): Json<GuestPath>) -> Reply {
    json(core.guest(&key).await?.stat(file.path).await?)
}

pub async fn list_dir(
    State(core): State<Core>,
    Key(key): Key,
    _: NoQuery,
    Json(dir): Json<GuestPath>,
) -> Reply {
    json(DirListing { entries: core.guest(&key).await?.list_dir(dir.path).await? })
}

pub async fn chmod(core: State<Core>, key: Key, _: NoQuery, Json(body): Json<Chmod>) -> Reply {
    change(core, key, FileChange::Chmod { path: body.path, mode: body.mode }).await
}

pub async fn chown(core: State<Core>, key: Key, _: NoQuery, Json(body): Json<Chown>) -> Reply {
    change(core, key, FileChange::Chown { path: body.path, uid: body.uid, gid: body.gid }).await
}

pub async fn mkdir(core: State<Core>, key: Key, _: NoQuery, Json(body): Json<Mkdir>) -> Reply {
    change(core, key, FileChange::Mkdir { path: body.path, parents: body.parents.unwrap_or(false) }).await
}

pub async fn rename(core: State<Core>, key: Key, _: NoQuery, Json(body): Json<FromTo>) -> Reply {
    change(core, key, FileChange::Rename { from: body.from, to: body.to }).await
}

pub async fn copy(core: State<Core>, key: Key, _: NoQuery, Json(body): Json<FromTo>) -> Reply {
    change(core, key, FileChange::Copy { from: body.from, to: body.to }).await
}

pub async fn symlink(core: State<Core>, key: Key, _: NoQuery, Json(body): Json<Symlink>) -> Reply {
    change(core, key, FileChange::Symlink { target: body.target, link_path: body.link_path }).await
}

pub async fn truncate(core: State<Core>, key: Key, _: NoQuery, Json(body): Json<Truncate>) -> Reply {
    change(core, key, FileChange::Truncate { path: body.path, size: body.size }).await
}

pub async fn remove(core: State<Core>, key: Key, _: NoQuery, Json(body): Json<Remove>) -> Reply {
    change(core, key, FileChange::Remove { path: body.path, recursive: body.recursive.unwrap_or(false) })
        .await
}

async fn change(State(core): State<Core>, Key(key): Key, change: FileChange) -> Reply {
    core.guest(&key).await?.change(change).await?;
    no_content()
}
