//! EROFS's structures as bytes. The kernel's `fs/erofs/erofs_fs.h` defines them; all are little-endian.

use anyhow::{Context, Result, ensure};

use super::tree::{Inode, Kind};

const BLOCK_BITS: u8 = 12;
pub(super) const BLOCK_SIZE: usize = 1 << BLOCK_BITS;
/// The extended form, which alone has room for an mtime, 32-bit owners and a 64-bit size.
pub(super) const INODE_SIZE: usize = 64;
/// An inode's number, its nid, is its offset in the inode area in units of this.
pub(super) const SLOT_SIZE: usize = 32;

const MAGIC: u32 = 0xE0F5_E1E2;
const SUPERBLOCK_OFFSET: usize = 1024;
const DIRENT_SIZE: usize = 12;
const XATTR_HEADER_SIZE: usize = 12;
const XATTR_PREFIXES: [(&[u8], u8); 5] = [
    (b"user.", 1),
    (b"system.posix_acl_access", 2),
    (b"system.posix_acl_default", 3),
    (b"trusted.", 4),
    (b"security.", 6),
];

/// Where an inode's content is.
#[derive(Clone, Copy)]
pub(super) enum Place {
    /// In whole blocks, from this one on.
    Blocks(u32),
    /// Right after the inode and its xattrs, in the same block.
    Inline,
}

pub(super) fn superblock(root_nid: u16, inodes: u64, blocks: u32, inode_area: u32) -> Vec<u8> {
    let (checksum_and_features, extra_slots, build_time) = ([0; 8], 0, [0; 12]);
    [
        &[0; SUPERBLOCK_OFFSET][..],
        &MAGIC.to_le_bytes(),
        &checksum_and_features,
        &[BLOCK_BITS, extra_slots],
        &root_nid.to_le_bytes(),
        &inodes.to_le_bytes(),
        &build_time,
        &blocks.to_le_bytes(),
        &inode_area.to_le_bytes(),
    ]
    .concat()
}

/// The inode, followed by its xattrs.
pub(super) fn inode(inode: &Inode, serial: u32, links: u32, size: u64, place: Place) -> Result<Vec<u8>> {
    const EXTENDED: u16 = 1;
    const FLAT_INLINE: u16 = 2 << 1;
    let attributes = &inode.attributes;
    let (format, block_or_device) = match (&inode.kind, place) {
        (Kind::CharacterDevice(device) | Kind::BlockDevice(device), _) => (EXTENDED, *device),
        (_, Place::Blocks(first)) => (EXTENDED, first),
        (_, Place::Inline) => (EXTENDED | FLAT_INLINE, 0),
    };
    Ok([
        &format.to_le_bytes()[..],
        &xattr_count(&attributes.xattrs)?.to_le_bytes(),
        &(file_type(&inode.kind).0 | attributes.mode).to_le_bytes(),
        &[0; 2],
        &size.to_le_bytes(),
        &block_or_device.to_le_bytes(),
        &serial.to_le_bytes(),
        &attributes.uid.to_le_bytes(),
        &attributes.gid.to_le_bytes(),
        &attributes.mtime.to_le_bytes(),
        &attributes.mtime_nanos.to_le_bytes(),
        &links.to_le_bytes(),
        &[0; 16],
        &attributes.xattrs,
    ]
    .concat())
}

/// The type as an inode's mode has it, and as a directory entry has it.
fn file_type(kind: &Kind) -> (u16, u8) {
    match kind {
        Kind::File { .. } => (0o100_000, 1),
        Kind::Directory(_) => (0o040_000, 2),
        Kind::CharacterDevice(_) => (0o020_000, 3),
        Kind::BlockDevice(_) => (0o060_000, 4),
        Kind::Fifo => (0o010_000, 5),
        Kind::Symlink(_) => (0o120_000, 7),
    }
}

pub(super) struct DirectoryEntry<'a> {
    pub name: &'a [u8],
    pub nid: u64,
    pub kind: &'a Kind,
}

/// Each block holds fixed-size entries and then their names. The kernel finds a name by bisection.
pub(super) fn directory(mut entries: Vec<DirectoryEntry>) -> Vec<u8> {
    entries.sort_by_key(|entry| entry.name);
    let mut bytes = Vec::new();
    let mut rest = &entries[..];
    while !rest.is_empty() {
        let mut used = 0;
        let fitting = rest.iter().take_while(|entry| {
            used += DIRENT_SIZE + entry.name.len();
            used <= BLOCK_SIZE
        });
        let block;
        (block, rest) = rest.split_at(fitting.count());
        bytes.resize(bytes.len().next_multiple_of(BLOCK_SIZE), 0);
        let mut name_offset = block.len() * DIRENT_SIZE;
        for entry in block {
            bytes.extend(entry.nid.to_le_bytes());
            bytes.extend(u16::try_from(name_offset).expect("it lies within a block").to_le_bytes());
            bytes.extend([file_type(entry.kind).1, 0]);
            name_offset += entry.name.len();
        }
        bytes.extend(block.iter().flat_map(|entry| entry.name));
    }
    bytes
}

/// Leaves out namespaces that Linux lacks, such as those in archives made on macOS.
pub(super) fn xattrs<'a>(xattrs: impl Iterator<Item = (&'a [u8], &'a [u8])>) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    for (name, value) in xattrs {
        let split = |&(prefix, index): &(&[u8], u8)| Some((name.strip_prefix(prefix)?, index));
        let Some((suffix, index)) = XATTR_PREFIXES.iter().find_map(split) else { continue };
        let sizes = u8::try_from(suffix.len()).ok().zip(u16::try_from(value.len()).ok());
        let (name_size, value_size) =
            sizes.with_context(|| format!("its xattr \"{}\" is too large", name.escape_ascii()))?;
        bytes.resize(bytes.len().max(XATTR_HEADER_SIZE), 0);
        bytes.extend([&[name_size, index], &value_size.to_le_bytes(), suffix, value].concat());
        bytes.resize(bytes.len().next_multiple_of(4), 0);
    }
    xattr_count(&bytes)?;
    Ok(bytes)
}

/// The header counts as one, and so does every four bytes after it.
fn xattr_count(xattrs: &[u8]) -> Result<u16> {
    let count = xattrs.len().checked_sub(XATTR_HEADER_SIZE).map_or(0, |size| 1 + size / 4);
    u16::try_from(count).ok().context("its xattrs are too large")
}

pub(super) fn device(major: u32, minor: u32) -> Result<u32> {
    ensure!(major < 1 << 12 && minor < 1 << 20, "its device number {major}:{minor} is too large");
    Ok((minor & 0xff) | (major << 8) | ((minor & !0xff) << 12))
}
