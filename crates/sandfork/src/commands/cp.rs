use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use sandfork_api::{Code, DirEntry};
use sandfork_client::Client;

use crate::interrupt::Interrupts;
use crate::options::Connection;
use crate::{archive, local_file};

/// Copy a file or directory into or out of a sandbox
///
/// As with `cp -r`, the copy goes inside a destination that is a directory, and DIR/. means the content of
/// DIR. Use - for standard input or output, and ./NAME for a local name with a colon.
#[derive(Args)]
#[command(after_help = "Examples:
  sandfork cp data.csv dev:/tmp/
  sandfork cp ./project/. dev:/workspace
  sandfork cp dev:/workspace/results ./results
  sandfork cp dev:/etc/os-release -")]
pub struct Cp {
    /// PATH or SANDBOX:PATH
    source: String,
    /// SANDBOX:PATH or PATH
    destination: String,
    #[command(flatten)]
    connection: Connection,
}

impl Cp {
    pub async fn execute(self) -> Result<()> {
        let client = self.connection.client()?;
        let copy = async {
            match (in_sandbox(&self.source), in_sandbox(&self.destination)) {
                (None, Some((key, to))) => copy_in(&client, &self.source, key, to).await,
                (Some((key, from)), None) => copy_out(&client, key, from, &self.destination).await,
                _ => bail!("exactly one of the two paths must be in a sandbox, as SANDBOX:PATH"),
            }
        };
        // Dropping the copy removes its half-written file.
        Interrupts::catch()?.abandon(copy).await
    }
}

async fn copy_in(client: &Client, from: &str, key: &str, to: &str) -> Result<()> {
    let source = Path::new(from);
    if local_file::is_standard_stream(source) {
        return Ok(client.upload(key, to, local_file::read(source).await?).await?);
    }
    let metadata = source.metadata().with_context(|| format!("cannot read {from}"))?;
    let into_directory = match stat_target(client, key, to).await {
        Ok(existing) => existing.is_dir,
        Err(error) if error.code() == Some(Code::FileNotFound) => to.ends_with('/'),
        Err(error) => return Err(error.into()),
    };
    let to = destination(from, to, into_directory);
    if metadata.is_dir() {
        return archive::send(client, source, key, &to).await;
    }
    client.upload(key, &to, local_file::read(source).await?).await?;
    Ok(client.chmod(key, &to, metadata.permissions().mode() & 0o777).await?)
}

async fn copy_out(client: &Client, key: &str, from: &str, to: &str) -> Result<()> {
    let source = stat_target(client, key, from).await?;
    let streaming = local_file::is_standard_stream(Path::new(to));
    let into_directory = !streaming && (to.ends_with('/') || Path::new(to).is_dir());
    let named = to;
    let to = destination(from, named, into_directory);
    // An earlier copy from a guest may have put the link there.
    ensure!(
        to == named || !Path::new(&to).is_symlink(),
        "{to} is a symbolic link; name it to copy through it"
    );
    if source.is_dir {
        ensure!(
            !streaming,
            "{from} is a directory; to stream it, run `sandfork exec {key} -- tar -c {from}`"
        );
        return archive::receive(client, key, from, Path::new(&to)).await;
    }
    let mode = if source.is_symlink { 0o644 } else { source.mode & 0o755 };
    local_file::write(Path::new(&to), mode, client.download(key, from).await?).await
}

/// Sees through a symbolic link to a directory.
async fn stat_target(client: &Client, key: &str, path: &str) -> sandfork_client::Result<DirEntry> {
    let entry = client.stat(key, path).await?;
    if entry.is_symlink {
        Ok(client.stat(key, &format!("{path}/")).await.unwrap_or(entry))
    } else {
        Ok(entry)
    }
}

fn in_sandbox(argument: &str) -> Option<(&str, &str)> {
    argument.split_once(':').filter(|(key, _)| !key.is_empty() && !key.contains(['/', '.']))
}

/// Made of the user's own words alone, so a guest has no say in where its files land.
fn destination(from: &str, to: &str, into_directory: bool) -> String {
    match from.trim_end_matches('/').rsplit('/').next() {
        Some(name) if into_directory && !matches!(name, "" | "." | "..") => {
            format!("{}/{name}", to.trim_suffix('/'))
        }
        _ => to.to_owned(),
    }
}
