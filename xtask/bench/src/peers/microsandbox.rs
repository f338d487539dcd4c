//! microsandbox through its Python SDK. It needs KVM, and runs only in the lab.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::{Dialogue, finish, root};
use crate::bench::{SHAPE, in_lab};
use crate::inputs::{Inputs, note};
use crate::report::Skipped;
use crate::tether;

pub const VERSION: &str = "0.7.11";
const DRIVER: &str = include_str!("drive_microsandbox.py");
/// Written last, so an environment without it is unfinished.
const INSTALLED: &str = "installed";

fn environment(inputs: &Inputs) -> PathBuf {
    inputs.cache.join(format!("microsandbox-{VERSION}"))
}

/// Fetches its wheel and makes its image. Runs none of its code.
pub fn install(inputs: &Inputs) -> Result<()> {
    let environment = environment(inputs);
    if !environment.join(INSTALLED).exists() {
        note(&format!("installing microsandbox into {}", environment.display()));
        finish(Command::new("python3").args(["-m", "venv", "--clear"]).arg(&environment))?;
        let wheel = format!("microsandbox=={VERSION}");
        finish(Command::new(environment.join("bin/pip")).args(["install", "--only-binary=:all:", &wheel]))?;
        std::fs::write(environment.join(INSTALLED), "")?;
    }
    root::archive(inputs).map(drop)
}

pub struct Microsandbox(Dialogue);

impl Microsandbox {
    /// Returns with the image loaded into `home`.
    pub async fn open(inputs: &Inputs, home: &Path) -> Result<Self> {
        let how =
            "run `cargo xtask bench --prepare`, then `cargo xtask lab -- target/release/xtask bench peer`";
        ensure!(in_lab(), Skipped(format!("microsandbox runs only in the lab; {how}")));
        // It would open any /dev/kvm, and one with no processor behind it can take the host down.
        sandfork_engine::hardware_virtualization().context("microsandbox must not run here")?;
        let environment = environment(inputs);
        ensure!(environment.join(INSTALLED).exists(), Skipped(format!("microsandbox is missing; {how}")));

        note("loading the image into microsandbox");
        let mut command = tether::command(environment.join("bin/python"));
        command.args(["-I", "-c", DRIVER]).arg(root::archive(inputs)?).env("MSB_HOME", home);
        command.args([SHAPE.vcpus, SHAPE.memory_mib].map(|number| number.to_string()));
        let mut peer = Self(Dialogue::open(&mut command)?);
        peer.time("load").await?;
        Ok(peer)
    }

    /// Has the driver do one of its steps, and returns its milliseconds.
    pub async fn time(&mut self, step: &str) -> Result<f64> {
        let answer = self.0.ask(step).await.with_context(|| format!("microsandbox's {step}"))?;
        answer.parse().with_context(|| format!("microsandbox's driver said {answer:?}"))
    }

    pub async fn close(self) -> Result<()> {
        self.0.close().await
    }
}
