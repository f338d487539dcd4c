//! Removing what nothing needs.
//!
//! A capture is needed while a row names it or a [`Pin`] is held; a layer, while a capture lists it. Pins are
//! made and examined on the database's thread, so no pin can appear between the check and the removal.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak, mpsc};

use anyhow::Result;
use rusqlite::{Connection, Transaction};

use crate::capture::Pinned;
use crate::{DataDir, Durability, Layer, Pin, Store, database};

const UNNAMED: &str = "NOT EXISTS (SELECT 1 FROM sandboxes WHERE capture = captures.path)
    AND NOT EXISTS (SELECT 1 FROM snapshots WHERE capture = captures.path)
    AND NOT EXISTS (SELECT 1 FROM images WHERE capture = captures.path)";

type Job = Box<dyn FnOnce() + Send>;

pub struct Collector {
    pins: Mutex<HashMap<String, Weak<Pinned>>>,
    /// Removing a large file takes long, and must not hold up the database.
    remover: mpsc::Sender<Job>,
}

impl Collector {
    pub fn start() -> Result<Self> {
        let (remover, queue) = mpsc::channel::<Job>();
        std::thread::Builder::new()
            .name("remover".into())
            .spawn(move || queue.iter().for_each(|job| job()))?;
        Ok(Self { pins: Mutex::default(), remover })
    }

    fn pins(&self) -> MutexGuard<'_, HashMap<String, Weak<Pinned>>> {
        self.pins.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub fn pinned_paths(sql: &Transaction<'_>) -> Result<HashSet<String>> {
    Ok(sql
        .prepare("SELECT DISTINCT path FROM pins")?
        .query_map([], |row| row.get(0))?
        .collect::<Result<_, _>>()?)
}

/// At the start, when no pin is held.
pub fn sweep(connection: &mut Connection, directory: &DataDir) -> Result<()> {
    let pinned = database::transact(connection, Durability::Synced, |sql| {
        sql.execute(&format!("DELETE FROM captures WHERE {UNNAMED}"), [])?;
        let mut pinned = pinned_paths(sql)?;
        for id in sql.prepare("SELECT id FROM drives")?.query_map([], |row| row.get::<_, String>(0))? {
            pinned.insert(directory.relative(&directory.drives().join(id?))?);
        }
        Ok(pinned)
    })?;
    for shelf in ["drives", "layers", "views"] {
        for entry in fs::read_dir(directory.state().join(shelf))? {
            let path = entry?.path();
            if !pinned.contains(&directory.relative(&path)?) {
                fs::remove_file(path)?;
            }
        }
    }
    Ok(())
}

/// Deletes a capture that no row names, and returns those of its files that no other capture lists.
fn orphans(sql: &Transaction<'_>, capture: &str, mut files: Vec<String>) -> Result<Vec<String>> {
    let named = format!("SELECT 1 FROM captures WHERE path = ? AND NOT ({UNNAMED})");
    if sql.prepare_cached(&named)?.exists([capture])? {
        return Ok(Vec::new());
    }
    for path in sql
        .prepare_cached("SELECT path FROM pins WHERE capture = ?")?
        .query_map([capture], |row| row.get(0))?
    {
        files.push(path?);
    }
    sql.prepare_cached("DELETE FROM captures WHERE path = ?")?.execute([capture])?;
    let mut listed = sql.prepare_cached("SELECT 1 FROM pins WHERE path = ?")?;
    files
        .into_iter()
        .filter_map(|path| listed.exists([&path]).map(|listed| (!listed).then_some(path)).transpose())
        .map(|path| Ok(path?))
        .collect()
}

impl Store {
    pub(crate) fn pin(&self, manifest_file: Layer, written: Vec<String>) -> Pin {
        let mut pins = self.0.collector.pins();
        let slot = pins.entry(manifest_file.path.clone()).or_default();
        Pin(slot.upgrade().unwrap_or_else(|| {
            let pinned =
                Arc::new(Pinned { store: self.clone(), manifest_file, written, loaded: Mutex::default() });
            *slot = Arc::downgrade(&pinned);
            pinned
        }))
    }

    /// A template, whose files are shared and never collected.
    pub fn pin_shared(&self, manifest_file: Layer) -> Pin {
        self.pin(manifest_file, Vec::new())
    }

    /// The last pin of `capture` has gone.
    pub(crate) fn release(&self, capture: String, written: Vec<String>) {
        let store = self.clone();
        self.0.database.post(move |connection| {
            let mut pins = store.0.collector.pins();
            if pins.get(&capture).is_some_and(|pin| pin.strong_count() > 0) {
                return;
            }
            pins.remove(&capture);
            drop(pins);
            // Synced, or a loss of power could bring back a row whose files are gone.
            match database::transact(connection, Durability::Synced, |sql| orphans(sql, &capture, written)) {
                Ok(orphans) if orphans.is_empty() => {}
                Ok(orphans) => {
                    drop(store.clone().0.collector.remover.send(Box::new(move || store.remove(orphans))))
                }
                Err(error) => {
                    tracing::warn!(capture, "cannot free a capture until the next start: {error:#}")
                }
            }
        });
    }

    fn remove(&self, mut paths: Vec<String>) {
        let layers = self.directory().layers();
        paths.retain(|path| path.starts_with(&layers));
        for path in &paths {
            self.0.verified.lock().remove(path);
            let _ = fs::remove_file(self.path(path));
        }
        self.0.views.forget(|id| paths.contains(&format!("{layers}/{id:016x}")));
    }

    /// Waits until all that was let go of so far has been removed.
    pub async fn settle(&self) {
        let (store, (done, settled)) = (self.clone(), tokio::sync::oneshot::channel::<()>());
        self.0.database.post(move |_| drop(store.0.collector.remover.send(Box::new(move || drop(done)))));
        let _ = settled.await;
    }
}
