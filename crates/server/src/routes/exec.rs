//! Runs a command: to completion in one request, or attached over a WebSocket.

use std::time::Duration;

use axum::extract::State;
use axum::response::IntoResponse;
use sandfork_api::{
    Channel, ClientMessage, Code, Error, Exec, ExecOutput, Exit, Result, SUBPROTOCOL, ServerMessage,
};
use sandfork_core::{Core, DEFAULT_EXEC_TIMEOUT_SECS, Guest, ProcessEvent, ProcessInput, ProcessOutput};
use serde::Serialize;

use crate::reply::{Reply, convert, json, status_of};
use crate::request::{Json, Key, NoQuery, Query};
use crate::socket::{Input, Receiver, Sender, TokenOnly, Upgrade};

/// An open socket keeps its sandbox awake, so it may not stay silent for ever.
const OPENING_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Serialize)]
struct TimedOut {
    #[serde(flatten)]
    error: Error,
    timeout_secs: u64,
    #[serde(flatten)]
    partial: ExecOutput,
}

pub async fn run(State(core): State<Core>, Key(key): Key, _: NoQuery, Json(exec): Json<Exec>) -> Reply {
    let timeout_secs = exec.timeout_secs.unwrap_or(DEFAULT_EXEC_TIMEOUT_SECS);
    let output = core.guest(&key).await?.exec(exec).await?;
    convert(output.stdout.len() + output.stderr.len(), move || {
        if !output.exit.timed_out {
            return json(output);
        }
        let error = Code::TimedOut.because(format!("the command timed out after {timeout_secs} s"));
        Ok((status_of(error.code), json(TimedOut { error, timeout_secs, partial: output })).into_response())
    })
    .await
}

pub async fn attach(State(core): State<Core>, Key(key): Key, _: Query<TokenOnly>, upgrade: Upgrade) -> Reply {
    upgrade
        .is_versioned()
        .ok_or_else(|| Code::InvalidRequest.because(format!("offer the subprotocol {SUBPROTOCOL}")))?;
    let guest = core.guest(&key).await?;
    Ok(upgrade.accept(async move |mut sender, mut receiver| {
        let ending = relay(guest, &mut sender, &mut receiver).await;
        sender.finish(&ending.map_or_else(ServerMessage::Error, ServerMessage::Exit), receiver).await;
    }))
}

/// The two directions run side by side, so that neither can block the other. Returning kills the process.
async fn relay(guest: Guest, sender: &mut Sender, receiver: &mut Receiver) -> Result<Exit> {
    let exec = tokio::time::timeout(OPENING_TIMEOUT, receiver.opening())
        .await
        .map_err(|_| Code::InvalidRequest.because("no command arrived on the socket"))??;
    let (input, output) = guest.attach(exec).await?;
    tokio::select! {
        exit = relay_output(output, sender) => exit,
        Err(error) = relay_input(receiver, input) => Err(error),
    }
}

async fn relay_output(mut output: ProcessOutput, sender: &mut Sender) -> Result<Exit> {
    loop {
        match sender.while_connected(output.next()).await? {
            ProcessEvent::Stdout(bytes) => sender.output(Channel::Stdout, &bytes).await?,
            ProcessEvent::Stderr(bytes) => sender.output(Channel::Stderr, &bytes).await?,
            ProcessEvent::Exit(exit) => return Ok(exit),
        }
    }
}

async fn relay_input(receiver: &mut Receiver, mut input: ProcessInput) -> Result<!> {
    loop {
        let delivered = match receiver.next().await? {
            Input::Stdin(bytes) => input.write(bytes).await,
            Input::Control(ClientMessage::Eof) => input.close().await,
            Input::Control(ClientMessage::Signal { signal }) => input.signal(signal).await,
            Input::Control(ClientMessage::Resize { .. } | ClientMessage::Detach) => {
                Err(Code::InvalidRequest.because("resize and detach are for terminals"))
            }
        };
        // Only the caller's own mistakes count. A process that is past listening has an output that says why.
        if let Err(error @ Error { code: Code::InvalidRequest, .. }) = delivered {
            return Err(error);
        }
    }
}
