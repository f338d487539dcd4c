//! An ext4 file is copied as it is. The host reads its superblock and nothing else; the guest mounts it.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering;

use anyhow::{Context, Result, ensure};
use sandfork_blocks::{BLOCK, bytes, for_each_chunk, is_zero, sparse};

use crate::Job;

const SUPERBLOCK: u64 = 1024;
const MAGIC: u32 = 0xEF53;
const NEEDS_RECOVERY: u32 = 0x4;
const WIDE_BLOCK_NUMBERS: u32 = 0x80;

/// Whether `file` holds ext4. One that a guest could not mount read-only is an error.
pub(crate) fn detect(file: &File) -> Result<bool> {
    let mut superblock = [0; 1024];
    if file.read_exact_at(&mut superblock, SUPERBLOCK).is_err() {
        return Ok(false);
    }
    let field = |offset: usize| u32::from_le_bytes(superblock.as_chunks().0[offset / 4]);
    let (block_shift, revision, features) = (field(0x18), field(0x4c), field(0x60));
    // Two bytes alone would match one compressed archive in 65,536.
    if field(0x38) & 0xffff != MAGIC || block_shift > 6 || revision > 1 {
        return Ok(false);
    }
    ensure!(
        features & NEEDS_RECOVERY == 0,
        "its ext4 file system was not unmounted cleanly; run e2fsck on it"
    );
    let high = if features & WIDE_BLOCK_NUMBERS == 0 { 0 } else { field(0x150) };
    let size = (u64::from(high) << 32 | u64::from(field(0x4))).saturating_mul(1024 << block_shift);
    ensure!(size <= file.metadata()?.len(), "it is truncated: its ext4 file system has {size} bytes");
    Ok(true)
}

/// Holes stay holes, and runs of zeros become holes.
pub(crate) fn copy(original: &File, target: &File, job: &Job) -> Result<()> {
    let length = original.metadata()?.len();
    sandfork_image::check_size(length, job.max_bytes)?;
    job.total_bytes.store(length, Ordering::Relaxed);
    target.set_len(length.next_multiple_of(BLOCK as u64))?;
    for_each_chunk(sparse::data_blocks(original)?, |start, buffer| {
        let size = usize::try_from(length.saturating_sub(bytes(start)))?.min(buffer.len());
        let chunk = &mut buffer[..size];
        original.read_exact_at(chunk, bytes(start))?;
        if !chunk.chunks(BLOCK).all(is_zero) {
            target.write_all_at(chunk, bytes(start)).context("cannot write to the image")?;
        }
        job.done_bytes.store(bytes(start), Ordering::Relaxed);
        job.check()
    })
}
