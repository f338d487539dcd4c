//! As much of qcow2 version 3 as a disk layer needs: 4 KiB clusters, so that a layer holds exactly the blocks
//! that were written, and no backing file name, since the engine is told each chain.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use crate::{BLOCK, BlockMap, Extent, Layered, SourceId, ZEROS, bytes, for_each_chunk};

const SIGNATURE: &[u8] = b"QFI\xfb\0\0\0\x03";
const CLUSTER_BITS: u32 = 12;
const ENTRIES: u64 = 512;
const REFCOUNTS: u64 = 2048;
const OFFSET: u64 = 0x00ff_ffff_ffff_fe00;
const COPIED: u64 = 1 << 63;
const COMPRESSED: u64 = 1 << 62;
const READS_ZERO: u64 = 1;

fn malformed(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("a qcow2 layer {what}"))
}

fn table(entries: impl Iterator<Item = u64>) -> Vec<u8> {
    entries.flat_map(u64::to_be_bytes).collect()
}

/// Makes the empty `file` a layer of a disk of `disk_blocks` that holds what `content` maps.
pub fn write(file: &File, disk_blocks: u64, content: &Layered) -> io::Result<()> {
    let extents = content.map.extents();
    let stored = || extents.iter().filter(|extent| extent.source != ZEROS);
    let mut tables: Vec<u64> = extents
        .iter()
        .flat_map(|extent| extent.start / ENTRIES..extent.blocks().end.div_ceil(ENTRIES))
        .collect();
    tables.dedup();

    // In order: header, first-level table, second-level tables, data, reference counts and their table.
    let top_entries = disk_blocks.div_ceil(ENTRIES);
    let first_table = 1 + top_entries.div_ceil(ENTRIES);
    let first_data = first_table + tables.len() as u64;
    let first_counts = first_data + stored().map(|extent| extent.count).sum::<u64>();
    let mut count_blocks = 1u64;
    while count_blocks * REFCOUNTS < first_counts + count_blocks + count_blocks.div_ceil(ENTRIES) {
        count_blocks += 1;
    }
    let count_table = first_counts + count_blocks;
    let end = count_table + count_blocks.div_ceil(ENTRIES);

    let small = |value: u64| u32::try_from(value).map(u32::to_be_bytes).map_err(io::Error::other);
    let header = [
        SIGNATURE,
        &[0; 12],
        &CLUSTER_BITS.to_be_bytes(),
        &bytes(disk_blocks).to_be_bytes(),
        &[0; 4],
        &small(top_entries)?,
        &bytes(1).to_be_bytes(),
        &bytes(count_table).to_be_bytes(),
        &small(end - count_table)?,
        &[0; 36],
        &small(4)?,
        &small(104)?,
    ];
    file.set_len(bytes(end))?;
    file.write_all_at(&header.concat(), 0)?;

    let mut next_data = first_data;
    for (&index, position) in tables.iter().zip(first_table..) {
        let mut entries = [0; BLOCK / 8];
        for extent in content.map.within(index * ENTRIES..(index + 1) * ENTRIES) {
            for block in extent.blocks() {
                let zero = extent.source == ZEROS;
                entries[(block % ENTRIES) as usize] =
                    if zero { READS_ZERO } else { COPIED | bytes(next_data) };
                next_data += u64::from(!zero);
            }
        }
        file.write_all_at(&table(entries.into_iter()), bytes(position))?;
        file.write_all_at(&(COPIED | bytes(position)).to_be_bytes(), bytes(1) + 8 * index)?;
    }
    let mut position = bytes(first_data);
    for_each_chunk(stored().map(Extent::blocks), |start, buffer| {
        content.read(start, buffer)?;
        file.write_all_at(buffer, position).map(|()| position += buffer.len() as u64)
    })?;
    file.write_all_at(&(0..end).flat_map(|_| 1u16.to_be_bytes()).collect::<Vec<_>>(), bytes(first_counts))?;
    file.write_all_at(&table((first_counts..count_table).map(bytes)), bytes(count_table))
}

pub fn is_empty(file: &File, disk_blocks: u64) -> io::Result<bool> {
    Ok(tables(file, disk_blocks)?.next().is_none())
}

fn read_table(file: &File, position: u64, entries: u64) -> io::Result<Vec<u64>> {
    let mut table = vec![0; usize::try_from(entries * 8).map_err(io::Error::other)?];
    file.read_exact_at(&mut table, position)?;
    Ok(table.as_chunks().0.iter().copied().map(u64::from_be_bytes).collect())
}

/// The first block that each second-level table maps, and where that table is.
fn tables(file: &File, disk_blocks: u64) -> io::Result<impl Iterator<Item = (u64, u64)>> {
    let header = read_table(file, 0, 13)?;
    let ours = header[0].to_be_bytes() == SIGNATURE && header[2] == u64::from(CLUSTER_BITS) && header[9] == 0;
    (ours && header[3] == bytes(disk_blocks)).ok_or_else(|| malformed("has an unexpected header"))?;
    let top = read_table(file, header[5], disk_blocks.div_ceil(ENTRIES))?;
    Ok((0..)
        .zip(top)
        .map(|(index, entry)| (index * ENTRIES, entry & OFFSET))
        .filter(|&(_, position)| position != 0))
}

/// The blocks that a layer holds. An engine wrote it, so nothing in it is trusted beyond `disk_blocks`.
pub fn read_map(file: &File, disk_blocks: u64, source: SourceId) -> io::Result<BlockMap> {
    let mut map = BlockMap::default();
    for (first, position) in tables(file, disk_blocks)? {
        for (start, entry) in (first..disk_blocks).zip(read_table(file, position, ENTRIES)?) {
            let offset = (entry & OFFSET) >> CLUSTER_BITS;
            if entry & COMPRESSED != 0 || bytes(offset) != entry & OFFSET {
                return Err(malformed("has a compressed or misplaced cluster"));
            } else if entry & READS_ZERO != 0 {
                map.push(Extent { start, count: 1, source: ZEROS, offset: 0 });
            } else if offset != 0 {
                map.push(Extent { start, count: 1, source, offset });
            }
        }
    }
    Ok(map)
}
