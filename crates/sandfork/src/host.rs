//! Hosts sandboxes in this process: as the daemon, or privately for one command.

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Args;
use clap::builder::BoolishValueParser;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use rustix::process::{Resource, Rlimit, geteuid, getrlimit, setrlimit};
use sandfork_client::Client;
use sandfork_core::{Config, Core, EngineChoice, Ipv4Net, Proxy, Role, UplinkConfig, parse_cidr};
use sandfork_server::Server;
use tracing_subscriber::EnvFilter;

use crate::options::DEFAULT_ADDRESS;
use crate::output;

#[derive(Args)]
#[command(next_help_heading = "Host")]
pub struct Host {
    /// Where guests, snapshots and records live [default: ~/.local/share/sandfork; /var/lib/sandfork for root]
    #[arg(long, env = "SANDFORK_DATA_DIR", value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// auto, firecracker or qemu
    #[arg(long, env = "SANDFORK_ENGINE", default_value = "auto")]
    engine: EngineChoice,
    /// The Firecracker binary [default: the one on PATH, else a download]
    #[arg(long, env = "SANDFORK_FIRECRACKER", value_name = "FILE")]
    firecracker: Option<PathBuf>,
    /// Run virtual machines unconfined, with all of this user's rights
    #[arg(long, env = "SANDFORK_NO_JAIL", value_parser = BoolishValueParser::new())]
    no_jail: bool,
    /// Refuse images that unpack to more than this
    #[arg(long, env = "SANDFORK_MAX_IMAGE_MIB", value_name = "MIB", default_value_t = max_image_mib())]
    max_image_mib: u32,
    /// A registry that may be reached over plain HTTP, as those on loopback may (repeatable)
    #[arg(long, env = "SANDFORK_INSECURE_REGISTRY", value_name = "HOST[:PORT]", value_delimiter = ',')]
    insecure_registry: Vec<String>,
    /// Treat this private range as public for every sandbox, as for a local package mirror (repeatable)
    #[arg(long, env = "SANDFORK_OPEN_CIDR", value_name = "CIDR", value_delimiter = ',', value_parser = parse_cidr)]
    open_cidr: Vec<Ipv4Net>,
    /// Send guests' TCP to public addresses through this HTTP proxy
    #[arg(long, env = "SANDFORK_UPSTREAM_PROXY", value_name = "URL", hide_env_values = true)]
    upstream_proxy: Option<Proxy>,
    /// Have guests trust the authorities in this PEM file (repeatable)
    #[arg(long, env = "SANDFORK_CA_CERT", value_name = "FILE")]
    ca_cert: Vec<PathBuf>,
}

impl Host {
    pub fn daemon_config(self) -> Result<Config> {
        let data_dir = self.data_dir.map_or_else(default_data_dir, Ok)?;
        let defaults = Config::new(std::path::absolute(data_dir).context("bad --data-dir")?);
        Ok(Config {
            engine: self.engine,
            firecracker: self.firecracker,
            jail: !self.no_jail,
            role: Role::Daemon,
            max_image_mib: self.max_image_mib,
            insecure_registries: self.insecure_registry,
            uplink: UplinkConfig {
                open_ranges: self.open_cidr,
                proxy: self.upstream_proxy,
                ca_files: self.ca_cert,
                // `serve` puts its own here. Any other command may be running beside a daemon.
                api_port: DEFAULT_ADDRESS.parse().ok().map(|address: std::net::SocketAddr| address.port()),
            },
            ..defaults
        })
    }

    pub fn private_config(self) -> Result<Config> {
        Ok(Config { role: Role::Private, warm_count: 0, ..self.daemon_config()? })
    }
}

fn max_image_mib() -> u32 {
    Config::new(PathBuf::new()).max_image_mib
}

fn default_data_dir() -> Result<PathBuf> {
    if geteuid().is_root() {
        return Ok("/var/lib/sandfork".into());
    }
    let xdg = std::env::var_os("XDG_DATA_HOME").map(PathBuf::from).filter(|dir| dir.is_absolute());
    let shared = xdg.or_else(|| Some(std::env::home_dir()?.join(".local/share")));
    Ok(shared.context("this user has no home directory: pass --data-dir")?.join("sandfork"))
}

/// Every sandbox, caller and tunnelled connection holds descriptors.
pub fn raise_file_limit() -> Result<()> {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit })
        .context("cannot raise the limit on open files")
}

/// Starts the core, showing the steps of any set-up that it has to do first.
pub async fn open(config: Config) -> Result<Core> {
    start_logging(if config.role == Role::Daemon { "info" } else { "error" })?;
    raise_file_limit()?;

    let style = ProgressStyle::with_template("{spinner} {elapsed}").expect("a valid template");
    let spinner = ProgressBar::new_spinner().with_style(style).with_finish(ProgressFinish::AndClear);
    // The core may keep the callback, which must not keep the spinner on screen.
    let while_opening = spinner.downgrade();
    let someone_waits = config.role == Role::Private && io::stderr().is_terminal();
    let progress = move |step: &str| match while_opening.upgrade() {
        Some(spinner) => {
            spinner.suspend(|| output::note(step));
            spinner.enable_steady_tick(Duration::from_millis(100));
        }
        None if someone_waits => output::note(step),
        None => tracing::info!("{step}"),
    };
    Core::open(config, Arc::new(progress)).await
}

fn start_logging(default: &str) -> Result<()> {
    let directives = std::env::var("SANDFORK_LOG").unwrap_or_else(|_| default.into());
    // Below this level the WebSocket library logs whole messages. The others would log whenever a guest likes.
    let quiet = "tungstenite=info,hickory=off,rustls=off";
    let filter = EnvFilter::try_new(format!("{directives},{quiet}")).context("bad SANDFORK_LOG")?;
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal())
        .with_target(false)
        .log_internal_errors(false)
        .init();
    Ok(())
}

/// Which engine runs, and why.
pub async fn describe_engine(core: &Core) -> String {
    let engine = core.status().await.engine;
    let cost = if engine.emulated { ". Emulation runs code about 20 times slower than the host" } else { "" };
    format!("engine {} {}: {}{cost}", engine.name, engine.version, engine.reason)
}

/// Serves a private core to `work` alone, then ends the core and all its sandboxes.
pub async fn lend<T>(core: Core, work: impl AsyncFnOnce(&Client) -> Result<T>) -> Result<T> {
    let outcome = async {
        let dir = tempfile::Builder::new()
            .prefix("sandfork-")
            .permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700))
            .tempdir()
            .context("cannot make a temporary directory")?;
        let socket = dir.path().join("api");
        let server =
            Server::bind_unix(&socket).with_context(|| format!("cannot listen on {}", socket.display()))?;
        let client = Client::over_unix_socket(&socket)?;
        tokio::select! {
            outcome = work(&client) => outcome,
            never = server.serve(core.clone(), Default::default()) => never,
        }
    }
    .await;
    core.shutdown().await;
    outcome
}
