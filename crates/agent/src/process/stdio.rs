//! A process's standard streams: three pipes, or one terminal.

use std::cell::Cell;
use std::fs::File;
use std::future::poll_fn;
use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::task::Poll;

use bytes::Bytes;
use rustix::buffer::spare_capacity;
use rustix::fs::{OFlags, Uid, fchown, fcntl_setfl};
use rustix::io::Errno;
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{InputModes, OptionalActions, Winsize, tcgetattr, tcsetattr, tcsetwinsize};
use sandfork_protocol::{Channel, MAX_PAYLOAD, WindowSize};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::account::Account;

/// Above what a pipe can hold, so that one busy child cannot delay an exit for ever.
const MAX_PENDING_READS: usize = 32;

/// Returns the child's ends, and ours.
pub fn open(
    terminal: Option<WindowSize>,
    wants_input: bool,
    account: &Account,
    null: &File,
) -> io::Result<([OwnedFd; 3], Option<Input>, Outputs)> {
    let ours = |end: OwnedFd, interest| {
        fcntl_setfl(&end, OFlags::NONBLOCK)?;
        crate::watch(end, interest).map(Rc::new)
    };
    // Without this another user could not open /dev/stdout.
    let theirs = |end: OwnedFd| {
        if account.uid != 0 {
            fchown(&end, Some(Uid::from_raw(account.uid)), None)?;
        }
        io::Result::Ok(end)
    };
    let output = |channel, end| Output { channel, end, open: Cell::new(true) };
    if let Some(size) = terminal {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = openpt(flags)?;
        unlockpt(&master)?;
        let slave = theirs(ioctl_tiocgptpeer(&master, flags)?)?;
        let mut modes = tcgetattr(&slave)?;
        modes.input_modes |= InputModes::IUTF8;
        tcsetattr(&slave, OptionalActions::Now, &modes)?;
        let input = Input(ours(master, Interest::READABLE | Interest::WRITABLE)?);
        input.resize(size)?;
        let outputs = Outputs {
            streams: vec![output(Channel::Main, input.0.clone())],
            turn: Cell::default(),
            flowing: Cell::default(),
        };
        return Ok(([slave.try_clone()?, slave.try_clone()?, slave], Some(input), outputs));
    }
    let (stdin, input) = if wants_input {
        let (read, write) = pipe_with(PipeFlags::CLOEXEC)?;
        (theirs(read)?, Some(Input(ours(write, Interest::WRITABLE)?)))
    } else {
        (null.try_clone()?.into(), None)
    };
    let (main, stdout) = pipe_with(PipeFlags::CLOEXEC)?;
    let (error, stderr) = pipe_with(PipeFlags::CLOEXEC)?;
    let (main, error) = (ours(main, Interest::READABLE)?, ours(error, Interest::READABLE)?);
    let outputs = Outputs {
        streams: vec![output(Channel::Main, main), output(Channel::Error, error)],
        turn: Cell::default(),
        flowing: Cell::default(),
    };
    Ok(([stdin, theirs(stdout)?, theirs(stderr)?], input, outputs))
}

#[derive(Clone)]
pub struct Input(Rc<AsyncFd<OwnedFd>>);

impl Input {
    pub async fn write(&self, mut data: &[u8]) -> io::Result<()> {
        while !data.is_empty() {
            let mut ready = self.0.writable().await?;
            match rustix::io::write(&*self.0, data) {
                Err(Errno::AGAIN) if ready.ready().is_write_closed() => return Err(Errno::PIPE.into()),
                Err(Errno::AGAIN) => ready.clear_ready(),
                written => data = &data[written?..],
            }
        }
        Ok(())
    }

    pub fn session_leader(&self) -> Option<rustix::process::Pid> {
        rustix::termios::tcgetsid(&*self.0).ok()
    }

    pub fn resize(&self, size: WindowSize) -> io::Result<()> {
        Ok(tcsetwinsize(
            &*self.0,
            Winsize { ws_row: size.rows, ws_col: size.cols, ws_xpixel: 0, ws_ypixel: 0 },
        )?)
    }
}

struct Output {
    channel: Channel,
    end: Rc<AsyncFd<OwnedFd>>,
    open: Cell<bool>,
}

impl Output {
    fn read(&self) -> Option<(Channel, Bytes)> {
        let mut data = Vec::with_capacity(MAX_PAYLOAD);
        match rustix::io::read(&*self.end, spare_capacity(&mut data)) {
            Ok(1..) => {
                data.shrink_to_fit();
                return Some((self.channel, data.into()));
            }
            Err(Errno::AGAIN) => {}
            // A terminal ends with EIO.
            Ok(0) | Err(_) => self.open.set(false),
        }
        None
    }
}

pub struct Outputs {
    streams: Vec<Output>,
    /// Taking turns keeps a busy stream from starving the other.
    turn: Cell<bool>,
    /// The last call returned a piece.
    flowing: Cell<bool>,
}

impl Outputs {
    /// The next piece of either stream, or `None` when both have ended. Cancel-safe.
    pub async fn next(&self) -> Option<(Channel, Bytes)> {
        // The runtime looks for other work only every few thousand reads of a pipe that never runs dry.
        if self.flowing.take() {
            tokio::task::yield_now().await;
        }
        let piece = poll_fn(|cx| {
            let first = usize::from(self.turn.replace(!self.turn.get()));
            for output in self.streams.iter().cycle().skip(first).take(self.streams.len()) {
                while output.open.get()
                    && let Poll::Ready(Ok(mut ready)) = output.end.poll_read_ready(cx)
                {
                    match output.read() {
                        Some(piece) => return Poll::Ready(Some(piece)),
                        None if ready.ready().is_read_closed() => output.open.set(false),
                        None => ready.clear_ready(),
                    }
                }
            }
            if self.streams.iter().any(|output| output.open.get()) {
                Poll::Pending
            } else {
                Poll::Ready(None)
            }
        });
        piece.await.inspect(|_| self.flowing.set(true))
    }

    /// What has been written so far, without waiting for more.
    pub fn pending(&self) -> Vec<(Channel, Bytes)> {
        self.streams
            .iter()
            .flat_map(|output| std::iter::from_fn(|| output.read()).take(MAX_PENDING_READS))
            .collect()
    }
}
