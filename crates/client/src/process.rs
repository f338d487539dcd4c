//! Commands: run in one request, or attached over the `sandfork.v1` WebSocket.

use bytes::Bytes;
use futures_util::stream::{SplitSink, SplitStream};
use futures_util::{SinkExt, StreamExt};
use reqwest::{Method, RequestBuilder, Upgraded, header};
use sandfork_api::{Channel, ClientMessage, Exec, ExecOutput, Exit, SUBPROTOCOL, ServerMessage};
use serde::Serialize;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::handshake::client::generate_key;
use tokio_tungstenite::tungstenite::protocol::Role;

use crate::{Client, Error, Result};

pub(crate) type Socket = WebSocketStream<Upgraded>;

impl Client {
    /// Runs a command to its end, and collects its output.
    pub async fn exec(&self, key: &str, exec: &Exec) -> Result<ExecOutput> {
        self.fetch(self.request(Method::POST, &["sandboxes", key, "exec"]).json(exec)).await
    }

    /// Starts a command. Dropping both halves before it exits kills it, with all its children.
    pub async fn attach(&self, key: &str, exec: &Exec) -> Result<(ProcessInput, ProcessOutput)> {
        let (mut input, output) =
            self.open_process(self.request(Method::GET, &["sandboxes", key, "exec"])).await?;
        input.send_json(exec).await?;
        Ok((input, output))
    }

    pub(crate) async fn open_process(
        &self,
        request: RequestBuilder,
    ) -> Result<(ProcessInput, ProcessOutput)> {
        let (sink, stream) = self.open_socket(request).await?.split();
        Ok((ProcessInput(sink), ProcessOutput(stream)))
    }

    /// The handshake is an ordinary request, so it shares their transport, token and errors.
    pub(crate) async fn open_socket(&self, request: RequestBuilder) -> Result<Socket> {
        let handshake = request
            .header(header::CONNECTION, "upgrade")
            .header(header::UPGRADE, "websocket")
            .header(header::SEC_WEBSOCKET_VERSION, "13")
            .header(header::SEC_WEBSOCKET_KEY, generate_key())
            .header(header::SEC_WEBSOCKET_PROTOCOL, SUBPROTOCOL);
        let upgraded = self.send(handshake).await?.upgrade().await.map_err(Error::broken)?;
        Ok(Socket::from_raw_socket(upgraded, Role::Client, None).await)
    }
}

pub struct ProcessInput(SplitSink<Socket, Message>);

impl ProcessInput {
    /// Waits while the process is not reading.
    pub async fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.0.send(Message::binary(Channel::Stdin.frame(bytes))).await.map_err(Error::broken)
    }

    pub async fn close(&mut self) -> Result<()> {
        self.send_json(&ClientMessage::Eof).await
    }

    /// Travels behind earlier input.
    pub async fn signal(&mut self, signal: i32) -> Result<()> {
        self.send_json(&ClientMessage::Signal { signal }).await
    }

    pub async fn resize(&mut self, cols: u16, rows: u16) -> Result<()> {
        self.send_json(&ClientMessage::Resize { cols, rows }).await
    }

    pub async fn detach(&mut self) -> Result<()> {
        self.send_json(&ClientMessage::Detach).await
    }

    async fn send_json(&mut self, message: &impl Serialize) -> Result<()> {
        let text = serde_json::to_string(message).expect("wire types serialize");
        self.0.send(Message::text(text)).await.map_err(Error::broken)
    }
}

pub enum ProcessEvent {
    Stdout(Bytes),
    Stderr(Bytes),
    /// The first event of a log or terminal. What precedes `live_offset` is a replay.
    Attached {
        id: String,
        offset: u64,
        live_offset: u64,
    },
    /// This many bytes of a log are gone.
    Skipped(u64),
    /// The last event of a terminal that runs on.
    Detached,
    /// The last event.
    Exit(Exit),
}

pub struct ProcessOutput(SplitStream<Socket>);

impl ProcessOutput {
    pub async fn next(&mut self) -> Result<ProcessEvent> {
        loop {
            return match self.0.next().await.transpose().map_err(Error::broken)? {
                Some(Message::Binary(bytes)) => match Channel::of(&bytes) {
                    Some(Channel::Stdout) => Ok(ProcessEvent::Stdout(bytes.slice(1..))),
                    Some(Channel::Stderr) => Ok(ProcessEvent::Stderr(bytes.slice(1..))),
                    Some(Channel::Stdin) | None => {
                        Err(Error::Unexpected("output on an unknown channel".into()))
                    }
                },
                Some(Message::Text(text)) => match serde_json::from_str(&text) {
                    Ok(ServerMessage::Attached { id, offset, live_offset }) => {
                        Ok(ProcessEvent::Attached { id, offset, live_offset })
                    }
                    Ok(ServerMessage::Skipped { bytes }) => Ok(ProcessEvent::Skipped(bytes)),
                    Ok(ServerMessage::Detached { .. }) => Ok(ProcessEvent::Detached),
                    Ok(ServerMessage::Exit(exit)) => Ok(ProcessEvent::Exit(exit)),
                    Ok(ServerMessage::Error(error)) => Err(error.into()),
                    Err(error) => Err(Error::Unexpected(error.to_string())),
                },
                Some(Message::Close(_)) | None => {
                    Err(Error::Broken("it closed before the command ended".into()))
                }
                Some(Message::Ping(_) | Message::Pong(_) | Message::Frame(_)) => continue,
            };
        }
    }
}
