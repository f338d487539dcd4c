//! Goes by a stream's first bytes, since media types are often wrong and files have none.

use std::io::{BufRead, Cursor, Read};

use anyhow::{Result, bail};

pub(crate) const HEAD: usize = 6;

#[derive(PartialEq, Eq)]
pub(crate) enum Compression {
    None,
    Gzip,
    Zstd,
}

impl Compression {
    pub fn of(head: &[u8]) -> Result<Self> {
        Ok(match head {
            [0x1f, 0x8b, ..] => Self::Gzip,
            // The second is a frame that decoders skip.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Self::Zstd,
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] | [b'B', b'Z', b'h', b'1'..=b'9', b'1', b'A', ..] => {
                bail!("it is compressed with xz or bzip2; only gzip and zstd are read")
            }
            _ => Self::None,
        })
    }
}

pub(crate) fn decompress<'a>(mut stored: impl BufRead + 'a) -> Result<Box<dyn Read + 'a>> {
    let mut head = Vec::new();
    stored.by_ref().take(HEAD as u64).read_to_end(&mut head)?;
    let (compression, stored) = (Compression::of(&head)?, Cursor::new(head).chain(stored));
    Ok(match compression {
        Compression::None => Box::new(stored),
        Compression::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(stored)),
        Compression::Zstd => Box::new(zstd::Decoder::with_buffer(stored)?),
    })
}
