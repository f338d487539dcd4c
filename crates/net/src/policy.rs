//! Whether a destination is allowed. It does no I/O: the caller brings the facts.

use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use sandfork_api::{Code, Egress, EgressMode, Result};

use crate::domain::{Domains, MAX_ENTRIES};

const fn range(first: [u8; 4], prefix: u8) -> Ipv4Net {
    Ipv4Net::new_assert(Ipv4Addr::from_octets(first), prefix)
}

/// These name no single machine, and Linux takes the first for the host itself.
const UNROUTABLE: [Ipv4Net; 2] = [range([0, 0, 0, 0], 8), range([224, 0, 0, 0], 3)];
/// Addresses that stand for names which only the upstream proxy can resolve.
pub const STAND_INS: Ipv4Net = range([198, 18, 0, 0], 15);
const NOT_PUBLIC: [Ipv4Net; 9] = [
    range([10, 0, 0, 0], 8),
    range([100, 64, 0, 0], 10),
    range([127, 0, 0, 0], 8),
    // Azure's hosts serve their machines' configuration at this address.
    range([168, 63, 129, 16], 32),
    range([169, 254, 0, 0], 16),
    range([172, 16, 0, 0], 12),
    range([192, 0, 0, 0], 24),
    range([192, 168, 0, 0], 16),
    STAND_INS,
];

/// The range that keeps `ip` from being public, if there is one.
pub fn private_range(ip: Ipv4Addr, is_hosts_own: bool) -> Option<Ipv4Net> {
    NOT_PUBLIC.into_iter().find(|range| range.contains(&ip)).or(is_hosts_own.then(|| ip.into()))
}

pub fn parse_cidr(text: &str) -> Result<Ipv4Net, String> {
    let range: Result<Ipv4Net, _> = text.parse();
    range
        .map(|range| range.trunc())
        .map_err(|_| format!("{text:.100?} is not an IPv4 range like 192.0.2.0/24"))
}

fn parse_cidrs(field: &str, entries: &[String]) -> Result<Vec<Ipv4Net>> {
    let ranges = match entries.len() {
        ..=MAX_ENTRIES => entries.iter().map(|entry| parse_cidr(entry)).collect(),
        _ => Err(format!("it has more than {MAX_ENTRIES} entries")),
    };
    ranges.map_err(|why| Code::InvalidRequest.because(format!("{field}: {why}")))
}

#[derive(Debug)]
pub struct Policy {
    mode: EgressMode,
    allow_cidrs: Vec<Ipv4Net>,
    deny_cidrs: Vec<Ipv4Net>,
    allow_domains: Domains,
    deny_domains: Domains,
}

pub(crate) struct Facts<'a> {
    pub ip: Ipv4Addr,
    /// As [`private_range`] gives it, unless the operator has opened the address.
    pub private: Option<Ipv4Net>,
    /// The names for which the host's resolver gave this address.
    pub names: &'a [String],
}

/// What let a connection through.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Grant {
    Address,
    /// Others may share the address, so the connection must ask for an allowed name.
    Name,
}

pub(crate) type Refusal = String;

impl Policy {
    pub fn parse(egress: &Egress) -> Result<Self> {
        Ok(Self {
            mode: egress.mode,
            allow_cidrs: parse_cidrs("egress.allow_cidrs", &egress.allow_cidrs)?,
            deny_cidrs: parse_cidrs("egress.deny_cidrs", &egress.deny_cidrs)?,
            allow_domains: Domains::parse("egress.allow_domains", &egress.allow_domains)?,
            deny_domains: Domains::parse("egress.deny_domains", &egress.deny_domains)?,
        })
    }

    fn lists(&self, name: &str) -> bool {
        self.allow_domains.contains(name) && !self.deny_domains.contains(name)
    }

    pub(crate) fn judge_lookup(&self, name: &str) -> Result<(), Refusal> {
        self.judge_name(
            if self.mode == EgressMode::AllowAll { Grant::Address } else { Grant::Name },
            Some(name),
        )
    }

    /// The names whose addresses a verdict needs, beyond those that the guest has asked for. It may have asked
    /// before a fork, or have asked someone else.
    pub(crate) fn names_to_resolve(&self, known: &[String]) -> Vec<String> {
        let is_open = self.mode == EgressMode::AllowAll;
        let denied = self.deny_domains.exact().filter(|_| is_open || !self.allow_cidrs.is_empty());
        let needs_allowed = !is_open && !known.iter().any(|name| self.lists(name));
        let allowed = self.allow_domains.exact().filter(|name| needs_allowed && self.lists(name));
        denied.chain(allowed).cloned().collect()
    }

