//! Files with holes, and files that share blocks.

use std::fs::File;
use std::io;
use std::ops::Range;

use rustix::fs::{SeekFrom, copy_file_range, ioctl_ficlone, seek};
use rustix::io::Errno;
use rustix::ioctl::{Updater, ioctl, opcode};

use crate::{BLOCK, BlockMap, Extent, bytes, push_range};

/// The blocks of `file` that are not holes.
pub fn data_blocks(file: &File) -> io::Result<Vec<Range<u64>>> {
    let (mut blocks, mut position) = (Vec::new(), 0);
    loop {
        let start = match seek(file, SeekFrom::Data(position)) {
            Err(Errno::NXIO) => return Ok(blocks),
            start => start?,
        };
        position = seek(file, SeekFrom::Hole(start))?;
        push_range(&mut blocks, start / BLOCK as u64..position.div_ceil(BLOCK as u64));
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Cloned {
    Reflink,
    Copy,
}

/// Makes the empty `target` equal to `source`, sharing its blocks where the file system can.
pub fn clone(source: &File, target: &File) -> io::Result<Cloned> {
    if ioctl_ficlone(target, source).is_ok() {
        return Ok(Cloned::Reflink);
    }
    let length = source.metadata()?.len();
    target.set_len(length)?;
    for blocks in data_blocks(source)? {
        let (mut from, mut to, end) =
            (bytes(blocks.start), bytes(blocks.start), bytes(blocks.end).min(length));
        while let Ok(left @ 1..) = usize::try_from(end - from) {
            if copy_file_range(source, Some(&mut from), target, Some(&mut to), left)? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
    }
    Ok(Cloned::Copy)
}

/// The blocks in which two synced files may differ: all but those that are the same blocks of the device.
pub fn unshared_blocks(old: &File, new: &File) -> io::Result<Vec<Range<u64>>> {
    let (old, new) = (placement(old, 1)?, placement(new, 2)?);
    let mut either = [old.changes_from(&new), new.changes_from(&old)].concat();
    either.sort_by_key(|range| range.start);
    let mut joined = Vec::new();
    either.into_iter().for_each(|range| push_range(&mut joined, range));
    Ok(joined)
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct FiemapExtent {
    logical: u64,
    physical: u64,
    length: u64,
    reserved: [u64; 2],
    flags: u32,
    padding: [u32; 3],
}

#[repr(C)]
struct Fiemap<const ROOM: usize> {
    start: u64,
    length: u64,
    flags: u32,
    mapped: u32,
    room: u32,
    reserved: u32,
    extents: [FiemapExtent; ROOM],
}

/// Where on the device a file's blocks lie. Those not plainly shared get the source `private`.
fn placement(file: &File, private: u64) -> io::Result<BlockMap> {
    const LAST: u32 = 0x1;
    const SHARED: u32 = 0x2000;
    const FIEMAP: u32 = opcode::read_write::<Fiemap<0>>(b'f', 11);
    let mut map = BlockMap::default();
    loop {
        let done = map.extents().last().map_or(0, |last| last.blocks().end);
        let extents = [FiemapExtent::default(); 256];
        let mut query = Fiemap {
            start: bytes(done),
            length: u64::MAX,
            flags: 0,
            mapped: 0,
            room: 256,
            reserved: 0,
            extents,
        };
        // SAFETY: the kernel writes the header and at most `room` extents behind it.
        unsafe { ioctl(file, Updater::<FIEMAP, _>::new(&mut query)) }?;
        let before = map.extents().last().copied();
        for found in query.extents.iter().take(query.mapped as usize) {
            let block = BLOCK as u64;
            let plain =
                found.flags & !LAST == SHARED && (found.logical | found.physical | found.length) % block == 0;
            let first = found.logical / block;
            let start = first.max(map.extents().last().map_or(0, |last| last.blocks().end));
            if let Some(count @ 1..) = (found.logical + found.length).div_ceil(block).checked_sub(start) {
                let source = if plain { u64::MAX } else { private };
                map.push(Extent { start, count, source, offset: found.physical / block + (start - first) });
            }
        }
        if map.extents().last().copied() == before {
            return Ok(map);
        }
    }
}
