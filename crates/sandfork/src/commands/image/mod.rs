mod obtain;

use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, Subcommand};
pub use obtain::ImageChoice;
use obtain::Wanted;
use sandfork_api::CreateImage;
use sandfork_client::Client;

use super::for_each;
use crate::options::Connection;
use crate::output;

/// Add, list and delete the images that sandboxes start from
#[derive(Args)]
#[command(after_help = "Examples:
  sandfork image pull python:3.12-slim --id python
  docker save app >app.tar && sandfork image import app.tar --id app
  sandfork image warm $(sandfork snapshot create dev) --id ready
  sandfork create --image ready")]
pub struct Image {
    #[command(subcommand)]
    verb: Verb,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Subcommand)]
enum Verb {
    /// Fetch an image from a registry, and print its id
    Pull {
        /// Such as python:3.12-slim, or registry.example.com/team/app@sha256:...
        reference: String,
        /// [default: made from the reference]
        #[arg(long)]
        id: Option<String>,
    },
    /// Copy an image from a file on the daemon's host, and print its id
    Import {
        /// An OCI layout, a `docker save` tar, a tar of a root file system, or an ext4 file
        path: PathBuf,
        /// [default: made from the path]
        #[arg(long)]
        id: Option<String>,
        /// Which image, if it holds several
        #[arg(long = "ref", value_name = "NAME")]
        name: Option<String>,
    },
    /// Make an image whose sandboxes start with a snapshot's processes running, and print its id
    Warm {
        /// The snapshot's id
        snapshot: String,
        #[arg(long)]
        id: String,
    },
    /// List images
    Ls {
        /// Print a JSON array
        #[arg(long)]
        json: bool,
        /// Print only ids
        #[arg(short, long, conflicts_with = "json")]
        quiet: bool,
    },
    /// Delete images that no sandbox, held snapshot or pool uses
    Rm {
        #[arg(required = true, value_name = "IMAGE")]
        images: Vec<String>,
    },
}

impl Image {
    pub async fn execute(self) -> Result<()> {
        let client = self.connection.client()?;
        let (Wanted(request), id) = match self.verb {
            Verb::Pull { reference, id } => (Wanted::reference(&reference)?, id),
            Verb::Import { path, id, name } => (Wanted::path(&path, name)?, id),
            Verb::Warm { snapshot, id } => {
                (Wanted(CreateImage { snapshot_id: Some(snapshot), ..CreateImage::default() }), Some(id))
            }
            Verb::Ls { json, quiet } => return list(&client, json, quiet).await,
            Verb::Rm { images } => {
                return for_each(&images, async |id| Ok(client.delete_image(id).await?)).await;
            }
        };
        let wanted = Wanted(CreateImage { id: id.unwrap_or(request.id), ..request });
        output::line(wanted.add(&client).await?.id)
    }
}

async fn list(client: &Client, json: bool, quiet: bool) -> Result<()> {
    let images = client.images().await?.images;
    if json {
        return output::json(&images);
    }
    if quiet {
        return output::lines(images.iter().map(|image| &image.id));
    }
    let rows = images.into_iter().map(|image| {
        let source = image.r#ref.or(image.path).or(image.snapshot_id.map(|id| format!("snapshot {id}")));
        [
            image.id,
            format!("{} MiB", image.size_mib),
            output::age(image.created_at_unix),
            output::or_dash(image.in_use_by.as_deref()),
            output::or_dash(source.as_deref()),
        ]
    });
    output::table(["ID", "SIZE", "AGE", "IN USE BY", "SOURCE"], rows)
}
