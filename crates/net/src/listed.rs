//! The addresses of the names in a policy. However many connections a guest tries, each is looked up seldom.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use hickory_resolver::proto::rr::{RData, RecordType};

use crate::domain::MAX_ENTRIES;
use crate::uplink::{Unresolved, Uplink};

const LIFETIME: Duration = Duration::from_secs(5);
const PATIENCE: Duration = Duration::from_secs(3);
const AT_ONCE: usize = 32;

#[derive(Default)]
pub struct Listed(tokio::sync::Mutex<HashMap<String, (Instant, Vec<RData>)>>);

impl Listed {
    /// Those of `names` that have the address `ip`.
    pub async fn having(&self, ip: Ipv4Addr, mut names: Vec<String>, uplink: &Uplink) -> Vec<String> {
        if names.is_empty() {
            return names;
        }
        let mut known = self.0.lock().await;
        // Earlier policies have left theirs.
        if known.len() > 4 * MAX_ENTRIES {
            known.clear();
        }
        let is_stale = |name: &&String| known.get(*name).is_none_or(|(at, _)| at.elapsed() > LIFETIME);
        let look_up = async |name: String| {
            (tokio::time::timeout(PATIENCE, uplink.look_up(&name, RecordType::A)).await, name)
        };
        let lookups: Vec<_> = names.iter().filter(is_stale).cloned().map(&look_up).collect();
        let answers: Vec<_> = stream::iter(lookups).buffer_unordered(AT_ONCE).collect().await;
        for (answer, name) in answers {
            let addresses = match answer {
                Ok(Ok(addresses)) => addresses,
                Ok(Err(Unresolved::NoSuchName)) => Vec::new(),
                // A failing resolver must not free a denied name's addresses.
                _ => known.remove(&name).map_or_default(|(_, addresses)| addresses),
            };
            known.insert(name, (Instant::now(), addresses));
        }
        names.retain(|name| {
            known.get(name).is_some_and(|(_, addresses)| addresses.contains(&RData::A(ip.into())))
        });
        names
    }
}
