//! Which names gave a guest which addresses.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

/// Programs keep addresses well past their TTL, but an address does not stay with its owner for ever.
const LIFETIME: Duration = Duration::from_hours(1);
const MAX_ADDRESSES: usize = 4096;
const MAX_NAMES: usize = 8;

#[derive(Default)]
pub struct Resolved(HashMap<Ipv4Addr, Vec<(String, Instant)>>);

impl Resolved {
    pub fn note(&mut self, ip: Ipv4Addr, name: &str) {
        if self.0.len() >= MAX_ADDRESSES {
            let mut times: Vec<_> = self.0.values().map(|names| names[0].1).collect();
            let (_, &mut median, _) = times.select_nth_unstable(MAX_ADDRESSES / 2);
            self.0.retain(|_, names| names[0].1 > median);
        }
        let names = self.0.entry(ip).or_default();
        names.retain(|(known, _)| known != name);
        names.insert(0, (name.into(), Instant::now()));
        names.truncate(MAX_NAMES);
    }

    /// The latest first.
    pub fn names(&self, ip: Ipv4Addr) -> Vec<String> {
        let fresh = self.0.get(&ip).into_iter().flatten().filter(|(_, at)| at.elapsed() < LIFETIME);
        fresh.map(|(name, _)| name.clone()).collect()
    }
}
