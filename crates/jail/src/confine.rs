//! Inside the new namespaces: builds the root directory, gives up every privilege, and becomes the VMM.

use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::Path;

use anyhow::{Context, Result};
use rustix::fs::{CWD, FileType};
use rustix::mount::{
    MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags, mount, mount_change,
    mount_remount, move_mount, open_tree, unmount,
};
use rustix::process::{
    Gid, Resource, Rlimit, Signal, Uid, pivot_root, set_parent_process_death_signal, setrlimit,
};
use rustix::thread::{set_thread_res_gid, set_thread_res_uid};

use crate::helper::ID;
use crate::{Jail, SCRATCH, Spec, Wire, seccomp, wire};

/// Any directory that every host has and every user can reach. It is covered in this namespace only.
const STAGE: &str = "/proc";
const INERT: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);

pub fn enter(jail: &Jail, spec: &Spec) -> Result<!> {
    rustix::process::setsid()?;
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)
        .context("detach the mounts")?;

    // Taken while this process still has the daemon's access to them.
    let mut trees = Vec::new();
    for file in &spec.files {
        let source = file.source.strip_prefix(&jail.base).unwrap_or(&file.source);
        let access = if file.writable { libc::MOUNT_ATTR_NOEXEC } else { libc::MOUNT_ATTR_RDONLY };
        trees.push((file.name.as_str(), detach(source, access | libc::MOUNT_ATTR_NODEV)?));
    }
    for (device, wanted) in [
        ("/dev/null", true),
        ("/dev/urandom", true),
        ("/dev/kvm", spec.kvm),
        ("/dev/net/tun", spec.wire == Wire::Tap),
    ] {
        if wanted {
            trees.push((&device[1..], detach(Path::new(device), libc::MOUNT_ATTR_NOEXEC)?));
        }
    }
    let ends = spec.wire.make(ID).context("make the network device")?;
    let (uid, gid) = (Uid::from_raw(ID), Gid::from_raw(ID));
    set_thread_res_gid(gid, gid, gid)?;
    set_thread_res_uid(uid, uid, uid)?;
    build_root(trees, spec.memory_mib).context("build the root directory")?;

    rustix::stdio::dup2_stdout(rustix::stdio::stderr())?;
    if let Some(name) = &spec.opened_for_writing {
        rustix::stdio::dup2_stdin(File::open(name)?)?;
    }
    setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;
    set_parent_process_death_signal(jail.tethered.then_some(Signal::KILL))?;
    // SAFETY: it only marks descriptors, such as those that the daemon's own parent leaked to it.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) };
    wire::hand_over(ends)?;
    // A service manager signals the whole cgroup. The guest must last until the daemon has suspended it.
    let stops =
        [libc::SIGTERM, libc::SIGINT, libc::SIGHUP].iter().fold(0u64, |set, signal| set | 1 << (signal - 1));
    // SAFETY: it reads a signal set of the stated 8 bytes.
    unsafe { libc::syscall(libc::SYS_rt_sigprocmask, libc::SIG_BLOCK, &stops, 0usize, 8usize) };
    seccomp::apply(spec.opened_for_writing.is_some()).context("apply the seccomp filter")?;
    // The id is not 0 in here, so this drops every capability.
    let error =
        std::process::Command::new(&spec.command[0]).args(&spec.command[1..]).envs(spec.env.clone()).exec();
    Err(error).with_context(|| format!("run {}", spec.command[0]))
}

fn detach(source: &Path, attributes: u64) -> Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    let tree = open_tree(CWD, source, flags).with_context(|| format!("share {}", source.display()))?;
    let change = libc::mount_attr {
        attr_set: attributes | libc::MOUNT_ATTR_NOSUID,
        attr_clr: 0,
        propagation: 0,
        userns_fd: 0,
    };
    // SAFETY: the path is an empty C string, and the structure is as long as stated.
    let result = unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            tree.as_raw_fd(),
            c"".as_ptr(),
            libc::AT_EMPTY_PATH,
            &change,
            size_of_val(&change),
        )
    };
    (result == 0).then_some(tree).ok_or_else(io::Error::last_os_error).context("restrict a mount")
}

fn build_root(trees: Vec<(&str, OwnedFd)>, memory_mib: u32) -> Result<()> {
    mount("jail", STAGE, "tmpfs", INERT, c"mode=755")?;
    std::env::set_current_dir(STAGE)?;
    fs::create_dir_all("dev/net")?;
    fs::create_dir(SCRATCH)?;
    let room = CString::new(format!("size={}m,nr_inodes=16,huge=never", memory_mib + 64))?;
    mount(SCRATCH, SCRATCH, "tmpfs", INERT | MountFlags::NOEXEC, &*room)?;
    for (name, tree) in trees {
        if FileType::from_raw_mode(rustix::fs::fstat(&tree)?.st_mode).is_dir() {
            fs::create_dir(name)?;
        } else {
            File::create(name)?;
        }
        move_mount(tree, "", CWD, name, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
    }
    pivot_root(".", ".")?;
    unmount(".", UnmountFlags::DETACH)?;
    Ok(mount_remount("/", MountFlags::BIND | MountFlags::RDONLY | INERT, "")?)
}
