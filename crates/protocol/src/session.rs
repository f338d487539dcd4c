//! Moves a session's frames over whichever link is current.

use std::future::poll_fn;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};

use crate::call::Call;
use crate::frame::{Frame, Hello, Kind, violation};
use crate::ledger::Ledger;

/// Payloads up to this size are copied behind their header, since each write is an exit from the guest.
const COALESCE: usize = 8 << 10;

/// The calls between one host and one agent. Only one link may serve it at a time.
#[derive(Clone)]
pub struct Session {
    id: u64,
    ledger: Arc<Mutex<Ledger>>,
}

impl Session {
    pub fn new(id: u64) -> Self {
        Self { id, ledger: Arc::default() }
    }

    pub fn id(&self) -> u64 {
        self.id
    }

    pub(crate) fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Starts a call. It works with no link too: its frames wait for the next one.
    pub fn open(&self) -> Call {
        let id = self.ledger().open();
        Call::new(self.clone(), id)
    }

    /// Fails every call, now and later.
    pub fn end(&self) {
        self.ledger().end();
    }

    /// Serves the host's end of a link until it breaks.
    pub async fn serve_host(
        &self,
        mut reader: impl AsyncRead + Unpin,
        writer: impl AsyncWrite + Unpin,
    ) -> io::Result<!> {
        let receive = async {
            let hello = Hello::read(&mut reader).await?;
            self.receive(hello, reader, |_| Err(violation("the guest opened a call"))).await
        };
        tokio::select! { biased; broken = self.transmit(writer) => broken, broken = receive => broken }
    }

    /// Serves the agent's end of a link, whose greeting has been read, until it breaks.
    pub async fn serve_guest(
        &self,
        hello: Hello,
        reader: impl AsyncRead + Unpin,
        writer: impl AsyncWrite + Unpin,
        accept: impl Fn(Call),
    ) -> io::Result<!> {
        let receive = self.receive(hello, reader, |call| {
            accept(call);
            Ok(())
        });
        tokio::select! { biased; broken = self.transmit(writer) => broken, broken = receive => broken }
    }

    async fn receive(
        &self,
        hello: Hello,
        mut reader: impl AsyncRead + Unpin,
        accept: impl Fn(Call) -> io::Result<()>,
    ) -> io::Result<!> {
        if hello.session != self.id {
            return Err(violation("the peer answered for another session"));
        }
        let mut number = hello.first_frame;
        loop {
            // A buffered flood would otherwise never yield.
            tokio::task::coop::consume_budget().await;
            let (frame, acknowledged) = Frame::read(&mut reader).await?;
            let opened = {
                let mut ledger = self.ledger();
                ledger.acknowledge(acknowledged)?;
                if frame.kind == Kind::Ack {
                    continue;
                }
                ledger.deliver(number, frame)?
            };
            number += 1;
            if let Some(id) = opened {
                accept(Call::new(self.clone(), id))?;
            }
        }
    }

    async fn transmit(&self, mut writer: impl AsyncWrite + Unpin) -> io::Result<!> {
        let mut bytes = Vec::new();
        let mut batch = Vec::new();
        Hello { session: self.id, first_frame: self.ledger().rewind() }.encode(&mut bytes);
        loop {
            let received = poll_fn(|cx| self.ledger().poll_batch(cx, &mut batch)).await?;
            for frame in batch.drain(..) {
                frame.encode_header(received, &mut bytes);
                if frame.payload.len() <= COALESCE {
                    bytes.extend_from_slice(&frame.payload);
                } else {
                    writer.write_all(&bytes).await?;
                    bytes.clear();
                    writer.write_all(&frame.payload).await?;
                }
            }
            writer.write_all(&bytes).await?;
            bytes.clear();
        }
    }
}
