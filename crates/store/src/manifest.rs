//! All that one instant of a machine consists of.

use anyhow::{Context, Result, ensure};
use sandfork_blocks::{BlockMap, ZEROS, bytes};
use sandfork_engine::{Identity, Shape};
use serde::{Deserialize, Serialize};

use crate::Layer;

/// With the format's version. The rest is postcard, which goes by position: any change is a new version.
const SIGNATURE: &[u8] = b"sandfork manifest 1\n";

/// Paths are relative to the data directory. The initrd holds the agent.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct GuestFiles {
    pub kernel: String,
    pub initrd: String,
    pub modules: String,
    pub image: String,
}

impl GuestFiles {
    pub fn each(&self) -> [&str; 4] {
        [&self.kernel, &self.initrd, &self.modules, &self.image]
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Manifest {
    pub shape: Shape,
    pub engine: Identity,
    /// The directory of the engine that made it.
    pub bundle: String,
    pub guest: GuestFiles,
    /// Processors and devices, as the engine saved them.
    pub state: Vec<u8>,
    pub memory: BlockMap,
    /// The first holds each block at its own address, and so can be mapped as it is. None, for a bare disk.
    pub memory_layers: Vec<Layer>,
    /// A raw file, then the qcow2 layers above it.
    pub disk: Vec<Layer>,
    pub surroundings: Surroundings,
}

/// What the saved machine remembers of the world outside it.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Surroundings {
    /// The content of each drive, as [`crate::Store::stamp_drive`] names it. Empty if it has seen only placeholders.
    pub drive_stamps: Vec<std::time::Duration>,
    pub was_throttled: bool,
    pub had_connections: bool,
    /// Addresses that its programs may have kept, each with the name that gave it and when.
    pub lookups: Vec<(std::net::Ipv4Addr, String, std::time::SystemTime)>,
}

impl Manifest {
    pub fn layers(&self) -> impl Iterator<Item = &Layer> {
        self.memory_layers.iter().chain(&self.disk)
    }

    /// Every path that a start from it may need.
    pub fn files(&self) -> impl Iterator<Item = &str> {
        self.layers().map(|layer| layer.path.as_str()).chain(self.guest.each()).chain([self.bundle.as_str()])
    }

    pub(crate) fn encode(&self) -> Result<Vec<u8>> {
        Ok(postcard::to_extend(self, SIGNATURE.to_vec())?)
    }

    pub(crate) fn decode(content: &[u8]) -> Result<Self> {
        let content = content
            .strip_prefix(SIGNATURE)
            .context("its manifest is not of a version that this release knows")?;
        let manifest: Self = postcard::from_bytes(content)?;
        let Shape { memory_mib: 1.., disk_mib: 1.., vcpus: 1.., .. } = manifest.shape else {
            anyhow::bail!("its sizes are zero")
        };
        let is_whole =
            |layers: &[Layer], blocks| layers.first().is_some_and(|first| first.length == bytes(blocks));
        ensure!(is_whole(&manifest.disk, manifest.shape.disk_blocks()), "its disk has the wrong size");
        ensure!(
            is_whole(&manifest.memory_layers, manifest.shape.memory_blocks()),
            "its memory has the wrong size"
        );
        let lengths: std::collections::HashMap<_, _> =
            manifest.memory_layers.iter().map(|layer| (layer.id, layer.length)).collect();
        let mut next = 0;
        for extent in manifest.memory.extents() {
            let stored = lengths
                .get(&extent.source)
                .is_some_and(|&length| bytes(extent.offset + extent.count) <= length);
            ensure!(
                extent.start == next && (stored || extent.source == ZEROS),
                "its memory map is incomplete"
            );
            next = extent.blocks().end;
        }
        ensure!(next == manifest.shape.memory_blocks(), "its memory map has the wrong size");
        Ok(manifest)
    }
}
