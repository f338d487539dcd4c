//! Writes an uncompressed EROFS image from tar archives, in one pass and without unpacking them.
//!
//! ```text
//! | superblock | file content, as it arrives | large directories and links | inodes |
//! ```
//!
//! The tree stays in memory until [`Writer::finish`], so a later entry can replace an earlier one. No path
//! from an archive is ever opened on the host.

mod archive;
mod blocks;
mod encoding;
mod entry;
mod layout;
mod tree;

use std::fs::File;
use std::io::Read;

use anyhow::{Context, Result};

use blocks::Blocks;
pub use entry::Entry;
use tree::Tree;

/// An image in the making.
pub struct Writer<'a> {
    blocks: Blocks<'a>,
    tree: Tree,
}

impl<'a> Writer<'a> {
    /// Starts an image in `file`, which must be empty.
    pub fn new(file: &'a File) -> Self {
        Self::with_limit(file, u64::MAX)
    }

    /// An entry that would take the image past `max_bytes` is refused before its content is read.
    pub fn with_limit(file: &'a File, max_bytes: u64) -> Self {
        Self { blocks: Blocks::new(file, max_bytes), tree: Tree::new() }
    }

    /// Adds an archive as an OCI layer. Each entry replaces what is at its path, except that directories
    /// merge, and whiteouts hide what earlier layers left.
    pub fn append_tar(&mut self, mut tar: impl Read) -> Result<()> {
        self.tree.begin_layer();
        while let Some(entry) = Entry::read(&mut tar).context("cannot read the archive")? {
            archive::add(&entry, &mut tar, &mut self.tree, &mut self.blocks).with_context(|| {
                format!("cannot add \"{:.300}\"", entry.path().escape_ascii().to_string())
            })?;
        }
        Ok(())
    }

    /// As `mkdir -p`.
    pub fn make_directories(&mut self, path: &str) -> Result<()> {
        self.tree.make_directories(&tree::components(path.as_bytes()).collect::<Vec<_>>()).map(drop)
    }

    /// Writes the metadata, which makes the file an image. Syncing it is left to the caller.
    pub fn finish(self) -> Result<()> {
        layout::write(&self.tree, self.blocks).context("cannot write the image's metadata")
    }
}
