//! gVisor on its ptrace platform, which needs no KVM.

use std::cell::Cell;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use rustix::process::geteuid;
use serde_json::json;

use super::{Dialogue, finish, root};
use crate::inputs::Inputs;
use crate::report::Skipped;
use crate::tether;

/// Commands go to a shell inside, so that none pays for starting `runsc exec`.
const SHELL: &str = r#"while read -r line; do eval "$line" >/dev/null; echo $?; done"#;

pub struct Runsc {
    pub version: String,
    directory: PathBuf,
    started: Cell<u32>,
}

pub struct Container {
    name: String,
    shell: Dialogue,
}

impl Runsc {
    /// `directory` becomes its bundle, and holds its state.
    pub fn prepare(inputs: &Inputs, directory: PathBuf) -> Result<Self> {
        let Ok(version) = Command::new("runsc").arg("--version").output() else {
            return Err(Skipped("runsc is missing; install the package runsc".into()).into());
        };
        ensure!(geteuid().is_root(), Skipped("runsc needs root".into()));
        let process = json!({ "args": ["/bin/sh", "-c", SHELL], "env": ["PATH=/usr/bin"], "cwd": "/" });
        let namespaces = ["pid", "network", "ipc", "uts", "mount"].map(|kind| json!({ "type": kind }));
        let config = json!({
            "ociVersion": "1.0.0",
            "process": process,
            "root": { "path": root::directory(inputs)? },
            "linux": { "namespaces": namespaces },
        });
        fs::create_dir_all(&directory)?;
        fs::write(directory.join("config.json"), config.to_string())?;
        let version = String::from_utf8_lossy(&version.stdout)
            .lines()
            .next()
            .unwrap_or_default()
            .replace("version ", "");
        Ok(Self { version, directory, started: Cell::default() })
    }

    fn flags(&self) -> [String; 5] {
        let state = format!("--root={}", self.directory.join("state").display());
        ["--platform=ptrace", "--overlay", "--network=none", "--ignore-cgroups", &state].map(str::to_owned)
    }

    /// Returns when its first command has. In the foreground, a container dies with its `runsc`.
    pub async fn start(&self) -> Result<Container> {
        self.started.update(|count| count + 1);
        let name = format!("bench-{}-{}", std::process::id(), self.started.get());
        let mut command = tether::command("runsc");
        command.args(self.flags()).args(["run", "--bundle"]).arg(&self.directory).arg(&name);
        let mut container = Container { name, shell: Dialogue::open(&mut command)? };
        container.run("/bin/true").await?;
        Ok(container)
    }

    /// This ends the container. Nothing is synced.
    pub fn checkpoint(&self, container: &Container, image: &Path) -> Result<()> {
        let mut command = Command::new("runsc");
        finish(
            command.args(self.flags()).args(["checkpoint", "--image-path"]).arg(image).arg(&container.name),
        )
    }
}

impl Container {
    pub async fn run(&mut self, script: &str) -> Result<()> {
        let status = self.shell.ask(script).await?;
        ensure!(status == "0", "under runsc, `{script}` exited with {status}");
        Ok(())
    }

    pub async fn close(self) -> Result<()> {
        self.shell.close().await
    }
}
