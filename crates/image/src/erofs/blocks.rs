//! Hands out the image's blocks in order, and fills them.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};

use super::encoding::BLOCK_SIZE;

const CHUNK_SIZE: usize = 64 * BLOCK_SIZE;
static ZEROS: [u8; CHUNK_SIZE] = [0; CHUNK_SIZE];

pub(super) struct Blocks<'a> {
    file: &'a File,
    count: u32,
    max_bytes: u64,
    chunk: Vec<u8>,
}

impl<'a> Blocks<'a> {
    pub fn new(file: &'a File, max_bytes: u64) -> Self {
        // Block 0 is the superblock's.
        Self { file, count: 1, max_bytes, chunk: vec![0; CHUNK_SIZE] }
    }

    pub fn count(&self) -> u32 {
        self.count
    }

    /// Sets aside whole blocks for `size` bytes, and returns the first.
    pub fn reserve(&mut self, size: u64) -> Result<u32> {
        let first = self.count;
        let end = u64::from(first) + size.div_ceil(BLOCK_SIZE as u64);
        crate::check_size(end.saturating_mul(BLOCK_SIZE as u64), self.max_bytes)?;
        self.count = u32::try_from(end).ok().context("the image would pass 16 TiB")?;
        Ok(first)
    }

    pub fn write(&self, block: u32, bytes: &[u8]) -> Result<()> {
        self.write_at(offset_of(block), bytes)
    }

    /// Copies `size` bytes into new blocks, and returns the first. Runs of zeros become holes.
    pub fn append(&mut self, mut content: impl Read, size: u64) -> Result<u32> {
        let first = self.reserve(size)?;
        for done in (0..size).step_by(CHUNK_SIZE) {
            let length = usize::try_from(size - done).map_or(CHUNK_SIZE, |left| left.min(CHUNK_SIZE));
            content.read_exact(&mut self.chunk[..length]).context("cannot read its content")?;
            if self.chunk[..length] != ZEROS[..length] {
                self.write_at(offset_of(first) + done, &self.chunk[..length])?;
            }
        }
        Ok(first)
    }

    /// Extends the file over its last block.
    pub fn close(self) -> Result<()> {
        let size = offset_of(self.count);
        ensure!(self.file.metadata()?.len() <= size, "the file was not empty");
        Ok(self.file.set_len(size)?)
    }

    fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.file.write_all_at(bytes, offset).context("cannot write to the image")
    }
}

fn offset_of(block: u32) -> u64 {
    u64::from(block) * BLOCK_SIZE as u64
}
