mod tree;

use std::io::IsTerminal;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{Args, Subcommand};
use indicatif::HumanBytes;
use sandfork_api::{Code, ForkSnapshot, SnapshotFilter};
use sandfork_client::Client;

use super::for_each;
use crate::interrupt::Interrupts;
use crate::options::Connection;
use crate::{local_file, output};

/// Make, list, start from and move snapshots
#[derive(Args)]
#[command(after_help = "Examples:
  snapshot=$(sandfork snapshot create dev)
  sandfork snapshot fork $snapshot --count 4
  sandfork snapshot tree
  sandfork snapshot export $snapshot - | ssh other sandfork snapshot import -")]
pub struct Snapshot {
    #[command(subcommand)]
    verb: Verb,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Subcommand)]
enum Verb {
    /// Checkpoint a sandbox, which keeps running, and print the snapshot's id
    Create {
        /// The sandbox's id or name
        sandbox: String,
        /// End the sandbox; its name passes to the snapshot
        #[arg(long)]
        stop: bool,
    },
    /// List snapshots
    Ls(Listing),
    /// Show what came from what: snapshots, history and live sandboxes
    Tree,
    /// Start a sandbox from a snapshot, which moves to history, and print its id
    Resume {
        #[command(flatten)]
        start: Start,
        /// Delete the snapshot instead
        #[arg(long)]
        discard: bool,
    },
    /// Start sandboxes from a snapshot, which stays, and print their ids
    Fork {
        #[command(flatten)]
        start: Start,
        /// How many; all start or none does
        #[arg(short = 'n', long, default_value_t = 1)]
        count: u32,
        /// A name for a single fork
        #[arg(long)]
        name: Option<String>,
    },
    /// Start a sandbox from a snapshot in history, which stays, and print its id
    Restore(Start),
    /// Delete snapshots, held or in history; what came from them is unharmed
    Rm {
        #[arg(required = true, value_name = "SNAPSHOT")]
        snapshots: Vec<String>,
    },
    /// Write a snapshot as one self-contained archive
    Export {
        snapshot: String,
        /// - for standard output
        file: PathBuf,
    },
    /// Read an exported archive, and print the snapshot's id
    Import {
        /// - for standard input
        file: PathBuf,
    },
}

#[derive(Args)]
struct Start {
    /// The snapshot's id
    snapshot: String,
    /// Boot afresh from its disk, without its memory and processes
    #[arg(long)]
    no_memory: bool,
}

#[derive(Args)]
struct Listing {
    /// List those that a resume has moved to history
    #[arg(long)]
    history: bool,
    /// Only those taken of this sandbox
    #[arg(long, value_name = "SANDBOX_ID")]
    source: Option<String>,
    /// Only the children of this snapshot
    #[arg(long, value_name = "SNAPSHOT")]
    parent: Option<String>,
    /// Print a JSON array
    #[arg(long)]
    json: bool,
    /// Print only ids
    #[arg(short, long, conflicts_with = "json")]
    quiet: bool,
}

impl Snapshot {
    pub async fn execute(self) -> Result<()> {
        let client = self.connection.client()?;
        match self.verb {
            Verb::Create { sandbox, stop } => output::line(client.snapshot(&sandbox, stop).await?),
            Verb::Ls(listing) => list(&client, listing).await,
            Verb::Tree => tree::show(&client).await,
            Verb::Resume { start, discard } => {
                output::line(client.resume(&start.snapshot, !discard, !start.no_memory).await?)
            }
            Verb::Fork { start, count, name } => {
                let request = ForkSnapshot { count: Some(count), name };
                output::lines(client.fork_snapshot(&start.snapshot, &request, !start.no_memory).await?.ids)
            }
            Verb::Restore(start) => output::line(client.restore(&start.snapshot, !start.no_memory).await?),
            Verb::Rm { snapshots } => for_each(&snapshots, async |id| delete(&client, id).await).await,
            Verb::Export { snapshot, file } => {
                let to_terminal = local_file::is_standard_stream(&file) && std::io::stdout().is_terminal();
                ensure!(!to_terminal, "an archive is not for a terminal: name a file, or redirect it");
                // Private, because a snapshot holds the sandbox's memory and environment.
                let export = async { local_file::write(&file, 0o600, client.export(&snapshot).await?).await };
                Interrupts::catch()?.abandon(export).await
            }
            Verb::Import { file } => output::line(client.import(local_file::read(&file).await?).await?),
        }
    }
}

async fn delete(client: &Client, id: &str) -> Result<()> {
    match client.delete_snapshot(id).await {
        Err(error) if error.code() == Some(Code::SnapshotNotFound) => {
            Ok(client.delete_from_history(id).await?)
        }
        outcome => Ok(outcome?),
    }
}

async fn list(client: &Client, listing: Listing) -> Result<()> {
    let filter = SnapshotFilter { source_sandbox_id: listing.source, parent_snapshot_id: listing.parent };
    let mut snapshots = if listing.history {
        client.snapshot_history(&filter).await
    } else {
        client.snapshots(&filter).await
    }?;
    snapshots.sort_by_key(|snapshot| snapshot.created_at_unix);
    if listing.json {
        return output::json(&snapshots);
    }
    if listing.quiet {
        return output::lines(snapshots.iter().map(|snapshot| &snapshot.id));
    }
    let rows = snapshots.into_iter().map(|snapshot| {
        [
            snapshot.id,
            output::or_dash(snapshot.name.as_deref()),
            snapshot.source_sandbox_id,
            HumanBytes(snapshot.size_bytes).to_string(),
            output::age(snapshot.created_at_unix),
            output::tags(&snapshot.tags),
        ]
    });
    output::table(["ID", "NAME", "SANDBOX", "SIZE", "AGE", "TAGS"], rows)
}
