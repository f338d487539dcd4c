//! Developer tasks, run as `cargo xtask`.

mod bench;
mod lab;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::Parser;

/// What env(1) and timeout(1) return when they, and not their command, have failed.
const OWN_FAILURE: u8 = 125;

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about = "Developer tasks")]
enum Task {
    /// Measure the speed and memory targets, each beside its baseline
    #[command(disable_help_flag = true)]
    Bench(bench::Options),
    /// Run a command as root in an emulated machine that has a working /dev/kvm
    ///
    /// The machine sees this one's files at the same paths, and its changes to them are thrown away. It has
    /// no network and no standard input. /lab/xfs (with reflinks) and /lab/ext4 are scratch disks.
    /// SANDFORK_DATA_DIR and SANDFORK_TEST_DIR point into the first, and hold a prepared guest.
    /// SANDFORK_LAB is 1.
    Lab(lab::Options),
    /// The lab's PID 1
    #[command(name = lab::INIT_TASK, hide = true)]
    LabInit,
}

fn target_dir() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("target")
}

fn main() -> ExitCode {
    let outcome = match Task::parse() {
        Task::Bench(options) => bench::run(&options).map(|never| never),
        Task::Lab(options) => lab::run(&options),
        Task::LabInit => lab::init().map(|never| never),
    };
    ExitCode::from(outcome.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        OWN_FAILURE
    }))
}
