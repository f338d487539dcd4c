//! A sandbox's latest verdicts, so that its user can see why a connection failed.

use std::collections::VecDeque;
use std::net::SocketAddrV4;
use std::sync::Mutex;
use std::time::SystemTime;

use sandfork_api::{Outcome, Protocol, Verdict};

use crate::hold;

const MAX_ENTRIES: usize = 1000;
/// A verdict that equals one of this many latest is counted there, so that retries push nothing out.
const MERGED_WITHIN: usize = 16;

#[derive(Default)]
pub struct Log(Mutex<VecDeque<Verdict>>);

impl Log {
    pub fn add(
        &self,
        protocol: Protocol,
        address: Option<SocketAddrV4>,
        domain: Option<&str>,
        verdict: Outcome,
        reason: Option<String>,
    ) {
        let (address, domain) = (address.map(|address| address.to_string()), domain.map(str::to_owned));
        let at_unix = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let mut new = Verdict { at_unix, protocol, address, domain, verdict, reason, count: 1 };
        let mut log = hold(&self.0);
        let is_same = |old: &Verdict| {
            (old.protocol, old.verdict, &old.address, &old.domain, &old.reason)
                == (new.protocol, new.verdict, &new.address, &new.domain, &new.reason)
        };
        let same = (0..log.len()).rev().take(MERGED_WITHIN).find(|&index| is_same(&log[index]));
        new.count += same.and_then(|index| log.remove(index)).map_or(0, |old| old.count);
        log.push_back(new);
        log.retain_back(MAX_ENTRIES);
    }

    pub fn entries(&self) -> Vec<Verdict> {
        hold(&self.0).iter().cloned().collect()
    }
}
