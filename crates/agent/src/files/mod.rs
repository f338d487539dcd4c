//! File calls. Each runs on a thread of its own, since a disk or a FUSE mount can block for long.

mod archive;
mod content;
mod details;
mod home;
mod tree;
mod watcher;
mod watchers;

use std::cell::{Cell, OnceCell};
use std::io;
use std::mem::DropGuard;

pub use archive::{pack, unpack};
use bytes::Bytes;
pub use content::{open_regular, read, write};
pub use home::answer_at_home;
use sandfork_protocol::{Call, CallError, Channel, Reply};
use serde::Serialize;
use tokio::runtime::Handle;
pub use tree::{change, list, read_link, stat};
pub use watchers::Watchers;

const BULK: usize = 1 << 20;
/// Even with the longest paths and labels, this many fit one message.
const DETAILS_PER_MESSAGE: usize = 128;

/// Runs `work`, whose result is the call's last message.
pub async fn answer<T: Serialize>(
    call: Call,
    work: impl FnOnce(&mut Host) -> Reply<T> + Send + 'static,
) -> Result<(), CallError> {
    tokio::task::spawn_blocking(move || {
        let mut host =
            Host { call, unread: Bytes::new(), ended: false, moved: Cell::new(0), aside: OnceCell::new() };
        let result = work(&mut host);
        let _ = host.reply(&result);
    });
    Ok(())
}

/// A call as blocking code sees it. Reading fails, and does not end, when the host leaves midway.
pub struct Host {
    call: Call,
    unread: Bytes,
    ended: bool,
    moved: Cell<usize>,
    aside: OnceCell<DropGuard<(), fn(())>>,
}

impl Host {
    fn count(&self, data: &[u8]) {
        self.moved.update(|moved| moved.saturating_add(data.len()));
        if self.moved.get() > BULK {
            self.aside.get_or_init(|| {
                self.call.receiver.gather();
                crate::affinity::step_aside()
            });
        }
    }

    fn reply<T: Serialize>(&self, reply: &Reply<T>) -> io::Result<()> {
        Handle::current().block_on(self.call.sender.queue_message(reply)).map_err(io::Error::other)
    }

    fn send(&self, data: Bytes) -> io::Result<()> {
        self.count(&data);
        // It leaves when the window is full, or with the final reply.
        Handle::current().block_on(self.call.sender.queue_data(Channel::Main, data)).map_err(io::Error::other)
    }

    fn receive(&mut self) -> io::Result<Option<Bytes>> {
        if self.ended {
            return Ok(None);
        }
        let data = Handle::current().block_on(self.call.receiver.data()).map_err(io::Error::other)?;
        self.ended = data.is_none();
        self.count(data.as_deref().unwrap_or_default());
        Ok(data)
    }
}

impl io::Read for Host {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        while self.unread.is_empty() {
            let Some(data) = self.receive()? else { return Ok(0) };
            self.unread = data;
        }
        let length = out.len().min(self.unread.len());
        out[..length].copy_from_slice(&self.unread.split_to(length));
        Ok(length)
    }
}

impl io::Write for &Host {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.send(Bytes::copy_from_slice(data))?;
        self.call.sender.flush();
        Ok(data.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
