//! What outlives the daemon.
//!
//! ```text
//! guest/ engines/ templates/   immutable and shared by every process that uses this data directory
//! images/ cache/               the root file systems of users' images: the daemon's, and those of runs
//! state/sandfork.db            the only record of which sandboxes and snapshots exist
//! state/layers/                immutable files that captures are made of
//! state/views/                 memory folded into one file; a cache
//! state/drives/                users' drives
//! state/vms/                   one directory for each running machine
//! runs/*/                      a throwaway `state` for each process that runs without a daemon
//! ```
//!
//! Files are written and synced before a row names them, and removed only after the last such row is gone for
//! good. So a crash leaves at worst files that nothing names, which the next start sweeps.

mod archive;
mod capture;
mod collect;
mod database;
mod directory;
mod disk;
mod drives;
mod layer;
mod manifest;
mod memory;
mod records;
mod roots;
mod views;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
pub use archive::Exported;
pub use capture::{Capture, Draft, Pin};
pub use directory::{DataDir, Role};
pub use layer::{Damaged, Layer};
pub use manifest::{GuestFiles, Manifest, Surroundings};
pub use records::*;
pub use roots::{CACHE, DRAFT, IMAGES};
pub use views::View;

#[derive(Clone)]
pub struct Store(Arc<Inner>);

struct Inner {
    directory: DataDir,
    database: database::Database,
    verified: layer::Verified,
    views: views::Views,
    collector: collect::Collector,
}

/// Whether a change must survive a loss of power, or only a crash of the daemon.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Durability {
    Synced,
    Cached,
}

impl Store {
    /// Opens the records, and removes the files that none of them needs.
    pub fn open(directory: DataDir) -> Result<Self> {
        let mut connection = database::connect(&directory.state().join("sandfork.db"))?;
        collect::sweep(&mut connection, &directory)?;
        let database = database::Database::start(connection)?;
        let collector = collect::Collector::start()?;
        Ok(Self(Arc::new(Inner {
            directory,
            database,
            collector,
            verified: Default::default(),
            views: Default::default(),
        })))
    }

    pub fn directory(&self) -> &DataDir {
        &self.0.directory
    }

    /// `relative` is a path as records and manifests hold it.
    pub fn path(&self, relative: &str) -> PathBuf {
        self.0.directory.root().join(relative)
    }

    /// Runs `work` as one transaction. Calls run one at a time, in order.
    pub async fn transact<T: Send + 'static>(
        &self,
        durability: Durability,
        work: impl FnOnce(&Records<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let store = self.clone();
        self.0
            .database
            .call(move |connection| {
                database::transact(connection, durability, |sql| work(&Records { sql, store: &store }))
            })
            .await
    }

    pub async fn read<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Records<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.transact(Durability::Cached, work).await
    }
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await?
}

/// Whether a full disk is behind `error`, in the words of the kernel, SQLite or an engine.
pub fn is_out_of_space(error: &anyhow::Error) -> bool {
    let text = format!("{error:#}");
    ["No space left on device", "quota exceeded", "database or disk is full"]
        .iter()
        .any(|words| text.contains(words))
}
