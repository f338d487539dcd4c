//! Flags for what a sandbox may reach, and how fast.

use anyhow::{Context, Result};
use clap::Args;
use sandfork_api::{CreateSandbox, Egress, EgressMode, RateLimit, Secret};

#[derive(Args)]
#[command(next_help_heading = "Network")]
pub struct Rules {
    /// Reach nothing but what --allow names [default: reach the public internet]
    #[arg(long)]
    deny_all: bool,
    /// Reach this domain, *.domain, address or CIDR range. Private addresses need one (repeatable)
    #[arg(long, value_name = "TARGET", value_delimiter = ',')]
    allow: Vec<String>,
    /// Never reach this, whatever --allow says (repeatable)
    #[arg(long, value_name = "TARGET", value_delimiter = ',')]
    deny: Vec<String>,
}

/// The ranges, and the domains.
fn sort(targets: Vec<String>) -> (Vec<String>, Vec<String>) {
    let as_range =
        |target: String| if target.parse::<std::net::Ipv4Addr>().is_ok() { target + "/32" } else { target };
    targets
        .into_iter()
        .map(as_range)
        .partition(|target| target.contains('/') && target.starts_with(char::is_numeric))
}

impl Rules {
    pub fn into_egress(self) -> Egress {
        let ((allow_cidrs, allow_domains), (deny_cidrs, deny_domains)) = (sort(self.allow), sort(self.deny));
        let mode = if self.deny_all { EgressMode::DenyAll } else { EgressMode::AllowAll };
        Egress { mode, allow_cidrs, deny_cidrs, allow_domains, deny_domains }
    }
}

#[derive(Args)]
pub struct Network {
    #[command(flatten)]
    rules: Rules,
    /// Send this shell's $NAME to these domains over HTTPS. The sandbox sees only a placeholder (repeatable)
    #[arg(long, value_name = "NAME@DOMAIN[,DOMAIN]", help_heading = "Network")]
    secret: Vec<String>,
    /// Limit each disk, and each direction of the network
    #[arg(long, value_name = "BYTES", help_heading = "Network")]
    bytes_per_sec: Option<u64>,
    /// The same for disk operations and packets
    #[arg(long, value_name = "COUNT", help_heading = "Network")]
    ops_per_sec: Option<u64>,
}

/// The value is never an argument, since other users can read those.
fn secret(text: &str) -> Result<Secret> {
    let (env, domains) =
        text.split_once('@').filter(|(env, _)| !env.contains('=')).context("--secret takes NAME@DOMAIN")?;
    let value = std::env::var(env)
        .ok()
        .with_context(|| format!("--secret needs the variable {env} to be exported"))?;
    Ok(Secret { env: env.into(), value, domains: domains.split(',').map(str::to_owned).collect() })
}

impl Network {
    pub fn add_to(self, settings: CreateSandbox) -> Result<CreateSandbox> {
        let limit = RateLimit { bandwidth_bytes_per_sec: self.bytes_per_sec, ops_per_sec: self.ops_per_sec };
        Ok(CreateSandbox {
            // Without any rule, a warm image keeps its own.
            egress: Some(self.rules.into_egress()).filter(|egress| *egress != Egress::default()),
            secrets: Some(self.secret.iter().map(|text| secret(text)).collect::<Result<_>>()?),
            rate_limit: Some(limit).filter(|limit| *limit != RateLimit::default()),
            ..settings
        })
    }
}
