//! Which file holds each block.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use serde::{Deserialize, Serialize};

use crate::{bytes, for_each_chunk, push_range};

pub type SourceId = u64;

/// The source of blocks that hold only zeros.
pub const ZEROS: SourceId = 0;

/// `count` blocks from `start` on are found in `source` from block `offset` on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extent {
    pub start: u64,
    pub count: u64,
    pub source: SourceId,
    pub offset: u64,
}

impl Extent {
    pub fn blocks(&self) -> Range<u64> {
        self.start..self.start + self.count
    }

    fn clipped(self, to: &Range<u64>) -> Self {
        let (start, end) = (self.start.max(to.start), self.blocks().end.min(to.end));
        Self { start, count: end - start, source: self.source, offset: self.offset + (start - self.start) }
    }

    /// Whether both, if stretched far enough, would give the same bytes for a block.
    fn aligns_with(&self, other: &Self) -> bool {
        let shift = |extent: &Self| extent.offset.wrapping_sub(extent.start);
        self.source == other.source && (self.source == ZEROS || shift(self) == shift(other))
    }
}

/// Ascending extents that do not overlap.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Vec<Extent>")]
pub struct BlockMap(Vec<Extent>);

impl TryFrom<Vec<Extent>> for BlockMap {
    type Error = &'static str;

    fn try_from(extents: Vec<Extent>) -> Result<Self, Self::Error> {
        let sane =
            |extent: &Extent| extent.count > 0 && (extent.start | extent.count | extent.offset) < 1 << 40;
        let valid =
            extents.iter().all(sane) && extents.array_windows().all(|[a, b]| a.blocks().end <= b.start);
        valid.then_some(Self(extents)).ok_or("a block map is out of order")
    }
}

impl BlockMap {
    pub fn extents(&self) -> &[Extent] {
        &self.0
    }

    /// `extent` must lie past all that the map holds.
    pub fn push(&mut self, extent: Extent) {
        match self.0.last_mut() {
            Some(last) if last.blocks().end == extent.start && last.aligns_with(&extent) => {
                last.count += extent.count
            }
            _ => self.0.push(extent),
        }
    }

    pub fn within(&self, range: Range<u64>) -> impl Iterator<Item = Extent> {
        let first = self.0.partition_point(|extent| extent.blocks().end <= range.start);
        let end = if range.is_empty() { 0 } else { range.end };
        self.0[first..]
            .iter()
            .take_while(move |extent| extent.start < end)
            .map(move |extent| extent.clipped(&range))
    }

    /// This map with `top` laid over it.
    pub fn under(&self, top: &Self) -> Self {
        let (mut merged, mut done) = (Self::default(), 0);
        for extent in &top.0 {
            self.within(done..extent.start).chain([*extent]).for_each(|extent| merged.push(extent));
            done = extent.blocks().end;
        }
        self.within(done..u64::MAX).for_each(|extent| merged.push(extent));
        merged
    }

    /// The blocks that this map holds and `base` finds elsewhere, or not at all.
    pub fn changes_from(&self, base: &Self) -> Vec<Range<u64>> {
        let mut changes = Vec::new();
        for extent in &self.0 {
            let mut left = extent.blocks();
            for same in base.within(extent.blocks()).filter(|other| other.aligns_with(extent)) {
                if left.start < same.start {
                    push_range(&mut changes, left.start..same.start);
                }
                left.start = same.blocks().end;
            }
            if !left.is_empty() {
                push_range(&mut changes, left);
            }
        }
        changes
    }
}

/// A map with its files open. Blocks that it does not hold read as zeros.
#[derive(Default)]
pub struct Layered {
    pub map: BlockMap,
    pub files: BTreeMap<SourceId, File>,
}

impl Layered {
    /// Fills `buffer`, a whole number of blocks, from block `start` on.
    pub fn read(&self, start: u64, buffer: &mut [u8]) -> io::Result<()> {
        let position = |block: u64| usize::try_from(bytes(block - start)).expect("within the buffer");
        let mut filled = 0;
        let end = start + (buffer.len() / crate::BLOCK) as u64;
        for extent in self.map.within(start..end).filter(|extent| extent.source != ZEROS) {
            let part = position(extent.start)..position(extent.blocks().end);
            buffer[filled..part.start].fill(0);
            filled = part.end;
            let file = self
                .files
                .get(&extent.source)
                .ok_or_else(|| io::Error::other("a block map names no layer"))?;
            file.read_exact_at(&mut buffer[part], bytes(extent.offset))?;
        }
        buffer[filled..].fill(0);
        Ok(())
    }

    /// Writes `blocks` to `target`, in which block 0 lies at byte `origin`.
    pub fn copy_to(&self, blocks: &[Range<u64>], target: &File, origin: u64) -> io::Result<()> {
        for_each_chunk(blocks.iter().cloned(), |start, buffer| {
            self.read(start, buffer)?;
            target.write_all_at(buffer, origin + bytes(start))
        })
    }
}
