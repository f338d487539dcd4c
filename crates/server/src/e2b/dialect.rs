//! The four ways in which the SDKs expect to be told of an error.

use axum::extract::Request;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use sandfork_api::{Code, Error};
use serde_json::{Value, json};

use super::{PREFIX, connect};
use crate::reply::status_of;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Dialect {
    Control,
    /// envd's routes that are no RPC, and the code interpreter.
    Plain,
    UnaryRpc,
    StreamingRpc,
}

impl Dialect {
    pub fn of(request: &Request) -> Self {
        let is_stream = request.headers().get(header::CONTENT_TYPE).is_some_and(connect::is_stream);
        match request.uri().path().trim_prefix(PREFIX).split('/').nth(1).unwrap_or_default() {
            "process.Process" | "filesystem.Filesystem" if is_stream => Self::StreamingRpc,
            "process.Process" | "filesystem.Filesystem" => Self::UnaryRpc,
            "health" | "files" | "execute" | "contexts" => Self::Plain,
            _ => Self::Control,
        }
    }

    /// Leaves a success as it is.
    pub fn translate(self, mut response: Response) -> Response {
        let Some(error) = response.extensions_mut().remove::<Error>() else { return response };
        let plain = |status: StatusCode, message: &str| {
            (status, axum::Json(json!({ "code": status.as_u16(), "message": message }))).into_response()
        };
        let mut response = match self {
            Self::Control if error.code == Code::InvalidField => {
                plain(StatusCode::BAD_REQUEST, &error.message)
            }
            Self::Control => plain(status_of(error.code), &error.message),
            Self::Plain => plain(envd_code(&error).0, &envd_message(&error)),
            Self::UnaryRpc => (envd_code(&error).0, axum::Json(rpc_error(&error))).into_response(),
            Self::StreamingRpc => connect::refusal(&error),
        };
        // They would repeat any 502 or 504.
        let retry = if error.code == Code::OutOfCapacity { "true" } else { "false" };
        response.headers_mut().insert("should-retry", HeaderValue::from_static(retry));
        // For the request log.
        response.extensions_mut().insert(error);
        response
    }
}

pub fn rpc_error(error: &Error) -> Value {
    json!({ "code": envd_code(error).1, "message": envd_message(error) })
}

fn envd_code(error: &Error) -> (StatusCode, &'static str) {
    match error.code {
        Code::SandboxNotFound | Code::Interrupted | Code::SandboxFailed => {
            (StatusCode::BAD_GATEWAY, "unavailable")
        }
        Code::FileNotFound | Code::ProcessNotFound => (StatusCode::NOT_FOUND, "not_found"),
        Code::GuestError if error.message.ends_with("(os error 28)") => {
            (StatusCode::INSUFFICIENT_STORAGE, "resource_exhausted")
        }
        Code::InvalidRequest | Code::InvalidField | Code::GuestError | Code::UnsupportedMediaType => {
            (StatusCode::BAD_REQUEST, "invalid_argument")
        }
        Code::Unauthorized => (StatusCode::UNAUTHORIZED, "unauthenticated"),
        Code::Forbidden => (StatusCode::FORBIDDEN, "permission_denied"),
        Code::NameTaken => (StatusCode::CONFLICT, "already_exists"),
        Code::Conflict | Code::TooLarge => (status_of(error.code), "failed_precondition"),
        Code::TimedOut => (StatusCode::GATEWAY_TIMEOUT, "deadline_exceeded"),
        code => (status_of(code), "internal"),
    }
}

/// In E2B's words, by which the SDKs and their users tell these apart.
fn envd_message(error: &Error) -> String {
    match error.code {
        Code::SandboxNotFound => format!("the sandbox was not found ({})", error.message),
        Code::Interrupted if error.message.contains("destroyed") => {
            "the sandbox was killed or reached its end of life during the call".into()
        }
        _ => error.message.clone(),
    }
}
