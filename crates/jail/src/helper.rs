//! The short-lived process that makes the namespaces, and starts the VMM in them as the daemon's own child.

use std::fs;
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result};
use rustix::process::{Gid, getegid, geteuid};

use crate::{Jail, Spec, confine, process};

pub(crate) const NAME: &str = "sandfork-jail";
/// The VMM's user and group inside, and outside too under a root daemon. Debian and systemd never assign it.
pub(crate) const ID: u32 = 65533;
const CLONE_INTO_CGROUP: u64 = 1 << 33;

/// Call this first in `main`. If this process is the helper, it does that job and exits.
pub fn run_helper_if_asked() {
    let mut arguments = std::env::args_os();
    if arguments.next().is_none_or(|name| name != NAME) {
        return;
    }
    match start(arguments.next().unwrap_or_default().as_encoded_bytes()) {
        Ok(pid) => println!("{pid}"),
        Err(error) => println!("{error:#}"),
    }
    std::process::exit(0)
}

fn start(order: &[u8]) -> Result<u32> {
    let (jail, spec): (Jail, Spec) = serde_json::from_slice(order)?;
    std::env::set_current_dir(&jail.base)?;
    let root = geteuid().is_root();
    if root {
        let kvm =
            spec.kvm.then(|| fs::metadata("/dev/kvm")).transpose()?.map(|device| Gid::from_raw(device.gid()));
        rustix::thread::set_thread_groups(kvm.as_slice())?;
    }
    let cgroup = jail.cgroups.as_ref().map(|cgroups| cgroups.make(&spec)).transpose()?;
    let (mut wait, mut release) = io::pipe()?;
    let pid = fork_into_namespaces(cgroup.as_ref()).context(
        "make user namespaces (`sandfork doctor` says what this host needs; --no-jail does without)",
    )?;
    if pid == 0 {
        drop(release);
        let Err(error) =
            wait.read_exact(&mut [0]).map_err(Into::into).and_then(|()| confine::enter(&jail, &spec));
        eprintln!("{NAME}: {error:#}");
        std::process::exit(1)
    }
    // Recorded before it runs, so that no crash leaves a VMM which the next daemon cannot find.
    process::record(&spec.directory, pid)?;
    let (uid, gid) = if root { (ID, ID) } else { (geteuid().as_raw(), getegid().as_raw()) };
    let maps = [
        ("setgroups", "deny".into()),
        ("uid_map", format!("{ID} {uid} 1")),
        ("gid_map", format!("{ID} {gid} 1")),
    ];
    for (name, content) in maps {
        fs::write(format!("/proc/{pid}/{name}"), content)
            .with_context(|| format!("write the jail's {name}"))?;
    }
    release.write_all(&[0])?;
    Ok(pid)
}

fn fork_into_namespaces(cgroup: Option<&fs::File>) -> io::Result<u32> {
    let namespaces = libc::CLONE_NEWUSER
        | libc::CLONE_NEWNS
        | libc::CLONE_NEWPID
        | libc::CLONE_NEWNET
        | libc::CLONE_NEWIPC
        | libc::CLONE_NEWUTS
        | libc::CLONE_NEWCGROUP;
    // SAFETY: the structure is all integers.
    let mut arguments: libc::clone_args = unsafe { std::mem::zeroed() };
    arguments.flags = (namespaces | libc::CLONE_PARENT).cast_unsigned().into();
    if let Some(cgroup) = cgroup {
        arguments.flags |= CLONE_INTO_CGROUP;
        arguments.cgroup = cgroup.as_raw_fd().cast_unsigned().into();
    }
    // SAFETY: with no stack and no shared memory this is a `fork`, and the helper has one thread.
    let pid = unsafe { libc::syscall(libc::SYS_clone3, &arguments, size_of::<libc::clone_args>()) };
    u32::try_from(pid).map_err(|_| io::Error::last_os_error())
}
