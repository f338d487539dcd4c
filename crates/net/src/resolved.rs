//! Which names gave a guest which addresses.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::time::{Duration, SystemTime};

/// Programs keep addresses well past their TTL, but an address does not stay with its owner for ever.
const LIFETIME: Duration = Duration::from_hours(1);
const MAX_ADDRESSES: usize = 4096;
const MAX_NAMES: usize = 8;

const MAX_HANDED_ON: usize = 256;

/// An address, the name that gave it, and when.
pub type Lookup = (Ipv4Addr, String, SystemTime);

#[derive(Default)]
pub struct Resolved(HashMap<Ipv4Addr, Vec<(String, SystemTime)>>);

impl Resolved {
    pub fn note(&mut self, (ip, name, at): Lookup) {
        if self.0.len() >= MAX_ADDRESSES {
            let mut times: Vec<_> = self.0.values().map(|names| names[0].1).collect();
            let (_, &mut median, _) = times.select_nth_unstable(MAX_ADDRESSES / 2);
            self.0.retain(|_, names| names[0].1 > median);
        }
        let names = self.0.entry(ip).or_default();
        names.retain(|(known, _)| *known != name);
        names.insert(0, (name, at));
        names.truncate(MAX_NAMES);
    }

    pub fn latest(&self) -> Vec<Lookup> {
        let all = self
            .0
            .iter()
            .flat_map(|(&ip, names)| names.iter().map(move |(name, at)| (ip, name.clone(), *at)));
        let mut all: Vec<_> = all.collect();
        all.sort_unstable_by_key(|&(.., at)| at);
        all.split_off(all.len().saturating_sub(MAX_HANDED_ON))
    }

    /// The latest first.
    pub fn names(&self, ip: Ipv4Addr) -> Vec<String> {
        let fresh = self
            .0
            .get(&ip)
            .into_iter()
            .flatten()
            .filter(|(_, at)| at.elapsed().unwrap_or_default() < LIFETIME);
        fresh.map(|(name, _)| name.clone()).collect()
    }
}
