//! Background processes and terminals. They live in the guest, so they carry on after any capture or start.

use std::io;
use std::ops::Range;
use std::time::SystemTime;

use bytes::Bytes;
use futures_util::{Stream, stream};
use sandfork_api::{Code, Exec, Process, Result};
use sandfork_protocol::{
    self as protocol, Call, CallError, Channel, Part, ProcessId, Receiver, Request, Role, Selector, Sender,
    Spawn, TerminalControl, WindowSize,
};
use uuid::Uuid;

use super::Guest;
use super::exec::{ProcessEvent, exit};
use crate::machine::CALL_PATIENCE;
use crate::validate;

/// What an empty pipe is sure to take at once.
const PIPE_BYTES: usize = 64 << 10;
const MAX_TAG_BYTES: usize = 256;

pub enum LogEvent {
    Process(ProcessEvent),
    /// The reader fell so far behind that this many bytes are no longer held.
    Skipped(u64),
}

/// A process's output, replayed and then live. Offsets count both streams together from the first byte.
pub struct Log {
    /// What was held when the reader came: it starts later than asked if the rest is gone.
    pub replay: Range<u64>,
    /// Of the next byte.
    pub offset: u64,
    guest: Guest,
    receiver: Receiver,
}

impl Log {
    /// Cancel-safe. The exit is the last event.
    pub async fn next(&mut self) -> Result<LogEvent> {
        let agent = &self.guest.agent;
        let part = match agent.wait(self.receiver.next(), None).await? {
            Err(CallError::Closed) => Err(Code::Conflict.because("the terminal was detached or taken over"))?,
            part => part.map_err(|error| agent.lost(error))?,
        };
        Ok(match part {
            Part::Data(channel, data) => {
                self.offset = self.offset.saturating_add(data.len() as u64);
                LogEvent::Process(ProcessEvent::output(channel, data))
            }
            Part::Message(protocol::LogEvent::SkippedTo(offset)) => {
                LogEvent::Skipped(offset.saturating_sub(std::mem::replace(&mut self.offset, offset)))
            }
            Part::Message(protocol::LogEvent::Exit(ended)) => {
                LogEvent::Process(ProcessEvent::Exit(exit(ended)))
            }
            Part::End => Err(agent.lost(CallError::Malformed))?,
        })
    }
}

/// Types into a terminal. Dropping it and its [`Log`] without a detach hangs the terminal up.
pub struct Keyboard {
    guest: Guest,
    sender: Sender,
}

impl Keyboard {
    pub async fn write(&mut self, keys: Bytes) -> Result<()> {
        self.guest.agent.step(self.sender.send_data(Channel::Main, keys), None).await
    }

    pub async fn resize(&mut self, size: WindowSize) -> Result<()> {
        self.guest.agent.step(self.sender.send_message(&TerminalControl::Resize(size)), None).await
    }

    /// Leaves the terminal running. Its log then ends with a conflict.
    pub async fn detach(&mut self) -> Result<()> {
        self.guest.agent.step(self.sender.send_message(&TerminalControl::Detach), None).await
    }
}

fn no_process(id: &str) -> sandfork_api::Error {
    Code::ProcessNotFound.because(format!("process not found: {id}"))
}

/// Runs a call about the process `id`, and names it if the guest has none such.
async fn about<T>(id: &str, call: impl AsyncFnOnce(ProcessId) -> Result<T>) -> Result<T> {
    let process = Uuid::try_parse(id).map_err(|_| no_process(id))?.as_u128();
    call(process)
        .await
        .map_err(|error| if error.code == Code::ProcessNotFound { no_process(id) } else { error })
}

/// A caller that leaves between two calls would leave them half done, as with a process that waits for its input.
pub async fn to_the_end<T: Send + 'static>(
    calls: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    tokio::spawn(calls).await.map_err(|error| Code::Internal.because(error.to_string()))?
}

impl Guest {
    async fn start_logged(&self, spawn: Spawn, terminal: Option<WindowSize>) -> Result<String> {
        let id = Uuid::new_v4();
        let request = Request::Start { process: id.as_u128(), spawn, terminal };
        self.agent.ask(&request, CALL_PATIENCE).await.map(|()| id.to_string())
    }

    /// Starts a background process, with no timeout unless one is given. Its input is what `exec` carries,
    /// and ends there unless `keep_stdin_open` asks for [`Guest::feed`].
    pub async fn start(&self, mut exec: Exec) -> Result<String> {
        if exec.command.is_empty() || exec.encoding.is_some() {
            return validate::invalid("a stream needs a command, and takes no encoding".into());
        }
        let keep_open = exec.keep_stdin_open.take().unwrap_or_default();
        let (spawn, stdin) = self.spawn_of(exec)?;
        let guest = self.clone();
        let start = async move {
            let id = guest.start_logged(Spawn { stdin: spawn.stdin || keep_open, ..spawn }, None).await?;
            if let Some(stdin) = stdin {
                let (fits, id) = (stdin.len() <= PIPE_BYTES, id.clone());
                let fed =
                    tokio::spawn(async move { guest.feed(&id, stream::iter([Ok(stdin)]), !keep_open).await });
                // A process need not read its input, so only what cannot block is waited for.
                if fits {
                    let _ = fed.await;
                }
            }
            Ok(id)
        };
        to_the_end(start).await
    }

