//! The lab: an emulated machine in which KVM works, because QEMU emulates AMD's virtualization.
//!
//! It never opens the host's `/dev/kvm`. Its root is the host's, shared by virtiofsd, under an overlay in
//! memory. Its PID 1 is this same program, which gets its job and reports back over one serial port.
//! Its disks and sockets have no names and its processes die with this one, so nothing needs cleaning up.

mod disks;
mod init;
mod machine;
mod process;
mod share;
mod system;
mod wire;

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};
use std::{env, fs};

use anyhow::{Context, Result, bail};

pub use init::init;
use machine::Machine;
use wire::{Job, Report};

pub const INIT_TASK: &str = "lab-init";

const BOOT_TIMEOUT: Duration = Duration::from_mins(3);
const PASSED_VARIABLES: [&str; 5] = ["LANG", "PATH", "RUST_BACKTRACE", "RUST_LOG", "TERM"];

#[derive(clap::Args)]
pub struct Options {
    /// Processors. With more than one, QEMU 7.2's emulation of AMD-V crashes busy guests
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=64))]
    cpus: u8,
    /// Memory, in MiB
    #[arg(long, default_value_t = 8192, value_parser = clap::value_parser!(u32).range(512..))]
    memory: u32,
    /// Size of each scratch disk, in GiB
    #[arg(long, default_value_t = 64, value_parser = clap::value_parser!(u32).range(1..=4096))]
    disk: u32,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// Runs the command in a new lab, and returns its exit code.
pub fn run(options: &Options) -> Result<u8> {
    let target = crate::target_dir();
    let state = target.join("lab");
    fs::create_dir_all(&state).with_context(|| format!("cannot create {}", state.display()))?;

    // The integration suite prepares the same directory, so only one of us pays for it.
    let test_dir = env::var_os("SANDFORK_TEST_DIR").map_or_else(|| target.join("test-data"), PathBuf::from);
    let guest_dir = std::path::absolute(test_dir.join("base/guest"))?;
    let base = sandfork_image::prepare_base(&guest_dir, &|step| eprintln!("lab: {step}"))?;

    let disks = [disks::xfs(&state, options.disk, &guest_dir, &base)?, disks::ext4(&state, options.disk)?];
    let (mut machine, mut port) = Machine::start(options, &base, disks)?;
    let job = Job {
        command: options.command.clone(),
        environment: environment(),
        directory: env::current_dir().context("cannot read the working directory")?.into(),
        drivers: sandfork_image::read_drivers(&base.drivers)?,
    };
    match attend(&mut port, &job) {
        Err(error) if error.is::<wire::Lost>() => bail!("{error}. Its last words:\n{}", machine.last_words()),
        outcome => outcome,
    }
}

fn environment() -> Vec<(OsString, OsString)> {
    let passed = env::vars_os().filter(|(name, _)| {
        name.to_str().is_some_and(|name| name.starts_with("SANDFORK_") || PASSED_VARIABLES.contains(&name))
    });
    let own = [
        ("HOME", "/root"),
        ("SANDFORK_LAB", "1"),
        ("SANDFORK_DATA_DIR", system::DATA_DIR),
        ("SANDFORK_TEST_DIR", system::TEST_DIR),
    ];
    passed.chain(own.map(|(name, value)| (name.into(), value.into()))).collect()
}

fn attend(port: &mut UnixStream, job: &Job) -> Result<u8> {
    port.set_read_timeout(Some(BOOT_TIMEOUT))?;
    loop {
        match wire::receive(port)? {
            Report::WantsJob => wire::send(port, job)?,
            Report::WantsTime => {
                wire::send(port, &SystemTime::now())?;
                port.set_read_timeout(None)?;
            }
            Report::Stdout(bytes) => {
                relay(io::stdout(), &bytes).context("cannot write to standard output")?
            }
            Report::Stderr(bytes) => relay(io::stderr(), &bytes).context("cannot write to standard error")?,
            Report::Exited(code) => return Ok(code),
        }
    }
}

fn relay(mut output: impl Write, bytes: &[u8]) -> io::Result<()> {
    output.write_all(bytes)?;
    output.flush()
}
