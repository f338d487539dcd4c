//! Guest memory inside QEMU's address space.
//!
//! It is a private mapping of the base file, so the pages that the guest changed are exactly those that are
//! no longer backed by that file. The kernel's page map lists them with no help from QEMU.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};
use sandfork_blocks::{BLOCK, bytes, push_range};

use crate::Vm;

const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const FILE_BACKED: u64 = 1 << 61;

pub struct Memory {
    pub file: File,
    pub origin: u64,
    page_map: File,
    blocks: u64,
}

impl Memory {
    pub fn open(vm: &Vm) -> Result<Self> {
        let path = |name| vm.process().proc_path(name);
        let blocks = vm.shape.memory_blocks();
        let maps = std::io::read_to_string(File::open(path("maps"))?)?;
        let origin = maps.lines().find_map(|line| {
            let [range, "rw-p", _, _, inode, ..] = line.split(' ').take(5).collect::<Vec<_>>()[..] else {
                return None;
            };
            let (start, end) = range.split_once('-')?;
            let (start, end) = (u64::from_str_radix(start, 16).ok()?, u64::from_str_radix(end, 16).ok()?);
            (end - start == bytes(blocks) && inode != "0").then_some(start)
        });
        let file = File::options().read(true).write(true).open(path("mem")).context("open QEMU's memory")?;
        Ok(Self {
            file,
            origin: origin.context("QEMU has not mapped the guest's memory")?,
            page_map: File::open(path("pagemap"))?,
            blocks,
        })
    }

    pub fn private_blocks(&self) -> Result<Vec<Range<u64>>> {
        const STEP: usize = 16 << 10;
        let (mut blocks, mut entries) = (Vec::new(), vec![[0; 8]; STEP]);
        for first in (0..self.blocks).step_by(STEP) {
            let entries = &mut entries[..usize::try_from(self.blocks - first)?.min(STEP)];
            self.page_map
                .read_exact_at(entries.as_flattened_mut(), (self.origin / BLOCK as u64 + first) * 8)?;
            for (block, entry) in (first..).zip(entries.iter().copied().map(u64::from_le_bytes)) {
                if entry & (PRESENT | SWAPPED) != 0 && entry & FILE_BACKED == 0 {
                    push_range(&mut blocks, block..block + 1);
                }
            }
        }
        Ok(blocks)
    }
}
