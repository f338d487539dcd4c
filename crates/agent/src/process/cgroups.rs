//! One cgroup holds all user processes, to freeze them and to keep resources back for the agent. Below it
//! each started process has its own, which no `setsid` or double fork leaves.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::rc::Rc;

use anyhow::{Context, Result};
use rustix::fs::{AtFlags, CWD, Mode, OFlags, mkdirat, openat, unlinkat};
use rustix::mount::{MountFlags, UnmountFlags, unmount};
use rustix::process::{Pid, Signal, kill_process};
use rustix::thread::{UnshareFlags, unshare_unsafe};

const MOUNT_POINT: &str = "/sys/fs/cgroup";
const MEMORY_KEPT_BACK: u64 = 24 << 20;
const THREADS_KEPT_BACK: u64 = 256;
/// Making a cgroup costs more than starting a process, so empty ones are used again.
const MAX_SPARE: usize = 16;
/// What a cgroup's files say if its last process left nothing that would affect the next.
const UNTOUCHED: [(&str, &str); 4] = [
    ("memory.events", "oom_kill 0"),
    ("cgroup.events", "populated 0"),
    ("cgroup.stat", "nr_descendants 0"),
    ("memory.max", "max"),
];

fn open(directory: impl AsFd, name: &str, flags: OFlags) -> io::Result<OwnedFd> {
    Ok(openat(directory, name, flags | OFlags::CLOEXEC, Mode::empty())?)
}

fn write(directory: impl AsFd, name: &str, value: &str) -> io::Result<()> {
    Ok(rustix::io::write(open(directory, name, OFlags::WRONLY)?, value.as_bytes()).map(drop)?)
}

fn read(directory: impl AsFd, name: &str) -> io::Result<String> {
    io::read_to_string(std::fs::File::from(open(directory, name, OFlags::RDONLY)?))
}

/// Whether a short status file that is kept open holds `line` now.
fn holds(file: &OwnedFd, line: &str) -> bool {
    let mut text = [0; 160];
    let length = rustix::io::pread(file, &mut text, 0).unwrap_or(0);
    text[..length].split(|&byte| byte == b'\n').any(|found| found == line.as_bytes())
}

pub struct Cgroups {
    users: OwnedFd,
    freeze: OwnedFd,
    events: OwnedFd,
    frozen: Cell<bool>,
    made: Cell<u64>,
    spare: RefCell<Vec<Directory>>,
    /// Their process has ended, but its children had not.
    lingering: RefCell<VecDeque<Directory>>,
}

struct Directory {
    name: String,
    handle: OwnedFd,
    /// Open files, in the order of `UNTOUCHED`.
    status: Vec<OwnedFd>,
}

impl Cgroups {
    /// Mounts the users' cgroup as the root of what they see, so that all they make is frozen with it.
    pub fn mount() -> Result<Self> {
        let mount = || crate::boot::mount("cgroup2", MOUNT_POINT, "cgroup2", MountFlags::NOSUID, c"");
        mount()?;
        let root = open(CWD, MOUNT_POINT, OFlags::DIRECTORY)?;
        write(&root, "cgroup.subtree_control", "+memory +pids +cpu +cpuset +io")?;
        mkdirat(&root, "users", Mode::from(0o755))?;
        let users = open(&root, "users", OFlags::DIRECTORY)?;
        write(&users, "cgroup.procs", "0")?;
        // SAFETY: only sharing of the descriptor table is a hazard, and that stays as it is.
        unsafe { unshare_unsafe(UnshareFlags::NEWCGROUP) }?;
        write(&root, "cgroup.procs", "0")?;
        unmount(MOUNT_POINT, UnmountFlags::DETACH)?;
        mount()?;

        let memory = read(CWD, "/proc/meminfo")?;
        let available = memory.lines().find_map(|line| line.strip_circumfix("MemAvailable:", "kB"));
        let available: u64 = available.context("no MemAvailable")?.trim().parse()?;
        write(&users, "memory.max", &(available << 10).saturating_sub(MEMORY_KEPT_BACK).to_string())?;
        let threads: u64 = read(CWD, "/proc/sys/kernel/threads-max")?.trim().parse()?;
        write(&users, "pids.max", &threads.min(32_000).saturating_sub(THREADS_KEPT_BACK).to_string())?;
        write(&users, "cgroup.subtree_control", "+memory")?;
        Ok(Self {
            freeze: open(&users, "cgroup.freeze", OFlags::WRONLY)?,
            events: open(&users, "cgroup.events", OFlags::RDONLY)?,
            users,
            frozen: Cell::new(false),
            made: Cell::new(0),
            spare: RefCell::default(),
            lingering: RefCell::default(),
        })
    }

