//! Background processes and terminals. They belong to no call, so they carry on in every fork.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use rustix::process::Signal;
use sandfork_protocol::{
    Call, CallError, Channel, Exit, Failure, FailureKind, LogEvent, Part, ProcessId, ProcessInfo, Receiver,
    Reply, Role, Selector, Sender, Spawn, Status, TerminalControl, WindowSize,
};
use tokio::sync::{Mutex, watch};

use super::log::Log;
use super::stdio::Input;
use super::{Account, Processes};
use crate::Agent;

const MAX_RUNNING: usize = 256;
const MAX_TERMINALS: usize = 64;
/// Past either, the oldest finished processes are forgotten.
const MAX_FINISHED: usize = 1024;
const MAX_FINISHED_BYTES: u64 = 32 << 20;
/// How far a terminal may run ahead of its driver. Small, so that Ctrl-C shows soon.
const MAX_LEAD: u64 = 64 << 10;
/// A listing is one message, so each command line in it is cut to about this size.
const MAX_LISTED_BYTES: usize = 4096;

pub struct Logged {
    state: watch::Sender<State>,
    /// Locked for a whole feed, so that two never interleave.
    input: Mutex<Option<Input>>,
}

struct State {
    info: ProcessInfo,
    log: Log,
    /// The offset that a terminal's driver has reached.
    driver: Option<u64>,
    /// The same for the call that started the process, while it reads.
    starter: Option<u64>,
    /// Counts drivers, so that one can tell when another has taken over.
    drivers: u64,
}

/// Oldest first.
#[derive(Default)]
pub struct Table(RefCell<Vec<Rc<Logged>>>);

impl Table {
    pub fn list(&self) -> Vec<ProcessInfo> {
        self.0.borrow().iter().map(|logged| logged.state.borrow().info.clone()).collect()
    }

    pub fn get(&self, id: ProcessId) -> Reply<Rc<Logged>> {
        let found = self.0.borrow().iter().find(|logged| logged.state.borrow().info.id == id).cloned();
        found.ok_or_else(|| FailureKind::NoSuchProcess.because("no such process"))
    }

    pub fn find(&self, selector: &Selector) -> Reply<(ProcessId, u32)> {
        let found = self.0.borrow().iter().rev().find_map(|logged| {
            let info = &logged.state.borrow().info;
            let selected = match selector {
                Selector::Pid(pid) => info.pid == *pid,
                Selector::Tag(tag) => info.tag.as_ref() == Some(tag),
            };
            (selected && info.exit.is_none()).then_some((info.id, info.pid))
        });
        found.ok_or_else(|| FailureKind::NoSuchProcess.because("no such process"))
    }

    fn admit(&self, terminal: bool) -> Reply<()> {
        let (limit, kind) =
            if terminal { (MAX_TERMINALS, "terminals") } else { (MAX_RUNNING, "background processes") };
        let alike = |info: &ProcessInfo| info.exit.is_none() && info.terminal == terminal;
        let running = self.0.borrow().iter().filter(|logged| alike(&logged.state.borrow().info)).count();
        (running < limit)
            .ok_or_else(|| FailureKind::Conflict.because(format!("{limit} {kind} are running already")))
    }

    fn forget_oldest(&self) {
        let (mut count, mut bytes) = (0, 0);
        let mut table = self.0.borrow_mut();
        table.reverse();
        table.retain(|logged| {
            let state = logged.state.borrow();
            if state.info.exit.is_none() {
                return true;
            }
            count += 1;
            bytes += state.log.held().end - state.log.held().start;
            count <= MAX_FINISHED && bytes <= MAX_FINISHED_BYTES
        });
        table.reverse();
    }
}

/// `spawn` as a listing shows it.
fn listed(id: ProcessId, pid: u32, spawn: Spawn, terminal: bool, tag: Option<String>) -> ProcessInfo {
    let mut room = MAX_LISTED_BYTES;
    let mut shorten = |mut word: String| {
        word.truncate(word.floor_char_boundary(room.checked_sub(1)?));
        room -= word.len() + 1;
        Some(word)
    };
    let (tag, command) = (tag.and_then(&mut shorten), shorten(spawn.command).unwrap_or_default());
    let args = spawn.args.into_iter().map_while(&mut shorten).collect();
    let cwd = spawn.cwd.and_then(&mut shorten);
    // A command's own variables come last.
    let env =
        spawn.env.into_iter().rev().map_while(|(name, value)| shorten(name).zip(shorten(value))).collect();
    ProcessInfo { id, pid, tag, command, args, env, cwd, terminal, started: SystemTime::now(), exit: None }
}

