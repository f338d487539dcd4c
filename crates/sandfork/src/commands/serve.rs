use std::net::SocketAddr;

use anyhow::{Context, Result};
use clap::Args;
use futures_util::FutureExt;
use sandfork_core::Config;
use sandfork_server::{PreviewDomain, Server};

use crate::host::{self, Host};
use crate::interrupt::Interrupts;
use crate::options::DEFAULT_ADDRESS;
use crate::output;

/// Run the daemon
///
/// SIGTERM or Ctrl-C suspends every sandbox, and the next daemon wakes them on request. Set SANDFORK_LOG
/// to error, warn, info or debug to change how much is logged.
#[derive(Args)]
#[command(after_help = "Examples:
  sandfork serve
  SANDFORK_TOKEN=$(cat token.txt) sandfork serve --listen 0.0.0.0:7777 --idle-suspend-secs 300")]
pub struct Serve {
    /// The address to listen on; port 0 picks a free one
    #[arg(long, env = "SANDFORK_LISTEN", value_name = "IP:PORT", default_value = DEFAULT_ADDRESS)]
    listen: SocketAddr,
    /// Require this bearer token. Without one, only this user, root and the group `sandfork` may call
    #[arg(long, env = "SANDFORK_TOKEN", hide_env_values = true)]
    token: Option<String>,
    /// Previews are at PORT-ID.DOMAIN. Behind a proxy give its scheme too, as in https://preview.example.com
    #[arg(long, env = "SANDFORK_PREVIEW_DOMAIN", value_name = "DOMAIN", default_value = "localhost")]
    preview_domain: PreviewDomain,
    #[command(flatten)]
    limits: Limits,
    #[command(flatten)]
    host: Host,
}

#[derive(Args)]
#[command(next_help_heading = "Sandboxes")]
struct Limits {
    /// Sandboxes of the default size to keep started ahead of need
    #[arg(long, env = "SANDFORK_WARM_COUNT", value_name = "COUNT", default_value_t = defaults().warm_count)]
    warm_count: u32,
    /// The most sandboxes that may run at once
    #[arg(long, env = "SANDFORK_MAX_SANDBOXES", value_name = "COUNT", default_value_t = defaults().max_sandboxes)]
    max_sandboxes: u32,
    /// Virtual CPUs of a sandbox that names no count
    #[arg(long, env = "SANDFORK_VCPU_COUNT", value_name = "COUNT", default_value_t = defaults().default_vcpu_count)]
    vcpu_count: u32,
    /// Memory of a sandbox that names no size
    #[arg(long, env = "SANDFORK_MEM_SIZE_MIB", value_name = "MIB", default_value_t = defaults().default_mem_size_mib)]
    mem_size_mib: u32,
    /// The most virtual CPUs that a sandbox may ask for
    #[arg(long, env = "SANDFORK_MAX_VCPU_COUNT", value_name = "COUNT", default_value_t = defaults().max_vcpu_count)]
    max_vcpu_count: u32,
    /// The most memory that a sandbox may ask for
    #[arg(long, env = "SANDFORK_MAX_MEM_SIZE_MIB", value_name = "MIB", default_value_t = defaults().max_mem_size_mib)]
    max_mem_size_mib: u32,
    /// Suspend a sandbox after this long unused, unless it names a time of its own [default: never]
    #[arg(long, env = "SANDFORK_IDLE_SUSPEND_SECS", value_name = "SECS")]
    idle_suspend_secs: Option<u32>,
    /// Delete snapshots older than this [default: never]
    #[arg(long, env = "SANDFORK_RETAIN_SECS", value_name = "SECS")]
    retain_secs: Option<u64>,
    /// Delete the oldest snapshots once together they store more than this [default: never]
    #[arg(long, env = "SANDFORK_RETAIN_BYTES", value_name = "BYTES")]
    retain_bytes: Option<u64>,
}

fn defaults() -> Config {
    Config::new(std::path::PathBuf::new())
}

impl Serve {
    pub async fn execute(self) -> Result<()> {
        let mut config = Config {
            warm_count: self.limits.warm_count,
            max_sandboxes: self.limits.max_sandboxes,
            default_vcpu_count: self.limits.vcpu_count,
            default_mem_size_mib: self.limits.mem_size_mib,
            max_vcpu_count: self.limits.max_vcpu_count,
            max_mem_size_mib: self.limits.max_mem_size_mib,
            idle_suspend_secs: self.limits.idle_suspend_secs,
            retain_secs: self.limits.retain_secs,
            retain_bytes: self.limits.retain_bytes,
            ..self.host.daemon_config()?
        };
        let (server, address) = Server::bind(self.listen, self.token)
            .with_context(|| format!("cannot listen on {}", self.listen))?;
        config.uplink.api_port = Some(address.port());
        let mut interrupts = Interrupts::catch()?;
        let core = interrupts.abandon(host::open(config)).await?;
        tracing::info!("{}", host::describe_engine(&core).await);
        // Nobody need be reading, and the sandboxes are running either way.
        let _ = output::line(format_args!("listening on http://{address}"));
        tokio::select! {
            never = server.serve(core.clone(), self.preview_domain) => never,
            _ = interrupts.next() => tracing::info!("stopping: suspending every sandbox"),
        }
        // Stopping short is as safe as a crash: the next daemon adopts whatever still runs.
        interrupts.abandon(core.shutdown().map(Ok)).await
    }
}
