//! The bytes on a link: one greeting, then frames.

use std::io;

use bytes::{Buf, BufMut, Bytes};
use tokio::io::{AsyncRead, AsyncReadExt};

pub const MAX_PAYLOAD: usize = 64 << 10;
const HEADER: usize = 21;

pub(crate) fn violation(what: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what.into())
}

/// What each side sends first on a new link.
#[derive(Debug, Clone, Copy)]
pub struct Hello {
    pub session: u64,
    /// The number of the first frame that follows.
    pub(crate) first_frame: u64,
}

impl Hello {
    pub(crate) fn encode(self, out: &mut Vec<u8>) {
        out.put_u32_le(crate::VERSION);
        out.put_u64_le(self.session);
        out.put_u64_le(self.first_frame);
    }

    pub async fn read(link: &mut (impl AsyncRead + Unpin)) -> io::Result<Self> {
        let mut bytes = [0; 20];
        link.read_exact(&mut bytes).await?;
        let mut bytes = &bytes[..];
        match bytes.get_u32_le() {
            crate::VERSION => Ok(Self { session: bytes.get_u64_le(), first_frame: bytes.get_u64_le() }),
            other => {
                Err(violation(format!("the peer speaks guest protocol {other}, not {}", crate::VERSION)))
            }
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    /// Carries nothing but its acknowledgement. The only kind that is not numbered.
    Ack,
    Open,
    Close,
    Credit,
    /// A piece of a message that the next frames continue.
    MessageStart,
    Message,
    Data,
    ErrorData,
    End,
}

impl Kind {
    const ALL: [Self; 9] = [
        Self::Ack,
        Self::Open,
        Self::Close,
        Self::Credit,
        Self::MessageStart,
        Self::Message,
        Self::Data,
        Self::ErrorData,
        Self::End,
    ];
}

#[derive(Debug, Clone)]
pub(crate) struct Frame {
    pub kind: Kind,
    pub call: u64,
    pub payload: Bytes,
}

impl Frame {
    pub fn empty(kind: Kind, call: u64) -> Self {
        Self { kind, call, payload: Bytes::new() }
    }

    /// What holding this frame counts for. Empty frames are not free, or a flood of them would be unbounded.
    pub fn cost(&self) -> usize {
        self.payload.len() + 128
    }

    /// `received` acknowledges that many of the peer's frames.
    pub fn encode_header(&self, received: u64, out: &mut Vec<u8>) {
        out.put_u8(self.kind as u8);
        out.put_u32_le(u32::try_from(self.payload.len()).expect("payloads are at most MAX_PAYLOAD"));
        out.put_u64_le(self.call);
        out.put_u64_le(received);
    }

    /// Reads a frame and the acknowledgement that it carries.
    pub async fn read(link: &mut (impl AsyncRead + Unpin)) -> io::Result<(Self, u64)> {
        let mut header = [0; HEADER];
        link.read_exact(&mut header).await?;
        let mut header = &header[..];
        let kind =
            *Kind::ALL.get(usize::from(header.get_u8())).ok_or_else(|| violation("unknown frame kind"))?;
        let length = header.get_u32_le() as usize;
        if length > MAX_PAYLOAD {
            return Err(violation(format!("a frame of {length} bytes")));
        }
        let mut payload = Vec::with_capacity(length).limit(length);
        while payload.has_remaining_mut() {
            if link.read_buf(&mut payload).await? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        Ok((
            Self { kind, call: header.get_u64_le(), payload: payload.into_inner().into() },
            header.get_u64_le(),
        ))
    }
}
