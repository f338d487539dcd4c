//! The code interpreter's routes.

use axum::Router;
use axum::extract::State;
use axum::response::IntoResponse;
use axum::routing::{delete, get, post};
use futures_util::StreamExt;
use sandfork_api::{Code, CodeContexts, CodeOutput, Error, RunCode};
use sandfork_core::{Core, DEFAULT_CODE_TIMEOUT_SECS};
use serde::Serialize;
use serde_json::json;

use crate::reply::{Failure, Reply, convert, json, json_lines, no_content, status_of};
use crate::request::{Json, Key, NoQuery};

#[derive(Serialize)]
struct TimedOut {
    #[serde(flatten)]
    error: Error,
    #[serde(flatten)]
    partial: CodeOutput,
}

pub fn router(core: Core) -> Router {
    Router::new()
        .route("/sandboxes/{key}/code", post(run))
        .route("/sandboxes/{key}/code/contexts", get(list))
        .route("/sandboxes/{key}/code/contexts/{name}", delete(remove))
        .method_not_allowed_fallback(async || Failure(Code::MethodNotAllowed.because("see docs/code.md")))
        .with_state(core)
}

async fn run(State(core): State<Core>, Key(key): Key, _: NoQuery, Json(cell): Json<RunCode>) -> Reply {
    let interpreter = core.guest(&key).await?.interpreter();
    if cell.stream == Some(true) {
        return json_lines(interpreter.begin(cell, true).await?.into_stream().map(|event| {
            let failed =
                |error: Error| json!({ "type": "error", "error": error.message, "code": error.code });
            Ok(event.map_or_else(failed, |event| json!(event)))
        }));
    }
    let timeout_secs = cell.timeout_secs.unwrap_or(DEFAULT_CODE_TIMEOUT_SECS);
    let output = interpreter.run(cell).await?;
    let forms = output.results.iter().flat_map(|result| result.data.values());
    convert(forms.chain([&output.stdout, &output.stderr]).map(String::len).sum(), move || {
        if !output.end.timed_out {
            return json(output);
        }
        let error = Code::TimedOut.because(format!("the cell timed out after {timeout_secs} s"));
        Ok((status_of(error.code), json(TimedOut { error, partial: output })).into_response())
    })
    .await
}

async fn list(State(core): State<Core>, Key(key): Key, _: NoQuery) -> Reply {
    json(CodeContexts { contexts: core.guest(&key).await?.interpreter().contexts().await? })
}

async fn remove(State(core): State<Core>, Key((key, name)): Key<(String, String)>, _: NoQuery) -> Reply {
    core.guest(&key).await?.interpreter().remove_context(&name).await?;
    no_content()
}
