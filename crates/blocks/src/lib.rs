//! Memory and disks as 4 KiB blocks spread over immutable files.

mod digest;
mod map;
pub mod qcow2;
pub mod sparse;

pub use digest::Digest;
pub use map::{BlockMap, Extent, Layered, SourceId, ZEROS};

pub const BLOCK: usize = 4096;
/// How many blocks are moved at a time: enough to amortise a system call, and few enough to stay in cache.
pub const CHUNK_BLOCKS: u64 = 64;

pub const fn bytes(blocks: u64) -> u64 {
    blocks * BLOCK as u64
}

pub fn is_zero(block: &[u8]) -> bool {
    block == &[0; BLOCK][..block.len()]
}

/// Appends to ascending ranges, joining those that touch.
pub fn push_range(ranges: &mut Vec<std::ops::Range<u64>>, range: std::ops::Range<u64>) {
    match ranges.last_mut() {
        Some(last) if last.end >= range.start => last.end = last.end.max(range.end),
        _ => ranges.push(range),
    }
}

/// Calls `visit` with the first block of each piece of `ranges`, and a buffer of that piece's size.
pub fn for_each_chunk<E>(
    ranges: impl IntoIterator<Item = std::ops::Range<u64>>,
    mut visit: impl FnMut(u64, &mut [u8]) -> Result<(), E>,
) -> Result<(), E> {
    let size = |blocks: u64| usize::try_from(bytes(blocks.min(CHUNK_BLOCKS))).expect("a chunk is small");
    let mut buffer = vec![0; size(CHUNK_BLOCKS)];
    for mut range in ranges {
        while !range.is_empty() {
            visit(range.start, &mut buffer[..size(range.end - range.start)])?;
            range.start = range.start.saturating_add(CHUNK_BLOCKS);
        }
    }
    Ok(())
}
