use anyhow::Result;
use clap::{Args, Subcommand};
use sandfork_api::{CreatePool, CreateSandbox};
use sandfork_client::Client;

use super::for_each;
use super::image::ImageChoice;
use crate::options::{Connection, Size};
use crate::output;

/// Keep sandboxes of an image and size started ahead of need
///
/// A `create` with the same image and size takes from the pool by itself.
#[derive(Args)]
#[command(after_help = "Examples:
  sandfork pool create workers --image python:3.12-slim --warm 4 --max 20
  sandfork pool ls")]
pub struct Pool {
    #[command(subcommand)]
    verb: Verb,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Subcommand)]
enum Verb {
    /// Add a pool, which fills in the background, and print its id
    Create {
        id: String,
        /// How many to keep ready
        #[arg(long, value_name = "COUNT", default_value_t = 1)]
        warm: u32,
        /// Ready and claimed together; further creates wait [default: no limit]
        #[arg(long, value_name = "COUNT")]
        max: Option<u32>,
        /// How long they wait before they fail [default: 30]
        #[arg(long, value_name = "SECS", requires = "max")]
        wait: Option<u32>,
        #[command(flatten)]
        image: ImageChoice,
        #[command(flatten)]
        size: Size,
    },
    /// List pools
    Ls {
        /// Print a JSON array
        #[arg(long)]
        json: bool,
        /// Print only ids
        #[arg(short, long, conflicts_with = "json")]
        quiet: bool,
    },
    /// Delete pools; sandboxes that came from them live on
    Rm {
        #[arg(required = true, value_name = "POOL")]
        pools: Vec<String>,
    },
}

impl Pool {
    pub async fn execute(self) -> Result<()> {
        let client = self.connection.client()?;
        match self.verb {
            Verb::Create { id, warm: warm_count, max: max_count, wait: wait_secs, image, size } => {
                let image_id = image.obtain(&client).await?.map(|image| image.id);
                let CreateSandbox { vcpu_count, mem_size_mib, disk_size_mib, .. } = size.settings();
                let pool = CreatePool {
                    id,
                    warm_count,
                    image_id,
                    vcpu_count,
                    mem_size_mib,
                    disk_size_mib,
                    max_count,
                    wait_secs,
                };
                output::line(client.add_pool(&pool).await?.id)
            }
            Verb::Ls { json, quiet } => list(&client, json, quiet).await,
            Verb::Rm { pools } => for_each(&pools, async |id| Ok(client.delete_pool(id).await?)).await,
        }
    }
}

async fn list(client: &Client, json: bool, quiet: bool) -> Result<()> {
    let pools = client.pools().await?;
    if json {
        return output::json(&pools);
    }
    if quiet {
        return output::lines(pools.iter().map(|pool| &pool.id));
    }
    let rows = pools.into_iter().map(|pool| {
        [
            pool.id,
            output::or_dash(pool.image_id.as_deref()),
            pool.vcpu_count.to_string(),
            format!("{} MiB", pool.mem_size_mib),
            format!("{}/{}", pool.warm_ready, pool.warm_count),
            pool.claimed.to_string(),
            output::or_dash(pool.max_count.map(|count| count.to_string()).as_deref()),
            pool.last_error.unwrap_or_default(),
        ]
    });
    output::table(["ID", "IMAGE", "VCPUS", "MEMORY", "READY", "CLAIMED", "MAX", "ERROR"], rows)
}
