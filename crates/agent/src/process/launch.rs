//! Turns a request into all that the child needs, since the child itself may not allocate.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

use sandfork_protocol::{Failure, FailureKind, Reply, Spawn};

use super::account::Account;
use super::cgroups::Cgroup;
use super::child::{Credentials, Plan, Step, Strings};

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub struct Launch {
    plan: Box<Plan>,
    command: String,
    cwd: String,
    /// Held until the exit, so that the agent is not woken a second time by the end of the output.
    _ends: [OwnedFd; 3],
}

fn c_string(text: impl Into<Vec<u8>>) -> Reply<CString> {
    CString::new(text)
        .map_err(|_| FailureKind::Other.because("a command, argument or variable holds a NUL byte"))
}

fn c_strings<T: Into<Vec<u8>>>(texts: impl IntoIterator<Item = T>) -> Reply<Vec<CString>> {
    texts.into_iter().map(c_string).collect()
}

impl Launch {
    pub fn new(spawn: &Spawn, account: Account, ends: [OwnedFd; 3], terminal: bool) -> Reply<Self> {
        let login = spawn.command.is_empty();
        let command = if login {
            let shells = [account.shell.as_str(), "/bin/bash"];
            shells.into_iter().find(|shell| Path::new(shell).is_file()).unwrap_or("/bin/sh")
        } else {
            &spawn.command
        };
        let path = if account.uid == 0 { PATH.into() } else { format!("{}/.local/bin:{PATH}", account.home) };
        let name = account.name.as_str();
        let defaults = [
            ("PATH", &*path),
            ("HOME", &account.home),
            ("USER", name),
            ("LOGNAME", name),
            ("LANG", "C.UTF-8"),
        ];
        let mut env = BTreeMap::from(defaults);
        env.extend(terminal.then_some(("TERM", "xterm-256color")));
        env.extend(login.then_some(("SHELL", command)));
        env.extend(spawn.env.iter().map(|(name, value)| (name.as_str(), value.as_str())));

        let candidates = if command.contains('/') {
            vec![c_string(command)?]
        } else {
            let directories =
                env["PATH"].split(':').map(|directory| if directory.is_empty() { "." } else { directory });
            c_strings(directories.map(|directory| [directory, command].join("/")))?
        };
        // A leading dash is how a shell learns that it is a login shell.
        let first = if login {
            format!("-{}", command.rsplit('/').next().unwrap_or(command))
        } else {
            command.into()
        };
        let home = (login && Path::new(&account.home).is_dir()).then_some(&account.home);
        let cwd = spawn.cwd.as_ref().or(home);
        let plan = Plan::new(
            ends.each_ref().map(AsRawFd::as_raw_fd),
            terminal,
            spawn.user.is_some().then(|| Credentials {
                uid: account.uid,
                gid: account.gid,
                groups: account.groups.clone(),
            }),
            cwd.map(|cwd| c_string(cwd.as_str())).transpose()?,
            candidates,
            Strings::new(c_strings(std::iter::once(&first).chain(&spawn.args).map(String::as_str))?),
            Strings::new(c_strings(env.iter().map(|(name, value)| [*name, *value].join("=")))?),
        );
        Ok(Self { plan, command: command.into(), cwd: cwd.cloned().unwrap_or_default(), _ends: ends })
    }

    /// Returns the pid. `self` must live until that process has been reaped.
    pub fn start(&self, cgroup: &Cgroup) -> io::Result<i32> {
        // SAFETY: the only caller puts `self` into a `Process`, whose `run` is never cancelled and keeps it
        // until the reaper has reported.
        unsafe { self.plan.start(cgroup.handle()) }
    }

    /// After the exit: the code and complaint of a shell, if the program could not be run.
    pub fn outcome(&self) -> Reply<Option<(i32, String)>> {
        let Some((step, errno)) = self.plan.failure() else { return Ok(None) };
        let error = io::Error::from_raw_os_error(errno);
        let (code, cause) = match (step, errno) {
            (Step::Prepare, _) => return Err(Failure::os("start a process", error)),
            (Step::ChangeDirectory, _) => return Err(Failure::os(&format!("cwd {}", self.cwd), error)),
            (Step::Execute, libc::ENOENT) if !self.command.contains('/') => (127, "command not found".into()),
            (Step::Execute, libc::EACCES) if Path::new(&self.cwd).join(&self.command).is_dir() => {
                (126, "Is a directory".into())
            }
            (Step::Execute, _) => {
                let text = error.to_string().trim_suffix(&format!(" (os error {errno})")).to_owned();
                (if errno == libc::ENOENT { 127 } else { 126 }, text)
            }
        };
        Ok(Some((code, format!("{}: {cause}\n", self.command))))
    }
}
