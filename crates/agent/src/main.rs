//! PID 1 of every guest. It boots the machine, then answers the host's calls on one thread; only work that
//! can block on a disk goes to others.

mod affinity;
mod boot;
mod calls;
mod drives;
mod files;
mod gauges;
mod link;
mod local_socket;
mod network;
mod ports;
mod process;
mod renew;
mod serial;
mod trust;
mod warm_up;

use std::os::fd::OwnedFd;
use std::rc::Rc;

use anyhow::Result;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// What outlives every session.
struct Agent {
    processes: process::Processes,
    listeners: ports::Listeners,
    watchers: files::Watchers,
    calls: calls::Count,
    warm_up: warm_up::WarmUp,
}

fn main() {
    if std::process::id() != 1 {
        return;
    }
    // The kernel panics when PID 1 exits, which ends the machine and shows the host this line.
    let Err(error) = run();
    eprintln!("sandfork-agent: {error:#}");
}

fn run() -> Result<!> {
    boot::boot()?;
    affinity::stay_home();
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_all().build_local(tokio::runtime::LocalOptions::default())?.block_on(async {
        let agent = Agent {
            processes: process::Processes::new()?,
            listeners: Default::default(),
            watchers: Default::default(),
            calls: Default::default(),
            warm_up: warm_up::WarmUp::new(),
        };
        link::serve(Rc::new(agent)).await
    })
}

fn watch(descriptor: OwnedFd, interest: Interest) -> std::io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an owned descriptor stays open and the same for as long as it is held.
    Ok(unsafe { AsyncFd::register_with_interest(descriptor, interest) }?)
}
