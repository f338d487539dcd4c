//! Memory as the blocks that differ from the capture before.

use std::collections::HashMap;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};
use sandfork_blocks::{
    BLOCK, BlockMap, CHUNK_BLOCKS, Digest, Extent, Layered, SourceId, ZEROS, bytes, for_each_chunk, is_zero,
};
use sandfork_engine::Paused;

use crate::layer::NewLayer;
use crate::{Manifest, Store};

/// Past this many layers, the last few live blocks of old ones are stored again, so that those can go.
const FEW_LAYERS: usize = 16;
const ABSORBED_BLOCKS: u64 = 96;
/// Past this many, the smallest are absorbed whatever their size.
const MAX_LAYERS: usize = 128;

pub struct Changes {
    base: Layered,
    writer: Writer,
}

struct Writer {
    layer: NewLayer,
    /// The first layer keeps each block at its own address; later ones are packed.
    is_first: bool,
    map: BlockMap,
    digest: Digest,
    stored: u64,
    /// Blocks not yet written, and the block of the file at which they go.
    pending: Vec<u8>,
    pending_at: u64,
}

impl Writer {
    fn add(&mut self, start: u64, block: &[u8]) -> Result<()> {
        if is_zero(block) {
            self.map.push(Extent { start, count: 1, source: ZEROS, offset: 0 });
            return Ok(());
        }
        let offset = if self.is_first { start } else { self.stored };
        let waiting = (self.pending.len() / BLOCK) as u64;
        if offset != self.pending_at + waiting || waiting == CHUNK_BLOCKS {
            self.flush()?;
            self.pending_at = offset;
        }
        self.pending.extend_from_slice(block);
        self.stored += 1;
        self.map.push(Extent { start, count: 1, source: self.layer.id, offset });
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        self.layer
            .file
            .write_all_at(&self.pending, bytes(self.pending_at))
            .context("write a memory layer")?;
        self.digest.add(self.pending_at, &self.pending);
        self.pending.clear();
        Ok(())
    }
}

/// An engine reports what was touched, which includes all that a start wrote in. Only comparing tells more.
pub fn copy(store: &Store, directory: &str, base: &Manifest, paused: &Paused) -> Result<Changes> {
    let (size, is_first) = (base.shape.memory_blocks(), base.memory_layers.is_empty());
    let base = store.open_layers(&base.memory, &base.memory_layers)?;
    let layer = NewLayer::create(store, directory)?;
    let mut writer = Writer {
        layer,
        is_first,
        map: BlockMap::default(),
        digest: Digest::default(),
        stored: 0,
        pending: Vec::new(),
        pending_at: 0,
    };
    let mut before = Vec::new();
    for_each_chunk(paused.touched.iter().map(|range| range.start..range.end.min(size)), |start, now| {
        paused
            .memory
            .read_exact_at(now, paused.memory_origin + bytes(start))
            .context("read the guest's memory")?;
        before.resize(before.len().max(now.len()), 0);
        base.read(start, &mut before[..now.len()])?;
        let blocks = (start..).zip(now.chunks(BLOCK).zip(before.chunks(BLOCK)));
        blocks
            .filter(|(_, (now, before))| now != before)
            .try_for_each(|(block, (now, _))| writer.add(block, now))
    })?;
    Ok(Changes { base, writer })
}

fn live_blocks(map: &BlockMap) -> HashMap<SourceId, u64> {
    let mut live = HashMap::new();
    map.extents().iter().for_each(|extent| *live.entry(extent.source).or_default() += extent.count);
    live
}

/// The blocks of the emptiest layers, as many as it is worth to store again.
fn worth_absorbing(manifest: &Manifest, changed: u64) -> Vec<Range<u64>> {
    let live = live_blocks(&manifest.memory);
    let mut layers: Vec<_> = manifest.memory_layers[1..]
        .iter()
        .filter_map(|layer| Some((*live.get(&layer.id)?, layer.id)))
        .collect();
    layers.sort_unstable();
    let (mut allowance, mut left) = (ABSORBED_BLOCKS + changed / 10, layers.len());
    layers.retain(|&(blocks, _)| {
        let absorb = left > MAX_LAYERS || (left > FEW_LAYERS && blocks <= allowance);
        if absorb {
            (allowance, left) = (allowance.saturating_sub(blocks), left - 1);
        }
        absorb
    });
    let absorbed =
        manifest.memory.extents().iter().filter(|extent| layers.iter().any(|layer| layer.1 == extent.source));
    absorbed.map(Extent::blocks).collect()
}

impl Changes {
    /// Lays the changes over `manifest`'s memory, and returns how many bytes they store.
    pub fn apply(self, store: &Store, manifest: &mut Manifest, fresh: &mut Vec<NewLayer>) -> Result<u64> {
        let Self { base, mut writer } = self;
        if writer.is_first {
            let count = manifest.shape.memory_blocks();
            writer.layer.file.set_len(bytes(count))?;
            manifest.memory.push(Extent { start: 0, count, source: writer.layer.id, offset: 0 });
        } else {
            manifest.memory = manifest.memory.under(&std::mem::take(&mut writer.map));
            for_each_chunk(worth_absorbing(manifest, writer.stored), |start, blocks| {
                base.read(start, blocks)?;
                (start..)
                    .zip(blocks.chunks(BLOCK))
                    .try_for_each(|(block, content)| writer.add(block, content))
            })?;
            manifest.memory = manifest.memory.under(&writer.map);
            let (live, first) = (live_blocks(&manifest.memory), manifest.memory_layers[0].id);
            manifest.memory_layers.retain(|layer| layer.id == first || live.contains_key(&layer.id));
        }
        writer.flush()?;
        writer.layer.begin_sync();
        manifest.memory_layers.push(writer.layer.finish(store, Some(writer.digest))?);
        fresh.push(writer.layer);
        Ok(bytes(writer.stored))
    }
}
