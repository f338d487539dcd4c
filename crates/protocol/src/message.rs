//! What the host asks of the agent. Fields and variants are encoded by position: only ever append variants.

mod home;

use std::io;
use std::ops::Range;
use std::time::{Duration, SystemTime};

pub use home::*;
use serde::{Deserialize, Serialize};

/// The first message of a call. Each variant names the [`Reply`] that it gets, and what else flows.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// `()`.
    Ping,
    /// `()`, once user processes stand still.
    Freeze { sync_disks: bool },
    /// `()`.
    Renew(Renewal),
    /// Whether it did: a guest that has no list of authorities needs `roots` to start one. Both are PEM.
    Trust { certificates: String, roots: Option<String> },
    /// `()`, once each drive has its size and is mounted.
    SetUpDrives(Vec<DriveSetup>),
    /// Takes standard input as data. Sends output as data, then [`Exit`].
    Exec { process: ProcessId, spawn: Spawn, output_limit: Option<u64>, kill_on_close: bool },
    /// `()`. Reaches the whole process tree.
    Signal { process: ProcessId, signal: i32 },
    /// `()`.
    Change(FileChange),
    /// `String`.
    ReadLink { path: String },
    /// [`Entry`].
    Stat { path: String },
    /// `Vec<Entry>`, repeated until one is empty.
    List { path: String },
    /// [`Opened`], data, then `()`.
    Read { path: String, range: Option<ByteRange> },
    /// Takes data. `()`. An atomic write makes parents, and replaces the file only after the last byte.
    Write { path: String, atomic: bool },
    /// `()`, a tar as data, then `()`.
    Pack { path: String },
    /// Takes a tar as data. `()`.
    Unpack { path: String },
    /// `()`. The process outlives the call and the session, and its output is kept in a log.
    Start { process: ProcessId, spawn: Spawn, terminal: Option<WindowSize> },
    /// `Vec<ProcessInfo>`.
    Processes,
    /// The `Range<u64>` of the log that is replayed, then data and [`LogEvent`]s. A terminal's driver may
    /// send data and [`TerminalControl`]s.
    Follow { process: ProcessId, from: u64, role: Role },
    /// Takes data for standard input. `()`.
    Feed { process: ProcessId, close: bool },
    /// `()`, then the bytes of a TCP connection to that port of the guest.
    Connect { port: u16 },
    /// `()`. The guest listens on its loopback address until the call closes.
    Listen { port: u16 },
    /// `()` once such a listener has a connection, then its bytes.
    Accept { port: u16 },
    /// `()`, then the bytes of a connection to that Unix socket.
    ConnectLocal { path: String },
    /// The pid as `u32`, then what `Follow` sends. Like `Start`, but the user and directory are found as for
    /// `AtHome`, and while the call lasts no output is lost: a slow host slows the process.
    StartAtHome { process: ProcessId, spawn: Spawn, terminal: Option<WindowSize>, tag: Option<String> },
    /// The [`ProcessId`] and the pid of a logged process that runs.
    Find(Selector),
    /// `()`.
    Resize { process: ProcessId, size: WindowSize },
    /// With no user, the one named `user`, or root in an image that has none.
    AtHome { user: Option<String>, call: HomeCall },
    /// `Vec<FileEvent>`, repeated until one is empty.
    PollWatcher(WatcherId),
    /// `()`.
    RemoveWatcher(WatcherId),
    /// [`Gauges`].
    Measure,
}

pub type Reply<T> = Result<T, Failure>;

pub type ProcessId = u128;

