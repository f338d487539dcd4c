//! What the host and the lab's PID 1 say to each other, as length-prefixed messages.

use std::ffi::OsString;
use std::fmt;
use std::io::{self, ErrorKind, Read, Write};

use anyhow::Result;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub const PORT_NAME: &str = "lab";

#[derive(Deserialize, Serialize)]
pub struct Job {
    pub command: Vec<OsString>,
    /// A later variable overrides an earlier one.
    pub environment: Vec<(OsString, OsString)>,
    pub directory: OsString,
    /// The modules that it takes to mount the image of all the others.
    pub drivers: Vec<Vec<u8>>,
}

/// From the lab to the host.
#[derive(Deserialize, Serialize)]
pub enum Report {
    /// Answered with a [`Job`].
    WantsJob,
    /// Answered with a `SystemTime`. This ends the boot.
    WantsTime,
    Stdout(Vec<u8>),
    Stderr(Vec<u8>),
    Exited(u8),
}

/// The other end is gone or silent.
#[derive(Debug)]
pub struct Lost(io::Error);

impl fmt::Display for Lost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.kind() {
            ErrorKind::WouldBlock => f.write_str("the lab did not boot in time"),
            _ => f.write_str("the lab stopped before the command ended"),
        }
    }
}

impl std::error::Error for Lost {}

pub fn send(port: &mut impl Write, message: &impl Serialize) -> Result<()> {
    let body = postcard::to_stdvec(message)?;
    let length = u32::try_from(body.len())?.to_le_bytes();
    Ok(port.write_all(&[&length[..], &body].concat()).map_err(Lost)?)
}

pub fn receive<T: DeserializeOwned>(port: &mut impl Read) -> Result<T> {
    let mut length = [0; 4];
    port.read_exact(&mut length).map_err(Lost)?;
    let mut body = vec![0; u32::from_le_bytes(length) as usize];
    port.read_exact(&mut body).map_err(Lost)?;
    Ok(postcard::from_bytes(&body)?)
}
