//! What E2B's SDKs speak, under `/e2b`: their control API, the daemon that they expect inside each sandbox
//! ("envd"), and their code interpreter.
//!
//! Handlers fail with the same errors as the main API's, which [`dialect`] then rewrites.

mod connect;
mod credentials;
mod dialect;
mod filesystem;
mod interpreter;
mod lease;
mod listing;
mod network;
mod process;
mod sandboxes;
mod snapshots;
mod transfer;
mod unsupported;

use std::sync::Arc;

use axum::Router;
use axum::extract::Request;
use axum::http::HeaderMap;
use axum::response::{IntoResponse, Response};
use axum::routing::{delete, get, post, put};
use sandfork_api::Result;
use sandfork_core::Core;
use tower_service::Service;

use self::dialect::Dialect;
use crate::access::Access;
use crate::preview::{Admission, Previews};
use crate::reply::Reply;

const PREFIX: &str = "/e2b";
/// The SDKs drop the prefix from signed URLs.
const SIGNED_FILES: &str = "/files";
/// The release of envd whose features are all here. The SDKs check it before they use one.
const ENVD_VERSION: &str = "0.6.4";

#[derive(Clone)]
struct Context {
    core: Core,
    previews: Arc<Previews>,
}

pub struct E2b {
    core: Core,
    control: Router,
    envd: Router,
}

impl E2b {
    pub fn new(core: Core, previews: Arc<Previews>) -> Self {
        let mount = |routes: Router<Context>| {
            Router::new()
                .nest(PREFIX, routes)
                .route(SIGNED_FILES, get(transfer::download).post(transfer::upload))
                .method_not_allowed_fallback(unsupported::route)
                .fallback(unsupported::route)
                .with_state(Context { core: core.clone(), previews: previews.clone() })
        };
        Self { control: mount(control_routes()), envd: mount(envd_routes()), core }
    }

    pub fn serves(path: &str) -> bool {
        path == SIGNED_FILES || path.strip_prefix(PREFIX).is_some_and(|rest| rest.starts_with('/'))
    }

    pub async fn answer(&self, access: &Access, caller: &Result<()>, request: Request) -> Response {
        let dialect = Dialect::of(&request);
        dialect.translate(self.dispatch(access, caller, dialect, request).await.into_response())
    }

    async fn dispatch(
        &self,
        access: &Access,
        caller: &Result<()>,
        dialect: Dialect,
        mut request: Request,
    ) -> Reply {
        let router = if dialect == Dialect::Control {
            credentials::check_api_key(access, caller, &request)?;
            &self.control
        } else {
            let sandbox = credentials::addressee(&self.core, access, caller, &request)?;
            request.extensions_mut().insert(sandbox);
            &self.envd
        };
        let Ok(response) = router.clone().call(request).await;
        Ok(response)
    }

    /// Judges a request for `get_host(port)`, and resumes its sandbox if that was asked for.
    pub async fn admit_visitor(&self, id: &str, trusted: bool, headers: &mut HeaderMap) -> Result<Admission> {
        let admission = credentials::admit_visitor(&self.core, id, trusted, headers);
        if admission != Admission::None {
            lease::engage(&self.core, id).await?;
        }
        Ok(admission)
    }
}

fn control_routes() -> Router<Context> {
    Router::new()
        .route("/sandboxes", post(sandboxes::create))
        .route("/v2/sandboxes", get(listing::list).post(sandboxes::create))
        .route("/sandboxes/{id}", get(listing::describe).delete(sandboxes::kill))
        .route("/sandboxes/{id}/connect", post(sandboxes::connect))
        .route("/v2/sandboxes/{id}/connect", post(sandboxes::connect))
        .route("/sandboxes/{id}/timeout", post(sandboxes::set_timeout))
        .route("/sandboxes/{id}/pause", post(sandboxes::pause))
        .route("/sandboxes/{id}/fork", post(sandboxes::fork))
        .route("/sandboxes/{id}/metrics", get(listing::metrics))
        .route("/sandboxes/{id}/network", put(network::update))
        .route("/sandboxes/{id}/snapshots", post(snapshots::create))
        .route("/snapshots", get(snapshots::list))
        .route("/templates/{id}", delete(snapshots::delete))
        .route("/templates/aliases/{id}", get(snapshots::find_template))
}

fn envd_routes() -> Router<Context> {
    Router::new()
        .route("/health", get(sandboxes::health))
        .route("/files", get(transfer::download).post(transfer::upload))
        .route("/process.Process/Start", post(process::start))
        .route("/process.Process/Connect", post(process::reattach))
        .route("/process.Process/List", post(process::list))
        .route("/process.Process/SendInput", post(process::send_input))
        .route("/process.Process/StreamInput", post(process::stream_input))
        .route("/process.Process/CloseStdin", post(process::close_stdin))
        .route("/process.Process/SendSignal", post(process::signal))
        .route("/process.Process/Update", post(process::resize))
        .route("/filesystem.Filesystem/Stat", post(filesystem::stat))
        .route("/filesystem.Filesystem/ListDir", post(filesystem::list_dir))
        .route("/filesystem.Filesystem/MakeDir", post(filesystem::make_dir))
        .route("/filesystem.Filesystem/Move", post(filesystem::rename))
        .route("/filesystem.Filesystem/Remove", post(filesystem::remove))
        .route("/filesystem.Filesystem/WatchDir", post(filesystem::watch))
        .route("/filesystem.Filesystem/CreateWatcher", post(filesystem::add_watcher))
        .route("/filesystem.Filesystem/GetWatcherEvents", post(filesystem::poll_watcher))
        .route("/filesystem.Filesystem/RemoveWatcher", post(filesystem::remove_watcher))
        .route("/execute", post(interpreter::execute))
        .route("/contexts", get(interpreter::list).post(interpreter::create))
        .route("/contexts/{id}", delete(interpreter::remove))
        .route("/contexts/{id}/restart", post(interpreter::restart))
}
