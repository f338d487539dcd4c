//! User processes. An exec, a background process and a terminal are started, read, timed and reaped by the
//! same code; they differ in where the output goes.

mod account;
mod attached;
mod cgroups;
mod child;
mod launch;
mod log;
mod logged;
mod reaper;
mod stdio;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};

pub use account::{Account, Names};
pub use attached::exec;
use bytes::Bytes;
pub use cgroups::Cgroups;
pub use logged::{feed, follow, resize, start, start_at_home};
use rustix::process::Signal;
use sandfork_protocol::{Channel, Exit, Failure, FailureKind, ProcessId, Reply, Spawn, Status, WindowSize};

use self::cgroups::Cgroup;
use self::launch::Launch;
use self::stdio::{Input, Outputs};

/// Between SIGTERM and SIGKILL after a timeout.
const GRACE: Duration = Duration::from_millis(1500);

pub struct Processes {
    cgroups: Rc<Cgroups>,
    reaper: Rc<reaper::Reaper>,
    trees: RefCell<BTreeMap<ProcessId, Weak<Cgroup>>>,
    logged: logged::Table,
    null: std::fs::File,
}

impl Processes {
    pub fn new() -> anyhow::Result<Self> {
        Ok(Self {
            cgroups: Rc::new(Cgroups::mount()?),
            reaper: reaper::Reaper::start()?,
            trees: RefCell::default(),
            logged: logged::Table::default(),
            null: std::fs::File::open("/dev/null")?,
        })
    }

    pub fn cgroups(&self) -> &Cgroups {
        &self.cgroups
    }

    pub fn logged(&self) -> &logged::Table {
        &self.logged
    }

    /// Reaches children that outlived the process too, as long as they hold its output.
    pub fn signal(&self, id: ProcessId, number: i32) -> Reply<()> {
        let signal = Signal::from_named_raw(number);
        let signal = signal.ok_or_else(|| FailureKind::Other.because(format!("{number} is not a signal")))?;
        match self.trees.borrow().get(&id).and_then(Weak::upgrade) {
            Some(tree) => tree.signal(signal),
            None => drop(self.logged.get(id)?),
        }
        Ok(())
    }

    fn spawn(
        &self,
        id: ProcessId,
        spawn: &Spawn,
        terminal: Option<WindowSize>,
    ) -> Reply<(Process, Option<Input>)> {
        let failed = |error| Failure::os("start a process", error);
        let account = account::resolve(spawn.user.as_deref(), spawn.command.is_empty())?;
        let (ends, input, outputs) =
            stdio::open(terminal, spawn.stdin, &account, &self.null).map_err(failed)?;
        let launch = Launch::new(spawn, account, ends, terminal.is_some())?;
        let tree = Rc::new(self.cgroups.take().map_err(failed)?);
        let began = Instant::now();
        let pid = launch.start(&tree).inspect_err(|_| tree.never_reuse()).map_err(failed)?;
        let exit = self.reaper.watch(pid);
        let mut trees = self.trees.borrow_mut();
        // Sweeping only at these sizes keeps a start cheap.
        if trees.len().is_multiple_of(64) {
            trees.retain(|_, tree| tree.strong_count() > 0);
        }
        trees.insert(id, Rc::downgrade(&tree));
        Ok((Process { pid, launch, tree, exit, outputs, timeout: spawn.timeout, began }, input))
    }
}

/// A started process. It must be `run`, since its child uses `launch` until it has been reaped.
struct Process {
    pid: i32,
    launch: Launch,
    tree: Rc<Cgroup>,
    exit: tokio::sync::oneshot::Receiver<Status>,
    outputs: Outputs,
    timeout: Option<Duration>,
    began: Instant,
}

impl Process {
    /// Passes output to `sink` until the process exits. Its children live on, and write into the remains.
    async fn run(self, sink: impl AsyncFn(Channel, Bytes)) -> (Reply<Exit>, Remains) {
        let Self { pid: _, launch, tree, exit, outputs, timeout, began } = self;
        let ended = wait(exit, tree.clone(), timeout);
        tokio::pin!(ended);
        let (status, timed_out) = loop {
            let output = tokio::select! { biased; ended = &mut ended => break ended, output = outputs.next() => output };
            let Some((channel, data)) = output else { break ended.await };
            // The timeout holds even while a slow reader blocks the sink.
            let delivered = sink(channel, data);
            tokio::pin!(delivered);
            tokio::select! {
                biased;
                () = &mut delivered => {}
                ended = &mut ended => {
                    delivered.await;
                    break ended;
                }
            }
        };
        let duration = began.elapsed();
        for (channel, data) in outputs.pending() {
            sink(channel, data).await;
        }
        let exit = match launch.outcome() {
            Ok(None) => Ok(status),
            Ok(Some((code, complaint))) => {
                sink(Channel::Error, complaint.into()).await;
                Ok(Status::Code(code))
            }
            Err(failure) => Err(failure),
        };
        if status == Status::Signal(libc::SIGKILL) {
            tree.never_reuse();
        }
        let oom_killed = status != Status::Code(0) && tree.saw_oom_kill();
        let exit = exit.map(|status| Exit { status, oom_killed, timed_out, duration });
        (exit, Remains { outputs, launch, _tree: tree })
    }
}

async fn wait(
    exit: tokio::sync::oneshot::Receiver<Status>,
    tree: Rc<Cgroup>,
    timeout: Option<Duration>,
) -> (Status, bool) {
    let exit = async { exit.await.expect("the reaper reports every child") };
    let Some(timeout) = timeout else { return (exit.await, false) };
    tokio::pin!(exit);
    if let Ok(status) = tokio::time::timeout(timeout, &mut exit).await {
        return (status, false);
    }
    tree.signal(Signal::TERM);
    let polite = tokio::time::timeout(GRACE, &mut exit).await;
    tree.signal(Signal::KILL);
    (if let Ok(status) = polite { status } else { exit.await }, true)
}

/// What is left to clean up after the exit has been reported.
struct Remains {
    outputs: Outputs,
    launch: Launch,
    _tree: Rc<Cgroup>,
}

impl Remains {
    /// Reads until the last child lets go of the output, so that none blocks or dies of SIGPIPE.
    async fn drain(self) {
        // The reply goes out first.
        tokio::task::yield_now().await;
        drop(self.launch);
        while self.outputs.next().await.is_some() {}
    }
}
