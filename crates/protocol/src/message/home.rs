//! File calls on behalf of a user: relative paths and `~` start at their home, and what is made is theirs.
//! Permissions are not checked.

use serde::{Deserialize, Serialize};

use super::{ByteRange, Entry};

pub type WatcherId = u128;

/// Each variant names the reply that it gets.
#[derive(Debug, Serialize, Deserialize)]
pub enum HomeCall {
    /// [`Details`].
    Describe { path: String },
    /// `Vec<Details>`, repeated until one is empty. By name, and each directory before its content.
    Walk { path: String, depth: u32 },
    /// [`Details`]. Makes parents. A conflict if the directory exists.
    MakeDir { path: String },
    /// [`Details`]. Makes parents.
    Move { from: String, to: String },
    /// `()`, whether or not it existed. Recursive.
    Remove { path: String },
    /// As [`super::Request::Read`].
    Read { path: String, range: Option<ByteRange> },
    /// Takes data, and writes it in place. The absolute path. Makes parents, and replaces the file's labels.
    Write { path: String, labels: Vec<(String, String)> },
    /// `()`. With an id the watcher stays, to be polled. Without, `Vec<FileEvent>`s follow until the call closes.
    Watch { path: String, recursive: bool, with_details: bool, id: Option<WatcherId> },
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Details {
    /// Of a link itself, and not of its target.
    pub entry: Entry,
    pub mtime_nanos: u32,
    pub path: String,
    pub owner: String,
    pub group: String,
    pub link: Option<LinkEnd>,
    /// The extended attributes under `user.e2b.`, without that prefix.
    pub labels: Vec<(String, String)>,
}

/// Where a symbolic link leads.
#[derive(Debug, Serialize, Deserialize)]
pub struct LinkEnd {
    pub path: String,
    /// `None` if it dangles.
    pub mode: Option<u32>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct FileEvent {
    pub kind: FileEventKind,
    /// Relative to the watched directory.
    pub name: String,
    pub details: Option<Details>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum FileEventKind {
    /// Also the new name after a move.
    Created,
    Written,
    Removed,
    MovedAway,
    AttributesChanged,
}
