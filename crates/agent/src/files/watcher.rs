//! One watched directory: inotify's events, turned into names below it. Everything here may block.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::OsStr;
use std::fs;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use sandfork_protocol::{Failure, FailureKind, FileEvent, FileEventKind, Reply};

use super::DETAILS_PER_MESSAGE;
use super::details::describe;
use super::home::failed;
use crate::process::Names;

/// Of names that nobody has fetched. Beyond it the watch fails, as a gap must not pass unnoticed.
const MAX_WAITING_BYTES: usize = 1 << 20;
const BYTES_PER_EVENT: usize = 32;
const KERNEL_QUEUE: usize = 1 << 14;

const KINDS: [(ReadFlags, FileEventKind); 5] = [
    (ReadFlags::CREATE.union(ReadFlags::MOVED_TO), FileEventKind::Created),
    (ReadFlags::MODIFY, FileEventKind::Written),
    (ReadFlags::DELETE, FileEventKind::Removed),
    (ReadFlags::MOVED_FROM, FileEventKind::MovedAway),
    (ReadFlags::ATTRIB, FileEventKind::AttributesChanged),
];

pub struct Watcher {
    pub inotify: OwnedFd,
    root: PathBuf,
    recursive: bool,
    with_details: bool,
    /// Each watch's directory, relative to the root.
    directories: BTreeMap<i32, PathBuf>,
    waiting: VecDeque<(FileEventKind, PathBuf)>,
    waiting_bytes: usize,
    /// Why no further event will come.
    broken: Option<String>,
}

impl Watcher {
    pub fn open(root: PathBuf, recursive: bool, with_details: bool) -> Reply<Self> {
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)
            .map_err(|errno| Failure::os("start a watch", errno))?;
        let mut watcher = Self {
            inotify,
            root: root.clone(),
            recursive,
            with_details,
            directories: BTreeMap::new(),
            waiting: VecDeque::new(),
            waiting_bytes: 0,
            broken: None,
        };
        watcher.cover(Path::new(""), false).map_err(failed(&root)).map(|()| watcher)
    }

    /// Watches a directory, and those below it. A new one may have been filled before it could be watched.
    fn cover(&mut self, top: &Path, is_new: bool) -> io::Result<()> {
        let wanted = KINDS.iter().map(|(flags, _)| WatchFlags::from_bits_retain(flags.bits()));
        let wanted = wanted.collect::<WatchFlags>() | WatchFlags::ONLYDIR;
        let mut pending = vec![top.to_owned()];
        while let Some(directory) = pending.pop() {
            let path = self.root.join(&directory);
            match inotify::add_watch(&self.inotify, &path, wanted) {
                Err(rustix::io::Errno::NOENT | rustix::io::Errno::NOTDIR) if !directory.is_empty() => {
                    continue;
                }
                watch => self.directories.insert(watch?, directory.clone()),
            };
            for entry in self.recursive.then(|| fs::read_dir(path)).into_iter().flatten().flatten().flatten()
            {
                let name = directory.join(entry.file_name());
                pending.extend(entry.file_type().is_ok_and(|kind| kind.is_dir()).then(|| name.clone()));
                if is_new {
                    self.note(FileEventKind::Created, name);
                }
            }
        }
        Ok(())
    }

    fn uncover(&mut self, top: &Path) {
        for (watch, _) in self.directories.extract_if(.., |_, directory| directory.starts_with(top)) {
            let _ = inotify::remove_watch(&self.inotify, watch);
        }
    }

    fn note(&mut self, kind: FileEventKind, name: PathBuf) {
        if self.waiting_bytes > MAX_WAITING_BYTES {
            self.broken.get_or_insert_with(|| "more events came than were fetched".into());
        } else if self.waiting.back().is_none_or(|last| (last.0, &last.1) != (kind, &name)) {
            self.waiting_bytes += name.as_os_str().len() + BYTES_PER_EVENT;
            self.waiting.push_back((kind, name));
        }
    }

    fn record(&mut self, watch: i32, flags: ReadFlags, name: Option<PathBuf>) -> io::Result<()> {
        if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
            return Err(io::Error::other("events came faster than they could be read"));
        }
        if flags.contains(ReadFlags::IGNORED) {
            self.directories.remove(&watch);
        }
        let kind = KINDS.iter().find(|(causes, _)| flags.intersects(*causes));
        let (Some(directory), Some(name), Some(&(_, kind))) = (self.directories.get(&watch), name, kind)
        else {
            return Ok(());
        };
        let name = directory.join(name);
        self.note(kind, name.clone());
        match kind {
            _ if !self.recursive || !flags.contains(ReadFlags::ISDIR) => {}
            FileEventKind::Created => self.cover(&name, flags.contains(ReadFlags::CREATE))?,
            FileEventKind::MovedAway => self.uncover(&name),
            _ => {}
        }
        Ok(())
    }

    /// Takes in what the kernel has. False once the watch has failed.
    pub fn gather(&mut self) -> bool {
        let (mut buffer, mut events) = ([MaybeUninit::uninit(); 4096], Vec::new());
        let mut reader = inotify::Reader::new(&self.inotify, &mut buffer);
        // No more than the kernel's queue holds, so that a busy writer cannot keep this from returning.
        while (events.len() <= KERNEL_QUEUE || !reader.is_buffer_empty())
            && let Ok(event) = reader.next()
        {
            let name = event.file_name().map(|name| PathBuf::from(OsStr::from_bytes(name.to_bytes())));
            events.push((event.wd(), event.events(), name));
        }
        for (watch, flags, name) in events {
            if self.broken.is_none()
                && let Err(error) = self.record(watch, flags, name)
            {
                self.broken = Some(error.to_string());
            }
        }
        self.broken.is_none()
    }

    /// The oldest events, or none if all have been taken.
    pub fn take(&mut self) -> Reply<Vec<FileEvent>> {
        if self.waiting.is_empty() {
            let stopped = |why| format!("the watch of {} has stopped: {why}", self.root.display());
            return self
                .broken
                .as_ref()
                .map_or(Ok(Vec::new()), |why| Err(FailureKind::Other.because(stopped(why))));
        }
        let names = self.with_details.then(Names::read);
        let events = self.waiting.drain(..self.waiting.len().min(DETAILS_PER_MESSAGE)).map(|(kind, name)| {
            self.waiting_bytes -= name.as_os_str().len() + BYTES_PER_EVENT;
            let exists = !matches!(kind, FileEventKind::Removed | FileEventKind::MovedAway);
            let details = names
                .as_ref()
                .filter(|_| exists)
                .and_then(|names| describe(&self.root.join(&name), names).ok());
            FileEvent { kind, name: name.to_string_lossy().into(), details }
        });
        Ok(events.collect())
    }
}
