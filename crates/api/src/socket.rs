//! The `sandfork.v1` WebSocket subprotocol. A binary message is a [`Channel`] byte followed by a process's
//! bytes; a text message is JSON, tagged by `type`.

use serde::{Deserialize, Serialize};

use crate::{Error, Exit};

pub const SUBPROTOCOL: &str = "sandfork.v1";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Channel {
    Stdin = 0,
    Stdout = 1,
    Stderr = 2,
}

impl Channel {
    pub fn frame(self, payload: &[u8]) -> Vec<u8> {
        [&[self as u8], payload].concat()
    }

    /// The channel of a binary message, whose payload is everything after the first byte.
    pub fn of(message: &[u8]) -> Option<Self> {
        match message.first()? {
            0 => Some(Self::Stdin),
            1 => Some(Self::Stdout),
            2 => Some(Self::Stderr),
            _ => None,
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
pub enum ClientMessage {
    /// The end of standard input.
    Eof,
    Signal {
        signal: i32,
    },
    Resize {
        cols: u16,
        rows: u16,
    },
    /// Leaves a terminal running.
    Detach,
}

/// An exit, a detach or an error is the last message. A socket that ends without one was cut off.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum ServerMessage {
    /// Opens a log. Output starts at `offset`, and what precedes `live_offset` is a replay.
    Attached {
        id: String,
        offset: u64,
        live_offset: u64,
    },
    /// The reader fell so far behind that this much output is gone.
    Skipped {
        bytes: u64,
    },
    Detached {
        offset: u64,
    },
    Exit(Exit),
    Error(Error),
}
