//! Builds the guest's agent as a static binary, for the library to embed.

use std::env;
use std::path::PathBuf;
use std::process::Command;

const TARGET: &str = "x86_64-unknown-linux-gnu";

fn main() {
    for input in ["../agent", "../protocol", "../../Cargo.toml", "../../Cargo.lock"] {
        println!("cargo::rerun-if-changed={input}");
    }
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    // One place for every configuration of this crate, so that lints, tests and builds compile the agent once.
    let shared = out.ancestors().find(|directory| directory.ends_with("build")).unwrap_or(&out).join("agent");
    let status = Command::new(env::var_os("CARGO").expect("cargo sets CARGO"))
        .args(["build", "--locked", "--package", "sandfork-agent", "--profile", "agent", "--target", TARGET])
        .env("CARGO_TARGET_DIR", &shared)
        .env("CARGO_BUILD_BUILD_DIR", &shared)
        // This also keeps the user's flags, such as `target-cpu=native`, away from guests.
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static\x1f-Crelocation-model=static")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()
        .expect("cargo runs");
    assert!(status.success(), "the agent did not build");
    std::fs::copy(shared.join(TARGET).join("agent/sandfork-agent"), out.join("agent"))
        .expect("the agent was built");
}
