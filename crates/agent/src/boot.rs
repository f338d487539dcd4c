//! From the initrd to something that looks like a normal machine.

use std::ffi::{CStr, CString};
use std::fs::{self, File, Permissions};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chroot, lchown, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use rustix::mount::{MountFlags, mount_move};
use rustix::process::{Resource, Rlimit, setrlimit};

/// The same in every sandbox, so that a fork does not change it under running programs.
const HOSTNAME: &str = "sandbox";
const INERT: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);

pub fn boot() -> Result<()> {
    mount("devtmpfs", "/dev", "devtmpfs", MountFlags::NOSUID, c"")?;
    mount("proc", "/proc", "proc", INERT, c"")?;
    mount("sysfs", "/sys", "sysfs", INERT, c"")?;
    load_drivers()?;
    furnish(&switch_root()?)?;
    crate::network::bring_up().context("bring up the network")?;
    setrlimit(Resource::Nofile, Rlimit { current: Some(16384), maximum: Some(1 << 20) })?;
    // SAFETY: no other thread exists yet. PID 1 is immune to default actions, and children inherit this one.
    // Buffers come and go at a high rate; returning them to the kernel each time would fault them in anew.
    unsafe {
        libc::signal(libc::SIGPIPE, libc::SIG_DFL);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 4 << 20);
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20);
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
    Ok(())
}

pub fn mount(source: &str, target: &str, kind: &str, flags: MountFlags, options: &CStr) -> Result<()> {
    fs::create_dir_all(target).with_context(|| format!("make {target}"))?;
    rustix::mount::mount(source, target, kind, flags, options)
        .with_context(|| format!("mount {source} on {target}"))
}

fn sorted_entries(directory: &str) -> Result<Vec<PathBuf>> {
    let mut paths = fs::read_dir(directory)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    paths.sort();
    Ok(paths)
}

fn load_drivers() -> Result<()> {
    for path in sorted_entries("/modules")? {
        rustix::system::finit_module(File::open(&path)?, c"", 0)
            .with_context(|| format!("load {}", path.display()))?;
    }
    Ok(fs::remove_dir_all("/modules")?)
}

/// Returns the image's own top directory, which no path leads to afterwards.
fn switch_root() -> Result<File> {
    let devices = sorted_entries("/dev")?;
    let disks: Vec<_> =
        devices.iter().filter_map(|path| path.to_str()).filter(|p| p.starts_with("/dev/vd")).collect();
    // Users' drives lie between the image and the modules.
    let [image, .., modules, writable] = disks[..] else { bail!("expected three disks, found {disks:?}") };
    mount(image, "/image", "erofs", MountFlags::RDONLY, c"")
        .or_else(|_| mount(image, "/image", "ext4", MountFlags::RDONLY, c""))
        .context("the image is neither EROFS nor sound ext4")?;
    // The disk starts as one hole, so there is nothing to zero. A snapshot holds unwritten data anyway, so a
    // replaced file need not be written out at once, nor the journal soon, which every fork would do by itself.
    mount(writable, "/disk", "ext4", MountFlags::NOATIME, c"noinit_itable,noauto_da_alloc,commit=60")?;
    for directory in ["/disk/upper", "/disk/work"] {
        fs::create_dir_all(directory)?;
    }
    let layers = CString::new("lowerdir=/image,upperdir=/disk/upper,workdir=/disk/work,redirect_dir=on")?;
    mount("overlay", "/new", "overlay", MountFlags::NOATIME, &layers)?;
    for kept in ["/dev", "/proc", "/sys"] {
        let target = format!("/new{kept}");
        fs::create_dir_all(&target).with_context(|| format!("make {kept} a directory"))?;
        mount_move(kept, &target)?;
    }
    let image = File::open("/image")?;
    std::env::set_current_dir("/new")?;
    mount_move(".", "/")?;
    chroot(".")?;
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    mount(modules, &format!("/lib/modules/{release}"), "erofs", MountFlags::RDONLY, c"")?;
    Ok(image)
}

/// Copies what `to` lacks of `from`, with owners and modes.
fn copy_tree(from: &Path, to: &Path) -> std::io::Result<()> {
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let (original, status, copy) = (entry.path(), entry.metadata()?, to.join(entry.file_name()));
        match status.file_type() {
            _ if copy.symlink_metadata().is_ok() => continue,
            kind if kind.is_dir() => fs::create_dir(&copy).and_then(|()| copy_tree(&original, &copy))?,
            kind if kind.is_file() => drop(fs::copy(original, &copy)?),
            kind if kind.is_symlink() => symlink(fs::read_link(original)?, &copy)?,
            _ => continue,
        }
        lchown(&copy, Some(status.uid()), Some(status.gid()))?;
        if !status.is_symlink() {
            fs::set_permissions(&copy, status.permissions())?;
        }
    }
    Ok(())
}

fn furnish(image: &File) -> Result<()> {
    mount("devpts", "/dev/pts", "devpts", MountFlags::NOSUID, c"gid=5,mode=620,ptmxmode=666")?;
    mount("shm", "/dev/shm", "tmpfs", INERT, c"mode=1777")?;
    mount("mqueue", "/dev/mqueue", "mqueue", INERT, c"")?;
    mount("run", "/run", "tmpfs", INERT, c"mode=755")?;
    fs::create_dir("/run/sandfork")?;
    // Servers expect the directories that their image made there. Nothing else depends on them.
    let _ = copy_tree(Path::new(&format!("/proc/self/fd/{}/run", image.as_raw_fd())), Path::new("/run"));
    // FUSE is meant for every user.
    let _ = fs::set_permissions("/dev/fuse", Permissions::from_mode(0o666));
    for shared in ["/run/lock", "/tmp"] {
        if fs::create_dir(shared).is_ok() {
            fs::set_permissions(shared, Permissions::from_mode(0o1777))?;
        }
    }
    for (link, target) in [("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")] {
        symlink(format!("/proc/self/fd{target}"), format!("/dev/{link}"))?;
    }
    rustix::system::sethostname(HOSTNAME.as_bytes())?;
    // A disk that boots a second time keeps what its user wrote.
    if fs::read_to_string("/etc/hostname").is_ok_and(|name| name.trim() == HOSTNAME) {
        return Ok(());
    }
    fs::create_dir_all("/etc").context("make /etc a directory")?;
    let hosts =
        format!("127.0.0.1 localhost\n127.0.1.1 {HOSTNAME}\n::1 localhost ip6-localhost ip6-loopback\n");
    let resolver = format!("nameserver {}\n", sandfork_protocol::network::GATEWAY);
    for (path, content) in
        [("/etc/hosts", hosts), ("/etc/resolv.conf", resolver), ("/etc/hostname", format!("{HOSTNAME}\n"))]
    {
        // In an image these may be dangling links.
        let _ = fs::remove_file(path);
        fs::write(path, content).with_context(|| format!("write {path}"))?;
    }
    Ok(())
}
