//! Background processes: start, list, signal, feed, and follow their output.

use axum::body::Body;
use axum::extract::State;
use axum::extract::ws::Message;
use sandfork_api::{Channel, Exec, Exit, ProcessStarted, Processes, Result, ServerMessage};
use sandfork_core::{Core, Log, LogEvent, ProcessEvent};
use serde::Deserialize;

use crate::reply::{Reply, json, no_content};
use crate::request::{self, Json, Key, NoQuery, Query};
use crate::socket::{Sender, Upgrade};

/// The guest holds no more than this, unless it lies.
const MAX_REPLAY_BYTES: usize = 1 << 20;

pub async fn start(State(core): State<Core>, Key(key): Key, _: NoQuery, Json(exec): Json<Exec>) -> Reply {
    json(ProcessStarted { id: core.guest(&key).await?.start(exec).await? })
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ListQuery {
    #[serde(default)]
    terminals: bool,
}

pub async fn list(State(core): State<Core>, Key(key): Key, Query(query): Query<ListQuery>) -> Reply {
    json(Processes { sessions: core.guest(&key).await?.processes(query.terminals).await? })
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SignalQuery {
    signal: Option<i32>,
}

pub async fn signal(
    State(core): State<Core>,
    Key((key, id)): Key<(String, String)>,
    Query(query): Query<SignalQuery>,
) -> Reply {
    let signal = query.signal.unwrap_or(rustix::process::Signal::TERM.as_raw());
    core.guest(&key).await?.signal(&id, signal).await?;
    no_content()
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FeedQuery {
    #[serde(default)]
    close: bool,
}

pub async fn feed(
    State(core): State<Core>,
    Key((key, id)): Key<(String, String)>,
    Query(query): Query<FeedQuery>,
    body: Body,
) -> Reply {
    core.guest(&key).await?.feed(&id, request::raw(body), query.close).await?;
    no_content()
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LogsQuery {
    #[serde(default)]
    offset: u64,
    #[serde(rename = "token")]
    _token: Option<String>,
}

pub async fn logs(
    State(core): State<Core>,
    Key((key, id)): Key<(String, String)>,
    Query(LogsQuery { offset, .. }): Query<LogsQuery>,
    upgrade: Upgrade,
) -> Reply {
    let mut log = core.guest(&key).await?.follow(&id, offset).await?;
    let versioned = upgrade.is_versioned();
    Ok(upgrade.accept(async move |mut sender, mut receiver| {
        let relay = async {
            if versioned {
                relay_log(id, &mut log, &mut sender).await
            } else {
                relay_untagged(offset, &mut log, &mut sender).await
            }
        };
        let ending = tokio::select! { ending = relay => ending, gone = receiver.gone() => Err(gone) };
        drop(log);
        if versioned {
            return sender
                .finish(&ending.map_or_else(ServerMessage::Error, ServerMessage::Exit), receiver)
                .await;
        }
        // sandkiln's clients take a log that ends with no exit notice for a success.
        let cause = ending.as_ref().err().map(|error| format!("[the log was cut off: {error}]\n"));
        let notice = format!("[process exited with code {}]\n", ending.map_or(-1, |exit| exit.exit_code));
        sender.close(cause.into_iter().chain([notice]).collect(), receiver).await;
    }))
}

/// A log in the `sandfork.v1` framing, up to the exit.
pub async fn relay_log(id: String, log: &mut Log, sender: &mut Sender) -> Result<Exit> {
    sender
        .control(&ServerMessage::Attached { id, offset: log.replay.start, live_offset: log.replay.end })
        .await?;
    loop {
        match sender.while_connected(log.next()).await? {
            LogEvent::Process(ProcessEvent::Stdout(bytes)) => sender.output(Channel::Stdout, &bytes).await?,
            LogEvent::Process(ProcessEvent::Stderr(bytes)) => sender.output(Channel::Stderr, &bytes).await?,
            LogEvent::Process(ProcessEvent::Exit(exit)) => return Ok(exit),
            LogEvent::Skipped(bytes) => sender.control(&ServerMessage::Skipped { bytes }).await?,
        }
    }
}

/// sandkiln's framing: both streams merged, the replay as one message, and notices as text.
async fn relay_untagged(asked: u64, log: &mut Log, sender: &mut Sender) -> Result<Exit> {
    let truncated = |bytes| Message::text(format!("[... {bytes} earlier bytes truncated ...]\n"));
    if log.replay.start > asked {
        sender.send(truncated(log.replay.start - asked)).await?;
    }
    let mut pending = Vec::new();
    loop {
        let event = sender.while_connected(log.next()).await?;
        if let LogEvent::Process(ProcessEvent::Stdout(bytes) | ProcessEvent::Stderr(bytes)) = &event {
            pending.extend_from_slice(bytes);
            if log.offset < log.replay.end && pending.len() < MAX_REPLAY_BYTES {
                continue;
            }
        }
        if !pending.is_empty() {
            sender.send(Message::binary(std::mem::take(&mut pending))).await?;
        }
        match event {
            LogEvent::Process(ProcessEvent::Exit(exit)) => return Ok(exit),
            LogEvent::Skipped(bytes) => sender.send(truncated(bytes)).await?,
            LogEvent::Process(_) => {}
        }
    }
}
