//! What this host can do, what it lacks, and how to mend that. Nothing is changed.

use std::io::Write;
use std::path::Path;

use sandfork_blocks::sparse::{self, Cloned};
use sandfork_engine::{FIRECRACKER_RELEASE, Kind, Plan};
use sandfork_jail::Cgroups;

use crate::Config;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    Ok,
    Warning,
    Problem,
}

#[derive(Debug, Clone)]
pub struct Finding {
    pub level: Level,
    pub subject: &'static str,
    pub text: String,
}

pub fn diagnose(config: &Config) -> Vec<Finding> {
    let plan = Plan::make(config.engine, config.firecracker.as_deref(), &config.data_dir.join("engines"));
    let needs_reflinks = plan.as_ref().is_ok_and(|plan| plan.kind == Kind::Firecracker);
    let findings = [
        ("engine", engine(plan)),
        ("jail", jail(config)),
        ("limits", limits()),
        ("guest", guest(config)),
        ("disk", disk(&config.data_dir, needs_reflinks)),
    ];
    findings.into_iter().map(|(subject, (level, text))| Finding { level, subject, text }).collect()
}

fn engine(plan: anyhow::Result<Plan>) -> (Level, String) {
    match plan {
        Err(error) => (Level::Problem, format!("{error:#}")),
        Ok(Plan { kind: Kind::QemuEmulated, reason, .. }) => (
            Level::Warning,
            format!("qemu: {reason}. Emulation runs code about 20 times slower than the host"),
        ),
        Ok(Plan { program: None, reason, .. }) => {
            (Level::Ok, format!("firecracker: {reason}; set-up downloads {FIRECRACKER_RELEASE}"))
        }
        Ok(Plan { program: Some(program), .. }) if !program.is_file() => {
            (Level::Problem, format!("{} is missing", program.display()))
        }
        Ok(Plan { kind, reason, .. }) => (Level::Ok, format!("{}: {reason}", kind.name())),
    }
}

fn jail(config: &Config) -> (Level, String) {
    let is = |name, value| {
        std::fs::read_to_string(format!("/proc/sys/{name}")).is_ok_and(|text| text.trim() == value)
    };
    let unprivileged = !rustix::process::geteuid().is_root();
    if !config.jail {
        (Level::Warning, "off: a guest that breaks out of its engine has all of this user's rights".into())
    } else if is("user/max_user_namespaces", "0") {
        (Level::Problem, "user namespaces are off; raise the sysctl user.max_user_namespaces".into())
    } else if unprivileged && is("kernel/unprivileged_userns_clone", "0") {
        (
            Level::Problem,
            "user namespaces are for root only; set the sysctl kernel.unprivileged_userns_clone to 1".into(),
        )
    } else if unprivileged && is("kernel/apparmor_restrict_unprivileged_userns", "1") {
        (
            Level::Warning,
            "AppArmor restricts user namespaces; scripts/install-packages adds the profile they need".into(),
        )
    } else {
        (Level::Ok, "namespaces, an unprivileged user and seccomp".into())
    }
}

fn limits() -> (Level, String) {
    match Cgroups::find() {
        Ok(_) => (Level::Ok, "each machine gets a cgroup".into()),
        Err(why) => {
            (Level::Ok, format!("no cgroup for each machine ({why:#}); a service with Delegate=yes has them"))
        }
    }
}

fn guest(config: &Config) -> (Level, String) {
    let missing: Vec<_> =
        sandfork_image::missing_tools().iter().map(|tool| tool.debian_package.to_string()).collect();
    match (missing.is_empty(), is_prepared(config)) {
        (false, _) => (Level::Problem, format!("install these packages: {}", missing.join(" "))),
        (true, false) => (Level::Warning, "not prepared yet; run `sandfork setup`".into()),
        (true, true) => (Level::Ok, format!("prepared in {}", config.data_dir.display())),
    }
}

fn disk(data_dir: &Path, needs_reflinks: bool) -> (Level, String) {
    let place = data_dir.ancestors().find(|path| path.exists()).unwrap_or(data_dir);
    let probe = || {
        let (mut source, target) = (tempfile::tempfile_in(place)?, tempfile::tempfile_in(place)?);
        source.write_all(&[1; 4096])?;
        let space = rustix::fs::statvfs(place)?;
        std::io::Result::Ok((sparse::clone(&source, &target)?, (space.f_bavail * space.f_frsize) >> 20))
    };
    match probe() {
        Err(error) => (Level::Problem, format!("cannot write in {}: {error}", place.display())),
        Ok((_, free @ ..2048)) => (Level::Warning, format!("only {free} MiB are free")),
        Ok((Cloned::Copy, _)) if needs_reflinks => (
            Level::Warning,
            "no reflinks, so each start and snapshot copies the disk; put the data directory on XFS or Btrfs"
                .into(),
        ),
        Ok((_, free)) => {
            (Level::Ok, format!("{} GiB free; forks and snapshots share disk blocks", free >> 10))
        }
    }
}

/// Whether a sandbox could start without building the guest first.
pub fn is_prepared(config: &Config) -> bool {
    config.data_dir.join("guest").join(sandfork_image::RECORD_FILE).exists()
}
