//! Hands each call to the code that answers it.

use std::cell::Cell;
use std::mem::DropGuard;
use std::rc::Rc;

use sandfork_protocol::{Call, CallError, Failure, FailureKind, Reply, Request};

use crate::{Agent, drives, files, gauges, local_socket, ports, process, renew, trust};

/// Gives the memory of a crowd of calls back to the guest when the crowd has gone.
#[derive(Default)]
pub struct Count {
    now: Cell<usize>,
    peak: Cell<usize>,
}

impl Count {
    pub fn begin(&self) -> impl Sized {
        self.now.update(|now| now + 1);
        self.peak.update(|peak| peak.max(self.now.get()));
        DropGuard::new(self, |count| {
            count.now.update(|now| now - 1);
            if count.peak.get() >= 2 * count.now.get() + 32 {
                count.peak.set(count.now.get());
                // SAFETY: it takes only a number.
                unsafe { libc::malloc_trim(0) };
            }
        })
    }
}

/// An error means that the host has left, so there is nobody to tell.
pub async fn answer(agent: Rc<Agent>, mut call: Call) -> Result<(), CallError> {
    let request = match call.receiver.message().await {
        Err(CallError::Malformed) => {
            let message =
                "this sandbox comes from a snapshot of an older release, whose agent cannot do that";
            return call.sender.send_message(&Reply::<()>::Err(FailureKind::Conflict.because(message))).await;
        }
        request => request?,
    };
    let processes = &agent.processes;
    let done = match request {
        Request::Ping => Ok(()),
        Request::Freeze { sync_disks } => renew::freeze(processes.cgroups(), sync_disks).await,
        Request::Renew(renewal) => {
            if renewal.warm_up {
                agent.warm_up.start();
            }
            renew::renew(processes.cgroups(), &renewal)
        }
        Request::Trust { certificates, roots } => {
            let add = move |_: &mut _| {
                trust::add(&certificates, roots).map_err(|error| Failure::os("add authorities", error))
            };
            return files::answer(call, add).await;
        }
        Request::SetUpDrives(drives) => return files::answer(call, move |_| drives::set_up(&drives)).await,
        Request::Signal { process, signal } => processes.signal(process, signal),
        Request::Exec { process, spawn, output_limit, kill_on_close } => {
            return process::exec(processes, call, process, spawn, output_limit, kill_on_close).await;
        }
        Request::Start { process, spawn, terminal } => {
            process::start(&agent, process, spawn, terminal, None).map(drop)
        }
        Request::StartAtHome { process, spawn, terminal, tag } => {
            return process::start_at_home(&agent, call, process, spawn, terminal, tag).await;
        }
        Request::Find(selector) => {
            return call.sender.send_message(&processes.logged().find(&selector)).await;
        }
        Request::Resize { process, size } => process::resize(processes, process, size).await,
        Request::Processes => return call.sender.send_message(&Reply::Ok(processes.logged().list())).await,
        Request::Follow { process, from, role } => {
            return process::follow(processes, call, process, from, role).await;
        }
        Request::Feed { process, close } => {
            process::feed(processes, &mut call.receiver, process, close).await
        }
        Request::Connect { port } => return ports::relay(call, ports::connect(port)).await,
        Request::Accept { port } => return ports::relay(call, agent.listeners.accept(port)).await,
        Request::Listen { port } => return agent.listeners.listen(call, port).await,
        Request::ConnectLocal { path } => return local_socket::relay(call, &path).await,
        Request::Measure => return files::answer(call, |_| gauges::read()).await,
        Request::AtHome { user, call: request } => {
            return files::answer_at_home(&agent.watchers, call, user, request).await;
        }
        Request::PollWatcher(id) => return agent.watchers.poll(call, id).await,
        Request::RemoveWatcher(id) => agent.watchers.remove(id),
        Request::Change(change) => return files::answer(call, move |_| files::change(change)).await,
        Request::ReadLink { path } => return files::answer(call, move |_| files::read_link(&path)).await,
        Request::Stat { path } => return files::answer(call, move |_| files::stat(&path)).await,
        Request::List { path } => return files::answer(call, move |host| files::list(host, &path)).await,
        Request::Read { path, range } => {
            return files::answer(call, move |host| files::read(host, &path, range)).await;
        }
        Request::Write { path, atomic } => {
            return files::answer(call, move |host| files::write(host, &path, atomic)).await;
        }
        Request::Pack { path } => return files::answer(call, move |host| files::pack(host, &path)).await,
        Request::Unpack { path } => return files::answer(call, move |host| files::unpack(host, &path)).await,
    };
    call.sender.send_message(&done).await
}
