//! Builds the benchmarks with all that they need, and runs them.
//!
//! They are a program of their own so that one build serves both them and `sandfork`, and so that the lab does
//! not wait for the engine to compile.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

#[derive(clap::Args)]
pub struct Options {
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<OsString>,
}

pub fn run(options: &Options) -> Result<!> {
    let target = crate::target_dir();
    // Run directly, as in the lab, it takes what is already built.
    if let Some(cargo) = env::var_os("CARGO") {
        build(cargo_build(&cargo, &target).args(["--release", "-p", "sandfork", "-p", "sandfork-bench"]))?;
        build(
            cargo_build(&cargo, &target)
                .args(["--profile", "agent", "--target", "x86_64-unknown-linux-gnu", "-p", "bare-agent"])
                .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static\x1f-Crelocation-model=static"),
        )?;
    }
    let program = target.join("release/sandfork-bench");
    Err(Command::new(&program).args(&options.arguments).exec())
        .with_context(|| format!("cannot run {}, which `cargo xtask bench` builds", program.display()))
}

fn cargo_build(cargo: &OsStr, target: &Path) -> Command {
    let mut command = Command::new(cargo);
    command.current_dir(env!("CARGO_MANIFEST_DIR")).args(["build", "--target-dir"]).arg(target);
    // `cargo run` set these for this package. Build scripts that watch them would run again.
    for (name, _) in env::vars_os() {
        if ["CARGO_PKG_", "CARGO_MANIFEST_"]
            .iter()
            .any(|own| name.as_encoded_bytes().starts_with(own.as_bytes()))
        {
            command.env_remove(name);
        }
    }
    command
}

fn build(command: &mut Command) -> Result<()> {
    ensure!(command.status().context("cannot run cargo")?.success(), "the build failed");
    Ok(())
}
