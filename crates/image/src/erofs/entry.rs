//! Reads a tar entry's header together with the extensions that precede it.
//!
//! The `tar` crate's own reader splits PAX records at newlines, which binary xattrs such as file
//! capabilities can contain, and it reads extensions of any size into memory.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::io::{self, Read};

use anyhow::{Context, Result, ensure};
use tar::{EntryType, Header};

const RECORD_SIZE: usize = 512;
const MAX_EXTENSIONS_SIZE: u64 = 1 << 20;

pub struct Entry {
    pub header: Header,
    /// PAX records. GNU's long names are among them, under PAX's keys.
    pub extensions: BTreeMap<Vec<u8>, Vec<u8>>,
}

impl Entry {
    /// Leaves `tar` at the entry's content. Returns `None` at the end of the archive.
    pub fn read(tar: &mut impl Read) -> Result<Option<Self>> {
        let (mut extensions, mut room) = (BTreeMap::new(), MAX_EXTENSIONS_SIZE);
        while let Some(header) = read_header(tar)? {
            let long_name_key: Option<&[u8]> = match header.entry_type() {
                EntryType::GNULongName => Some(b"path"),
                EntryType::GNULongLink => Some(b"linkpath"),
                EntryType::XHeader | EntryType::XGlobalHeader => None,
                _ => return Ok(Some(Self { header, extensions })),
            };
            let size = header.entry_size()?;
            room = room.checked_sub(size).context("an entry's extended headers are larger than 1 MiB")?;
            let mut content = vec![0; usize::try_from(size)?];
            tar.read_exact(&mut content).context("it ends inside an extended header")?;
            skip_padding(tar, size)?;
            if let Some(key) = long_name_key {
                content.pop_if(|&mut last| last == 0);
                extensions.insert(key.to_vec(), content);
            } else if header.entry_type() == EntryType::XHeader {
                parse_records(&content, &mut extensions).context("a PAX record is malformed")?;
            }
        }
        Ok(None)
    }

    pub fn path(&self) -> Cow<'_, [u8]> {
        self.extension("path").map_or_else(|| self.header.path_bytes(), Cow::Borrowed)
    }

    pub fn link_target(&self) -> Option<Cow<'_, [u8]>> {
        self.extension("linkpath").map(Cow::Borrowed).or_else(|| self.header.link_name_bytes())
    }

    /// How many bytes follow it, before their padding.
    pub fn content_size(&self) -> Result<u64> {
        match self.header.entry_type() {
            EntryType::Regular | EntryType::Continuous => self.number("size", Header::entry_size),
            _ => Ok(0),
        }
    }

    /// The number that the extension `key` holds, or else the header's `field`.
    pub fn number<T: TryFrom<u64>>(&self, key: &str, field: fn(&Header) -> io::Result<u64>) -> Result<T> {
        let number = match self.extension(key) {
            Some(text) => parse_decimal(text),
            None => field(&self.header).ok(),
        };
        let number = number.with_context(|| format!("its {key} is not a number"))?;
        number.try_into().ok().with_context(|| format!("its {key} is too large"))
    }

    pub fn extension(&self, key: &str) -> Option<&[u8]> {
        self.extensions.get(key.as_bytes()).map(Vec::as_slice)
    }
}

/// Moves from the end of `size` bytes of content to the next header.
pub(super) fn skip_padding(tar: &mut impl Read, size: u64) -> io::Result<()> {
    let padding = size.wrapping_neg() % RECORD_SIZE as u64;
    // Some writers leave out the last entry's padding.
    io::copy(&mut tar.take(padding), &mut io::sink()).map(drop)
}

fn read_header(tar: &mut impl Read) -> Result<Option<Header>> {
    let mut bytes = Vec::with_capacity(RECORD_SIZE);
    tar.take(RECORD_SIZE as u64).read_to_end(&mut bytes)?;
    if bytes.iter().all(|&byte| byte == 0) {
        return Ok(None);
    }
    ensure!(bytes.len() == RECORD_SIZE, "it ends inside a header");
    let mut header = Header::from_byte_slice(&bytes).clone();
    let stated = header.cksum().ok();
    header.set_cksum();
    ensure!(stated == header.cksum().ok(), "a header's checksum is wrong, so it is damaged or not a tar");
    Ok(Some(header))
}

/// A record is `LENGTH KEY=VALUE\n`, and the length covers all of it.
fn parse_records(mut rest: &[u8], records: &mut BTreeMap<Vec<u8>, Vec<u8>>) -> Option<()> {
    while !rest.is_empty() {
        let space = rest.iter().position(|&byte| byte == b' ')?;
        let record;
        (record, rest) = rest.split_at_checked(parse_decimal(&rest[..space])?.try_into().ok()?)?;
        let pair = record.get(space + 1..)?.strip_suffix(b"\n")?;
        let equals = pair.iter().position(|&byte| byte == b'=')?;
        records.insert(pair[..equals].to_vec(), pair[equals + 1..].to_vec());
    }
    Some(())
}

fn parse_decimal(text: &[u8]) -> Option<u64> {
    str::from_utf8(text).ok()?.parse().ok()
}
