//! The server's side of WebSockets, and of the `sandfork.v1` framing.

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
use crate::request;

const MAX_MESSAGE_BYTES: usize = 16 << 20;
const PING_INTERVAL: Duration = Duration::from_secs(1);

/// The query of a WebSocket that takes nothing else.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TokenOnly {
    /// The access rules have read it already.
    #[serde(rename = "token")]
    _token: Option<String>,
}

/// A WebSocket handshake, with or without the subprotocol.
pub struct Upgrade(WebSocketUpgrade);

impl<S: Send + Sync> FromRequestParts<S> for Upgrade {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Failure> {
        let upgrade = WebSocketUpgrade::from_request_parts(parts, state).await.map_err(|rejection| {
            Code::InvalidRequest.because(format!("this route is a WebSocket: {}", rejection.body_text()))
        })?;
        Ok(Self(upgrade.protocols([SUBPROTOCOL]).max_message_size(MAX_MESSAGE_BYTES)))
    }
}

impl Upgrade {
    /// Without the subprotocol, a route speaks sandkiln's framing.
    pub fn is_versioned(&self) -> bool {
        self.0.selected_protocol().is_some()
    }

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

    /// Ignores all that the client says, until it leaves.
    pub async fn gone(&mut self) -> Error {
        loop {
            if let Err(why) = self.message().await {
                return why;
            }
        }
    }

    /// The next text or binary message. Cancel-safe.
    pub async fn message(&mut self) -> Result<Message> {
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
    pub async fn send(&mut self, message: Message) -> Result<()> {
        self.0.send(message).await.map_err(client_gone)
    }

    pub async fn control(&mut self, message: &ServerMessage) -> Result<()> {
        self.send(Message::text(text(message))).await
    }

    pub async fn output(&mut self, channel: Channel, bytes: &[u8]) -> Result<()> {
        self.send(Message::binary(channel.frame(bytes))).await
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

    pub async fn finish(self, last: &ServerMessage, receiver: Receiver) {
        self.close(vec![text(last)], receiver).await;
    }

    /// Sends the last texts, and reads on until the client leaves: closing with its input unread would
    /// reset the connection and discard output still on its way.
    pub async fn close(mut self, last: Vec<String>, mut receiver: Receiver) {
        let farewell = async {
            for text in last {
                self.0.feed(Message::text(text)).await?;
            }
            self.0
                .send(Message::Close(Some(CloseFrame { code: close_code::NORMAL, reason: "".into() })))
                .await
        };
        let drain = async { while let Some(Ok(_)) = receiver.0.next().await {} };
        let (_sent, ()) = tokio::join!(farewell, drain);
    }
}

fn text(message: &ServerMessage) -> String {
    serde_json::to_string(message).expect("wire types serialize")
}

fn client_gone(cause: impl std::fmt::Display) -> Error {
    Code::Interrupted.because(format!("the client is gone: {cause}"))
}
