//! Looking at sandboxes.

use axum::extract::State;
use axum::http::HeaderValue;
use jiff::Timestamp;
use sandfork_api::{Code, Map, Result};
use serde::Deserialize;
use serde_json::{Value, json};

use super::lease::Lease;
use super::{Context, ENVD_VERSION, network};
use crate::reply::{Reply, json};
use crate::request::{Key, Query};

const DEFAULT_PAGE: usize = 100;
/// A range that ends "now" by the caller's clock still takes in the present reading.
const METRICS_SLACK_SECS: i64 = 5;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Filter {
    metadata: Option<String>,
    state: Option<String>,
    template: Option<String>,
    started_after: Option<String>,
    order: Option<Order>,
    limit: Option<usize>,
    next_token: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Order {
    Asc,
    Desc,
}

#[derive(Deserialize)]
pub struct Period {
    start: Option<i64>,
    end: Option<i64>,
}

fn time(unix: u64) -> Timestamp {
    Timestamp::from_second(unix.cast_signed()).unwrap_or_default()
}

fn state(lease: &Lease) -> &'static str {
    if lease.is_paused() { "paused" } else { "running" }
}

fn info(lease: &Lease) -> Value {
    let (sandbox, terms) = (&lease.sandbox, lease.terms.clone().unwrap_or_default());
    json!({
        "templateID": lease.template(),
        "alias": lease.template(),
        "sandboxID": sandbox.id,
        "clientID": "sandfork",
        "envdVersion": ENVD_VERSION,
        "startedAt": time(sandbox.created_at_unix).to_string(),
        "endAt": time(lease.end()).to_string(),
        "cpuCount": sandbox.vcpu_count,
        "memoryMB": sandbox.mem_size_mib,
        "diskSizeMB": sandbox.disk_size_mib,
        "state": state(lease),
        "metadata": sandbox.tags,
        "pausedRetentionSeconds": null,
        "expiresAt": null,
        "lifecycle": {
            "autoResume": lease.resumes_itself(),
            "onTimeout": if terms.auto_pause { "pause" } else { "kill" },
        },
    })
}

pub async fn describe(State(context): State<Context>, Key(id): Key) -> Reply {
    let lease = Lease::find(&context.core, &id)?;
    let mut info = info(&lease);
    info["network"] =
        network::describe(&context.core.egress(&id)?, lease.terms.and_then(|terms| terms.public_traffic));
    json(info)
}

/// The SDKs escape each key and value, and then write the pairs as a query string.
fn tags(metadata: &str) -> Map {
    let unescape = |text: &str| {
        let pair = format!("={}", text.replace('+', "%2B").replace('&', "%26"));
        form_urlencoded::parse(pair.as_bytes()).next().unwrap_or_default().1.into_owned()
    };
    form_urlencoded::parse(metadata.as_bytes())
        .map(|(key, value)| (unescape(&key), unescape(&value)))
        .collect()
}

pub async fn list(State(context): State<Context>, Query(filter): Query<Filter>) -> Reply {
    let after = filter.started_after.map(|text| text.parse::<Timestamp>()).transpose();
    let after = after.map_err(|error| Code::InvalidRequest.because(format!("startedAfter: {error}")))?;
    let leases = context.core.list(&tags(&filter.metadata.unwrap_or_default())).into_iter().map(Lease::from);
    let entries = leases.map(|lease| {
        let wanted =
            filter.state.as_ref().is_none_or(|states| states.split(',').any(|one| one == state(&lease)))
                && filter.template.as_ref().is_none_or(|template| template == lease.template())
                && after
                    .is_none_or(|after| time(lease.sandbox.created_at_unix).as_second() >= after.as_second());
        Listed {
            at: lease.sandbox.created_at_unix,
            id: lease.sandbox.id.clone(),
            value: wanted.then(|| info(&lease)),
        }
    });
    page(entries.collect(), filter.order == Some(Order::Asc), filter.limit, filter.next_token.as_deref())
}

pub struct Listed {
    /// When it was made, in Unix seconds.
    pub at: u64,
    pub id: String,
    /// `None` if it is filtered out.
    pub value: Option<Value>,
}

/// `entries` are oldest first. A token names the next entry, so it holds when earlier ones are deleted.
fn cut(
    mut entries: Vec<Listed>,
    ascending: bool,
    limit: usize,
    token: Option<&str>,
) -> Result<(Vec<Value>, Option<String>)> {
    if !ascending {
        entries.reverse();
    }
    let start = token.map(|token| {
        let parsed = token.split_once('.').and_then(|(at, id)| Some((at.parse::<u64>().ok()?, id)));
        let (at, id) = parsed.ok_or_else(|| Code::InvalidRequest.because("nextToken is not one of ours"))?;
        // If that one is gone, its whole second comes again: a repeat does less harm than a gap.
        let same_second =
            || entries.iter().position(|entry| if ascending { entry.at >= at } else { entry.at <= at });
        Ok(entries.iter().position(|entry| entry.id == id).or_else(same_second).unwrap_or(entries.len()))
    });
    let mut rest =
        entries.into_iter().skip(start.transpose()?.unwrap_or(0)).filter(|entry| entry.value.is_some());
    let values = rest.by_ref().take(limit.max(1)).filter_map(|entry| entry.value).collect();
    Ok((values, rest.next().map(|next| format!("{}.{}", next.at, next.id))))
}

pub fn page(entries: Vec<Listed>, ascending: bool, limit: Option<usize>, token: Option<&str>) -> Reply {
    let (values, next) = cut(entries, ascending, limit.unwrap_or(DEFAULT_PAGE), token)?;
    let mut response = json(values)?;
    if let Some(next) = next.and_then(|next| HeaderValue::try_from(next).ok()) {
        response.headers_mut().insert("x-next-token", next);
    }
    Ok(response)
}

/// No history is kept, so there is one reading: the present one.
pub async fn metrics(State(context): State<Context>, Key(id): Key, Query(period): Query<Period>) -> Reply {
    let (lease, now) = (Lease::find(&context.core, &id)?, Timestamp::now());
    let included = period.start.is_none_or(|start| start <= now.as_second() + METRICS_SLACK_SECS)
        && period.end.is_none_or(|end| end >= now.as_second() - METRICS_SLACK_SECS);
    if lease.is_paused() || !included {
        return json(json!([]));
    }
    let gauges = context.core.guest(&id).await?.measure().await?;
    json(json!([{
        "timestamp": now.to_string(),
        "timestampUnix": now.as_second(),
        "cpuCount": lease.sandbox.vcpu_count,
        "cpuUsedPct": gauges.cpu_percent,
        "memUsed": gauges.memory_used,
        "memTotal": gauges.memory_total,
        "memCache": gauges.memory_cached,
        "diskUsed": gauges.disk_used,
        "diskTotal": gauges.disk_total,
    }]))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn pages_show_each_entry_once_even_if_each_is_then_deleted(
            count in 0..30u64, limit in 1..8usize, ascending: bool, deletes: bool,
        ) {
            let (mut seen, mut token) = (Vec::new(), None::<String>);
            loop {
                let left = (0..count).filter(|number| !deletes || !seen.contains(&json!(number)));
                let entries = left.map(|n| Listed { at: n / 3, id: n.to_string(), value: Some(json!(n)) });
                let (values, next) = cut(entries.collect(), ascending, limit, token.as_deref()).unwrap();
                seen.extend(values);
                let Some(next) = next else { break };
                token = Some(next);
            }
            if !ascending {
                seen.reverse();
            }
            prop_assert_eq!(seen, (0..count).map(|number| json!(number)).collect::<Vec<_>>());
        }
    }
}
