use anyhow::Result;
use clap::Args;

use crate::attach;
use crate::interrupt::Interrupts;
use crate::options::{Connection, Process};

/// Run a command in a sandbox
///
/// Input, output and the exit status pass through: 128 + N after signal N, 124 after a timeout, and 125 if
/// sandfork itself fails. Background children outlive a command that exits by itself.
#[derive(Args)]
#[command(after_help = "Examples:
  sandfork exec dev -- uname -a
  sandfork exec dev --user user --cwd /home/user -- sh -c 'ls | wc -l'
  sandfork exec dev -- python3 - < script.py")]
pub struct Exec {
    /// The sandbox's id or name
    sandbox: String,
    #[command(flatten)]
    process: Process,
    #[command(flatten)]
    connection: Connection,
}

impl Exec {
    pub async fn execute(self) -> Result<u8> {
        let client = self.connection.client()?;
        attach::run(&client, &self.sandbox, &self.process.into_exec(), &mut Interrupts::catch()?).await
    }
}
