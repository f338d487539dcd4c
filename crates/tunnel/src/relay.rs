//! The open connections of one tunnel, and the limits on what they may hold.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::task::JoinSet;

use crate::Dialect;
use crate::frame::{Op, decode};
use crate::link::{Arrival, Backlog, Link, Parcel, WINDOW};

const MAX_CONNECTIONS: usize = 1024;
const MAX_CONNECTION_BACKLOG: usize = 16 << 20;
/// For sandkiln's frames. Windows bound the others.
const MAX_TUNNEL_BACKLOG: usize = 128 << 20;

/// The messages to send on the socket.
pub type Outbox = mpsc::Receiver<Bytes>;

/// Dropping it closes every connection.
pub struct Relay {
    dialect: Dialect,
    outbox: mpsc::Sender<Bytes>,
    routes: HashMap<Vec<u8>, Route>,
    /// Each returns its connection's id.
    links: JoinSet<Vec<u8>>,
    backlog: Arc<Backlog>,
    opened: u64,
}

/// Dropping it cuts the connection short.
struct Route {
    /// `None` once the peer has closed.
    inbox: Option<mpsc::UnboundedSender<Arrival>>,
    ended: bool,
    backlog: Arc<Backlog>,
    credit: Arc<Semaphore>,
    _alive: oneshot::Sender<!>,
}

impl Relay {
    pub fn new(dialect: Dialect) -> (Self, Outbox) {
        let (outbox, messages) = mpsc::channel(16);
        let (routes, links, backlog) = Default::default();
        (Self { dialect, outbox, routes, links, backlog, opened: 0 }, messages)
    }

    pub fn is_full(&self) -> bool {
        self.links.len() >= MAX_CONNECTIONS
    }

    /// Waits for the socket's next `message`, and meanwhile clears away closed connections. It returns `None`
    /// when one has closed. Cancel-safe if `message` is.
    pub async fn next<T>(&mut self, message: impl Future<Output = T>) -> Option<T> {
        // A sole connection can slow its sender by leaving the socket unread, and stall no other.
        let may_pause = self.dialect == Dialect::Sandkiln && self.routes.len() == 1;
        let paced = async {
            while let shrunk = self.backlog.shrunk.notified()
                && may_pause
                && self.backlog.bytes() >= WINDOW
            {
                shrunk.await;
            }
            message.await
        };
        tokio::select! {
            biased;
            Some(Ok(id)) = self.links.join_next() => {
                self.routes.remove(&id);
                None
            }
            message = paced => Some(message),
        }
    }

    /// Announces a connection that this end has accepted.
    pub fn open(&mut self, stream: impl AsyncRead + AsyncWrite + Send + 'static) {
        self.opened += 1;
        self.carry(self.opened.to_string().into_bytes(), true, std::future::ready(Ok(stream)));
    }

    /// Takes a message from the socket, and returns the id of the connection that it announces, if any.
    /// Whatever makes no sense is ignored.
    pub fn receive(&mut self, message: &[u8]) -> Option<Vec<u8>> {
        let (id, op) = decode(message)?;
        let Some(route) = self.routes.get_mut(id) else { return (op == Op::Open).then(|| id.to_vec()) };
        let inbox = route.inbox.as_ref()?;
        match (op, self.dialect) {
            (Op::Data(data), _) if !route.ended => {
                let parcel = Parcel::new(data, [route.backlog.clone(), self.backlog.clone()]);
                let _ = inbox.send(Arrival::Data(parcel));
                if route.backlog.bytes() > MAX_CONNECTION_BACKLOG {
                    self.routes.remove(id);
                } else if self.dialect == Dialect::Sandkiln && self.backlog.bytes() > MAX_TUNNEL_BACKLOG {
                    self.shed();
                }
            }
            (Op::Close, _) => {
                route.inbox = None;
                route.credit.close();
            }
            (Op::End, Dialect::Sandfork) if !route.ended => {
                route.ended = true;
                let _ = inbox.send(Arrival::End);
            }
            (Op::Credit(bytes), Dialect::Sandfork) => {
                let room = WINDOW.saturating_sub(route.credit.available_permits());
                route.credit.add_permits(room.min(bytes as usize));
            }
            _ => {}
        }
        None
    }

    /// Joins an announced connection to a stream. If `stream` fails, the peer gets a close.
    pub fn answer<S>(&mut self, id: Vec<u8>, stream: impl Future<Output = io::Result<S>> + Send + 'static)
    where
        S: AsyncRead + AsyncWrite + Send,
    {
        self.carry(id, false, stream);
    }

    /// Closes the connection that is furthest behind, unless those closed already will free enough.
    fn shed(&mut self) {
        if self.routes.values().map(|route| route.backlog.bytes()).sum::<usize>() > MAX_TUNNEL_BACKLOG
            && let Some((id, _)) = self.routes.iter().max_by_key(|(_, route)| route.backlog.bytes())
        {
            self.routes.remove(&id.clone());
        }
    }

    fn carry<S>(
        &mut self,
        id: Vec<u8>,
        announce: bool,
        stream: impl Future<Output = io::Result<S>> + Send + 'static,
    ) where
        S: AsyncRead + AsyncWrite + Send,
    {
        let ((inbox, arrivals), (_alive, cut)) = (mpsc::unbounded_channel(), oneshot::channel());
        let credit = Arc::new(Semaphore::new(WINDOW));
        let route = Route {
            inbox: Some(inbox),
            ended: false,
            backlog: Arc::default(),
            credit: credit.clone(),
            _alive,
        };
        self.routes.insert(id.clone(), route);
        let link = Link { id, dialect: self.dialect, outbox: self.outbox.clone(), credit };
        self.links.spawn(async move {
            if announce {
                link.send(Op::Open).await;
            }
            let copy = async {
                if let Ok(stream) = stream.await {
                    link.copy(stream, arrivals).await;
                }
            };
            tokio::select! { biased; _ = cut => {}, () = copy => {} }
            link.send(Op::Close).await;
            link.id
        });
    }
}