    pub(crate) fn judge(&self, Facts { ip, private, names }: &Facts<'_>) -> Result<Grant, Refusal> {
        if UNROUTABLE.iter().any(|range| range.contains(ip)) {
            return Err("the address names no single machine".into());
        }
        if let Some(range) = self.deny_cidrs.iter().find(|range| range.contains(ip)) {
            return Err(format!("deny_cidrs has {range}"));
        }
        let mut allowing = self.allow_cidrs.iter().filter(|range| range.contains(ip));
        let by_address = allowing.any(|range| private.is_none_or(|private| private.contains(range)));
        if let Some(private) = private.filter(|_| !by_address) {
            return Err(format!(
                "the address is not public, and allow_cidrs has no entry for it inside {private}"
            ));
        }
        let by_name = names.iter().any(|name| self.lists(name));
        match (names.iter().find(|name| self.deny_domains.contains(name)), self.mode) {
            (Some(_), _) if by_name => Ok(Grant::Name),
            (Some(denied), _) => Err(format!("the address belongs to {denied}, which is in deny_domains")),
            _ if by_address => Ok(Grant::Address),
            (_, EgressMode::DenyAll) if by_name => Ok(Grant::Name),
            (_, EgressMode::DenyAll) => Err("the mode is deny_all, and no rule allows the address".into()),
            // Nobody can list the addresses of a wildcard.
            _ if self.deny_domains.has_wildcard() && names.is_empty() => {
                Err("deny_domains has a wildcard, and the sandbox's resolver did not give the address".into())
            }
            _ => Ok(Grant::Address),
        }
    }

    /// Whether what a connection asks for can change the verdict.
    pub(crate) fn checks_names(&self, grant: Grant) -> bool {
        grant == Grant::Name || !self.deny_domains.is_empty()
    }

    /// Judges the name in a TLS greeting or an HTTP request.
    pub(crate) fn judge_name(&self, grant: Grant, name: Option<&str>) -> Result<(), Refusal> {
        match name {
            Some(name) if self.deny_domains.contains(name) => Err("the name is in deny_domains".into()),
            _ if grant == Grant::Address || name.is_some_and(|name| self.lists(name)) => Ok(()),
            Some(_) => Err("the name is not in allow_domains".into()),
            None => Err("only names are allowed at this address, and the connection gave none".into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn judge(egress: &Egress, ip: Ipv4Addr, names: &[&str]) -> Option<Grant> {
        let names: Vec<_> = names.iter().map(ToString::to_string).collect();
        Policy::parse(egress)
            .unwrap()
            .judge(&Facts { ip, private: private_range(ip, false), names: &names })
            .ok()
    }

    fn around(ip: Ipv4Addr, prefix: u8) -> Vec<String> {
        vec![format!("{ip}/{prefix}")]
    }

    fn mode() -> impl Strategy<Value = EgressMode> {
        prop_oneof![Just(EgressMode::AllowAll), Just(EgressMode::DenyAll)]
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_denied_range_beats_everything(ip: Ipv4Addr, denied in 0..=32u8, allowed in 0..=32u8, mode in mode()) {
            let (allow_cidrs, deny_cidrs) = (around(ip, allowed), around(ip, denied));
            let egress = Egress { mode, allow_cidrs, deny_cidrs, allow_domains: vec!["a.test".into()], deny_domains: vec![] };
            prop_assert_eq!(judge(&egress, ip, &["a.test"]), None);
        }

        #[test]
        fn a_private_address_needs_an_entry_inside_its_range(
            range in prop::sample::select(&NOT_PUBLIC[..]), host: u32, prefix in 0..=32u8, mode in mode(),
        ) {
            let ip = range.network() | (range.hostmask() & Ipv4Addr::from(host));
            let egress = Egress { mode, allow_cidrs: around(ip, prefix), allow_domains: vec!["a.test".into()], ..Egress::default() };
            prop_assert_eq!(judge(&egress, ip, &["a.test"]).is_some(), prefix >= range.prefix_len());
        }

        #[test]
        fn any_text_is_parsed_or_quoted(entry in "[ -~]{0,40}|[0-9./]{0,20}") {
            if let Err(error) = Policy::parse(&Egress { deny_cidrs: vec![entry.clone()], ..Egress::default() }) {
                let quoted = format!("{entry:?}");
                prop_assert!(error.message.contains(&quoted));
            }
        }
    }

    #[test]
    fn a_denied_name_takes_its_address_along_unless_an_allowed_one_shares_it() {
        let ip = Ipv4Addr::new(203, 0, 113, 1);
        let mut egress = Egress { deny_domains: vec!["bad.test".into()], ..Egress::default() };
        assert_eq!(judge(&egress, ip, &[]), Some(Grant::Address));
        assert_eq!(judge(&egress, ip, &["alias.test", "bad.test"]), None);
        egress.allow_domains.push("alias.test".into());
        assert_eq!(judge(&egress, ip, &["alias.test", "bad.test"]), Some(Grant::Name));
        egress.deny_domains.push("*.bad.test".into());
        assert_eq!((judge(&egress, ip, &[]), judge(&egress, ip, &["c.test"])), (None, Some(Grant::Address)));
    }
}
