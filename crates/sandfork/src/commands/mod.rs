//! One module for each command.

mod cp;
mod create;
mod doctor;
mod drive;
mod egress;
mod exec;
mod fork;
mod image;
mod kill;
mod logs;
mod ls;
mod mcp;
mod pool;
mod preview;
mod ps;
mod rm;
mod rollback;
mod run;
mod serve;
mod setup;
mod shell;
mod snapshot;
mod stop;
mod suspend;
mod tunnel;

use anyhow::{Result, ensure};
use clap::Subcommand;

use crate::output;

#[derive(Subcommand)]
pub enum Command {
    Run(run::Run),
    Serve(serve::Serve),
    Mcp(mcp::Mcp),
    Setup(setup::Setup),
    Doctor(doctor::Doctor),
    Create(create::Create),
    Ls(ls::Ls),
    Exec(exec::Exec),
    Shell(shell::Shell),
    Ps(ps::Ps),
    Logs(logs::Logs),
    Kill(kill::Kill),
    Cp(cp::Cp),
    Preview(preview::Preview),
    Tunnel(tunnel::Tunnel),
    Egress(egress::Egress),
    Drive(drive::Drive),
    Fork(fork::Fork),
    Rollback(rollback::Rollback),
    Suspend(suspend::Suspend),
    Stop(stop::Stop),
    Rm(rm::Rm),
    Snapshot(snapshot::Snapshot),
    Image(image::Image),
    Pool(pool::Pool),
}

impl Command {
    /// The others only talk to a daemon, and start faster without a pool of threads.
    pub fn hosts_sandboxes(&self) -> bool {
        matches!(self, Self::Run(_) | Self::Serve(_) | Self::Mcp(_) | Self::Setup(_) | Self::Doctor(_))
    }

    /// Returns the exit status.
    pub async fn execute(self) -> Result<u8> {
        match self {
            Self::Run(command) => return command.execute().await,
            Self::Exec(command) => return command.execute().await,
            Self::Shell(command) => return command.execute().await,
            Self::Logs(command) => return command.execute().await,
            Self::Ps(command) => command.execute().await,
            Self::Kill(command) => command.execute().await,
            Self::Preview(command) => command.execute().await,
            Self::Tunnel(command) => command.execute().await,
            Self::Serve(command) => command.execute().await,
            Self::Mcp(command) => command.execute().await,
            Self::Setup(command) => command.execute().await,
            Self::Doctor(command) => command.execute().await,
            Self::Create(command) => command.execute().await,
            Self::Ls(command) => command.execute().await,
            Self::Cp(command) => command.execute().await,
            Self::Egress(command) => command.execute().await,
            Self::Drive(command) => command.execute().await,
            Self::Fork(command) => command.execute().await,
            Self::Rollback(command) => command.execute().await,
            Self::Suspend(command) => command.execute().await,
            Self::Stop(command) => command.execute().await,
            Self::Rm(command) => command.execute().await,
            Self::Snapshot(command) => command.execute().await,
            Self::Image(command) => command.execute().await,
            Self::Pool(command) => command.execute().await,
        }
        .map(|()| 0)
    }
}

/// Tries every key, as `rm` does with files, and fails if any did.
async fn for_each(keys: &[String], act: impl AsyncFn(&str) -> Result<()>) -> Result<()> {
    if let [only] = keys {
        return act(only).await;
    }
    let mut failures = 0;
    for key in keys {
        if let Err(error) = act(key).await {
            output::note(format_args!("{error:#}"));
            failures += 1;
        }
    }
    ensure!(failures == 0, "{failures} of {} failed", keys.len());
    Ok(())
}
