//! Names, attributes and watches.

use futures_util::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use rustix::fs::FileType;
use sandfork_api::{Code, Map};
use sandfork_core::{Details, FileEvent, FileEventKind};
use serde::Deserialize;
use serde_json::{Value, json};

use super::connect::Call;
use super::credentials::Envd;
use crate::reply::{Reply, convert, json};
use crate::request::Json;

/// About what an entry takes as JSON.
const ENTRY_BYTES: usize = 256;

/// The requests that hold a path differ only in fields that are left out when they are zero.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Target {
    path: String,
    depth: u32,
    recursive: bool,
    include_entry: bool,
}

#[derive(Deserialize)]
pub struct Move {
    source: String,
    destination: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Watcher {
    watcher_id: String,
}

fn permissions(mode: u32) -> String {
    let kind = match FileType::from_raw_mode(mode) {
        FileType::Directory => 'd',
        FileType::Symlink => 'L',
        _ => '-',
    };
    let bits = "rwxrwxrwx"
        .char_indices()
        .map(|(place, letter)| if mode & (0o400 >> place) != 0 { letter } else { '-' });
    std::iter::once(kind).chain(bits).collect()
}

fn entry(details: Details) -> Value {
    let Details { entry, mtime_nanos, path, owner, group, link, labels } = details;
    let mode = link.as_ref().and_then(|link| link.mode).unwrap_or(entry.mode);
    let kind = match FileType::from_raw_mode(mode) {
        FileType::Directory => "FILE_TYPE_DIRECTORY",
        FileType::Symlink => "FILE_TYPE_SYMLINK",
        _ => "FILE_TYPE_FILE",
    };
    // The SDKs cannot parse a year before 1.
    let modified = Timestamp::new(entry.mtime.max(0), mtime_nanos.cast_signed()).unwrap_or_default();
    json!({
        "name": entry.name,
        "type": kind,
        "path": path,
        "size": entry.size.to_string(),
        "mode": mode & 0o777,
        "permissions": permissions(entry.mode),
        "owner": owner,
        "group": group,
        "modifiedTime": modified.to_string(),
        "isSymlink": link.is_some(),
        "symlinkTarget": link.map(|link| link.path),
        "metadata": Map::from_iter(labels),
    })
}

fn event(event: FileEvent) -> Value {
    let kind = match event.kind {
        FileEventKind::Created => "EVENT_TYPE_CREATE",
        FileEventKind::Written => "EVENT_TYPE_WRITE",
        FileEventKind::Removed => "EVENT_TYPE_REMOVE",
        FileEventKind::MovedAway => "EVENT_TYPE_RENAME",
        FileEventKind::AttributesChanged => "EVENT_TYPE_CHMOD",
    };
    json!({ "name": event.name, "type": kind, "entry": event.details.map(entry) })
}

/// Converts one item at a time, since as values a million would take gigabytes.
async fn many<T: Send + 'static>(key: &'static str, items: Vec<T>, to_value: fn(T) -> Value) -> Reply {
    convert(items.len() * ENTRY_BYTES, move || {
        let written = items.into_iter().map(|item| serde_json::value::to_raw_value(&to_value(item)).ok());
        json(std::collections::BTreeMap::from([(key, written.collect::<Vec<_>>())]))
    })
    .await
}

pub async fn stat(envd: Envd, Json(target): Json<Target>) -> Reply {
    json(json!({ "entry": entry(envd.home().describe(target.path).await?) }))
}

pub async fn list_dir(envd: Envd, Json(target): Json<Target>) -> Reply {
    many("entries", envd.home().walk(target.path, target.depth).await?, entry).await
}

pub async fn make_dir(envd: Envd, Json(target): Json<Target>) -> Reply {
    let made = envd.home().make_dir(target.path).await.map_err(|error| match error.code {
        Code::Conflict => Code::NameTaken.because(error.message),
        _ => error,
    });
    json(json!({ "entry": entry(made?) }))
}

pub async fn rename(envd: Envd, Json(Move { source, destination }): Json<Move>) -> Reply {
    json(json!({ "entry": entry(envd.home().rename(source, destination).await?) }))
}

pub async fn remove(envd: Envd, Json(target): Json<Target>) -> Reply {
    // It would mean the whole home directory.
    (!target.path.is_empty()).ok_or_else(|| Code::InvalidRequest.because("path must not be empty"))?;
    envd.home().remove(target.path).await?;
    json(json!({}))
}

pub async fn watch(envd: Envd, mut call: Call) -> Reply {
    let target: Target = call.request().await?;
    let watch = envd.home().watch(target.path, target.recursive, target.include_entry).await?;
    let batches = stream::try_unfold(watch, |mut watch| async move {
        let events = watch.next().await?.into_iter().map(|one| Ok(json!({ "filesystem": event(one) })));
        Ok(Some((stream::iter(events), watch)))
    });
    call.reply(
        json!({ "keepalive": {} }),
        stream::iter([Ok(json!({ "start": {} }))]).chain(batches.try_flatten()),
    )
}

pub async fn add_watcher(envd: Envd, Json(target): Json<Target>) -> Reply {
    json(
        json!({ "watcherId": envd.home().add_watcher(target.path, target.recursive, target.include_entry).await? }),
    )
}

pub async fn poll_watcher(envd: Envd, Json(watcher): Json<Watcher>) -> Reply {
    many("events", envd.guest.poll_watcher(&watcher.watcher_id).await?, event).await
}

pub async fn remove_watcher(envd: Envd, Json(watcher): Json<Watcher>) -> Reply {
    envd.guest.remove_watcher(&watcher.watcher_id).await?;
    json(json!({}))
}
