//! Developer tasks, run as `cargo xtask`.

mod lab;

use std::process::ExitCode;

use clap::Parser;

/// What env(1) and timeout(1) return when they, and not their command, have failed.
const OWN_FAILURE: u8 = 125;

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about = "Developer tasks")]
enum Task {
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

fn main() -> ExitCode {
    let outcome = match Task::parse() {
        Task::Lab(options) => lab::run(&options),
        Task::LabInit => lab::init().map(|never| never),
    };
    ExitCode::from(outcome.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        OWN_FAILURE
    }))
}
