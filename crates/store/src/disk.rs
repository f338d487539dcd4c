//! A disk as a chain of layers, or as one file that shares blocks with the one before.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result, ensure};
use rustix::fs::{Mode, OFlags};
use sandfork_blocks::sparse::{self, Cloned};
use sandfork_blocks::{BlockMap, Layered, bytes, qcow2};
use sandfork_engine::{DiskChange, Shape};

use crate::layer::NewLayer;
use crate::{Layer, Manifest, Store};

/// Each layer costs a start a mount and an open, and a read a lookup.
const MAX_DEPTH: usize = 8;
/// A merge takes in a lower layer only if that is at most this many times what is merged above it. So a large
/// layer is rewritten only when as much again has been written since.
const MERGE_RATIO: u64 = 2;

pub enum Changes {
    Whole(NewLayer, Cloned),
    Layers(Vec<NewLayer>),
}

pub fn copy(store: &Store, directory: &str, shape: Shape, change: DiskChange) -> Result<Changes> {
    match change {
        DiskChange::Whole(disk) => {
            let now = disk.metadata()?;
            ensure!(
                now.is_file() && now.len() == bytes(shape.disk_blocks()),
                "the machine's disk changed its size"
            );
            let layer = NewLayer::create(store, directory)?;
            let cloned = sparse::clone(&disk, &layer.file).context("copy the disk")?;
            Ok(Changes::Whole(layer, cloned))
        }
        DiskChange::Layers(frozen) => {
            let link = |source: &std::path::PathBuf| {
                NewLayer::make(store, directory, |path| {
                    fs::hard_link(source, path)?;
                    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
                    Ok(File::from(rustix::fs::open(path, flags, Mode::empty())?))
                })
            };
            Ok(Changes::Layers(frozen.iter().map(link).collect::<Result<_>>()?))
        }
    }
}

fn allocated(file: &File) -> Result<u64> {
    Ok(file.metadata()?.blocks() * 512)
}

/// qcow2 `layers`, oldest first, as one.
fn stack(store: &Store, shape: Shape, layers: &[Layer]) -> Result<Layered> {
    let mut stack = store.open_layers(&BlockMap::default(), layers)?;
    for layer in layers {
        stack.map =
            stack.map.under(&qcow2::read_map(&stack.files[&layer.id], shape.disk_blocks(), layer.id)?);
    }
    Ok(stack)
}

/// The whole disk as one raw file.
pub fn flatten(store: &Store, manifest: &Manifest) -> Result<NewLayer> {
    let flat = NewLayer::create(store, &store.directory().layers())?;
    sparse::clone(&store.open_layer(&manifest.disk[0])?, &flat.file)?;
    let above = stack(store, manifest.shape, &manifest.disk[1..])?;
    above.copy_to(&above.map.changes_from(&BlockMap::default()), &flat.file, 0)?;
    Ok(flat)
}

/// Where the top layers to merge begin: at least two, and none that is much larger than those above it.
fn merge_from(sizes: &[u64]) -> usize {
    let mut first = sizes.len().min(MAX_DEPTH + 1) - 2;
    while first > 1 && sizes[first - 1] <= MERGE_RATIO * sizes[first..].iter().sum::<u64>() {
        first -= 1;
    }
    first
}

impl Changes {
    /// Lays the changes over `manifest`'s disk, and returns how many bytes they store.
    pub fn apply(
        self,
        store: &Store,
        directory: &str,
        manifest: &mut Manifest,
        fresh: &mut Vec<NewLayer>,
    ) -> Result<u64> {
        let mut added = match self {
            Self::Layers(added) => added,
            Self::Whole(new, cloned) => {
                let (digest, stored) = match (&manifest.disk[..], cloned) {
                    ([before], Cloned::Reflink) => {
                        let old = store.open_layer(before)?;
                        let changed = sparse::unshared_blocks(&old, &new.file)?;
                        let stored = bytes(changed.iter().map(|range| range.end - range.start).sum());
                        (Some(before.digest.updated(&old, &new.file, &changed)?), stored)
                    }
                    _ => (None, allocated(&new.file)?),
                };
                manifest.disk = vec![new.finish(store, digest)?];
                fresh.push(new);
                return Ok(stored);
            }
        };
        for new in std::mem::take(&mut added) {
            if !qcow2::is_empty(&new.file, manifest.shape.disk_blocks())? {
                new.begin_sync();
                manifest.disk.push(new.finish(store, None)?);
                added.push(new);
            }
        }
        if manifest.disk.len() > MAX_DEPTH {
            let sizes: Vec<_> = manifest.disk.iter().map(|layer| layer.length).collect();
            let top = manifest.disk.split_off(merge_from(&sizes));
            let merged = NewLayer::create(store, directory)?;
            qcow2::write(&merged.file, manifest.shape.disk_blocks(), &stack(store, manifest.shape, &top)?)?;
            manifest.disk.push(merged.finish(store, None)?);
            added.retain(|new| !top.iter().any(|layer| layer.id == new.id));
            added.push(merged);
        }
        let stored = added.iter().map(|new| allocated(&new.file)).sum();
        fresh.extend(added);
        stored
    }
}

#[cfg(test)]
mod tests {
    use super::{MAX_DEPTH, merge_from};

    #[test]
    fn a_long_line_stays_shallow_and_rarely_rewrites_its_large_layer() {
        let (mut sizes, mut rewritten) = (vec![0, 100_000], 0);
        for _ in 0..2000 {
            sizes.push(10);
            if sizes.len() > MAX_DEPTH {
                let merged: u64 = sizes.split_off(merge_from(&sizes)).iter().sum();
                rewritten += merged;
                sizes.push(merged);
            }
            assert!(sizes.len() <= MAX_DEPTH && sizes[1] == 100_000, "{sizes:?}");
        }
        assert!(rewritten < 20 * 2000 * 10, "{rewritten} blocks were written again");
    }
}
