//! Every route, in one table. Previews take any path and method, and are told apart before it.

mod daemon;
mod drives;
mod exec;
mod files;
mod images;
mod mounts;
mod network;
mod pools;
mod processes;
mod sandboxes;
mod snapshots;
mod terminal;
mod transfer;
mod tunnel;

use std::sync::Arc;

use axum::Router;
use axum::http::{HeaderMap, Method, Uri};
use axum::routing::{delete, get, post};
use sandfork_api::Code;
use sandfork_core::Core;

use crate::preview::Previews;
use crate::reply::{Failure, json};
use crate::request::{Json, Key, NoQuery};

pub fn router(core: Core, previews: Arc<Previews>, auth_enabled: bool) -> Router {
    let preview_url = move |Key(key): Key, _: NoQuery, headers: HeaderMap, Json(grant)| {
        std::future::ready(previews.link(&key, &grant, "/", &headers).map_err(Failure).and_then(json))
    };
    Router::new()
        .route("/healthz", get(daemon::health))
        .route("/metrics", get(daemon::metrics))
        .route("/status", get(move |core, query| daemon::status(core, query, auth_enabled)))
        .route("/events", get(daemon::events))
        .route("/sandboxes", get(sandboxes::list).post(sandboxes::create))
        .route("/sandboxes/history", get(sandboxes::history))
        .route("/sandboxes/get-or-create", post(sandboxes::get_or_create))
        .route("/sandboxes/by-name/{name}", get(sandboxes::by_name))
        .route("/sandboxes/{key}", get(sandboxes::describe).patch(sandboxes::patch).delete(sandboxes::stop))
        .route("/sandboxes/{key}/snapshot", post(sandboxes::snapshot))
        .route("/sandboxes/{key}/suspend", post(sandboxes::suspend))
        .route("/sandboxes/{key}/fork", post(sandboxes::fork))
        .route("/sandboxes/{key}/rollback", post(sandboxes::rollback))
        .route("/sandboxes/{key}/egress", get(network::policy).put(network::set_policy))
        .route("/sandboxes/{key}/egress/log", get(network::log))
        .route("/sandboxes/{key}/exec", get(exec::attach).post(exec::run))
        .route("/sandboxes/{key}/exec-stream", get(processes::list).post(processes::start))
        .route("/sandboxes/{key}/exec-stream/{id}", delete(processes::signal))
        .route("/sandboxes/{key}/exec-stream/{id}/stdin", post(processes::feed))
        .route("/sandboxes/{key}/exec-stream/{id}/logs", get(processes::logs))
        .route("/sandboxes/{key}/pty", get(terminal::open))
        .route("/sandboxes/{key}/tunnel", post(tunnel::open))
        .route("/sandboxes/{key}/tunnel/{id}", delete(tunnel::close))
        .route("/sandboxes/{key}/tunnel/{id}/ws", get(tunnel::attach))
        .route("/sandboxes/{key}/preview-url", post(preview_url))
        .route("/sandboxes/{key}/read-file", post(files::read))
        .route("/sandboxes/{key}/write-file", post(files::write))
        .route("/sandboxes/{key}/chmod", post(files::chmod))
        .route("/sandboxes/{key}/chown", post(files::chown))
        .route("/sandboxes/{key}/mkdir", post(files::mkdir))
        .route("/sandboxes/{key}/rename", post(files::rename))
        .route("/sandboxes/{key}/copy", post(files::copy))
        .route("/sandboxes/{key}/symlink", post(files::symlink))
        .route("/sandboxes/{key}/readlink", post(files::read_link))
        .route("/sandboxes/{key}/truncate", post(files::truncate))
        .route("/sandboxes/{key}/list-dir", post(files::list_dir))
        .route("/sandboxes/{key}/stat", post(files::stat))
        .route("/sandboxes/{key}/remove", post(files::remove))
        .route("/sandboxes/{key}/files", get(transfer::download).put(transfer::upload))
        .route("/sandboxes/{key}/archive", get(transfer::pack).put(transfer::unpack))
        .route("/sandboxes/{key}/mounts", get(mounts::list).post(mounts::add))
        .route("/sandboxes/{key}/mounts/{id}", delete(mounts::delete))
        .route("/drives", get(drives::list).post(drives::create))
        .route("/drives/{id}", delete(drives::delete))
        .route("/snapshots", get(snapshots::list))
        .route("/snapshots/import", post(snapshots::import))
        .route("/snapshots/{id}", delete(snapshots::delete))
        .route("/snapshots/{id}/resume", post(snapshots::resume))
        .route("/snapshots/{id}/fork", post(snapshots::fork))
        .route("/snapshots/{id}/export", get(snapshots::export))
        .route("/snapshots/history", get(snapshots::history))
        .route("/snapshots/history/{id}", delete(snapshots::delete_from_history))
        .route("/snapshots/history/{id}/restore", post(snapshots::restore))
        .route("/images", get(images::list).post(images::add))
        .route("/images/{id}", delete(images::delete))
        .route("/pools", get(pools::list).post(pools::add))
        .route("/pools/{id}", delete(pools::delete))
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            Failure(Code::MethodNotAllowed.because(format!("{} does not take {method}", uri.path())))
        })
        .fallback(async |uri: Uri| {
            Failure(Code::RouteNotFound.because(format!("no such route: {}", uri.path())))
        })
        .with_state(core)
}
