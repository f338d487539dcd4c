//! The host programs that this crate runs.

use std::env;
use std::fmt;
use std::path::PathBuf;

use rustix::fs::{Access, access};

/// A program that is needed and not installed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MissingTool {
    pub program: &'static str,
    pub debian_package: &'static str,
}

impl fmt::Display for MissingTool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} is not installed (Debian package {})", self.program, self.debian_package)
    }
}

impl std::error::Error for MissingTool {}

/// Lists the programs that [`prepare`](crate::prepare) or [`format_disk`](crate::format_disk) would miss.
pub fn missing_tools() -> Vec<MissingTool> {
    bootstrap_tools().chain([mke2fs()]).filter_map(Result::err).collect()
}

pub(crate) fn bootstrap_tools() -> impl Iterator<Item = Result<PathBuf, MissingTool>> {
    let id_mapper = (!rustix::process::geteuid().is_root()).then(|| find("newuidmap", "uidmap"));
    [mmdebstrap()].into_iter().chain(id_mapper)
}

pub(crate) fn mmdebstrap() -> Result<PathBuf, MissingTool> {
    find("mmdebstrap", "mmdebstrap")
}

pub(crate) fn mke2fs() -> Result<PathBuf, MissingTool> {
    find("mke2fs", "e2fsprogs")
}

fn find(program: &'static str, debian_package: &'static str) -> Result<PathBuf, MissingTool> {
    let path = env::var_os("PATH").unwrap_or_default();
    // Debian leaves the sbin directories out of an ordinary user's PATH.
    env::split_paths(&path)
        .filter(|dir| dir.is_absolute())
        .chain(["/usr/sbin", "/sbin"].map(PathBuf::from))
        .map(|dir| dir.join(program))
        .find(|file| file.is_file() && access(file, Access::EXEC_OK).is_ok())
        .ok_or(MissingTool { program, debian_package })
}
