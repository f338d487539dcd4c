use anyhow::Result;
use clap::Args;
use sandfork_api::{AttachDrive, CreateSandbox, Map};

use super::image::ImageChoice;
use crate::network::Network;
use crate::options::{Connection, Size, pair};
use crate::output;

/// Start a sandbox, and print its id
#[derive(Args)]
#[command(after_help = "Examples:
  sandfork create --name dev --memory 2048
  sandfork create --image node:26
  id=$(sandfork create --tag job=42 --ttl 600 --ephemeral)")]
pub struct Create {
    /// A name that works wherever the id does
    #[arg(long)]
    name: Option<String>,
    /// A tag to find it by (repeatable)
    #[arg(long, value_name = "KEY=VALUE", value_parser = pair)]
    tag: Vec<(String, String)>,
    /// An environment variable for all its commands (repeatable)
    #[arg(short, long, value_name = "KEY=VALUE", value_parser = pair)]
    env: Vec<(String, String)>,
    #[command(flatten)]
    image: ImageChoice,
    #[command(flatten)]
    size: Size,
    /// Suspend it after this long unused; any request wakes it
    #[arg(long, value_name = "SECS")]
    idle_suspend: Option<u32>,
    /// Stop it after this long
    #[arg(long, value_name = "SECS")]
    ttl: Option<u32>,
    /// Keep no snapshot when it stops
    #[arg(long)]
    ephemeral: bool,
    /// Attach a drive, mounted at PATH if one is given (repeatable)
    #[arg(long, value_name = "ID[:PATH][:ro]", value_parser = super::drive::attachment)]
    drive: Vec<AttachDrive>,
    #[command(flatten)]
    network: Network,
    #[command(flatten)]
    connection: Connection,
}

impl Create {
    pub async fn execute(self) -> Result<()> {
        let client = self.connection.client()?;
        let settings = CreateSandbox {
            image_id: self.image.obtain(&client).await?.map(|image| image.id),
            name: self.name,
            tags: Some(Map::from_iter(self.tag)),
            env: Some(Map::from_iter(self.env)),
            idle_suspend_secs: self.idle_suspend,
            ttl_secs: self.ttl,
            ephemeral: Some(self.ephemeral),
            drives: Some(self.drive),
            ..self.network.add_to(self.size.settings())?
        };
        output::line(client.create(&settings).await?)
    }
}
