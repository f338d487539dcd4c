//! The `sandfork` command: the daemon, and a client of it.

mod archive;
mod attach;
mod commands;
mod host;
mod interrupt;
mod local_file;
mod network;
mod options;
mod output;
mod terminal;

use std::process::ExitCode;

use clap::Parser;
use tokio::runtime::Builder;

use commands::Command;
use interrupt::{Interrupted, status_after};

/// How `run`, `exec`, `shell` and `logs` fail, so that it is not mistaken for their command's own status.
const OWN_FAILURE: u8 = 125;

/// Linux microVMs that start in milliseconds, snapshot and fork.
#[derive(Parser)]
#[command(
    version,
    after_help = "Examples:
  sandfork run -- python3 -c 'print(6 * 7)'     one throwaway sandbox; needs no daemon
  sandfork serve &                              the daemon, which the other commands talk to
  sandfork create --name dev
  sandfork exec dev -- uname -a
  sandfork fork dev --count 8"
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

fn main() -> ExitCode {
    sandfork_core::run_jail_helper_if_asked();
    let passes_status_on = std::env::args_os()
        .nth(1)
        .is_some_and(|name| ["run", "exec", "shell", "logs"].iter().any(|&known| name == known));
    let failure = |usual| if passes_status_on { OWN_FAILURE } else { usual };
    ExitCode::from(match Cli::try_parse().map(|cli| execute(cli.command)) {
        Ok(Ok(status)) => status,
        Ok(Err(error)) if let Some(&Interrupted(signal)) = error.downcast_ref() => status_after(signal),
        Ok(Err(error)) => {
            output::note(format_args!("{error:#}"));
            failure(1)
        }
        Err(usage) => {
            let _ = usage.print();
            if usage.use_stderr() { failure(2) } else { 0 }
        }
    })
}

fn execute(command: Command) -> anyhow::Result<u8> {
    let mut builder =
        if command.hosts_sandboxes() { Builder::new_multi_thread() } else { Builder::new_current_thread() };
    let runtime = builder.enable_all().build()?;
    let outcome = runtime.block_on(command.execute());
    // A thread may be blocked on a pipe or terminal for ever.
    runtime.shutdown_background();
    outcome
}
