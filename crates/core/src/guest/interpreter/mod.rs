//! Stateful Python. The interpreter is a guest process like any other, so every capture holds its variables.
//!
//! `sandfork_supervisor.py` says what is spoken on its socket. The interpreter's image has it running already;
//! in any other that has IPython, the first call starts it.

mod cell;

use std::time::Duration;

pub use cell::Cell;
use futures_util::stream;
use sandfork_api::{Code, CodeContext, CodeOutput, Exec, INTERPRETER_IMAGE, Map, Result, RunCode};
use sandfork_protocol::{ByteStream, Request};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};

use super::exec::TIMEOUT_SLACK;
use super::{Guest, MAX_TIMEOUT_SECS};
use crate::machine::CALL_PATIENCE;
use crate::validate;

pub const DEFAULT_CODE_TIMEOUT_SECS: u64 = 300;
const DIRECTORY: &str = "/run/sandfork/interpreter";
/// The first is the one to run.
const PROGRAM: [(&str, &str); 3] = [
    ("sandfork_supervisor.py", include_str!("sandfork_supervisor.py")),
    ("sandfork_context.py", include_str!("sandfork_context.py")),
    ("sandfork_kernel.py", include_str!("sandfork_kernel.py")),
];
const DEFAULT_CONTEXT: &str = "default";
const MAX_CODE_BYTES: usize = 16 << 20;
/// The kernel keeps its events below this.
const MAX_LINE_BYTES: u64 = 32 << 20;

