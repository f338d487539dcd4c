//! What `e2b-code-interpreter` expects on port 49999.

use futures_util::TryStreamExt;
use jiff::Timestamp;
use sandfork_api::{CodeContext, CodeEvent, CodeResult, Map, Result, RunCode};
use sandfork_core::MAX_TIMEOUT_SECS;
use serde::Deserialize;
use serde_json::{Value, json};

use super::credentials::Envd;
use super::unsupported::refusal;
use crate::reply::{self, Reply, json, no_content};
use crate::request::{Json, Key};

/// Media types, and the fields that the SDKs have for them. Any other goes into `extra`.
const FORMATS: [(&str, &str); 10] = [
    ("text/plain", "text"),
    ("text/html", "html"),
    ("text/markdown", "markdown"),
    ("text/latex", "latex"),
    ("image/svg+xml", "svg"),
    ("image/png", "png"),
    ("image/jpeg", "jpeg"),
    ("application/pdf", "pdf"),
    ("application/json", "json"),
    ("application/javascript", "javascript"),
];

#[derive(Deserialize)]
pub struct Execute {
    code: String,
    context_id: Option<String>,
    language: Option<String>,
    env_vars: Option<Map>,
}

#[derive(Deserialize)]
pub struct NewContext {
    language: Option<String>,
    cwd: Option<String>,
}

fn require_python(language: Option<&str>) -> Result<()> {
    let other = language.filter(|language| !language.eq_ignore_ascii_case("python"));
    other.map_or(Ok(()), |other| {
        Err(refusal(&format!("run_code in {other}"), "use Python, `%%bash` or commands.run"))
    })
}

fn result(CodeResult { main, mut data }: CodeResult) -> Value {
    let mut line = json!({ "type": "result", "is_main_result": main });
    for (media_type, field) in FORMATS {
        line[field] = data.remove(media_type).into();
    }
    line["json"] = line["json"].as_str().and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
    // E2B gives a string as itself, and not as its `repr`.
    let unquoted = line["text"]
        .as_str()
        .and_then(|text| text.strip_circumfix('\'', '\'').or(text.strip_circumfix('"', '"')));
    if let Some(unquoted) = unquoted {
        line["text"] = unquoted.into();
    }
    line["extra"] = json!(data);
    line
}

fn line(event: CodeEvent) -> Value {
    let output = |stream, text| json!({ "type": stream, "text": text, "timestamp": Timestamp::now().as_millisecond().saturating_mul(1_000_000) });
    match event {
        CodeEvent::Stdout { text } => output("stdout", text),
        CodeEvent::Stderr { text } => output("stderr", text),
        CodeEvent::Result(shown) => result(shown),
        CodeEvent::Exception(raised) => {
            json!({ "type": "error", "name": raised.name, "value": raised.value, "traceback": raised.traceback })
        }
        CodeEvent::End(end) => {
            json!({ "type": "number_of_executions", "execution_count": end.execution_count })
        }
    }
}

/// The SDKs time a cell out by leaving, which interrupts it.
pub async fn execute(Envd { guest, .. }: Envd, Json(request): Json<Execute>) -> Reply {
    require_python(request.language.as_deref())?;
    let cell = RunCode {
        code: request.code,
        context: request.context_id,
        env: request.env_vars,
        timeout_secs: Some(MAX_TIMEOUT_SECS),
        ..RunCode::default()
    };
    reply::json_lines(guest.interpreter().begin(cell, false).await?.into_stream().map_ok(line))
}

fn context(context: CodeContext) -> Value {
    json!({ "id": context.name, "language": "python", "cwd": context.cwd })
}

pub async fn create(Envd { guest, .. }: Envd, Json(request): Json<NewContext>) -> Reply {
    require_python(request.language.as_deref())?;
    json(context(guest.interpreter().add_context(request.cwd).await?))
}

pub async fn list(Envd { guest, .. }: Envd) -> Reply {
    json(guest.interpreter().contexts().await?.into_iter().map(context).collect::<Vec<_>>())
}

pub async fn remove(Envd { guest, .. }: Envd, Key(id): Key) -> Reply {
    guest.interpreter().remove_context(&id).await?;
    no_content()
}

pub async fn restart(Envd { guest, .. }: Envd, Key(id): Key) -> Reply {
    guest.interpreter().restart_context(&id).await?;
    no_content()
}
