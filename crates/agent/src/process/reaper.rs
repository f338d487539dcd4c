//! Collects every child that exits, orphans included.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{FromRawFd, OwnedFd};
use std::rc::Rc;

use rustix::process::{WaitOptions, wait};
use sandfork_protocol::Status;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::oneshot;

#[derive(Default)]
pub struct Reaper(RefCell<BTreeMap<i32, oneshot::Sender<Status>>>);

impl Reaper {
    /// Must run before any other thread starts, so that all inherit the blocked signal.
    pub fn start() -> io::Result<Rc<Self>> {
        let mut set = MaybeUninit::uninit();
        // SAFETY: `sigemptyset` initialises the set before it is read, and the descriptor is new.
        let signals = unsafe {
            libc::sigemptyset(set.as_mut_ptr());
            libc::sigaddset(set.as_mut_ptr(), libc::SIGCHLD);
            libc::sigprocmask(libc::SIG_BLOCK, set.as_ptr(), std::ptr::null_mut());
            match libc::signalfd(-1, set.as_ptr(), libc::SFD_NONBLOCK | libc::SFD_CLOEXEC) {
                -1 => return Err(io::Error::last_os_error()),
                descriptor => OwnedFd::from_raw_fd(descriptor),
            }
        };
        let reaper = Rc::new(Self::default());
        tokio::task::spawn_local(reaper.clone().reap(crate::watch(signals, Interest::READABLE)?));
        Ok(reaper)
    }

    /// Call it before yielding after the start, so that the exit cannot be missed.
    pub fn watch(&self, pid: i32) -> oneshot::Receiver<Status> {
        let (sender, receiver) = oneshot::channel();
        self.0.borrow_mut().insert(pid, sender);
        receiver
    }

    async fn reap(self: Rc<Self>, signals: AsyncFd<OwnedFd>) -> io::Result<!> {
        loop {
            signals.readable().await?.clear_ready();
            let _ = rustix::io::read(&signals, &mut [0; size_of::<libc::signalfd_siginfo>()]);
            while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
                let status = status
                    .terminating_signal()
                    .map(Status::Signal)
                    .or(status.exit_status().map(Status::Code));
                if let Some(status) = status
                    && let Some(watcher) = self.0.borrow_mut().remove(&pid.as_raw_pid())
                {
                    let _ = watcher.send(status);
                }
            }
        }
    }
}
