//! The signals that ask this program to stop.

use std::io;
use std::mem::MaybeUninit;

use tokio::signal::unix::{Signal, SignalKind, signal};

/// While one exists, these signals no longer end the process.
pub struct Interrupts {
    interrupt: Signal,
    terminate: Signal,
    /// `None` under nohup.
    hangup: Option<Signal>,
}

impl Interrupts {
    pub fn catch() -> io::Result<Self> {
        Ok(Self {
            interrupt: signal(SignalKind::interrupt())?,
            terminate: signal(SignalKind::terminate())?,
            hangup: (!is_ignored(libc::SIGHUP)).then(|| signal(SignalKind::hangup())).transpose()?,
        })
    }

    pub async fn next(&mut self) -> i32 {
        let hangup = async { self.hangup.as_mut()?.recv().await };
        tokio::select! {
            _ = self.interrupt.recv() => libc::SIGINT,
            _ = self.terminate.recv() => libc::SIGTERM,
            Some(()) = hangup => libc::SIGHUP,
        }
    }

    /// Drops `work` if a signal comes first.
    pub async fn abandon<T>(&mut self, work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
        tokio::select! {
            biased;
            signal = self.next() => Err(Interrupted(signal).into()),
            outcome = work => outcome,
        }
    }
}

/// Ends the program quietly, with the status that a shell gives to death by this signal.
#[derive(Debug, thiserror::Error)]
#[error("interrupted by signal {0}")]
pub struct Interrupted(pub i32);

pub fn status_after(signal: i32) -> u8 {
    u8::try_from(signal).map_or(u8::MAX, |signal| signal.saturating_add(128))
}

fn is_ignored(signal: i32) -> bool {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: without a new action, sigaction only fills `action`, for which all zeroes are valid too.
    unsafe {
        libc::sigaction(signal, std::ptr::null(), action.as_mut_ptr());
        action.assume_init().sa_sigaction == libc::SIG_IGN
    }
}