pub fn start(
    agent: &Rc<Agent>,
    id: ProcessId,
    spawn: Spawn,
    terminal: Option<WindowSize>,
    tag: Option<String>,
) -> Reply<Rc<Logged>> {
    let table = &agent.processes.logged;
    table.admit(terminal.is_some())?;
    let (process, input) = agent.processes.spawn(id, &spawn, terminal)?;
    let info = listed(id, process.pid.cast_unsigned(), spawn, terminal.is_some(), tag);
    let state =
        watch::Sender::new(State { info, log: Log::default(), driver: None, starter: None, drivers: 0 });
    let logged = Rc::new(Logged { state, input: Mutex::new(input) });
    table.0.borrow_mut().push(logged.clone());
    let (agent, started) = (agent.clone(), logged.clone());
    tokio::task::spawn_local(async move {
        let append = async |channel, data: Bytes| {
            let keeps_up = |state: &State| {
                let mut readers = state.driver.iter().chain(&state.starter);
                readers.all(|at| state.log.held().end <= at.saturating_add(MAX_LEAD))
            };
            let _ = logged.state.subscribe().wait_for(keeps_up).await;
            logged.state.send_modify(|state| state.log.append(channel, &data));
            // Readers get their turn before a busy process can overrun the log.
            tokio::task::yield_now().await;
        };
        let (exit, remains) = process.run(&append).await;
        let exit = match exit {
            Ok(exit) => exit,
            Err(failure) => {
                append(Channel::Error, (failure.message + "\n").into()).await;
                Exit {
                    status: Status::Code(126),
                    oom_killed: false,
                    timed_out: false,
                    duration: Duration::ZERO,
                }
            }
        };
        logged.state.send_modify(|state| state.info.exit = Some(exit));
        agent.processes.logged.forget_oldest();
        let close_input = async { drop(logged.input.lock().await.take()) };
        if terminal.is_some() {
            // Closing the terminal hangs up on whatever still uses it.
            drop(remains);
            close_input.await;
        } else {
            tokio::join!(remains.drain(), close_input);
        }
    });
    Ok(started)
}

pub async fn start_at_home(
    agent: &Rc<Agent>,
    Call { sender, .. }: Call,
    id: ProcessId,
    spawn: Spawn,
    terminal: Option<WindowSize>,
    tag: Option<String>,
) -> Result<(), CallError> {
    let logged = match at_home(spawn).and_then(|spawn| start(agent, id, spawn, terminal, tag)) {
        Ok(logged) => logged,
        Err(failure) => return sender.send_message(&Reply::<()>::Err(failure)).await,
    };
    logged.state.send_modify(|state| state.starter = Some(0));
    let pid = logged.state.borrow().info.pid;
    let sending = async {
        sender.queue_message(&Reply::Ok(pid)).await?;
        send_log(&logged, &sender, 0, Some(|state| &mut state.starter)).await
    };
    let sent = tokio::select! { sent = sending => sent, gone = sender.gone() => Err(gone) };
    logged.state.send_modify(|state| state.starter = None);
    sent
}

fn at_home(spawn: Spawn) -> Reply<Spawn> {
    let account = Account::at_home(spawn.user.as_deref())?;
    let cwd = account.locate(spawn.cwd.as_deref().unwrap_or_default());
    let cwd = match (cwd.is_dir(), &spawn.cwd) {
        (true, _) => Some(cwd.to_string_lossy().into()),
        (false, None) => None,
        (false, Some(_)) => {
            Err(FailureKind::Other.because(format!("cwd {} is no directory", cwd.display())))?
        }
    };
    Ok(Spawn { cwd, user: spawn.user.or(Some(account.name)), ..spawn })
}

pub async fn resize(processes: &Processes, id: ProcessId, size: WindowSize) -> Reply<()> {
    let logged = processes.logged.get(id)?;
    let resized = logged.input.lock().await.as_ref().is_some_and(|input| input.resize(size).is_ok());
    resized.ok_or_else(|| FailureKind::Conflict.because("that process has no terminal"))
}

pub async fn feed(processes: &Processes, receiver: &mut Receiver, id: ProcessId, close: bool) -> Reply<()> {
    let logged = processes.logged.get(id)?;
    let mut input = logged.input.lock().await;
    let closed = || FailureKind::Conflict.because("the process's standard input is closed");
    while let Some(data) =
        receiver.data().await.map_err(|error| Failure::os("feed", std::io::Error::other(error)))?
    {
        input.as_ref().ok_or_else(closed)?.write(&data).await.map_err(|_| closed())?;
    }
    if close && !logged.state.borrow().info.terminal {
        *input = None;
    }
    Ok(())
}

