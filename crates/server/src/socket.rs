//! The server's side of the `sandfork.v1` WebSocket framing.

use std::time::Duration;

use axum::extract::FromRequestParts;
use axum::extract::ws::{CloseFrame, Message, WebSocket, WebSocketUpgrade, close_code};
use axum::http::request::Parts;
use axum::response::Response;
use bytes::Bytes;
use futures_util::stream::{SplitSink, SplitStream};
use futures_util::{SinkExt, StreamExt};
use sandfork_api::{Channel, ClientMessage, Code, Error, Result, SUBPROTOCOL, ServerMessage};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::reply::Failure;
use crate::request::{self, Query};

const MAX_MESSAGE_BYTES: usize = 16 << 20;
const PING_INTERVAL: Duration = Duration::from_secs(1);

/// A handshake that offers the subprotocol.
pub struct Handshake(WebSocketUpgrade);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct HandshakeQuery {
    /// The access rules have read it already.
    #[serde(rename = "token")]
    _token: Option<String>,
}

impl<S: Send + Sync> FromRequestParts<S> for Handshake {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Failure> {
        Query::<HandshakeQuery>::from_request_parts(parts, state).await?;
        let upgrade = WebSocketUpgrade::from_request_parts(parts, state).await.map_err(|rejection| {
            Code::InvalidRequest.because(format!("this route is a WebSocket: {}", rejection.body_text()))
        })?;
        let upgrade = upgrade.protocols([SUBPROTOCOL]).max_message_size(MAX_MESSAGE_BYTES);
        if upgrade.selected_protocol().is_none() {
            return Err(Code::InvalidRequest.because(format!("offer the subprotocol {SUBPROTOCOL}")).into());
        }
        Ok(Self(upgrade))
    }
}

impl Handshake {
    pub fn accept<F>(self, converse: impl FnOnce(Sender, Receiver) -> F + Send + 'static) -> Response
    where
        F: Future<Output = ()> + Send + 'static,
    {
        self.0.on_upgrade(|socket| {
            let (sender, receiver) = socket.split();
            converse(Sender(sender), Receiver(receiver))
        })
    }
}

pub enum Input {
    Stdin(Bytes),
    Control(ClientMessage),
}

pub struct Receiver(SplitStream<WebSocket>);

impl Receiver {
    /// The JSON request that opens a conversation.
    pub async fn opening<T: DeserializeOwned>(&mut self) -> Result<T> {
        match self.message().await? {
            Message::Text(text) => request::parse(text.as_bytes()),
            _ => Err(Code::InvalidRequest.because("the first message must be JSON text")),
        }
    }

    pub async fn next(&mut self) -> Result<Input> {
        match self.message().await? {
            Message::Text(text) => request::parse(text.as_bytes()).map(Input::Control),
            Message::Binary(bytes) if Channel::of(&bytes) == Some(Channel::Stdin) => {
                Ok(Input::Stdin(bytes.slice(1..)))
            }
            _ => {
                Err(Code::InvalidRequest.because("a binary message must start with 0, the channel of stdin"))
            }
        }
    }

    async fn message(&mut self) -> Result<Message> {
        loop {
            match self.0.next().await {
                Some(Ok(Message::Ping(_) | Message::Pong(_))) => {}
                Some(Ok(Message::Close(_))) | None => return Err(client_gone("it closed the socket")),
                Some(Ok(message)) => return Ok(message),
                Some(Err(error)) => return Err(Code::InvalidRequest.because(format!("bad message: {error}"))),
            }
        }
    }
}

pub struct Sender(SplitSink<WebSocket, Message>);

impl Sender {
    pub async fn output(&mut self, channel: Channel, bytes: &[u8]) -> Result<()> {
        self.0.send(Message::binary(channel.frame(bytes))).await.map_err(client_gone)
    }

    /// Waits for `event`, pinging meanwhile. While stdin is backed up nothing reads the socket, and only a
    /// write can find out that the client has vanished.
    pub async fn while_connected<T>(&mut self, event: impl Future<Output = Result<T>>) -> Result<T> {
        let mut event = std::pin::pin!(event);
        loop {
            match tokio::time::timeout(PING_INTERVAL, &mut event).await {
                Ok(result) => return result,
                Err(_) => self.0.send(Message::Ping(Bytes::new())).await.map_err(client_gone)?,
            }
        }
    }

    /// Sends the last message, and reads on until the client leaves: closing with its input unread would
    /// reset the connection and discard output still on its way.
    pub async fn finish(mut self, last: &ServerMessage, mut receiver: Receiver) {
        let last = serde_json::to_string(last).expect("wire types serialize");
        let farewell = async {
            self.0.feed(Message::text(last)).await?;
            self.0
                .send(Message::Close(Some(CloseFrame { code: close_code::NORMAL, reason: "".into() })))
                .await
        };
        let drain = async { while let Some(Ok(_)) = receiver.0.next().await {} };
        let (_sent, ()) = tokio::join!(farewell, drain);
    }
}

fn client_gone(cause: impl std::fmt::Display) -> Error {
    Code::Interrupted.because(format!("the client is gone: {cause}"))
}