    /// Starts `exec` on a new terminal, and drives it as [`Guest::drive`] does. An empty command is the user's
    /// login shell.
    pub async fn open_terminal(
        &self,
        exec: Exec,
        size: WindowSize,
        can_return: bool,
    ) -> Result<(String, Keyboard, Log)> {
        let (spawn, guest) = (self.spawn_of(exec)?.0, self.clone());
        to_the_end(async move {
            let id = guest.start_logged(spawn, Some(size)).await?;
            let (keyboard, log) = guest.drive(&id, 0, can_return).await?;
            Ok((id, keyboard, log))
        })
        .await
    }

    /// Starts a background process or a terminal, finding its user and directory as [`Guest::home`] does.
    /// Returns its pid, and a log that misses nothing. Dropping that leaves the process running.
    pub async fn start_at_home(
        &self,
        mut exec: Exec,
        terminal: Option<WindowSize>,
        tag: Option<String>,
    ) -> Result<(u32, Log)> {
        validate::within("the length of a tag", tag.as_ref().map_or(0, String::len), 0..=MAX_TAG_BYTES)?;
        let stdin = exec.keep_stdin_open.take().unwrap_or_default();
        let spawn = Spawn { stdin, ..self.spawn_of(exec)?.0 };
        let request = Request::StartAtHome { process: Uuid::new_v4().as_u128(), spawn, terminal, tag };
        let (pid, Call { mut receiver, .. }) = self.agent.open(&request, CALL_PATIENCE).await?;
        let replay = self.agent.reply(&mut receiver, Some(CALL_PATIENCE)).await?;
        Ok((pid, self.log(replay, receiver)?))
    }

    /// The id and the pid of a background process or terminal that runs.
    pub async fn find(&self, selector: Selector) -> Result<(String, u32)> {
        let found = self.ask(Request::Find(selector.clone())).await;
        let (process, pid) = found.map_err(|error| match (error.code, selector) {
            (Code::ProcessNotFound, Selector::Pid(pid)) => no_process(&format!("pid {pid}")),
            (Code::ProcessNotFound, Selector::Tag(tag)) => no_process(&format!("tag {tag:.256}")),
            _ => error,
        })?;
        Ok((Uuid::from_u128(process).to_string(), pid))
    }

    pub async fn resize(&self, id: &str, size: WindowSize) -> Result<()> {
        about(id, async |process| self.ask(Request::Resize { process, size }).await).await
    }

    /// Background processes and terminals that run, each with only the variables that it was given itself.
    pub async fn running(&self) -> Result<Vec<protocol::ProcessInfo>> {
        let mut listed: Vec<protocol::ProcessInfo> = self.ask(Request::Processes).await?;
        let inherited = self.spawn_of(Exec::default())?.0.env;
        listed.retain(|info| info.exit.is_none());
        listed.iter_mut().for_each(|info| info.env.retain(|variable| !inherited.contains(variable)));
        Ok(listed)
    }

    /// Background processes, or else terminals. Oldest first.
    pub async fn processes(&self, terminals: bool) -> Result<Vec<Process>> {
        let listed: Vec<protocol::ProcessInfo> = self.agent.ask(&Request::Processes, CALL_PATIENCE).await?;
        let processes = listed.into_iter().filter(|info| info.terminal == terminals).map(|info| {
            let ended = info.exit.map(exit);
            Process {
                id: Uuid::from_u128(info.id).to_string(),
                command: info.command,
                args: info.args,
                started_at_unix: info
                    .started
                    .duration_since(SystemTime::UNIX_EPOCH)
                    .unwrap_or_default()
                    .as_secs(),
                exit_code: ended.as_ref().map(|exit| exit.exit_code),
                signal: ended.as_ref().and_then(|exit| exit.signal),
                oom_killed: ended.as_ref().is_some_and(|exit| exit.oom_killed),
                timed_out: ended.is_some_and(|exit| exit.timed_out),
            }
        });
        Ok(processes.collect())
    }

    /// Reaches all that the process started.
    pub async fn signal(&self, id: &str, signal: i32) -> Result<()> {
        about(id, async |process| self.signal_process(process, signal).await).await
    }

    /// Returns once the process's pipe has taken all of `body`.
    pub async fn feed(
        &self,
        id: &str,
        body: impl Stream<Item = io::Result<Bytes>>,
        close: bool,
    ) -> Result<()> {
        about(id, async |process| self.send(Request::Feed { process, close }, body).await).await
    }

    async fn follow_as(&self, id: &str, from: u64, role: Role) -> Result<(Sender, Log)> {
        let opened = about(id, async |process| {
            self.agent.open(&Request::Follow { process, from, role }, CALL_PATIENCE).await
        });
        let (replay, Call { sender, receiver }) = opened.await?;
        Ok((sender, self.log(replay, receiver)?))
    }

    fn log(&self, replay: Range<u64>, receiver: Receiver) -> Result<Log> {
        (replay.start <= replay.end).ok_or_else(|| self.agent.lost(CallError::Malformed))?;
        Ok(Log { offset: replay.start, replay, guest: self.clone(), receiver })
    }

    /// Reads a log from offset `from`. A slow reader never slows the process or another reader.
    pub async fn follow(&self, id: &str, from: u64) -> Result<Log> {
        Ok(self.follow_as(id, from, Role::Reader).await?.1)
    }

    /// Takes a terminal over. With `can_return` it outlives a stop, suspension, fork or daemon restart.
    pub async fn drive(&self, id: &str, from: u64, can_return: bool) -> Result<(Keyboard, Log)> {
        let (sender, log) = self.follow_as(id, from, Role::Driver { can_return }).await?;
        Ok((Keyboard { guest: self.clone(), sender }, log))
    }
}
