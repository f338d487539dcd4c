//! Copies one connection's bytes in both directions.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use bytes::Bytes;
use futures_util::FutureExt;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::{Notify, Semaphore, mpsc};

use crate::Dialect;
use crate::frame::{Op, encode};

/// What a `sandfork.v1` sender may have on its way for one connection.
pub const WINDOW: usize = 1 << 20;

/// Bytes that have arrived and are not delivered yet.
#[derive(Default)]
pub struct Backlog {
    bytes: AtomicUsize,
    pub shrunk: Notify,
}

impl Backlog {
    pub fn bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }
}

/// Counts against its connection's backlog and its tunnel's until it is dropped.
pub struct Parcel {
    data: Vec<u8>,
    backlogs: [Arc<Backlog>; 2],
}

impl Parcel {
    /// It copies, since a slice would keep the socket's whole buffer alive.
    pub fn new(data: &[u8], backlogs: [Arc<Backlog>; 2]) -> Self {
        let parcel = Self { data: data.to_vec(), backlogs };
        for backlog in &parcel.backlogs {
            backlog.bytes.fetch_add(parcel.cost(), Relaxed);
        }
        parcel
    }

    fn cost(&self) -> usize {
        self.data.len() + size_of::<Self>()
    }
}

impl Drop for Parcel {
    fn drop(&mut self) {
        for backlog in &self.backlogs {
            backlog.bytes.fetch_sub(self.cost(), Relaxed);
            backlog.shrunk.notify_waiters();
        }
    }
}

pub enum Arrival {
    Data(Parcel),
    End,
}

pub struct Link {
    pub id: Vec<u8>,
    pub dialect: Dialect,
    pub outbox: mpsc::Sender<Bytes>,
    /// What may still be sent. Closed once the peer has closed the connection.
    pub credit: Arc<Semaphore>,
}

impl Link {
    pub async fn send(&self, op: Op<'_>) {
        // Without a socket the relay is being dropped.
        let _ = self.outbox.send(encode(&self.id, op)).await;
    }

    /// `inbox` ends when the peer closes the connection.
    pub async fn copy(&self, stream: impl AsyncRead + AsyncWrite, inbox: mpsc::UnboundedReceiver<Arrival>) {
        let (reader, mut writer) = tokio::io::split(stream);
        let sent_all = AtomicBool::new(false);
        let outward = async {
            let whole = self.send_all(reader).await;
            if whole && self.dialect == Dialect::Sandfork {
                self.send(Op::End).await;
            } else if !self.credit.is_closed() {
                return;
            }
            sent_all.store(true, Relaxed);
            std::future::pending().await
        };
        tokio::select! {
            () = self.deliver_all(&mut writer, inbox, &sent_all) => {}
            () = outward => {}
        }
        // sandkiln's close is its orderly end too.
        if self.dialect == Dialect::Sandkiln {
            writer.shutdown().now_or_never();
        }
    }

    /// Returns whether the stream ended in good order.
    async fn send_all(&self, mut reader: impl AsyncRead + Unpin) -> bool {
        let windowed = self.dialect == Dialect::Sandfork;
        let mut buffer = Vec::with_capacity(if windowed { 64 << 10 } else { 8 << 10 });
        loop {
            buffer.clear();
            let length = match reader.read_buf(&mut buffer).await {
                Ok(length @ 1..) => u32::try_from(length).expect("the buffer is small"),
                ended => return ended.is_ok(),
            };
            // After the peer's close this reads on, so that a writer is not stuck with input still to take.
            if let Ok(permits) = self.credit.acquire_many(if windowed { length } else { 0 }).await {
                permits.forget();
                self.send(Op::Data(&buffer)).await;
            }
        }
    }

    async fn deliver_all(
        &self,
        mut writer: impl AsyncWrite + Unpin,
        mut inbox: mpsc::UnboundedReceiver<Arrival>,
        sent_all: &AtomicBool,
    ) {
        let mut owed = 0;
        while let Some(arrival) = inbox.recv().await {
            let over = match arrival {
                Arrival::Data(parcel) => {
                    owed += parcel.data.len();
                    writer.write_all(&parcel.data).await.is_err()
                }
                Arrival::End => {
                    let _ = writer.shutdown().await;
                    true
                }
            };
            // A program that takes no more input may still have a reply on its way.
            if over && sent_all.load(Relaxed) {
                return;
            }
            if self.dialect == Dialect::Sandfork && owed >= WINDOW / 4 {
                self.send(Op::Credit(std::mem::take(&mut owed).try_into().unwrap_or(u32::MAX))).await;
            }
        }
    }
}
