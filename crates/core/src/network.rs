//! A sandbox's egress policy, secrets and rate limit, from its settings to its [`Network`].

use std::sync::Arc;

use sandfork_api::{Egress, RateLimit, Result, Secret, Verdict};
use sandfork_net::{Network, Policy, Secrets};
use sandfork_protocol::network::CA_BUNDLE;
use sandfork_store::{KeptSecret, Settings};

use crate::host::Host;
use crate::{Core, validate};

/// For programs that bring a list of authorities of their own.
const BUNDLE_VARIABLES: [&str; 5] =
    ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "PIP_CERT", "NODE_EXTRA_CA_CERTS"];
/// What both engines take, and far above any device.
const MAX_RATE: u64 = 1 << 40;

impl Host {
    /// Also checks every setting that concerns it.
    pub fn network(&self, settings: &Settings) -> Result<Arc<Network>> {
        let secrets =
            Secrets::parse(settings.secrets.iter().map(|kept| (&kept.secret, kept.placeholder.as_str())))?;
        let limit = settings.rate_limit.map(checked_limit).transpose()?.unwrap_or_default();
        Ok(Network::new(self.uplink.clone(), Policy::parse(&settings.egress)?, secrets, limit))
    }

    /// What a process needs, below the sandbox's own variables, to trust what the host has the guest trust.
    pub fn trust_variables(&self, settings: &Settings) -> impl Iterator<Item = (String, String)> {
        let is_needed = self.uplink.has_extra_certificates() || !settings.secrets.is_empty();
        BUNDLE_VARIABLES.into_iter().filter(move |_| is_needed).map(|name| (name.into(), CA_BUNDLE.into()))
    }
}

fn checked_limit(limit: RateLimit) -> Result<RateLimit> {
    if limit == RateLimit::default() {
        return validate::invalid("rate_limit needs bandwidth_bytes_per_sec, ops_per_sec or both".into());
    }
    validate::within(
        "rate_limit.bandwidth_bytes_per_sec",
        limit.bandwidth_bytes_per_sec.unwrap_or(1),
        1..=MAX_RATE,
    )?;
    validate::within("rate_limit.ops_per_sec", limit.ops_per_sec.unwrap_or(1), 1..=MAX_RATE).map(|_| limit)
}

/// Gives each secret a placeholder, which is all that the guest gets.
pub fn add_secrets(settings: &mut Settings, secrets: Vec<Secret>) -> Result<()> {
    for secret in secrets {
        if settings.secrets.iter().take(1000).any(|kept| kept.secret.env == secret.env) {
            return validate::invalid(format!("two secrets have the env {:.80?}", secret.env));
        }
        let placeholder = format!("sandfork-secret-{}", uuid::Uuid::new_v4().simple());
        settings.env.insert(secret.env.clone(), placeholder.clone());
        settings.secrets.push(KeptSecret { secret, placeholder });
    }
    Ok(())
}

impl Core {
    pub fn egress(&self, key: &str) -> Result<Egress> {
        Ok(self.0.registry.find(key)?.record().settings.egress.clone())
    }

    /// Replaces the whole policy, and cuts the connections that the new one does not allow.
    pub async fn set_egress(&self, key: &str, egress: Egress) -> Result<()> {
        self.0.registry.find(key)?.set_egress(egress).await
    }

    /// Oldest first.
    pub fn egress_log(&self, key: &str) -> Result<Vec<Verdict>> {
        Ok(self.0.registry.find(key)?.network.verdicts())
    }
}
