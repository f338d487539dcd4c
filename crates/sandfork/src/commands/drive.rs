use anyhow::Result;
use clap::{Args, Subcommand};
use sandfork_api::AttachDrive;

use super::for_each;
use crate::options::Connection;
use crate::output;

/// Manage disks that outlive sandboxes
#[derive(Args)]
#[command(after_help = "Examples:
  drive=$(sandfork drive create 1024)
  sandfork create --drive \"$drive:/data\"")]
pub struct Drive {
    #[command(subcommand)]
    verb: Verb,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Subcommand)]
enum Verb {
    /// Make an empty ext4 drive, and print its id
    Create {
        #[arg(value_name = "MIB")]
        size: u32,
    },
    /// List drives, and who holds them
    Ls {
        /// Print a JSON array
        #[arg(long)]
        json: bool,
    },
    /// Delete drives, with all their data
    Rm {
        #[arg(required = true)]
        drives: Vec<String>,
    },
}

impl Drive {
    pub async fn execute(self) -> Result<()> {
        let client = self.connection.client()?;
        match self.verb {
            Verb::Create { size } => output::line(client.create_drive(size).await?.id),
            Verb::Rm { drives } => for_each(&drives, async |id| Ok(client.delete_drive(id).await?)).await,
            Verb::Ls { json: true } => output::json(&client.drives().await?),
            Verb::Ls { json: false } => {
                let rows = client.drives().await?.into_iter().map(|drive| {
                    let holders = drive.attached_to.into_iter();
                    let holders: Vec<_> = holders
                        .map(|held| held.holder + if held.read_only { " (read-only)" } else { "" })
                        .collect();
                    [
                        drive.id,
                        format!("{} MiB", drive.size_mib),
                        output::age(drive.created_at_unix),
                        holders.join(", "),
                    ]
                });
                output::table(["ID", "SIZE", "AGE", "ATTACHED TO"], rows)
            }
        }
    }
}

/// Reads `ID[:PATH][:ro]`.
pub fn attachment(text: &str) -> Result<AttachDrive, std::convert::Infallible> {
    let (rest, read_only) = (text.trim_suffix(":ro"), text.ends_with(":ro"));
    let (id, mount_path) = rest.split_once(':').map_or((rest, None), |(id, path)| (id, Some(path.into())));
    Ok(AttachDrive { id: id.into(), read_only, mount_path })
}