#[derive(Debug, Serialize, Deserialize)]
pub struct Failure {
    pub kind: FailureKind,
    pub message: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum FailureKind {
    NoSuchFile,
    NoSuchProcess,
    BadRange,
    /// A limit is reached, or the thing is in the wrong state.
    Conflict,
    Other,
}

impl FailureKind {
    pub fn because(self, message: impl Into<String>) -> Failure {
        Failure { kind: self, message: message.into() }
    }
}

impl Failure {
    /// An error of the guest's kernel, with what it was about.
    pub fn os(subject: &str, error: impl Into<io::Error>) -> Self {
        let error = error.into();
        let kind = if error.kind() == io::ErrorKind::NotFound {
            FailureKind::NoSuchFile
        } else {
            FailureKind::Other
        };
        kind.because(format!("{subject}: {error}"))
    }
}

/// All that a guest must not share with the snapshot it came from. What is `None` stays as it is.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Renewal {
    /// Done first: runs through starting a process, on another processor.
    pub warm_up: bool,
    /// Done last.
    pub thaw: bool,
    pub now: Option<SystemTime>,
    pub entropy: Option<[u8; 32]>,
    /// The content of `/run/sandfork/metadata.json`.
    pub metadata: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct DriveSetup {
    pub bytes: u64,
    pub read_only: bool,
    pub mount_path: Option<String>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Spawn {
    /// Empty for the user's login shell.
    pub command: String,
    pub args: Vec<String>,
    pub env: Vec<(String, String)>,
    pub cwd: Option<String>,
    pub user: Option<String>,
    pub timeout: Option<Duration>,
    /// Without it, standard input is empty.
    pub stdin: bool,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Exit {
    pub status: Status,
    pub oom_killed: bool,
    pub timed_out: bool,
    pub duration: Duration,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Status {
    Code(i32),
    Signal(i32),
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct WindowSize {
    pub cols: u16,
    pub rows: u16,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ProcessInfo {
    pub id: ProcessId,
    pub pid: u32,
    pub tag: Option<String>,
    pub command: String,
    pub args: Vec<String>,
    pub env: Vec<(String, String)>,
    pub cwd: Option<String>,
    pub terminal: bool,
    pub started: SystemTime,
    pub exit: Option<Exit>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Selector {
    Pid(u32),
    Tag(String),
}

/// Sizes are in bytes.
#[derive(Debug, Serialize, Deserialize)]
pub struct Gauges {
    /// Of all processors together.
    pub cpu_percent: u64,
    pub memory_total: u64,
    pub memory_used: u64,
    pub memory_cached: u64,
    pub disk_total: u64,
    pub disk_used: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    /// Never slows the process, and skips what it is too slow for.
    Reader,
    /// Types into a terminal and misses no output. Leaving without [`TerminalControl::Detach`] hangs the
    /// terminal up; so does the end of the session, unless the driver can come back.
    Driver { can_return: bool },
}

#[derive(Debug, Serialize, Deserialize)]
pub enum LogEvent {
    /// The log no longer holds what precedes this offset.
    SkippedTo(u64),
    Exit(Exit),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum TerminalControl {
    Resize(WindowSize),
    Detach,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum FileChange {
    Chmod { path: String, mode: u32 },
    Chown { path: String, uid: u32, gid: u32 },
    Mkdir { path: String, parents: bool },
    Rename { from: String, to: String },
    Copy { from: String, to: String },
    Symlink { target: String, link_path: String },
    Truncate { path: String, size: u64 },
    Remove { path: String, recursive: bool },
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Entry {
    pub name: String,
    /// With the file's type.
    pub mode: u32,
    pub size: u64,
    pub mtime: i64,
    pub uid: u32,
    pub gid: u32,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub enum ByteRange {
    From { start: u64, last: Option<u64> },
    Suffix(u64),
}

impl ByteRange {
    /// The bytes this names in a file of `size`, unless there are none.
    pub fn within(self, size: u64) -> Option<Range<u64>> {
        let range = match self {
            Self::From { start, last } => start..last.map_or(size, |last| last.saturating_add(1).min(size)),
            Self::Suffix(length) => size.saturating_sub(length)..size,
        };
        (!range.is_empty()).then_some(range)
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Opened {
    /// Unknown for long generated files, as in `/proc`. Those ignore a range.
    pub size: Option<u64>,
    pub range: Option<Range<u64>>,
}
