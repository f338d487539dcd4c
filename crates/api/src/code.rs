//! The code interpreter.

use serde::{Deserialize, Serialize};

use crate::Map;

/// The image that has the interpreter's libraries, and starts with them loaded.
pub const INTERPRETER_IMAGE: &str = "code-interpreter";

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RunCode {
    pub code: String,
    /// Each name has variables of its own.
    pub context: Option<String>,
    /// For this cell only.
    pub env: Option<Map>,
    pub timeout_secs: Option<u64>,
    /// Asks for one [`CodeEvent`] a line, in place of a [`CodeOutput`].
    pub stream: Option<bool>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum CodeEvent {
    Stdout {
        text: String,
    },
    Stderr {
        text: String,
    },
    Result(CodeResult),
    Exception(CodeException),
    /// The last event.
    End(CodeEnd),
}

/// Something that a cell displayed.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct CodeResult {
    /// It is the value of the last expression.
    pub main: bool,
    /// By media type. Binary forms are in base64.
    pub data: Map,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct CodeException {
    pub name: String,
    pub value: String,
    pub traceback: String,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct CodeEnd {
    /// The cell's number within its context, from 1.
    pub execution_count: u64,
    pub timed_out: bool,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct CodeOutput {
    pub stdout: String,
    pub stderr: String,
    pub results: Vec<CodeResult>,
    pub exception: Option<CodeException>,
    pub truncated: bool,
    #[serde(flatten)]
    pub end: CodeEnd,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct CodeContext {
    pub name: String,
    /// Where it started.
    pub cwd: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct CodeContexts {
    pub contexts: Vec<CodeContext>,
}