    pub fn set_frozen(&self, frozen: bool) -> io::Result<()> {
        if self.frozen.get() != frozen {
            rustix::io::write(&self.freeze, if frozen { b"1" } else { b"0" })?;
            self.frozen.set(frozen);
        }
        Ok(())
    }

    pub fn should_be_frozen(&self) -> bool {
        self.frozen.get()
    }

    pub fn is_frozen(&self) -> bool {
        holds(&self.events, "frozen 1")
    }

    pub(super) fn take(self: &Rc<Self>) -> io::Result<Cgroup> {
        let directory = match self.spare.borrow_mut().pop() {
            Some(spare) => spare,
            None => self.make()?,
        };
        Ok(Cgroup { cgroups: self.clone(), directory: Some(directory), spent: Cell::new(false) })
    }

    fn make(&self) -> io::Result<Directory> {
        self.made.update(|made| made + 1);
        let name = format!("process-{}", self.made.get());
        mkdirat(&self.users, &name, Mode::from(0o755))?;
        let handle = open(&self.users, &name, OFlags::DIRECTORY)?;
        let status = UNTOUCHED.iter().map(|(file, _)| open(&handle, file, OFlags::RDONLY));
        Ok(Directory { name, status: status.collect::<io::Result<_>>()?, handle })
    }

    fn release(&self, directory: Directory, reusable: bool) {
        let (mut spare, mut lingering) = (self.spare.borrow_mut(), self.lingering.borrow_mut());
        let clean = || directory.status.iter().zip(UNTOUCHED).all(|(file, (_, line))| holds(file, line));
        if reusable && spare.len() < MAX_SPARE && clean() {
            return spare.push(directory);
        }
        lingering.push_front(directory);
        // Trying a few each time keeps up with their arrival.
        for _ in 0..lingering.len().min(3) {
            let directory = lingering.pop_front().expect("counted above");
            if unlinkat(&self.users, &directory.name, AtFlags::REMOVEDIR) == Err(rustix::io::Errno::BUSY) {
                lingering.push_back(directory);
            }
        }
    }
}

/// One process and all that it started.
pub(super) struct Cgroup {
    cgroups: Rc<Cgroups>,
    directory: Option<Directory>,
    /// The kernel kills a process that is cloned into a cgroup which was once killed.
    spent: Cell<bool>,
}

impl Cgroup {
    fn directory(&self) -> &Directory {
        self.directory.as_ref().expect("taken only on drop")
    }

    pub fn handle(&self) -> BorrowedFd<'_> {
        self.directory().handle.as_fd()
    }

    pub fn signal(&self, signal: Signal) {
        if signal == Signal::KILL {
            self.never_reuse();
            return drop(write(self.handle(), "cgroup.kill", "1"));
        }
        let members = read(self.handle(), "cgroup.procs").unwrap_or_default();
        for pid in members.lines().filter_map(|line| Pid::from_raw(line.parse().ok()?)) {
            let _ = kill_process(pid, signal);
        }
    }

    pub fn never_reuse(&self) {
        self.spent.set(true);
    }

    pub fn saw_oom_kill(&self) -> bool {
        !holds(&self.directory().status[0], UNTOUCHED[0].1)
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        if let Some(directory) = self.directory.take() {
            self.cgroups.release(directory, !self.spent.get());
        }
    }
}
