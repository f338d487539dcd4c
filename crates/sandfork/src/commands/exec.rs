use anyhow::Result;
use clap::Args;

use crate::interrupt::Interrupts;
use crate::options::{Connection, Process};
use crate::{attach, output};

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
    /// Start it in the background with empty input, and print its id for `logs` and `kill`
    #[arg(short, long)]
    detach: bool,
    #[command(flatten)]
    process: Process,
    #[command(flatten)]
    connection: Connection,
}

impl Exec {
    pub async fn execute(self) -> Result<u8> {
        let client = self.connection.client()?;
        if self.detach {
            return output::line(client.start(&self.sandbox, &self.process.into_exec()).await?).map(|()| 0);
        }
        attach::run(&client, &self.sandbox, &self.process.into_exec(), &mut Interrupts::catch()?).await
    }
}
