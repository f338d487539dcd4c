//! Turns tar entries into inodes.

use std::collections::BTreeMap;
use std::io::{self, Read};

use anyhow::{Context, Result, bail, ensure};
use tar::{EntryType, Header};

use super::blocks::Blocks;
use super::encoding;
use super::entry::{Entry, skip_padding};
use super::tree::{Attributes, Inode, Kind, Tree, split};

const MAX_LINK_TARGET: usize = 4095;
const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";
const NANOS_PER_SECOND: u32 = 1_000_000_000;

/// Adds `entry`, whose content comes next in `tar`.
pub(super) fn add(entry: &Entry, tar: &mut impl Read, tree: &mut Tree, blocks: &mut Blocks) -> Result<()> {
    let (path, entry_type) = (entry.path(), entry.header.entry_type());
    let sparse =
        entry_type.is_gnu_sparse() || entry.extensions.keys().any(|key| key.starts_with(b"GNU.sparse."));
    ensure!(!sparse, "GNU tar's sparse files are not supported");
    let names = split(&path)?;
    if let Some(marker) = names.iter().position(|name| name.starts_with(WHITEOUT)) {
        let size = entry.content_size()?;
        io::copy(&mut tar.take(size), &mut io::sink())?;
        skip_padding(tar, size)?;
        return match names.split_at(marker) {
            (parents, [OPAQUE]) => tree.make_directories(parents).map(|directory| tree.clear(directory)),
            (parents, [name]) => tree.hide(parents, &name[WHITEOUT.len()..]),
            // The private directories of AUFS, which old layers carry.
            _ => Ok(()),
        };
    }
    let kind = match entry_type {
        // The oldest format has no type for a directory.
        EntryType::Regular if path.ends_with(b"/") && entry.content_size()? == 0 => {
            Kind::Directory(BTreeMap::new())
        }
        EntryType::Link => return tree.link(&path, &link_target(entry)?),
        EntryType::Regular | EntryType::Continuous => {
            let size = entry.content_size()?;
            let first_block = blocks.append(&mut *tar, size)?;
            skip_padding(tar, size)?;
            Kind::File { first_block, size }
        }
        EntryType::Directory => Kind::Directory(BTreeMap::new()),
        EntryType::Symlink => Kind::Symlink(link_target(entry)?),
        EntryType::Char => Kind::CharacterDevice(device(&entry.header)?),
        EntryType::Block => Kind::BlockDevice(device(&entry.header)?),
        EntryType::Fifo => Kind::Fifo,
        other => bail!("its type '{}' is not supported", other.as_byte().escape_ascii()),
    };
    tree.insert(&path, Inode { attributes: attributes(entry)?, kind })
}

fn attributes(entry: &Entry) -> Result<Attributes> {
    let mtime = match entry.extension("mtime") {
        Some(text) => str::from_utf8(text).ok().and_then(parse_time),
        None => entry.header.mtime().ok().map(|seconds| (seconds.cast_signed(), 0)),
    };
    let (mtime, mtime_nanos) = mtime.context("its mtime is not a number")?;
    let records = entry.extensions.iter();
    let xattrs = records.filter_map(|(key, value)| Some((key.strip_prefix(b"SCHILY.xattr.")?, &value[..])));
    // The guest's overlay would take these as orders to itself.
    let xattrs = xattrs.filter(|(name, _)| !name.starts_with(b"trusted.overlay."));
    Ok(Attributes {
        mode: (entry.header.mode().ok().context("its mode is not a number")? & 0o7777) as u16,
        uid: entry.number("uid", Header::uid)?,
        gid: entry.number("gid", Header::gid)?,
        mtime,
        mtime_nanos,
        xattrs: encoding::xattrs(xattrs)?,
    })
}

/// Reads decimal seconds as a `timespec`, whose nanoseconds count forwards even before 1970.
fn parse_time(text: &str) -> Option<(i64, u32)> {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let seconds: i64 = whole.parse().ok()?;
    let mut digits = fraction.chars().chain(['0'; 9]).take(9);
    let nanos = digits.try_fold(0, |nanos, digit| Some(nanos * 10 + digit.to_digit(10)?))?;
    if text.starts_with('-') && nanos > 0 {
        return Some((seconds.checked_sub(1)?, NANOS_PER_SECOND - nanos));
    }
    Some((seconds, nanos))
}

fn link_target(entry: &Entry) -> Result<Box<[u8]>> {
    let target = entry.link_target().filter(|target| !target.is_empty()).context("it links to nothing")?;
    ensure!(target.len() <= MAX_LINK_TARGET, "its target is longer than {MAX_LINK_TARGET} bytes");
    ensure!(!target.contains(&0), "its target contains a NUL byte");
    Ok(target.into())
}

fn device(header: &Header) -> Result<u32> {
    let number = header.device_major().ok().flatten().zip(header.device_minor().ok().flatten());
    let (major, minor) = number.context("it has no device number")?;
    encoding::device(major, minor)
}
