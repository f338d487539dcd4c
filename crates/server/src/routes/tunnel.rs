//! Lets a guest reach a port on the client's machine.

use axum::extract::State;
use axum::extract::ws::Message;
use futures_util::{StreamExt, stream};
use sandfork_api::{OpenTunnel, Result, ServerMessage, TunnelOpened};
use sandfork_core::{Core, Tunnel};
use sandfork_tunnel::{Dialect, Outbox, Relay};

use crate::reply::{Reply, json, no_content};
use crate::request::{Json, Key, NoQuery, Query};
use crate::socket::{Receiver, Sender, TokenOnly, Upgrade};

/// Each accept is a round trip to the guest, so a burst of connections needs several under way.
const OVERLAPPING_ACCEPTS: usize = 4;

pub async fn open(
    State(core): State<Core>,
    Key(key): Key,
    _: NoQuery,
    Json(OpenTunnel { guest_port }): Json<OpenTunnel>,
) -> Reply {
    json(TunnelOpened { tunnel_id: core.open_tunnel(&key, guest_port).await?, guest_port })
}

pub async fn close(State(core): State<Core>, Key((key, id)): Key<(String, String)>, _: NoQuery) -> Reply {
    core.close_tunnel(&key, &id).await?;
    no_content()
}

pub async fn attach(
    State(core): State<Core>,
    Key((key, id)): Key<(String, String)>,
    _: Query<TokenOnly>,
    upgrade: Upgrade,
) -> Reply {
    let tunnel = core.attach_tunnel(&key, &id).await?;
    let dialect = if upgrade.is_versioned() { Dialect::Sandfork } else { Dialect::Sandkiln };
    Ok(upgrade.accept(async move |mut sender, mut receiver| {
        let (relay, outbox) = Relay::new(dialect);
        let why = tokio::select! {
            why = tunnel.closed() => why,
            Err(why) = send_all(outbox, &mut sender) => why,
            Err(why) = dispatch(&tunnel, relay, &mut receiver) => why,
        };
        drop(tunnel);
        match dialect {
            Dialect::Sandfork => sender.finish(&ServerMessage::Error(why), receiver).await,
            Dialect::Sandkiln => sender.close(Vec::new(), receiver).await,
        }
    }))
}

async fn send_all(mut outbox: Outbox, sender: &mut Sender) -> Result<()> {
    while let Some(frame) = sender.while_connected(async { Ok(outbox.recv().await) }).await? {
        sender.send(Message::Binary(frame)).await?;
    }
    Ok(())
}

async fn dispatch(tunnel: &Tunnel, mut relay: Relay, receiver: &mut Receiver) -> Result<!> {
    let mut accepted = stream::repeat_with(|| tunnel.accept()).buffer_unordered(OVERLAPPING_ACCEPTS);
    loop {
        let has_room = !relay.is_full();
        tokio::select! {
            Some(connection) = accepted.next(), if has_room => relay.open(connection?),
            message = relay.next(receiver.message()) => {
                if let Some(Message::Binary(frame)) = message.transpose()? {
                    // Only the daemon announces connections.
                    let _ = relay.receive(&frame);
                }
            }
        }
    }
}
