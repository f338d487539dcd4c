//! One request and all that follows it, in both directions.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::frame::{Frame, Kind, MAX_PAYLOAD};
use crate::ledger::WINDOW;
use crate::session::Session;

/// Above the kernel's limit on a command line with its environment.
const MAX_MESSAGE: usize = 8 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum CallError {
    #[error("the other side closed the call")]
    Closed,
    #[error("the session ended")]
    SessionEnded,
    #[error("a message is larger than {} MiB", MAX_MESSAGE >> 20)]
    TooLarge,
    #[error("a message is malformed or out of turn")]
    Malformed,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Channel {
    Main,
    /// A process's standard error.
    Error,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Part<M> {
    Message(M),
    Data(Channel, Bytes),
    /// No more data follows; messages may.
    End,
}

/// The call closes when its receiver and every sender are dropped.
pub struct Call {
    pub sender: Sender,
    pub receiver: Receiver,
}

impl Call {
    pub(crate) fn new(session: Session, id: u64) -> Self {
        let handle = Arc::new(Handle { session, id });
        Self { sender: Sender(handle.clone()), receiver: Receiver { handle, message: Vec::new() } }
    }
}

struct Handle {
    session: Session,
    id: u64,
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.session.ledger().close(self.id);
    }
}

/// `queue_*` methods leave their frames for a later flush, so that a whole reply is one write. Waiting for
/// room and closing the call both flush.
#[derive(Clone)]
pub struct Sender(Arc<Handle>);

impl Sender {
    pub(crate) fn poll_queue(
        &self,
        cx: &Context<'_>,
        kind: Kind,
        payload: Bytes,
        window: usize,
    ) -> Poll<Result<(), CallError>> {
        self.0.session.ledger().poll_send(cx, &Frame { kind, call: self.0.id, payload }, window)
    }

    async fn queue(&self, leading: Kind, last: Kind, mut payload: Bytes) -> Result<(), CallError> {
        while payload.len() > MAX_PAYLOAD {
            let piece = payload.split_to(MAX_PAYLOAD);
            poll_fn(|cx| self.poll_queue(cx, leading, piece.clone(), WINDOW)).await?;
        }
        poll_fn(|cx| self.poll_queue(cx, last, payload.clone(), WINDOW)).await
    }

    pub async fn queue_message(&self, message: &impl Serialize) -> Result<(), CallError> {
        let bytes = postcard::to_stdvec(message).map_err(|_| CallError::Malformed)?;
        (bytes.len() <= MAX_MESSAGE).ok_or(CallError::TooLarge)?;
        self.queue(Kind::MessageStart, Kind::Message, bytes.into()).await
    }

    pub async fn queue_data(&self, channel: Channel, data: Bytes) -> Result<(), CallError> {
        let kind = match channel {
            Channel::Main => Kind::Data,
            Channel::Error => Kind::ErrorData,
        };
        self.queue(kind, kind, data).await
    }

    pub fn flush(&self) {
        self.0.session.ledger().flush();
    }

    pub async fn send_message(&self, message: &impl Serialize) -> Result<(), CallError> {
        self.queue_message(message).await.map(|()| self.flush())
    }

    pub async fn send_data(&self, channel: Channel, data: Bytes) -> Result<(), CallError> {
        self.queue_data(channel, data).await.map(|()| self.flush())
    }

    pub async fn send_end(&self) -> Result<(), CallError> {
        self.queue(Kind::End, Kind::End, Bytes::new()).await.map(|()| self.flush())
    }

    /// Waits until nobody listens any more, and says why.
    pub async fn gone(&self) -> CallError {
        poll_fn(|cx| self.0.session.ledger().poll_gone(cx, self.0.id)).await
    }
}

pub struct Receiver {
    handle: Arc<Handle>,
    /// The start of a message that spans frames.
    message: Vec<u8>,
}

impl Receiver {
    pub(crate) fn poll_next(&mut self, cx: &Context<'_>) -> Poll<Result<Part<Bytes>, CallError>> {
        loop {
            let Frame { kind, payload, .. } =
                ready!(self.handle.session.ledger().poll_receive(cx, self.handle.id))?;
            return Poll::Ready(Ok(match kind {
                Kind::Data => Part::Data(Channel::Main, payload),
                Kind::ErrorData => Part::Data(Channel::Error, payload),
                Kind::Message if self.message.is_empty() => Part::Message(payload),
                Kind::Message | Kind::MessageStart => {
                    (self.message.len() + payload.len() <= MAX_MESSAGE).ok_or(CallError::TooLarge)?;
                    self.message.extend_from_slice(&payload);
                    if kind == Kind::MessageStart {
                        continue;
                    }
                    Part::Message(std::mem::take(&mut self.message).into())
                }
                Kind::End => Part::End,
                Kind::Ack | Kind::Open | Kind::Close | Kind::Credit => Err(CallError::Malformed)?,
            }));
        }
    }

    /// From now on data is handed over in large batches. The peer must send with the whole window.
    pub fn gather(&self) {
        self.handle.session.ledger().gather(self.handle.id);
    }

    /// Cancel-safe. All that was sent before a close is delivered first.
    pub async fn next<M: DeserializeOwned>(&mut self) -> Result<Part<M>, CallError> {
        Ok(match poll_fn(|cx| self.poll_next(cx)).await? {
            Part::Message(bytes) => {
                Part::Message(postcard::from_bytes(&bytes).map_err(|_| CallError::Malformed)?)
            }
            Part::Data(channel, data) => Part::Data(channel, data),
            Part::End => Part::End,
        })
    }

    pub async fn message<M: DeserializeOwned>(&mut self) -> Result<M, CallError> {
        match self.next().await? {
            Part::Message(message) => Ok(message),
            Part::Data(..) | Part::End => Err(CallError::Malformed),
        }
    }

    /// The next bytes, or `None` at their end.
    pub async fn data(&mut self) -> Result<Option<Bytes>, CallError> {
        match poll_fn(|cx| self.poll_next(cx)).await? {
            Part::Data(_, data) => Ok(Some(data)),
            Part::End => Ok(None),
            Part::Message(_) => Err(CallError::Malformed),
        }
    }
}
