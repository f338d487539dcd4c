//! Making a new link out of a serial port, which has no connections of its own.
//!
//! After a restore either direction may hold half a frame. A second port, the bell, announces the new link
//! out of band, so that no byte of user data is ever scanned for a marker.
//!
//! 1. The host rings the bell with a random marker.
//! 2. The agent stops using the old link and echoes the marker on the bell.
//! 3. The host writes the marker to the data port. The agent discards all before it, and writes it back.
//! 4. The host discards all before that.

use std::io;

use tokio::io::{AsyncBufRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

pub const DATA_PORT: u32 = 1;
pub const BELL_PORT: u32 = 2;

const LEAD: u8 = b'<';
const DIGITS: usize = 32;

/// A lead byte that occurs nowhere else in it, then 128 random bits in hexadecimal.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Marker([u8; 1 + DIGITS]);

impl Marker {
    pub fn new(random: u128) -> Self {
        let mut bytes = [LEAD; 1 + DIGITS];
        bytes[1..].copy_from_slice(format!("{random:032x}").as_bytes());
        Self(bytes)
    }

    /// Reads the next whole marker.
    pub async fn read(port: &mut (impl AsyncBufRead + Unpin)) -> io::Result<Self> {
        let mut bytes = [LEAD; 1 + DIGITS];
        let mut filled = 0;
        while filled < bytes.len() {
            match port.read_u8().await? {
                LEAD => filled = 1,
                digit if filled > 0 => {
                    bytes[filled] = digit;
                    filled += 1;
                }
                _ => {}
            }
        }
        Ok(Self(bytes))
    }

    pub async fn write(self, port: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
        port.write_all(&self.0).await
    }

    /// Discards everything up to and including this marker.
    pub async fn skip_past(self, port: &mut (impl AsyncBufRead + Unpin)) -> io::Result<()> {
        while Self::read(port).await? != self {
            tokio::task::coop::consume_budget().await;
        }
        Ok(())
    }
}
