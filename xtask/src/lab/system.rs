//! Turns the host's read-only files into a machine of their own. Runs inside the lab.

use std::ffi::CString;
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::net::UdpSocket;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::path::Path;
use std::{env, mem, thread};

use anyhow::{Context, Result};
use rustix::mount::{self, MountFlags, UnmountFlags};
use rustix::process::{Resource, Rlimit, pivot_root, setrlimit};
use rustix::system::{init_module, sethostname, uname};

use super::process::{finish, system_tool};
use super::wire::Job;

pub const DATA_DIR: &str = "/lab/xfs/data";
pub const TEST_DIR: &str = "/lab/xfs/test";

const MODULES: [&str; 3] = ["xfs", "kvm_amd", "tun"];
/// For a host that has no `kvm` group. Debian gives no group this id.
const SPARE_GID: u32 = 64_036;

pub fn mount_kernel_views() -> Result<()> {
    mount("proc", "proc", "/proc", "")?;
    mount("sysfs", "sysfs", "/sys", "")?;
    mount("devtmpfs", "devtmpfs", "/dev", "")
}

pub fn set_up(job: &Job) -> Result<()> {
    for driver in &job.drivers {
        init_module(driver, c"").context("cannot load a driver")?;
    }
    enter_overlay().context("cannot change the root")?;
    mount_kernel_views()?;
    load_modules()?;
    mount("devpts", "devpts", "/dev/pts", "gid=5,mode=620,ptmxmode=666")?;
    mount("tmpfs", "tmpfs", "/dev/shm", "")?;
    mount("cgroup2", "cgroup2", "/sys/fs/cgroup", "nsdelegate")?;
    write("/sys/fs/cgroup/cgroup.subtree_control", "+cpu +cpuset +io +memory +pids")?;
    mount("xfs", "/dev/vda", "/lab/xfs", "")?;
    mount("ext4", "/dev/vdb", "/lab/ext4", "")?;
    share_guest().context("cannot copy the prepared guest")?;
    set_up_devices().context("cannot set up /dev")?;
    hold_idle_machine().context("cannot create a machine in the lab's KVM")?;
    set_up_network().context("cannot set up the network")?;
    // Ubuntu's setting, and systemd's limits.
    write("/proc/sys/kernel/yama/ptrace_scope", "1")?;
    Ok(setrlimit(Resource::Nofile, Rlimit { current: Some(1024), maximum: Some(524_288) })?)
}

/// A real root mount, because the kernel refuses user namespaces to a process in a chroot.
fn enter_overlay() -> Result<()> {
    mount("tmpfs", "tmpfs", "/run", "")?;
    env::set_current_dir("/run")?;
    ["upper", "work"].into_iter().try_for_each(fs::create_dir)?;
    mount("overlay", "overlay", "root", "lowerdir=/,upperdir=upper,workdir=work,redirect_dir=on")?;
    env::set_current_dir("root")?;
    pivot_root(".", ".")?;
    mount::unmount(".", UnmountFlags::DETACH)?;
    Ok(env::set_current_dir("/")?)
}

fn load_modules() -> Result<()> {
    let modules = Path::new("/lib/modules").join(&*uname().release().to_string_lossy());
    mount("erofs", "/dev/vdc", modules, "")?;
    let load = |module| finish(system_tool("modprobe").args(["--config=/dev/null", module]));
    thread::scope(|scope| {
        let loads = MODULES.map(|module| scope.spawn(move || load(module)));
        loads.into_iter().try_for_each(|load| load.join().expect("it does not panic").map(drop))
    })
}

/// On XFS these copies are reflinks.
fn share_guest() -> io::Result<()> {
    let copy = Path::new(TEST_DIR).join("base/guest");
    fs::create_dir_all(&copy)?;
    for entry in fs::read_dir(Path::new(DATA_DIR).join("guest"))? {
        let entry = entry?;
        fs::copy(entry.path(), copy.join(entry.file_name()))?;
    }
    Ok(())
}

fn set_up_devices() -> Result<()> {
    chown("/dev/kvm", None, Some(kvm_group()?)).context("KVM did not start")?;
    fs::set_permissions("/dev/kvm", Permissions::from_mode(0o660))?;
    fs::set_permissions("/dev/net/tun", Permissions::from_mode(0o666))?;
    symlink("/proc/self/fd", "/dev/fd")?;
    for (fd, name) in ["stdin", "stdout", "stderr"].into_iter().enumerate() {
        symlink(format!("/proc/self/fd/{fd}"), format!("/dev/{name}"))?;
    }
    Ok(())
}

/// KVM patches its own code whenever a first machine or disabled APIC appears, and when the last one goes.
/// Before release 8.1, QEMU can miss such a patch on another processor, and the lab's kernel panics. So the
/// lab keeps one of each for good. It never runs, and its descriptors are never closed.
fn hold_idle_machine() -> io::Result<()> {
    const CREATE_VM: libc::Ioctl = 0xae01;
    const CREATE_IRQCHIP: libc::Ioctl = 0xae60;
    const CREATE_VCPU: libc::Ioctl = 0xae41;
    // SAFETY: these requests take a number, and touch no memory of ours.
    let ask = |fd, request| match unsafe { libc::ioctl(fd, request, 0_usize) } {
        -1 => Err(io::Error::last_os_error()),
        answer => Ok(answer),
    };
    let machine = ask(File::options().read(true).write(true).open("/dev/kvm")?.as_raw_fd(), CREATE_VM)?;
    ask(machine, CREATE_IRQCHIP)?;
    ask(machine, CREATE_VCPU).map(drop)
}

fn kvm_group() -> io::Result<u32> {
    let groups = fs::read_to_string("/etc/group")?;
    let gid = |line: &str| line.strip_prefix("kvm:")?.split(':').nth(1)?.parse().ok();
    if let Some(gid) = groups.lines().find_map(gid) {
        return Ok(gid);
    }
    writeln!(File::options().append(true).open("/etc/group")?, "kvm:x:{SPARE_GID}:")?;
    Ok(SPARE_GID)
}

fn set_up_network() -> Result<()> {
    sethostname(b"lab")?;
    write("/etc/hosts", "127.0.0.1 localhost lab\n::1 localhost\n")?;
    let socket = UdpSocket::bind("0.0.0.0:0")?;
    // SAFETY: all zeros is a valid ifreq.
    let mut request: libc::ifreq = unsafe { mem::zeroed() };
    request.ifr_name[..2].copy_from_slice(&b"lo".map(u8::cast_signed));
    request.ifr_ifru.ifru_flags = libc::IFF_UP.try_into()?;
    // SAFETY: this request reads one ifreq, which outlives the call.
    if unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS, &raw const request) } != 0 {
        return Err(io::Error::last_os_error().into());
    }
    Ok(())
}

fn mount(kind: &str, source: &str, target: impl AsRef<Path>, options: &str) -> Result<()> {
    let (target, options) = (target.as_ref(), CString::new(options)?);
    let flags = if kind == "erofs" { MountFlags::RDONLY } else { MountFlags::empty() };
    fs::create_dir_all(target)
        .and_then(|()| Ok(mount::mount(source, target, kind, flags, &*options)?))
        .with_context(|| format!("cannot mount {kind} on {}", target.display()))
}

fn write(path: &str, content: &str) -> Result<()> {
    fs::write(path, content).with_context(|| format!("cannot write {path}"))
}