pub async fn follow(
    processes: &Processes,
    call: Call,
    id: ProcessId,
    from: u64,
    role: Role,
) -> Result<(), CallError> {
    let Call { sender, receiver } = call;
    let found = processes.logged.get(id).and_then(|logged| {
        let drivable = role == Role::Reader || logged.state.borrow().info.terminal;
        drivable
            .then_some(logged)
            .ok_or_else(|| FailureKind::Conflict.because("that process has no terminal"))
    });
    let logged = match found {
        Ok(logged) => logged,
        Err(failure) => return sender.send_message(&Reply::<()>::Err(failure)).await,
    };
    let Role::Driver { can_return } = role else {
        return tokio::select! { sent = send_log(&logged, &sender, from, None) => sent, gone = sender.gone() => Err(gone) };
    };

    logged.state.send_modify(|state| state.drivers += 1);
    let mine = logged.state.borrow().drivers;
    let mut changes = logged.state.subscribe();
    let typed = tokio::select! {
        biased;
        _ = changes.wait_for(|state| state.drivers != mine) => return Ok(()),
        typed = type_into(&logged, receiver) => typed,
        sent = send_log(&logged, &sender, from, Some(|state| &mut state.driver)) => sent,
        gone = sender.gone() => Err(gone),
    };
    logged.state.send_modify(|state| state.driver = None);
    if typed.is_err_and(|error| error != CallError::SessionEnded || !can_return) {
        hang_up(processes, &logged, id).await;
    }
    typed
}

/// SIGHUP, as from a closed terminal; a shell that ignores it must not keep one of the terminals for ever.
async fn hang_up(processes: &Processes, logged: &Logged, id: ProcessId) {
    // Only the shell gets it, so that what has left its session lives on.
    let shell = logged.input.try_lock().ok().and_then(|input| input.as_ref()?.session_leader());
    match shell {
        Some(shell) => drop(rustix::process::kill_process(shell, Signal::HUP)),
        None if logged.state.borrow().info.exit.is_some() => return,
        None => drop(processes.signal(id, Signal::HUP.as_raw())),
    }
    let mut changes = logged.state.subscribe();
    if tokio::time::timeout(Duration::from_secs(5), changes.wait_for(|state| state.info.exit.is_some()))
        .await
        .is_err()
    {
        let _ = processes.signal(id, Signal::KILL.as_raw());
    }
}

/// Ends well only on a detach.
async fn type_into(logged: &Logged, mut receiver: Receiver) -> Result<(), CallError> {
    let terminal = logged.input.lock().await.clone();
    loop {
        match (receiver.next().await?, &terminal) {
            (Part::Message(TerminalControl::Detach), _) => return Ok(()),
            (Part::Message(TerminalControl::Resize(size)), Some(terminal)) => drop(terminal.resize(size)),
            (Part::Data(_, keys), Some(terminal)) => drop(terminal.write(&keys).await),
            (Part::End, _) | (_, None) => {}
        }
    }
}

/// Where a reader that must miss nothing notes how far it has come.
type Bookmark = fn(&mut State) -> &mut Option<u64>;

async fn send_log(
    logged: &Logged,
    sender: &Sender,
    from: u64,
    bookmark: Option<Bookmark>,
) -> Result<(), CallError> {
    let mut changes = logged.state.subscribe();
    let held = changes.borrow().log.held();
    let mut offset = from.clamp(held.start, held.end);
    sender.send_message(&Reply::Ok(offset..held.end)).await?;
    loop {
        if let Some(bookmark) = bookmark {
            logged.state.send_modify(|state| *bookmark(state) = Some(offset));
        }
        let (start, piece, exit) = {
            let news = |state: &State| state.log.held().end > offset || state.info.exit.is_some();
            let state = changes.wait_for(news).await.expect("the sender lives in `logged`");
            (state.log.held().start, state.log.read(offset), state.info.exit)
        };
        if offset < start {
            offset = start;
            sender.send_message(&LogEvent::SkippedTo(offset)).await?;
        } else if let Some((channel, data)) = piece {
            offset += data.len() as u64;
            sender.send_data(channel, data.into()).await?;
        } else if let Some(exit) = exit {
            return sender.send_message(&LogEvent::Exit(exit)).await;
        }
    }
}
