//! The client's end of a tunnel.

use std::io;

use futures_util::{SinkExt, StreamExt};
use reqwest::Method;
use sandfork_api::{OpenTunnel, ServerMessage, TunnelOpened};
use sandfork_tunnel::{Dialect, Relay};
use tokio::net::TcpStream;
use tokio_tungstenite::tungstenite::Message;

use crate::process::Socket;
use crate::{Client, Error, Result};

/// The guest listens until this is dropped.
pub struct Tunnel(Socket);

impl Client {
    pub async fn tunnel(&self, key: &str, guest_port: u16) -> Result<Tunnel> {
        let open = self.request(Method::POST, &["sandboxes", key, "tunnel"]).json(&OpenTunnel { guest_port });
        let TunnelOpened { tunnel_id, .. } = self.fetch(open).await?;
        let attach = self.request(Method::GET, &["sandboxes", key, "tunnel", &tunnel_id, "ws"]);
        self.open_socket(attach).await.map(Tunnel)
    }
}

impl Tunnel {
    /// Joins each of the guest's connections to one from `connect`, until the tunnel ends.
    pub async fn serve<F>(self, connect: impl Fn() -> F) -> Result<!>
    where
        F: Future<Output = io::Result<TcpStream>> + Send + 'static,
    {
        let (mut sink, mut stream) = self.0.split();
        let (mut relay, mut outbox) = Relay::new(Dialect::Sandfork);
        let send = async {
            // A failure to send is left for the other direction to explain.
            while let Some(frame) = outbox.recv().await
                && sink.send(Message::Binary(frame)).await.is_ok()
            {}
            std::future::pending().await
        };
        let receive = async {
            loop {
                let Some(message) = relay.next(stream.next()).await else { continue };
                match message.transpose().map_err(Error::broken)? {
                    Some(Message::Binary(frame)) if let Some(id) = relay.receive(&frame) => {
                        relay.answer(id, connect())
                    }
                    Some(Message::Text(text))
                        if let Ok(ServerMessage::Error(error)) = serde_json::from_str(&text) =>
                    {
                        return Err(error.into());
                    }
                    Some(Message::Close(_)) | None => {
                        return Err(Error::Broken("it closed the tunnel".into()));
                    }
                    Some(_) => {}
                }
            }
        };
        tokio::select! { ended = send => ended, ended = receive => ended }
    }
}
