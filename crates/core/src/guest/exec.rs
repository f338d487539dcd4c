//! Commands that belong to one call.

use std::sync::Arc;
use std::time::{Duration, Instant};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use sandfork_api::{Code, Encoding, Exec, ExecOutput, Exit, Result};
use sandfork_protocol::{
    self as protocol, Call, Channel, Part, ProcessId, Receiver, Reply, Request, Sender, Spawn, Status,
};

use super::Guest;
use crate::machine::{Agent, CALL_PATIENCE, refusal};
use crate::validate;

pub const DEFAULT_EXEC_TIMEOUT_SECS: u64 = 600;
pub const MAX_TIMEOUT_SECS: u64 = 24 * 60 * 60;
/// For each of the two streams of a reply.
const MAX_OUTPUT: usize = 32 << 20;
/// The guest enforces a timeout itself. This much later the host stops waiting for it to.
pub(super) const TIMEOUT_SLACK: Duration = Duration::from_secs(30);

pub enum ProcessEvent {
    Stdout(Bytes),
    Stderr(Bytes),
    Exit(Exit),
}

impl ProcessEvent {
    pub(super) fn output(channel: Channel, data: Bytes) -> Self {
        match channel {
            Channel::Main => Self::Stdout(data),
            Channel::Error => Self::Stderr(data),
        }
    }
}

pub(super) fn exit(exit: protocol::Exit) -> Exit {
    let (exit_code, signal) = match exit.status {
        Status::Code(code) => (code, None),
        Status::Signal(signal) => (-1, Some(signal)),
    };
    let duration_ms = exit.duration.as_millis().try_into().unwrap_or(u64::MAX);
    Exit { exit_code, signal, oom_killed: exit.oom_killed, timed_out: exit.timed_out, duration_ms }
}

pub struct ProcessInput {
    guest: Guest,
    process: ProcessId,
    sender: Sender,
}

impl ProcessInput {
    pub async fn write(&mut self, data: Bytes) -> Result<()> {
        self.guest.agent.step(self.sender.send_data(Channel::Main, data), None).await
    }

    pub async fn close(&mut self) -> Result<()> {
        self.guest.agent.step(self.sender.send_end(), None).await
    }

    pub async fn signal(&mut self, signal: i32) -> Result<()> {
        self.guest.signal_process(self.process, signal).await
    }
}

pub struct ProcessOutput {
    guest: Guest,
    receiver: Receiver,
}

impl ProcessOutput {
    /// Cancel-safe. The exit is the last event.
    pub async fn next(&mut self) -> Result<ProcessEvent> {
        let agent = &self.guest.agent;
        match agent.step(self.receiver.next::<Reply<protocol::Exit>>(), None).await? {
            Part::Data(channel, data) => Ok(ProcessEvent::output(channel, data)),
            Part::Message(ended) => Ok(ProcessEvent::Exit(exit(ended.map_err(refusal)?))),
            Part::End => Err(agent.lost(protocol::CallError::Malformed)),
        }
    }
}

impl Guest {
    /// The checked command, and the input that came with it.
    pub(super) fn spawn_of(&self, exec: Exec) -> Result<(Spawn, Option<Bytes>)> {
        let (args, own_env) = (exec.args.unwrap_or_default(), exec.env.unwrap_or_default());
        validate::env(&own_env)?;
        if exec.keep_stdin_open.is_some() {
            return validate::invalid("keep_stdin_open is only for exec-stream".into());
        }
        if args.iter().chain([&exec.command]).chain(&exec.cwd).any(|text| text.contains('\0')) {
            return validate::invalid("command, args and cwd must not hold a NUL".into());
        }
        let limit = |seconds| {
            validate::within("timeout_secs (the limit exec_timeout_secs)", seconds, 1..=MAX_TIMEOUT_SECS)
        };
        let timeout = exec.timeout_secs.map(limit).transpose()?.map(Duration::from_secs);
        let stdin = match (exec.stdin, exec.stdin_base64) {
            (Some(_), Some(_)) => return validate::invalid("give stdin or stdin_base64, not both".into()),
            (None, Some(encoded)) => Some(
                BASE64_STANDARD
                    .decode(encoded)
                    .map_err(|error| Code::InvalidRequest.because(format!("stdin_base64: {error}")))?,
            ),
            (text, None) => text.map(String::into_bytes),
        };
        let settings = &self.record.settings;
        let env = self.host.trust_variables(settings).chain(settings.env.clone()).chain(own_env).collect();
        let spawn = Spawn {
            command: exec.command,
            args,
            env,
            cwd: exec.cwd.or_else(|| settings.workdir.clone()),
            user: exec.user.or_else(|| settings.user.clone()),
            timeout,
            stdin: stdin.is_some(),
        };
        Ok((spawn, stdin.map(Bytes::from)))
    }

