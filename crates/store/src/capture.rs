//! Turning a paused machine into layers, and reading them back.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use anyhow::{Context, Result};
use sandfork_blocks::{Digest, Layered};
use sandfork_engine::Paused;

use crate::layer::NewLayer;
use crate::{Damaged, Layer, Manifest, Store, blocking, disk, memory};

/// Keeps a capture's files, even when no row names it. Once neither does, they are removed.
#[derive(Clone)]
pub struct Pin(pub(crate) Arc<Pinned>);

pub(crate) struct Pinned {
    pub store: Store,
    pub manifest_file: Layer,
    /// Its own files, which no row lists if it was never recorded.
    pub written: Vec<String>,
    /// So that all machines from one capture share one copy.
    pub loaded: Mutex<Weak<Manifest>>,
}

impl Drop for Pinned {
    fn drop(&mut self) {
        self.store.release(self.manifest_file.path.clone(), std::mem::take(&mut self.written));
    }
}

impl Pin {
    pub fn manifest_file(&self) -> &Layer {
        &self.0.manifest_file
    }

    pub async fn load(&self) -> Result<Capture> {
        let pin = self.clone();
        blocking(move || {
            let file = pin.0.store.open_layer(pin.manifest_file())?;
            let mut loaded = pin.0.loaded.lock().unwrap_or_else(PoisonError::into_inner);
            if let Some(manifest) = loaded.upgrade() {
                return Ok(Capture { manifest, pin: pin.clone() });
            }
            let mut content = vec![0; usize::try_from(pin.manifest_file().length)?];
            file.read_exact_at(&mut content, 0)?;
            let damaged = |error: anyhow::Error| Damaged {
                what: pin.manifest_file().path.clone(),
                how: error.to_string(),
            };
            let manifest = Arc::new(Manifest::decode(&content).map_err(damaged)?);
            *loaded = Arc::downgrade(&manifest);
            Ok(Capture { manifest, pin: pin.clone() })
        })
        .await
    }
}

/// One instant of a machine.
#[derive(Clone)]
pub struct Capture {
    pub pin: Pin,
    pub manifest: Arc<Manifest>,
}

/// What was copied while the machine stood still. It may run again; nothing is durable yet.
pub struct Draft {
    store: Store,
    directory: String,
    manifest: Manifest,
    memory: memory::Changes,
    disk: disk::Changes,
}

impl Store {
    pub(crate) fn open_layers(&self, map: &sandfork_blocks::BlockMap, layers: &[Layer]) -> Result<Layered> {
        let files =
            layers.iter().map(|layer| Ok((layer.id, self.open_layer(layer)?))).collect::<Result<_>>()?;
        Ok(Layered { map: map.clone(), files })
    }

    /// Copies what `paused` changed since `base`. `shared` names a directory to write to in place of this
    /// process's layers. The caller must keep `base`'s files until the result is recorded.
    pub async fn copy(&self, base: Manifest, paused: Paused, shared: Option<String>) -> Result<Draft> {
        let store = self.clone();
        blocking(move || {
            let directory = shared.unwrap_or_else(|| store.directory().layers());
            let memory = memory::copy(&store, &directory, &base, &paused)?;
            let disk = disk::copy(&store, &directory, base.shape, paused.disk)?;
            Ok(Draft { store, directory, manifest: Manifest { state: paused.state, ..base }, memory, disk })
        })
        .await
    }

    /// Takes an existing raw disk file in as a layer.
    pub fn adopt_disk(
        &self,
        directory: &str,
        make: impl FnOnce(&std::path::Path) -> Result<()>,
    ) -> Result<Layer> {
        let new = NewLayer::make(self, directory, |path| make(path).and_then(|()| Ok(File::open(path)?)))?;
        new.file.sync_all()?;
        let layer = new.finish(self, None)?;
        new.keep();
        Ok(layer)
    }

    /// The paths of `manifest`'s disk, checked. With `flat`, they are merged into one raw file that lasts as
    /// long as the returned guard.
    pub async fn disk_paths(
        &self,
        manifest: Arc<Manifest>,
        flat: bool,
    ) -> Result<(Vec<PathBuf>, Option<impl Send + use<>>)> {
        let store = self.clone();
        blocking(move || {
            manifest.disk.iter().try_for_each(|layer| store.open_layer(layer).map(drop))?;
            if flat && manifest.disk.len() > 1 {
                let merged = disk::flatten(&store, &manifest)?;
                return Ok((vec![merged.location().into()], Some(merged)));
            }
            Ok((manifest.disk.iter().map(|layer| store.path(&layer.path)).collect(), None))
        })
        .await
    }

    /// Writes the manifest, and returns once it and all of `fresh` are safe on disk.
    pub(crate) fn seal(
        &self,
        directory: &str,
        manifest: Manifest,
        mut fresh: Vec<NewLayer>,
    ) -> Result<Capture> {
        let content = manifest.encode()?;
        let mut file = NewLayer::create(self, directory)?;
        file.file.write_all(&content)?;
        file.begin_sync();
        let manifest_file = file.finish(self, Some(Digest::of_bytes(&content)))?;
        fresh.push(file);
        fresh.iter().try_for_each(|layer| layer.file.sync_all()).context("sync a layer")?;
        File::open(self.path(directory))?.sync_all()?;
        let written = fresh.into_iter().map(NewLayer::keep).collect();
        Ok(Capture { pin: self.pin(manifest_file, written), manifest: Arc::new(manifest) })
    }
}

impl Draft {
    /// Makes it durable. Also returns how many bytes it stores that its base does not.
    pub async fn seal(self) -> Result<(Capture, u64)> {
        blocking(move || {
            let Self { store, directory, mut manifest, memory, disk } = self;
            let mut fresh = Vec::new();
            let stored = memory.apply(&store, &mut manifest, &mut fresh)?
                + disk.apply(&store, &directory, &mut manifest, &mut fresh)?;
            let capture = store.seal(&directory, manifest, fresh)?;
            let stored = stored + capture.pin.manifest_file().length;
            Ok((capture, stored))
        })
        .await
    }
}
