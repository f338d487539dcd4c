use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use sandfork_api::{Code, CreateSandbox, Exec, Image};
use sandfork_client::Client;
use sandfork_core::Config;

use super::image::ImageChoice;
use crate::host::{self, Host};
use crate::interrupt::{Interrupted, Interrupts};
use crate::network::Network;
use crate::options::{Connection, Process, Size};
use crate::{archive, attach, output};

const WORKSPACE: &str = "/workspace";

/// Run a command in a throwaway sandbox
///
/// It needs no daemon, and uses one only when given its URL. Input, output and the exit status pass
/// through: 128 + N after signal N, 124 after a timeout, and 125 if sandfork itself fails.
#[derive(Args)]
#[command(after_help = "Examples:
  sandfork run -- python3 -c 'print(6 * 7)'
  sandfork run --image node:26 -- node --version
  sandfork run --copy . --memory 2048 -- python3 -m unittest
  sandfork run --user user --timeout 60 -- bash < script.sh")]
pub struct Run {
    /// Copy this directory to /workspace, and start there. Nothing is copied back
    #[arg(long, value_name = "DIR")]
    copy: Option<PathBuf>,
    #[command(flatten)]
    image: ImageChoice,
    /// Ask the registry what the image's tag means now, even if an earlier run has pulled it
    #[arg(long, requires = "image", conflicts_with = "url")]
    pull: bool,
    #[command(flatten)]
    size: Size,
    #[command(flatten)]
    process: Process,
    #[command(flatten)]
    network: Network,
    #[command(flatten)]
    connection: Connection,
    #[command(flatten)]
    host: Host,
}

impl Run {
    pub async fn execute(self) -> Result<u8> {
        let mut exec = self.process.into_exec();
        let copy = self.copy.as_deref();
        if let Some(dir) = copy {
            dir.read_dir().with_context(|| format!("cannot copy {}", dir.display()))?;
            let cwd = exec.cwd.map_or(WORKSPACE.into(), |cwd| Path::new(WORKSPACE).join(cwd));
            exec.cwd = Some(cwd.display().to_string());
        }
        let mut settings =
            CreateSandbox { ephemeral: Some(true), ..self.network.add_to(self.size.settings())? };
        let mut interrupts = Interrupts::catch()?;

        if self.connection.url.is_none() {
            let (boot_default, pull_always) = (self.image.is_default(), self.pull);
            let config = Config { boot_default, pull_always, ..self.host.private_config()? };
            let core = interrupts.abandon(host::open(config)).await?;
            return host::lend(core, async |client| {
                adopt(interrupts.abandon(self.image.obtain(client)).await?, &mut settings, &mut exec);
                let id = interrupts.abandon(async { Ok(client.create(&settings).await?) }).await?;
                work(client, &id, copy, &exec, &mut interrupts).await
            })
            .await;
        }

        let client = self.connection.client()?;
        adopt(interrupts.abandon(self.image.obtain(&client)).await?, &mut settings, &mut exec);
        let mut creating = std::pin::pin!(async { Ok(client.create(&settings).await?) });
        let (id, outcome) = match interrupts.abandon(&mut creating).await {
            Ok(id) => (id.clone(), work(&client, &id, copy, &exec, &mut interrupts).await),
            // The daemon finishes the create regardless, and only its id lets us undo it.
            Err(error) if error.is::<Interrupted>() => (interrupts.abandon(creating).await?, Err(error)),
            Err(error) => return Err(error),
        };
        match interrupts.abandon(async { Ok(client.destroy(&id).await) }).await? {
            Err(error) if error.code() != Some(Code::SandboxNotFound) => {
                output::note(format_args!("sandbox {id} is left behind: {error}"));
            }
            _ => {}
        }
        outcome
    }
}

/// The image's user is spelt out, so that a copy can be given to that user.
fn adopt(image: Option<Image>, settings: &mut CreateSandbox, exec: &mut Exec) {
    if let Some(image) = image {
        settings.image_id = Some(image.id);
        exec.user = exec.user.take().or(image.user);
    }
}

async fn work(
    client: &Client,
    id: &str,
    copy: Option<&Path>,
    exec: &Exec,
    interrupts: &mut Interrupts,
) -> Result<u8> {
    if let Some(dir) = copy {
        interrupts.abandon(fill_workspace(client, id, dir, exec.user.as_deref())).await?;
    }
    attach::run(client, id, exec, interrupts).await
}

async fn fill_workspace(client: &Client, id: &str, dir: &Path, owner: Option<&str>) -> Result<()> {
    archive::send(client, dir, id, WORKSPACE).await?;
    if let Some(owner) = owner {
        let args = ["-R", "--", owner, WORKSPACE].map(str::to_owned).into();
        let chown =
            Exec { command: "chown".into(), args: Some(args), user: Some("0".into()), ..Exec::default() };
        let output = client.exec(id, &chown).await?;
        ensure!(output.exit.exit_code == 0, "cannot give {WORKSPACE} to {owner}: {}", output.stderr.trim());
    }
    Ok(())
}
