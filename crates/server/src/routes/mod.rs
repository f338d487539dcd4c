//! Every route, in one table.

mod daemon;
mod exec;
mod files;
mod sandboxes;
mod snapshots;
mod transfer;

use axum::Router;
use axum::http::{Method, Uri};
use axum::routing::{delete, get, post};
use sandfork_api::Code;
use sandfork_core::Core;

use crate::reply::Failure;

pub fn router(core: Core, auth_enabled: bool) -> Router {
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
        .route("/sandboxes/{key}/exec", get(exec::attach).post(exec::run))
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
        .route("/snapshots", get(snapshots::list))
        .route("/snapshots/import", post(snapshots::import))
        .route("/snapshots/{id}", delete(snapshots::delete))
        .route("/snapshots/{id}/resume", post(snapshots::resume))
        .route("/snapshots/{id}/fork", post(snapshots::fork))
        .route("/snapshots/{id}/export", get(snapshots::export))
        .route("/snapshots/history", get(snapshots::history))
        .route("/snapshots/history/{id}", delete(snapshots::delete_from_history))
        .route("/snapshots/history/{id}/restore", post(snapshots::restore))
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            Failure(Code::MethodNotAllowed.because(format!("{} does not take {method}", uri.path())))
        })
        .fallback(async |uri: Uri| {
            Failure(Code::RouteNotFound.because(format!("no such route: {}", uri.path())))
        })
        .with_state(core)
}
