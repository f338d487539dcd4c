//! Network rules. E2B lets an allowed address through whatever is denied; our policy does the opposite.

use std::net::Ipv4Addr;

use axum::extract::State;
use sandfork_api::{Code, Egress, EgressMode, Result};
use serde::Deserialize;
use serde_json::{Value, json};

use super::Context;
use super::unsupported::{Rest, refusal};
use crate::reply::{Reply, no_content};
use crate::request::{Json, Key};

/// Of each list. Cutting holes into ranges multiplies them.
const MAX_ENTRIES: usize = 256;

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Network {
    allow_out: Option<Vec<String>>,
    deny_out: Option<Vec<String>>,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    pub allow_public_traffic: Option<bool>,
    expose_localhost_ports: Option<bool>,
    #[serde(flatten)]
    rest: Rest,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Cidr {
    first: u32,
    prefix: u32,
}

impl Cidr {
    fn new(address: u32, prefix: u32) -> Self {
        Self { first: address & u32::MAX.unbounded_shl(32 - prefix), prefix }
    }

    /// A bare address too.
    fn parse(text: &str) -> Option<Self> {
        let (address, prefix) = text.split_once('/').unwrap_or((text, "32"));
        Some(Self::new(
            address.parse::<Ipv4Addr>().ok()?.into(),
            prefix.parse().ok().filter(|&bits| bits <= 32)?,
        ))
    }

    fn contains(self, other: Self) -> bool {
        other.prefix >= self.prefix && Self::new(other.first, self.prefix) == self
    }

    /// The ranges that cover it, but for `holes`.
    fn without(self, holes: &[Self]) -> Vec<Self> {
        if holes.iter().any(|hole| hole.contains(self)) {
            return Vec::new();
        }
        if !holes.iter().any(|&hole| self.contains(hole)) {
            return vec![self];
        }
        let halves = [0, 1 << (31 - self.prefix)].map(|bit| Self::new(self.first | bit, self.prefix + 1));
        halves.into_iter().flat_map(|half| half.without(holes)).collect()
    }

    fn text(&self) -> String {
        format!("{}/{}", Ipv4Addr::from(self.first), self.prefix)
    }
}

impl Network {
    pub fn egress(self, allow_internet_access: Option<bool>) -> Result<Egress> {
        self.rest.refuse()?;
        (self.expose_localhost_ports != Some(false))
            .ok_or_else(|| refusal("hiding loopback's ports", "turn allow_public_traffic off"))?;
        let (allowed, denied) = (self.allow_out.unwrap_or_default(), self.deny_out.unwrap_or_default());
        (allowed.len().max(denied.len()) <= MAX_ENTRIES).ok_or_else(|| {
            Code::InvalidRequest.because(format!("allowOut and denyOut may hold {MAX_ENTRIES} entries"))
        })?;
        let holes: Vec<_> = allowed.iter().filter_map(|entry| Cidr::parse(entry)).collect();
        // Guests have no IPv6, so there is none to deny.
        let denied = denied.iter().filter(|entry| !entry.contains(':')).map(|entry| {
            let bad = || {
                Code::InvalidRequest.because(format!("denyOut: {entry:.100?} is no address or CIDR range"))
            };
            Cidr::parse(entry).ok_or_else(bad)
        });
        let denied = denied.collect::<Result<Vec<_>>>()?;
        let closed = allow_internet_access.or(self.allow_internet_access) == Some(false)
            || denied.iter().any(|range| range.prefix == 0);
        let denied = denied.into_iter().filter(|_| !closed).flat_map(|range| range.without(&holes));
        Ok(Egress {
            mode: if closed { EgressMode::DenyAll } else { EgressMode::AllowAll },
            allow_cidrs: holes.iter().map(Cidr::text).collect(),
            deny_cidrs: denied.map(|range| range.text()).collect(),
            allow_domains: allowed.into_iter().filter(|entry| Cidr::parse(entry).is_none()).collect(),
            deny_domains: Vec::new(),
        })
    }
}

pub fn describe(egress: &Egress, public_traffic: Option<bool>) -> Value {
    let everything = (egress.mode == EgressMode::DenyAll).then(|| Cidr::new(0, 0).text());
    json!({
        "allowOut": egress.allow_cidrs.iter().chain(&egress.allow_domains).collect::<Vec<_>>(),
        "denyOut": everything.iter().chain(&egress.deny_cidrs).collect::<Vec<_>>(),
        "allowPublicTraffic": public_traffic == Some(true),
    })
}

pub async fn update(State(context): State<Context>, Key(id): Key, Json(network): Json<Network>) -> Reply {
    (network.allow_public_traffic.is_none())
        .ok_or_else(|| refusal("changing allow_public_traffic", "set it when creating the sandbox"))?;
    context.core.set_egress(&id, network.egress(None)?).await?;
    no_content()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Few enough that they overlap.
    fn ranges() -> impl Strategy<Value = Vec<Cidr>> {
        prop::collection::vec(
            (0..64u32, prop_oneof![0..2u32, 26..=32u32]).prop_map(|(at, bits)| Cidr::new(at, bits)),
            0..4,
        )
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn the_policy_passes_what_the_rules_pass(allowed in ranges(), denied in ranges(), address in 0..70u32) {
            let texts = |ranges: &[Cidr]| ranges.iter().map(Cidr::text).collect::<Vec<_>>();
            let (allowed, denied) = (texts(&allowed), texts(&denied));
            let names = |list: &[String]| list.iter().any(|text| Cidr::parse(text).unwrap().contains(Cidr::new(address, 32)));
            let rules = Network { allow_out: Some(allowed.clone()), deny_out: Some(denied.clone()), ..Network::default() };
            let policy = rules.egress(None).unwrap();
            let passes = !names(&policy.deny_cidrs) && (names(&policy.allow_cidrs) || policy.mode == EgressMode::AllowAll);
            prop_assert_eq!(passes, names(&allowed) || !names(&denied));
        }
    }
}
