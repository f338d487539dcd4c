//! A virtio serial port as a stream that never ends.
//!
//! While the host is away the port reports a hang-up, which tokio takes as final and would spin on. So tokio
//! watches an epoll instance that holds the port, and sees only that something changed.

use std::io;
use std::os::fd::OwnedFd;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use anyhow::{Context as _, Result};
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};

/// One direction of a port.
pub struct Half {
    port: Rc<OwnedFd>,
    changes: AsyncFd<OwnedFd>,
}

/// The reading and the writing half of port `number`.
pub async fn open(number: u32) -> Result<(Half, Half)> {
    let suffix = format!("p{number}");
    // The driver adds ports after it has probed, in its own time.
    let path = loop {
        let mut names =
            std::fs::read_dir("/dev")?.flatten().filter_map(|entry| entry.file_name().into_string().ok());
        match names.find(|name| name.starts_with("vport") && name.ends_with(&suffix)) {
            Some(name) => break format!("/dev/{name}"),
            None => tokio::time::sleep(Duration::from_millis(5)).await,
        }
    };
    let flags = OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let port =
        Rc::new(rustix::fs::open(&path, flags, Mode::empty()).with_context(|| format!("open {path}"))?);
    let half = |events| {
        let changes = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        epoll::add(&changes, &port, EventData::new_u64(0), events)?;
        io::Result::Ok(Half { port: port.clone(), changes: crate::watch(changes, Interest::READABLE)? })
    };
    Ok((half(EventFlags::IN)?, half(EventFlags::OUT)?))
}

impl Half {
    fn poll(
        &self,
        cx: &mut Context<'_>,
        mut transfer: impl FnMut() -> Result<usize, Errno>,
    ) -> Poll<io::Result<usize>> {
        loop {
            let mut changed = ready!(self.changes.poll_read_ready(cx))?;
            match transfer() {
                // Memory runs short when user processes exhaust it; that passes.
                Err(Errno::NOMEM | Errno::INTR) => {}
                Ok(0) | Err(Errno::AGAIN) => changed.clear_ready(),
                done => return Poll::Ready(Ok(done?)),
            }
        }
    }
}

impl AsyncRead for Half {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, out: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        // SAFETY: `read` only ever initialises the bytes, and reports how many.
        unsafe {
            let read =
                ready!(self.poll(cx, || Ok(rustix::io::read(&*self.port, out.unfilled_mut())?.0.len())))?;
            out.assume_init(read);
            out.advance(read);
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Half {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        self.poll(cx, || rustix::io::write(&*self.port, data))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
