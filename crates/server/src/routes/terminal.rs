//! A login shell on a terminal, over a WebSocket.

use std::sync::atomic::{AtomicBool, Ordering};

use axum::extract::State;
use axum::extract::ws::Message;
use sandfork_api::{ClientMessage, Code, Exec, Result, ServerMessage};
use sandfork_core::{Core, Keyboard, Log, LogEvent, ProcessEvent, WindowSize};
use serde::Deserialize;

use super::processes::relay_log;
use crate::reply::Reply;
use crate::request::{Key, Query};
use crate::socket::{Input, Receiver, Sender, Upgrade};

/// sandkiln's clients never get more in one message.
const MAX_UNTAGGED_BYTES: usize = 8 << 10;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TerminalQuery {
    /// Text, since sandkiln falls back to the default for what it cannot parse.
    cols: Option<String>,
    rows: Option<String>,
    user: Option<String>,
    cwd: Option<String>,
    /// A running terminal to take over.
    attach: Option<String>,
    #[serde(default)]
    offset: u64,
    #[serde(rename = "token")]
    _token: Option<String>,
}

pub async fn open(
    State(core): State<Core>,
    Key(key): Key,
    Query(query): Query<TerminalQuery>,
    upgrade: Upgrade,
) -> Reply {
    let versioned = upgrade.is_versioned();
    let [cols, rows] = [query.cols, query.rows].map(|text| text?.parse().ok());
    let size = WindowSize { cols: cols.unwrap_or(80), rows: rows.unwrap_or(24) };
    let guest = core.guest(&key).await?;
    let (id, keyboard, log) = match query.attach {
        None => {
            let shell = Exec { user: query.user, cwd: query.cwd, ..Exec::default() };
            guest.open_terminal(shell, size, versioned).await?
        }
        Some(_) if query.user.is_some() || query.cwd.is_some() => {
            Err(Code::InvalidRequest.because("user and cwd are for a new terminal, not with attach"))?
        }
        Some(id) => {
            let (mut keyboard, log) = guest.drive(&id, query.offset, versioned).await?;
            if cols.or(rows).is_some() {
                // The log of a terminal that has exited says so.
                let _ = keyboard.resize(size).await;
            }
            (id, keyboard, log)
        }
    };
    Ok(upgrade.accept(async move |mut sender, mut receiver| {
        if versioned {
            let ending = relay(id, keyboard, log, &mut sender, &mut receiver).await;
            sender.finish(&ending, receiver).await;
        } else {
            tokio::select! {
                _ = show_untagged(log, &mut sender) => {}
                _ = type_untagged(&mut receiver, keyboard) => {}
            }
            sender.close(Vec::new(), receiver).await;
        }
    }))
}

/// Returning hangs the terminal up, unless it was detached.
async fn relay(
    id: String,
    keyboard: Keyboard,
    mut log: Log,
    sender: &mut Sender,
    receiver: &mut Receiver,
) -> ServerMessage {
    let detaching = AtomicBool::new(false);
    let ending = tokio::select! {
        ending = relay_log(id, &mut log, sender) => ending,
        Err(error) = relay_input(receiver, keyboard, &detaching) => Err(error),
    };
    match ending {
        Ok(exit) => ServerMessage::Exit(exit),
        Err(error) if error.code == Code::Conflict && detaching.into_inner() => {
            ServerMessage::Detached { offset: log.offset }
        }
        Err(error) => ServerMessage::Error(error),
    }
}

async fn relay_input(receiver: &mut Receiver, mut keyboard: Keyboard, detaching: &AtomicBool) -> Result<!> {
    loop {
        // A terminal that is past listening has a log that says why.
        let _ = match receiver.next().await? {
            Input::Stdin(keys) => keyboard.write(keys).await,
            Input::Control(ClientMessage::Resize { cols, rows }) => {
                keyboard.resize(WindowSize { cols, rows }).await
            }
            Input::Control(ClientMessage::Detach) => {
                detaching.store(true, Ordering::Relaxed);
                keyboard.detach().await
            }
            Input::Control(ClientMessage::Eof | ClientMessage::Signal { .. }) => {
                return Err(Code::InvalidRequest.because("a terminal takes keys, resize and detach"));
            }
        };
    }
}

async fn show_untagged(mut log: Log, sender: &mut Sender) -> Result<()> {
    loop {
        match sender.while_connected(log.next()).await? {
            LogEvent::Process(ProcessEvent::Stdout(bytes) | ProcessEvent::Stderr(bytes)) => {
                for piece in bytes.chunks(MAX_UNTAGGED_BYTES) {
                    sender.send(Message::Binary(bytes.slice_ref(piece))).await?;
                }
            }
            LogEvent::Process(ProcessEvent::Exit(_)) => return Ok(()),
            LogEvent::Skipped(_) => {}
        }
    }
}

async fn type_untagged(receiver: &mut Receiver, mut keyboard: Keyboard) -> Result<!> {
    loop {
        let _ = keyboard.write(receiver.message().await?.into_data()).await;
    }
}
