use std::time::Instant;

use anyhow::{Result, ensure};
use clap::Args;
use sandfork_api::{CreateSandbox, Exec};
use sandfork_core::{Config, Core, Finding, Level};

use crate::host::{self, Host};
use crate::interrupt::{Interrupted, Interrupts};
use crate::output;

/// Say what this host can do, what is missing and how to fix it
///
/// Once `setup` has run, it also starts a sandbox. Exits 1 if there is a problem.
#[derive(Args)]
#[command(after_help = "Examples:
  sandfork doctor
  sandfork doctor --engine firecracker")]
pub struct Doctor {
    #[command(flatten)]
    host: Host,
}

impl Doctor {
    pub async fn execute(self) -> Result<()> {
        let config = self.host.private_config()?;
        let findings = sandfork_core::diagnose(&config);
        for Finding { level, subject, text } in &findings {
            report(*level, subject, text)?;
        }
        let mut healthy = !findings.iter().any(|finding| finding.level == Level::Problem);
        let prepared =
            findings.iter().any(|finding| finding.subject == "guest" && finding.level == Level::Ok);
        if healthy && prepared {
            match start_one(config).await {
                Ok(text) => report(Level::Ok, "sandbox", &text)?,
                Err(error) if error.is::<Interrupted>() => return Err(error),
                Err(error) => {
                    report(Level::Problem, "sandbox", &format!("{error:#}"))?;
                    healthy = false;
                }
            }
        }
        ensure!(healthy, "this host cannot run sandboxes until the problems above are fixed");
        Ok(())
    }
}

fn report(level: Level, subject: &str, text: &str) -> Result<()> {
    let level = match level {
        Level::Ok => "ok",
        Level::Warning => "warning",
        Level::Problem => "PROBLEM",
    };
    let mut label = format!("{level:8} {subject}");
    output::lines(text.lines().map(|line| format!("{:20} {line}", std::mem::take(&mut label))))
}

async fn start_one(config: Config) -> Result<String> {
    let mut interrupts = Interrupts::catch()?;
    let core = interrupts.abandon(host::open(config)).await?;
    let outcome = interrupts.abandon(first_command(&core)).await;
    core.shutdown().await;
    outcome
}

async fn first_command(core: &Core) -> Result<String> {
    let started = Instant::now();
    let id = core.create(CreateSandbox::default(), None).await?;
    let uname = Exec { command: "uname".into(), args: Some(vec!["-sr".into()]), ..Exec::default() };
    let output = core.guest(&id).await?.exec(uname).await?;
    ensure!(output.exit.exit_code == 0, "its first command failed: {}", output.stderr);
    Ok(format!(
        "started and ran a command in {} ms, on {}",
        started.elapsed().as_millis(),
        output.stdout.trim()
    ))
}
