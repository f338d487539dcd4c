//! The tools, as a model reads them. Their arguments are described in [`super::tools`].

use axum::http::HeaderMap;
use futures_util::future::BoxFuture;
use rmcp::handler::server::common::schema_for_input;
use rmcp::model::{JsonObject, Tool, ToolAnnotations};
use sandfork_api::Result;

use super::render::Answer;
use super::{Backend, tools};
use crate::request::parse;

type Handler = fn(Backend, HeaderMap, JsonObject) -> BoxFuture<'static, Result<Answer>>;

enum Effect {
    Reads,
    Adds,
    MayDestroy,
}

macro_rules! catalog {
    ($($name:literal, $arguments:ident, $effect:ident, $description:literal;)*) => {
        pub fn tools() -> Vec<Tool> {
            vec![$({
                let schema = schema_for_input::<tools::$arguments>().expect("the arguments are an object");
                let hints = ToolAnnotations::new()
                    .read_only(matches!(Effect::$effect, Effect::Reads))
                    .destructive(matches!(Effect::$effect, Effect::MayDestroy));
                Tool::new($name, $description, schema).with_annotations(hints)
            }),*]
        }

        pub fn find(name: &str) -> Option<Handler> {
            Some(match name {
                $($name => |backend, headers, arguments| Box::pin(async move {
                    let arguments = serde_json::to_vec(&arguments).expect("it was JSON before");
                    parse::<tools::$arguments>(&arguments)?.call(tools::Caller { backend, headers }).await
                }),)*
                _ => return None,
            })
        }
    };
}

catalog! {
    "create_sandbox", Create, Adds,
    "Start a Linux virtual machine and return its id. The default image is Debian with bash, Python, pip, git and \
     curl. For run_code, ask for the image \"code-interpreter\".";

    "exec", Exec, MayDestroy,
    "Run a shell command as root, and return its output and exit code. Each call is a new shell, so `cd` and \
     variables do not last. To start a server, end the command with `>/tmp/log 2>&1 &`.";

    "run_code", RunCode, MayDestroy,
    "Run Python as in a notebook: variables last between calls, the last expression is shown, and matplotlib \
     figures come back as images. Needs a sandbox of the image \"code-interpreter\", which has numpy, pandas and \
     matplotlib.";

    "read_file", ReadFile, Reads,
    "Return a text file, or a PNG, JPEG, GIF or WebP file as an image. A long text comes in parts.";

    "write_file", WriteFile, MayDestroy,
    "Create or replace a text file. Missing directories are made.";

    "list_files", ListFiles, Reads,
    "List a directory. Directories end in `/`, links in `@`, and files show their size in bytes.";

    "checkpoint", Checkpoint, Adds,
    "Save the sandbox's files, memory and running processes, and return an id for rollback. It keeps running.";

    "rollback", Rollback, MayDestroy,
    "Return the sandbox to a checkpoint, undoing all since. It keeps its id, and the checkpoint can be used again.";

    "fork", Fork, Adds,
    "Copy a running sandbox with its files, processes and Python variables, and return the copies' ids. They are \
     independent from then on.";

    "preview_url", PreviewUrl, Adds,
    "Return a link with which the user can open an HTTP server of the sandbox in a browser. It lasts a day.";

    "destroy_sandbox", Destroy, MayDestroy,
    "Delete a sandbox and its checkpoints for good. Its forks are not affected.";
}
