use std::io::IsTerminal;

use anyhow::{Context, Result};
use clap::Args;
use sandfork_api::{Code, Exit};
use sandfork_client::{ProcessEvent, ProcessInput, ProcessOutput, Terminal};
use tokio::io::AsyncReadExt;
use tokio::signal::unix::{SignalKind, signal};

use crate::interrupt::Interrupts;
use crate::options::Connection;
use crate::terminal::{self, RawMode};
use crate::{attach, output};

/// Ctrl-]
const DETACH_KEY: u8 = 0x1d;
/// Ctrl-D
const END_OF_INPUT_KEY: u8 = 0x04;

/// Open a login shell in a sandbox
///
/// Ctrl-] detaches, and leaves the shell running. The exit status is the shell's, or 125 if sandfork itself
/// fails.
#[derive(Args)]
#[command(after_help = "Examples:
  sandfork shell dev --user user
  sandfork shell dev --attach $(sandfork ps dev --terminals --quiet | tail -1)")]
pub struct Shell {
    /// The sandbox's id or name
    sandbox: String,
    /// Log in as this user [default: root]
    #[arg(short, long, value_name = "USER[:GROUP]")]
    user: Option<String>,
    /// Start in this directory [default: the user's home]
    #[arg(short = 'w', long, value_name = "DIR")]
    cwd: Option<String>,
    /// Take over a running terminal
    #[arg(long, value_name = "ID", conflicts_with_all = ["user", "cwd"])]
    attach: Option<String>,
    #[command(flatten)]
    connection: Connection,
}

impl Shell {
    pub async fn execute(self) -> Result<u8> {
        let (cols, rows) = terminal::size().unzip();
        let terminal = Terminal { cols, rows, user: self.user, cwd: self.cwd, attach: self.attach };
        let (input, output) = self.connection.client()?.terminal(&self.sandbox, &terminal).await?;
        let mut id = String::new();
        let ending = Interrupts::catch()?
            .abandon(async {
                let mut screen = RawMode::enter().context("cannot set up the terminal")?;
                tokio::select! {
                    ending = show(output, &mut screen, &mut id) => ending,
                    Err(error) = relay_keys(input) => Err(error),
                }
            })
            .await;
        let way_back = format!("sandfork shell {} --attach {id}", self.sandbox);
        match ending {
            Ok(Some(exit)) => Ok(attach::status(&exit)),
            Ok(None) => {
                output::note(format_args!("detached; to return: {way_back}"));
                Ok(0)
            }
            Err(error)
                if error.downcast_ref().and_then(sandfork_client::Error::code) == Some(Code::Interrupted) =>
            {
                Err(anyhow::anyhow!("{error}\nthe shell lives on with the sandbox: {way_back}"))
            }
            Err(error) => Err(error),
        }
    }
}

/// Returns the exit, or `None` after a detach.
async fn show(mut output: ProcessOutput, screen: &mut RawMode, id: &mut String) -> Result<Option<Exit>> {
    let mut stdout = tokio::io::stdout();
    loop {
        match output.next().await? {
            ProcessEvent::Stdout(bytes) | ProcessEvent::Stderr(bytes) => {
                screen.observe(&bytes);
                attach::write_now(&mut stdout, &bytes).await?;
            }
            ProcessEvent::Attached { id: given, .. } => *id = given,
            ProcessEvent::Skipped(_) => {}
            ProcessEvent::Detached => return Ok(None),
            ProcessEvent::Exit(exit) => return Ok(Some(exit)),
        }
    }
}

/// A failure to send is left for the output to report: the shell may simply have exited.
async fn relay_keys(mut input: ProcessInput) -> Result<()> {
    let mut resized = signal(SignalKind::window_change())?;
    let typed_by_hand = std::io::stdin().is_terminal();
    let (mut stdin, mut buffer) = (tokio::io::stdin(), vec![0; 16 * 1024]);
    loop {
        let length = tokio::select! {
            length = stdin.read(&mut buffer) => length.context("cannot read standard input")?,
            _ = resized.recv() => {
                if let Some((cols, rows)) = terminal::size() {
                    let _ = input.resize(cols, rows).await;
                }
                continue;
            }
        };
        let keys = &buffer[..length];
        if keys.is_empty() {
            // One key is lost if it comes while the shell is changing the terminal's mode.
            while input.write(&[END_OF_INPUT_KEY]).await.is_ok() {
                tokio::time::sleep(std::time::Duration::from_secs(1)).await;
            }
            return Ok(());
        }
        let detach_at = keys.iter().position(|&key| typed_by_hand && key == DETACH_KEY);
        let _ = input.write(&keys[..detach_at.unwrap_or(length)]).await;
        if detach_at.is_some() {
            let _ = input.detach().await;
            return Ok(());
        }
    }
}
