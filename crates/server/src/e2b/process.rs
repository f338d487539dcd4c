//! Commands and terminals. All are background processes of ours, which E2B knows by pid or tag.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use sandfork_api::{Code, Exec, Exit, Map, Result};
use sandfork_core::{Guest, Log, LogEvent, MAX_TIMEOUT_SECS, ProcessEvent, Selector, WindowSize};
use serde::Deserialize;
use serde_json::{Value, json};

use super::connect::{self, Call};
use super::credentials::Envd;
use crate::reply::{Reply, json};
use crate::request::Json;

#[derive(Deserialize)]
struct Start {
    process: Config,
    pty: Option<Pty>,
    tag: Option<String>,
    stdin: Option<bool>,
}

#[derive(Deserialize)]
struct Config {
    cmd: String,
    args: Option<Vec<String>>,
    envs: Option<Map>,
    cwd: Option<String>,
}

#[derive(Deserialize)]
struct Pty {
    #[serde(default)]
    size: Size,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Size {
    cols: u16,
    rows: u16,
}

impl From<Pty> for WindowSize {
    fn from(Pty { size: Size { cols, rows } }: Pty) -> Self {
        Self { cols, rows }
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
enum Selected {
    Pid(u32),
    Tag(String),
}

impl Selected {
    async fn find(self, guest: &Guest) -> Result<(String, u32)> {
        let selector = match self {
            Self::Pid(pid) => Selector::Pid(pid),
            Self::Tag(tag) => Selector::Tag(tag),
        };
        guest.find(selector).await
    }
}

/// A request about one process, with whatever else it holds.
#[derive(Deserialize)]
pub struct About<T = Nothing> {
    process: Selected,
    #[serde(flatten)]
    more: T,
}

#[derive(Deserialize)]
pub struct Nothing {}

#[derive(Deserialize)]
pub struct Typed {
    input: Input,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
enum Input {
    Stdin(String),
    Pty(String),
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
enum InputEvent {
    Start(About),
    Data(Typed),
    Keepalive(Nothing),
}

#[derive(Deserialize)]
pub struct Signalled {
    signal: Signal,
}

#[derive(Clone, Copy, Deserialize)]
enum Signal {
    #[serde(rename = "SIGNAL_SIGKILL")]
    Kill = 9,
    #[serde(rename = "SIGNAL_SIGTERM")]
    Term = 15,
}

#[derive(Deserialize)]
pub struct Resized {
    pty: Pty,
}

pub async fn start(Envd { guest, user }: Envd, mut call: Call) -> Reply {
    let Start { process, pty, tag, stdin } = call.request().await?;
    let seconds = call.timeout.map(|timeout| timeout.as_secs() + u64::from(timeout.subsec_nanos() > 0));
    let exec = Exec {
        command: process.cmd,
        args: process.args,
        env: process.envs,
        cwd: process.cwd.filter(|cwd| !cwd.is_empty()),
        user,
        keep_stdin_open: Some(stdin != Some(false)),
        // The call's timeout is the process's too, even if the caller leaves.
        timeout_secs: seconds.filter(|&seconds| seconds <= MAX_TIMEOUT_SECS),
        ..Exec::default()
    };
    let is_terminal = pty.is_some();
    let (pid, log) = guest.start_at_home(exec, pty.map(Into::into), tag).await?;
    relay(call, pid, is_terminal, log)
}

/// Shows only what comes from now on.
pub async fn reattach(Envd { guest, .. }: Envd, mut call: Call) -> Reply {
    let (id, pid) = call.request::<About>().await?.process.find(&guest).await?;
    let log = guest.follow(&id, u64::MAX).await?;
    let is_terminal = guest.processes(true).await?.iter().any(|terminal| terminal.id == id);
    relay(call, pid, is_terminal, log)
}

fn relay(call: Call, pid: u32, is_terminal: bool, log: Log) -> Reply {
    let (out, error) = if is_terminal { ("pty", "pty") } else { ("stdout", "stderr") };
    let rest = stream::try_unfold(Some(log), move |log| async move {
        let Some(mut log) = log else { return Ok(None) };
        let (stream, data) = match log.next().await? {
            LogEvent::Process(ProcessEvent::Stdout(data)) => (out, data),
            LogEvent::Process(ProcessEvent::Stderr(data)) => (error, data),
            LogEvent::Skipped(bytes) => (error, format!("[... {bytes} bytes were missed ...]\n").into()),
            LogEvent::Process(ProcessEvent::Exit(exit)) if exit.timed_out => return Err(connect::timed_out()),
            LogEvent::Process(ProcessEvent::Exit(exit)) => return Ok(Some((ending(&exit), None))),
        };
        Ok(Some((json!({ "event": { "data": { stream: BASE64_STANDARD.encode(data) } } }), Some(log))))
    });
    let first = stream::iter([Ok(json!({ "event": { "start": { "pid": pid } } }))]);
    call.reply(json!({ "event": { "keepalive": {} } }), first.chain(rest))
}

fn ending(exit: &Exit) -> Value {
    let status = match exit.signal {
        None => format!("exit status {}", exit.exit_code),
        Some(9) if exit.oom_killed => "signal: killed (out of memory)".into(),
        Some(9) => "signal: killed".into(),
        Some(15) => "signal: terminated".into(),
        Some(signal) => format!("signal: {signal}"),
    };
    let mut end = json!({ "exitCode": exit.exit_code, "exited": exit.signal.is_none(), "status": status });
    if exit.exit_code != 0 {
        end["error"] = status.into();
    }
    json!({ "event": { "end": end } })
}

pub async fn list(Envd { guest, .. }: Envd) -> Reply {
    let processes = guest.running().await?.into_iter().map(|info| {
        let envs = Map::from_iter(info.env);
        let config = json!({ "cmd": info.command, "args": info.args, "envs": envs, "cwd": info.cwd });
        json!({ "pid": info.pid, "tag": info.tag, "config": config })
    });
    json(json!({ "processes": processes.collect::<Vec<_>>() }))
}

async fn feed(guest: &Guest, id: &str, Typed { input }: Typed) -> Result<()> {
    let (Input::Stdin(encoded) | Input::Pty(encoded)) = input;
    let data = BASE64_STANDARD.decode(encoded);
    let data = data.map_err(|error| Code::InvalidRequest.because(format!("input is not base64: {error}")))?;
    guest.feed(id, stream::iter([Ok(Bytes::from(data))]), false).await
}

pub async fn send_input(Envd { guest, .. }: Envd, Json(request): Json<About<Typed>>) -> Reply {
    feed(&guest, &request.process.find(&guest).await?.0, request.more).await?;
    json(json!({}))
}

pub async fn stream_input(Envd { guest, .. }: Envd, mut call: Call) -> Reply {
    let mut selected = None;
    while let Some(event) = call.next().await? {
        match (event, &selected) {
            (InputEvent::Start(start), _) => selected = Some(start.process.find(&guest).await?.0),
            (InputEvent::Data(typed), Some(id)) => feed(&guest, id, typed).await?,
            (InputEvent::Data(_), None) => Err(Code::InvalidRequest.because("data came before start"))?,
            (InputEvent::Keepalive(_), _) => {}
        }
    }
    connect::empty_reply()
}

pub async fn close_stdin(Envd { guest, .. }: Envd, Json(request): Json<About>) -> Reply {
    guest.feed(&request.process.find(&guest).await?.0, stream::empty(), true).await?;
    json(json!({}))
}

pub async fn signal(Envd { guest, .. }: Envd, Json(request): Json<About<Signalled>>) -> Reply {
    guest.signal(&request.process.find(&guest).await?.0, request.more.signal as i32).await?;
    json(json!({}))
}

pub async fn resize(Envd { guest, .. }: Envd, Json(request): Json<About<Resized>>) -> Reply {
    guest.resize(&request.process.find(&guest).await?.0, request.more.pty.into()).await?;
    json(json!({}))
}