#[derive(Serialize)]
#[serde(tag = "op", rename_all = "snake_case")]
enum Order<'a> {
    Run { name: &'a str, create: bool, code: &'a str, sandbox_env: Map, env: Map, timeout: u64 },
    Add { name: &'a str, cwd: Option<String> },
    List,
    Restart { name: &'a str },
    Remove { name: &'a str },
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Answer<T> {
    Ok(T),
    Missing(String),
    Refused(String),
}

/// A shell script that starts the interpreter with its libraries loaded, for a guest that is no sandbox yet.
pub(crate) fn preload() -> String {
    let files = PROGRAM.map(|(name, source)| format!("cat >{DIRECTORY}/{name} <<'END'\n{source}END\n"));
    format!("mkdir {DIRECTORY}\n{}python3 {DIRECTORY}/{} --preload", files.concat(), PROGRAM[0].0)
}

pub struct Interpreter(Guest);

impl Guest {
    pub fn interpreter(&self) -> Interpreter {
        Interpreter(self.clone())
    }
}

/// One order's connection.
struct Line {
    guest: Guest,
    socket: BufReader<ByteStream>,
}

impl Line {
    fn broken(&self, cause: impl std::fmt::Display) -> sandfork_api::Error {
        let own = || Code::GuestError.because(format!("the interpreter failed: {:.500}", cause.to_string()));
        self.guest.why_ended().unwrap_or_else(own)
    }

    async fn read<T: DeserializeOwned>(&mut self, patience: Duration) -> Result<T> {
        let (mut line, mut bounded) = (Vec::new(), (&mut self.socket).take(MAX_LINE_BYTES));
        match self.guest.agent.wait(bounded.read_until(b'\n', &mut line), Some(patience)).await? {
            Ok(0) => Err(self.broken("it ended; the next call starts it again")),
            Ok(_) => serde_json::from_slice(&line).map_err(|error| self.broken(error)),
            Err(error) => Err(self.broken(error)),
        }
    }
}

impl Interpreter {
    async fn connect(&self) -> Result<ByteStream> {
        let request = Request::ConnectLocal { path: format!("{DIRECTORY}/socket") };
        self.0.agent.open(&request, CALL_PATIENCE).await.map(|((), call)| call.into())
    }

    /// Returns once it listens. If it runs already, this changes nothing.
    async fn start(&self) -> Result<()> {
        for (name, source) in PROGRAM {
            self.0.upload(format!("{DIRECTORY}/{name}"), stream::iter([Ok(source.into())])).await?;
        }
        let (args, user) = (Some(vec![format!("{DIRECTORY}/{}", PROGRAM[0].0)]), Some("0".into()));
        let started = self.0.exec(Exec { command: "python3".into(), args, user, ..Exec::default() }).await?;
        (started.exit.exit_code == 0).ok_or_else(|| {
            let cause = started.stderr.lines().next_back().unwrap_or("it was killed");
            Code::GuestError.because(format!(
                "this sandbox cannot run the interpreter ({cause:.500}); create one from the image \
                 `{INTERPRETER_IMAGE}`, or from any other that has IPython"
            ))
        })
    }

    async fn ask<T: DeserializeOwned>(&self, order: Order<'_>) -> Result<(T, Line)> {
        let socket = match self.connect().await {
            Err(error) if matches!(error.code, Code::FileNotFound | Code::GuestError) => {
                self.start().await?;
                self.connect().await?
            }
            socket => socket?,
        };
        let mut line = Line { guest: self.0.clone(), socket: BufReader::with_capacity(64 << 10, socket) };
        let mut order = serde_json::to_vec(&order).expect("it has only plain fields");
        order.push(b'\n');
        let sent = self.0.agent.wait(line.socket.write_all(&order), Some(CALL_PATIENCE)).await?;
        sent.map_err(|error| line.broken(error))?;
        match line.read(CALL_PATIENCE).await? {
            Answer::Ok(answer) => Ok((answer, line)),
            Answer::Missing(name) => {
                Err(Code::ProcessNotFound.because(format!("context not found: {name:.64}")))
            }
            Answer::Refused(why) => Err(Code::GuestError.because(format!("{why:.500}"))),
        }
    }

    /// Starts a cell, behind any other of its context. With `create`, an unknown context is made.
    pub async fn begin(&self, cell: RunCode, create: bool) -> Result<Cell> {
        let name = cell.context.as_deref().unwrap_or(DEFAULT_CONTEXT);
        validate::name(name).map_err(|error| error.code.because(format!("a context's {error}")))?;
        validate::within("the size of code in bytes", cell.code.len(), 0..=MAX_CODE_BYTES)?;
        let timeout = cell.timeout_secs.unwrap_or(DEFAULT_CODE_TIMEOUT_SECS);
        let timeout = validate::within("timeout_secs", timeout, 1..=MAX_TIMEOUT_SECS)?;
        let env = cell.env.unwrap_or_default();
        validate::env(&env)?;
        // The interpreter may be older than the sandbox, and so has not inherited these.
        let sandbox_env = self.0.spawn_of(Exec::default())?.0.env.into_iter().collect();
        let create = create || name == DEFAULT_CONTEXT;
        let ((), line) =
            self.ask(Order::Run { name, create, code: &cell.code, sandbox_env, env, timeout }).await?;
        Ok(Cell::new(line, Duration::from_secs(timeout) + TIMEOUT_SLACK))
    }

    /// Runs a cell to its end. If the caller goes away, the cell is interrupted.
    pub async fn run(&self, cell: RunCode) -> Result<CodeOutput> {
        self.begin(cell, true).await?.collect().await
    }

    pub async fn add_context(&self, cwd: Option<String>) -> Result<CodeContext> {
        Ok(self.ask(Order::Add { name: &crate::new_id(), cwd }).await?.0)
    }

    pub async fn contexts(&self) -> Result<Vec<CodeContext>> {
        Ok(self.ask(Order::List).await?.0)
    }

    /// Empties it, and ends the cell that it runs.
    pub async fn restart_context(&self, name: &str) -> Result<()> {
        self.ask::<()>(Order::Restart { name }).await.map(drop)
    }

    pub async fn remove_context(&self, name: &str) -> Result<()> {
        self.ask::<()>(Order::Remove { name }).await.map(drop)
    }
}
