use anyhow::Result;
use clap::Args;

use crate::host::{self, Host};
use crate::interrupt::Interrupts;
use crate::output;

/// Prepare the kernel, the default image and its template
///
/// `serve` and `run` do this too when they have to. It is safe to interrupt, and to run beside a daemon.
#[derive(Args)]
#[command(after_help = "Examples:
  sandfork setup
  sandfork setup --data-dir /srv/sandfork --engine firecracker")]
pub struct Setup {
    /// Also prepare the code interpreter's image
    #[arg(long)]
    interpreter: bool,
    #[command(flatten)]
    host: Host,
}

impl Setup {
    pub async fn execute(self) -> Result<()> {
        let config = self.host.private_config()?;
        let data_dir = config.data_dir.clone();
        let mut interrupts = Interrupts::catch()?;
        let core = interrupts.abandon(host::open(config)).await?;
        if self.interpreter {
            let progress = std::sync::Arc::new(|step: &str| output::note(step));
            interrupts.abandon(async { Ok(core.prepare_interpreter(progress).await?) }).await?;
        }
        let engine = host::describe_engine(&core).await;
        core.shutdown().await;
        output::lines([engine, format!("ready in {}", data_dir.display())])
    }
}
