//! A checksum of a sparse file that can be brought up to date block by block.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128_with_seed;

use crate::{BLOCK, bytes, for_each_chunk, is_zero, sparse};

/// The sum of each block's XXH3-128, seeded with its position. Zero blocks count for nothing, so it does not
/// matter where a file system keeps holes. It detects damage; it does not resist forgery.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Digest(u128);

impl Digest {
    pub fn of_bytes(content: &[u8]) -> Self {
        let mut digest = Self::default();
        digest.add(0, content);
        digest
    }

    pub fn of_file(file: &File) -> io::Result<Self> {
        Self::of_blocks(file, &sparse::data_blocks(file)?)
    }

    fn of_blocks(file: &File, blocks: &[Range<u64>]) -> io::Result<Self> {
        let (mut digest, length) = (Self::default(), file.metadata()?.len());
        for_each_chunk(blocks.iter().cloned(), |start, buffer| {
            let left =
                usize::try_from(length.saturating_sub(bytes(start))).unwrap_or(usize::MAX).min(buffer.len());
            file.read_exact_at(&mut buffer[..left], bytes(start)).map(|()| digest.add(start, &buffer[..left]))
        })?;
        Ok(digest)
    }

    /// Adds `content`, which lies at block `start`.
    pub fn add(&mut self, start: u64, content: &[u8]) {
        for (position, block) in (start..).zip(content.chunks(BLOCK)).filter(|(_, block)| !is_zero(block)) {
            self.0 = self.0.wrapping_add(xxh3_128_with_seed(block, position));
        }
    }

    /// Given that this is the digest of `old`, that of `new`, which differs only in `changed`.
    pub fn updated(self, old: &File, new: &File, changed: &[Range<u64>]) -> io::Result<Self> {
        let (removed, added) = (Self::of_blocks(old, changed)?, Self::of_blocks(new, changed)?);
        Ok(Self(self.0.wrapping_sub(removed.0).wrapping_add(added.0)))
    }
}