    pub(super) async fn signal_process(&self, process: ProcessId, signal: i32) -> Result<()> {
        let signal = validate::within("signal", signal, 1..=31)?;
        self.agent.ask(&Request::Signal { process, signal }, CALL_PATIENCE).await
    }

    async fn begin_exec(&self, spawn: Spawn, attached: bool) -> Result<(ProcessInput, ProcessOutput)> {
        if spawn.command.is_empty() {
            return validate::invalid("command must not be empty".into());
        }
        // One byte more than is kept shows that there was more.
        let (process, output_limit) =
            (uuid::Uuid::new_v4().as_u128(), (!attached).then_some(MAX_OUTPUT as u64 + 1));
        let Call { sender, receiver } = self
            .agent
            .begin(&Request::Exec { process, spawn, output_limit, kill_on_close: attached })
            .await?;
        sender.flush();
        Ok((
            ProcessInput { guest: self.clone(), process, sender },
            ProcessOutput { guest: self.clone(), receiver },
        ))
    }

    /// Streams both ways and loses nothing. Dropping both halves kills the process with all that it started.
    pub async fn attach(&self, exec: Exec) -> Result<(ProcessInput, ProcessOutput)> {
        let encoded = exec.encoding.is_some();
        match self.spawn_of(exec)? {
            (spawn, None) if !encoded => self.begin_exec(Spawn { stdin: true, ..spawn }, true).await,
            _ => validate::invalid(
                "a socket carries raw bytes: leave out stdin, stdin_base64 and encoding".into(),
            ),
        }
    }

    /// Runs a command to its exit. If the caller goes away, the command runs on until its timeout.
    pub async fn exec(&self, exec: Exec) -> Result<ExecOutput> {
        let (began, encoding) = (Instant::now(), exec.encoding.unwrap_or_default());
        let (mut spawn, stdin) = self.spawn_of(exec)?;
        let patience =
            *spawn.timeout.get_or_insert(Duration::from_secs(DEFAULT_EXEC_TIMEOUT_SECS)) + TIMEOUT_SLACK;
        let (mut input, mut output) = self.begin_exec(spawn, false).await?;
        let feed = async {
            // A command that reads only part of its input has not failed.
            input.write(stdin?).await.ok()?;
            input.close().await.ok().and(None::<!>)
        };
        let (mut streams, mut truncated) = ([Vec::new(), Vec::new()], false);
        let collect = async {
            loop {
                let (stream, data) = match output.next().await? {
                    ProcessEvent::Stdout(data) => (&mut streams[0], data),
                    ProcessEvent::Stderr(data) => (&mut streams[1], data),
                    ProcessEvent::Exit(exit) => return Ok(exit),
                };
                let room = MAX_OUTPUT - stream.len();
                truncated |= data.len() > room;
                stream.extend_from_slice(&data[..data.len().min(room)]);
            }
        };
        let overdue =
            |_| Err(Code::SandboxUnresponsive.because("the guest did not end the command at its timeout"));
        let exit = tokio::select! {
            biased;
            Some(never) = feed => never,
            exit = tokio::time::timeout(patience, collect) => exit.unwrap_or_else(overdue)?,
        };
        self.host.metrics.time_exec(began);
        let [stdout, stderr] = streams.map(|bytes| match encoding {
            Encoding::Utf8 => String::from_utf8_lossy_owned(bytes),
            Encoding::Base64 => BASE64_STANDARD.encode(bytes),
        });
        Ok(ExecOutput { stdout, stderr, truncated, exit })
    }
}

/// Takes a guest that nobody has used yet through the paths of a first call, so that what they need is in
/// memory and, under emulation, already translated. It leaves no trace, and failures do not matter.
pub async fn rehearse(agent: Arc<Agent>, script: &str) {
    let patience = CALL_PATIENCE;
    for (command, args) in
        [("sh", vec!["-c".into(), script.into()]), ("true", Vec::new()), ("true", Vec::new())]
    {
        let spawn = Spawn { command: command.into(), args, timeout: Some(patience), ..Spawn::default() };
        let request = Request::Exec { process: 0, spawn, output_limit: Some(0), kill_on_close: true };
        let _ = agent.ask::<protocol::Exit>(&request, patience).await;
    }
    let _ = agent
        .ask::<protocol::Opened>(&Request::Read { path: "/etc/hostname".into(), range: None }, patience)
        .await;
}
