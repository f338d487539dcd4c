//! Limits on each VMM, where the host has handed the daemon a cgroup of its own.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::Spec;

const MOUNT_POINT: &str = "/sys/fs/cgroup";
/// The daemon's own leaf. A cgroup with controlled children may hold no process.
const LEAF: &str = "daemon";
/// What an engine needs beside the guest's memory and one capture of it.
const ENGINE_MIB: u64 = 512;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Cgroups(PathBuf);

impl Cgroups {
    /// The cgroup that is delegated to this process, or why there is none. Changes nothing.
    pub fn find() -> Result<Self> {
        let membership = fs::read_to_string("/proc/self/cgroup")?;
        let own = membership.lines().find_map(|line| line.strip_prefix("0::/")).context("no cgroup v2")?;
        let own = Path::new(MOUNT_POINT).join(own);
        let controllers = fs::read_to_string(own.join("cgroup.controllers")).context("no cgroup v2")?;
        let has = |wanted| controllers.split_whitespace().any(|name| name == wanted);
        ensure!(has("memory") && has("pids"), "the memory and pids controllers are not delegated");
        let members = fs::read_to_string(own.join("cgroup.procs"))?;
        ensure!(
            members.trim() == std::process::id().to_string(),
            "other processes share the daemon's cgroup"
        );
        let root = own.parent().filter(|_| own.ends_with(LEAF)).unwrap_or(&own);
        rustix::fs::access(root, rustix::fs::Access::WRITE_OK)
            .context("the daemon's cgroup is not delegated")?;
        Ok(Self(root.into()))
    }

    /// Moves the daemon into its leaf, and turns the controllers on.
    pub fn claim(self) -> Result<Self> {
        fs::create_dir_all(self.0.join(LEAF))?;
        fs::write(self.0.join(LEAF).join("cgroup.procs"), "0")?;
        fs::write(self.0.join("cgroup.subtree_control"), "+memory +pids")?;
        // Hosts often keep this one back.
        let _ = fs::write(self.0.join("cgroup.subtree_control"), "+cpu");
        for entry in fs::read_dir(&self.0)?.flatten() {
            // Only those whose process ended while no daemon ran are empty, and can go.
            if entry.file_name().as_encoded_bytes().starts_with(b"vm-") {
                let _ = fs::remove_dir(entry.path());
            }
        }
        Ok(self)
    }

    pub(crate) fn path_for(&self, directory: &Path) -> PathBuf {
        self.0.join(format!("vm-{}", directory.file_name().unwrap_or_default().display()))
    }

    pub(crate) fn make(&self, spec: &Spec) -> Result<File> {
        let path = self.path_for(&spec.directory);
        fs::create_dir(&path).with_context(|| format!("make {}", path.display()))?;
        fs::write(
            path.join("memory.max"),
            ((2 * u64::from(spec.memory_mib) + ENGINE_MIB) << 20).to_string(),
        )?;
        fs::write(path.join("pids.max"), "256")?;
        if path.join("cpu.max").exists() {
            fs::write(path.join("cpu.max"), format!("{} 100000", (spec.vcpus + 1) * 100_000))?;
        }
        Ok(File::open(path)?)
    }
}
