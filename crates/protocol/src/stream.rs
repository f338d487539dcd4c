//! A call used as a plain byte stream, for TCP connections.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::call::{Call, CallError, Part};
use crate::frame::{Kind, MAX_PAYLOAD};
use crate::ledger::NARROW_WINDOW;

/// Only for the host's end of a call. A close with no end before it reads as a reset, so a cut stream never looks complete.
pub struct ByteStream {
    call: Call,
    unread: Bytes,
    read_ended: bool,
    write_ended: bool,
}

impl From<Call> for ByteStream {
    fn from(call: Call) -> Self {
        Self { call, unread: Bytes::new(), read_ended: false, write_ended: false }
    }
}

fn reset(cause: CallError) -> io::Error {
    io::Error::new(io::ErrorKind::ConnectionReset, cause)
}

impl AsyncRead for ByteStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        out: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        while self.unread.is_empty() && !self.read_ended {
            match ready!(self.call.receiver.poll_next(cx)).map_err(reset)? {
                Part::Data(_, data) => self.unread = data,
                Part::End => self.read_ended = true,
                Part::Message(_) => return Poll::Ready(Err(reset(CallError::Malformed))),
            }
        }
        let length = self.unread.len().min(out.remaining());
        out.put_slice(&self.unread.split_to(length));
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for ByteStream {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        let data = &data[..data.len().min(MAX_PAYLOAD)];
        ready!(self.call.sender.poll_queue(cx, Kind::Data, Bytes::copy_from_slice(data), NARROW_WINDOW))
            .map_err(reset)?;
        self.call.sender.flush();
        Poll::Ready(Ok(data.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if !self.write_ended {
            // A peer that has left needs no notice.
            let _ = ready!(self.call.sender.poll_queue(cx, Kind::End, Bytes::new(), NARROW_WINDOW));
            self.write_ended = true;
            self.call.sender.flush();
        }
        Poll::Ready(Ok(()))
    }
}
