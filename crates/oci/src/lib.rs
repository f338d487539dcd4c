//! Turns an image that a user has into the one file that a guest mounts as its root.
//!
//! Opening a [`Source`] reads only manifests, and tells what the file will hold. Writing it streams the layers
//! into EROFS. Every source is hostile: no path from one is opened on the host, and every size is bounded.
//!
//! Everything here blocks. A registry is reached through the Tokio runtime of the calling thread.

mod compression;
mod digest;
mod ext4;
mod local;
mod manifest;
mod pipeline;
mod reference;
mod registry;

use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Result, ensure};
use bytes::Bytes;
pub use digest::{Digest, short_hash};
pub use reference::Reference;
pub use registry::Challenge;
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

/// Raise it when the same layers would give another file, so that none is reused.
const FORMAT: u32 = 1;

/// A failure that is not the fault of the image or of the request.
#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error("{0}")]
    NotInRegistry(String),
    #[error("{0}")]
    Registry(String),
    #[error("it was cancelled")]
    Cancelled,
}

/// One import: its limit, its progress, and the means to stop it.
#[derive(Default)]
pub struct Job {
    pub max_bytes: u64,
    pub stop: CancellationToken,
    /// Both count bytes as the source stores them.
    pub done_bytes: AtomicU64,
    pub total_bytes: AtomicU64,
}

impl Job {
    pub fn check(&self) -> Result<()> {
        ensure!(!self.stop.is_cancelled(), Fault::Cancelled);
        Ok(())
    }

    fn advance(&self, bytes: usize) -> Result<()> {
        self.done_bytes.fetch_add(bytes as u64, Ordering::Relaxed);
        self.check()
    }
}

/// What an image says about the commands that run in it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Defaults {
    pub env: BTreeMap<String, String>,
    pub workdir: Option<String>,
    pub user: Option<String>,
}

/// Receives a blob, piece by piece.
type Sink<'a> = &'a mut dyn FnMut(Bytes) -> Result<()>;

/// Where manifests, configs and layers come from. Nothing that it gives has been verified.
trait Blobs: Send + Sync {
    fn stream(&self, name: &str, sink: Sink<'_>) -> Result<()>;
    fn manifest_name(&self, digest: &Digest) -> String;
    fn blob_name(&self, digest: &Digest) -> String;
}

/// One archive of files, maybe compressed.
struct Layer {
    name: String,
    size: u64,
    /// Of the bytes as they are stored.
    digest: Option<Digest>,
    /// Of the bytes once they are decompressed.
    plain_digest: Option<Digest>,
}

enum Content {
    Layers(Box<dyn Blobs>, Vec<Layer>),
    Ext4(File),
}

pub struct Source {
    /// Sources with the same key give the same file. It is safe as a file name.
    pub key: String,
    /// Of the manifest, or of the index that led to it.
    pub digest: Option<Digest>,
    pub defaults: Defaults,
    content: Content,
    job: Arc<Job>,
}

impl Source {
    /// Plain HTTP is allowed to loopback, and to the hosts in `insecure`.
    pub fn from_registry(reference: &Reference, insecure: &[String], job: Arc<Job>) -> Result<Self> {
        let (registry, top) = registry::Registry::open(reference, insecure, job.clone())?;
        let digest = reference.digest.clone().unwrap_or_else(|| Digest::of(&top));
        digest.verify(&top)?;
        let image = manifest::resolve(&registry, &top)?;
        Ok(Self::layered(Box::new(registry), image, Some(digest), job))
    }

    /// An ext4 file, an OCI layout, or an archive: of a layout, of `docker save` or of a root file system.
    /// `name` picks among several images. A compressed archive of images is decompressed into `scratch`.
    pub fn from_path(path: &Path, name: Option<&str>, scratch: &Path, job: Arc<Job>) -> Result<Self> {
        local::open(path, name, scratch, job)
    }

    fn layered(blobs: Box<dyn Blobs>, image: manifest::Image, digest: Option<Digest>, job: Arc<Job>) -> Self {
        let manifest::Image { layers, defaults } = image;
        let digests: Vec<_> = layers.iter().map(|layer| (&layer.digest, &layer.plain_digest)).collect();
        let key = short_hash(&format!("{:?}", (FORMAT, digests, &defaults.workdir)));
        Self { key, digest, defaults, content: Content::Layers(blobs, layers), job }
    }

    /// Fills the empty `file`, and syncs it.
    pub fn write(&self, file: &File) -> Result<()> {
        self.job.done_bytes.store(0, Ordering::Relaxed);
        pipeline::syncing(file, || match &self.content {
            Content::Ext4(original) => ext4::copy(original, file, &self.job),
            Content::Layers(blobs, layers) => {
                let total = layers.iter().fold(0, |total, layer| layer.size.saturating_add(total));
                sandfork_image::check_size(total, self.job.max_bytes)?;
                self.job.total_bytes.store(total, Ordering::Relaxed);
                let mut writer = sandfork_image::erofs::Writer::with_limit(file, self.job.max_bytes);
                pipeline::apply(&**blobs, layers, &mut writer, &self.job)?;
                if let Some(workdir) = &self.defaults.workdir {
                    anyhow::Context::context(writer.make_directories(workdir), "cannot make its WORKDIR")?;
                }
                writer.finish()
            }
        })
    }
}
