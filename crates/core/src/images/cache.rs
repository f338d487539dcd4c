//! What runs without a daemon keep of their images, so that the next run needs no registry. A file's mtime says when
//! it was last used.

use std::collections::HashSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use sandfork_oci::{Reference, short_hash};
use sandfork_store::{CACHE, DRAFT, ImageRecord, Store};

use crate::templates::root_of;

const KEEP: Duration = Duration::from_hours(30 * 24);

fn note_path(store: &Store, reference: &str) -> PathBuf {
    store.path(CACHE).join(format!("{}-v1.json", short_hash(reference)))
}

fn touch(path: &Path) -> std::io::Result<()> {
    File::open(path)?.set_modified(SystemTime::now())
}

/// What `reference` led to when it was last pulled.
pub fn recall(store: &Store, reference: &Reference) -> Option<ImageRecord> {
    let note = note_path(store, &reference.to_string());
    let record: ImageRecord = serde_json::from_slice(&fs::read(&note).ok()?).ok()?;
    touch(&note).and_then(|()| touch(&store.path(&record.root))).ok().map(|()| record)
}

pub fn remember(store: &Store, record: &ImageRecord) -> Result<()> {
    touch(&store.path(&record.root))?;
    if let Some(reference) = &record.reference {
        let note = tempfile::Builder::new().suffix(DRAFT).tempfile_in(store.path(CACHE))?;
        fs::write(&note, serde_json::to_vec(record)?)?;
        note.persist(note_path(store, reference))?;
    }
    Ok(())
}

/// Removes what has long gone unused, with its templates, and what killed runs left half written.
pub fn expire(store: &Store) -> Result<()> {
    let is_expired = |path: &str| {
        let used = store.path(path).metadata().and_then(|file| file.modified());
        path.ends_with(DRAFT) || used.map_or(true, |used| used.elapsed().is_ok_and(|age| age > KEEP))
    };
    let is_stale = |path: &str| {
        let root = root_of(path).unwrap_or_else(|| path.into());
        root.starts_with(CACHE) && is_expired(&root)
    };
    store.directory().prune(&HashSet::new(), is_stale).map(drop)
}
