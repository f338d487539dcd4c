//! Routes about the daemon as a whole.

use axum::extract::State;
use axum::http::header;
use axum::response::IntoResponse;
use axum::response::sse::{self, KeepAlive, Sse};
use futures_util::stream;
use sandfork_api::Status;
use sandfork_core::Core;

use crate::reply::{Reply, json};
use crate::request::NoQuery;

pub async fn health(_: NoQuery) -> &'static str {
    "ok"
}

pub async fn metrics(State(core): State<Core>, _: NoQuery) -> impl IntoResponse {
    ([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], core.metrics())
}

pub async fn status(State(core): State<Core>, _: NoQuery, auth_enabled: bool) -> Reply {
    json(Status { auth_enabled, ..core.status().await })
}

/// A reader that falls behind is disconnected, so an open stream has missed nothing.
pub async fn events(State(core): State<Core>, _: NoQuery) -> impl IntoResponse {
    let events = stream::unfold(core.events(), async |mut events| {
        let event = events.recv().await.ok()?;
        Some((sse::Event::default().json_data(event), events))
    });
    Sse::new(events).keep_alive(KeepAlive::default())
}
