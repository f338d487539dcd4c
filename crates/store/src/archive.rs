//! A snapshot as one self-contained stream. The engine is not in it: an archive never brings code that the
//! host would run.
//!
//! ```text
//! signature
//! part       the snapshot's record, as JSON
//! part       its manifest
//! for each layer and guest file, in the manifest's order:
//!   length   u64
//!   runs     u64 first block, u32 length, that many bytes; ascending, and ended by one of length 0
//!   digest   a part, holding the file's checksum
//! ```
//!
//! A part is a u32 length, that many bytes, and their XXH3-64. Numbers are little-endian.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::{Component, Path};

use anyhow::{Context, Result, ensure};
use sandfork_blocks::{BLOCK, BlockMap, CHUNK_BLOCKS, Digest, Extent, bytes, for_each_chunk, qcow2, sparse};
use xxhash_rust::xxh3::xxh3_64;

use crate::layer::NewLayer;
use crate::{Capture, Damaged, Manifest, SnapshotRecord, Store};

const SIGNATURE: &[u8; 20] = b"sandfork snapshot 1\n";
const MAX_PART: u32 = 256 << 20;
const MAX_FILES: usize = 512;
const MAX_FILE: u64 = 1 << 40;

pub struct Exported {
    pub record: SnapshotRecord,
    pub capture: Capture,
}

fn write_part(out: &mut impl Write, content: &[u8]) -> Result<()> {
    out.write_all(&u32::try_from(content.len())?.to_le_bytes())?;
    out.write_all(content)?;
    Ok(out.write_all(&xxh3_64(content).to_le_bytes())?)
}

fn write_file(out: &mut impl Write, file: &File) -> Result<()> {
    let (length, mut digest) = (file.metadata()?.len(), Digest::default());
    out.write_all(&length.to_le_bytes())?;
    for_each_chunk(sparse::data_blocks(file)?, |start, buffer| {
        let size = usize::try_from(length - bytes(start))?.min(buffer.len());
        file.read_exact_at(&mut buffer[..size], bytes(start))?;
        digest.add(start, &buffer[..size]);
        out.write_all(&[&start.to_le_bytes()[..], &u32::try_from(size)?.to_le_bytes()].concat())?;
        anyhow::Ok(out.write_all(&buffer[..size])?)
    })?;
    out.write_all(&[0; 12])?;
    write_part(out, &postcard::to_stdvec(&(length, digest))?)
}

fn damaged(how: impl Into<String>) -> anyhow::Error {
    Damaged { what: "the archive".into(), how: how.into() }.into()
}

struct Input<R>(R);

impl<R: Read> Input<R> {
    fn fill(&mut self, buffer: &mut [u8]) -> Result<()> {
        self.0.read_exact(buffer).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => damaged("it is truncated"),
            _ => damaged(format!("it broke off: {error}")),
        })
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut array = [0; N];
        self.fill(&mut array).map(|()| array)
    }

    fn part(&mut self, name: &str) -> Result<Vec<u8>> {
        let length = u32::from_le_bytes(self.array()?);
        ensure!(length <= MAX_PART, damaged(format!("its {name} is too long")));
        let mut content = vec![0; length as usize];
        self.fill(&mut content)?;
        ensure!(
            self.array()? == xxh3_64(&content).to_le_bytes(),
            damaged(format!("the checksum of its {name} is wrong"))
        );
        Ok(content)
    }

    fn file(&mut self, name: &str, target: &File) -> Result<(u64, Digest)> {
        let wrong = || damaged(format!("the checksum or layout of {name} in it is wrong"));
        let length = u64::from_le_bytes(self.array()?);
        ensure!(length <= MAX_FILE, wrong());
        target.set_len(length)?;
        let (mut digest, mut done, mut buffer) = (Digest::default(), 0, Vec::new());
        loop {
            let (start, size) = (u64::from_le_bytes(self.array()?), u32::from_le_bytes(self.array()?));
            if size == 0 {
                ensure!(start == 0, wrong());
                break;
            }
            let end = start.checked_mul(BLOCK as u64).and_then(|offset| offset.checked_add(size.into()));
            let fits = end.is_some_and(|end| end == length || (end < length && end % BLOCK as u64 == 0));
            ensure!(fits && bytes(start) >= done && u64::from(size) <= bytes(CHUNK_BLOCKS), wrong());
            buffer.resize(size as usize, 0);
            self.fill(&mut buffer)?;
            digest.add(start, &buffer);
            target.write_all_at(&buffer, bytes(start)).context("store the archive")?;
            done = bytes(start) + u64::from(size);
        }
        ensure!(self.part("checksum")? == postcard::to_stdvec(&(length, digest))?, wrong());
        Ok((length, digest))
    }
}

impl Store {
    /// Checks every layer, so that damage shows before the first byte is sent. Blocks.
    pub fn check(&self, manifest: &Manifest) -> Result<()> {
        manifest.layers().try_for_each(|layer| self.open_layer(layer).map(drop))
    }

    /// Blocks.
    pub fn export(&self, Exported { record, capture }: &Exported, mut out: impl Write) -> Result<()> {
        out.write_all(SIGNATURE)?;
        let mut record = record.clone();
        record.settings.secrets.clear();
        write_part(&mut out, &serde_json::to_vec(&record)?)?;
        write_part(&mut out, &capture.manifest.encode()?)?;
        for layer in capture.manifest.layers() {
            write_file(&mut out, &self.open_layer(layer)?)?;
        }
        for path in capture.manifest.guest.each() {
            write_file(&mut out, &File::open(self.path(path)).with_context(|| format!("open {path}"))?)?;
        }
        Ok(out.flush()?)
    }

    /// Whether this host already has that very file among those it shares. The name comes from an archive.
    fn shares(&self, path: &str, length: u64, digest: Digest) -> bool {
        let plain = Path::new(path).components().all(|part| matches!(part, Component::Normal(_)));
        let same = |file: File| {
            file.metadata().is_ok_and(|ours| ours.is_file() && ours.len() == length)
                && Digest::of_file(&file).ok() == Some(digest)
        };
        plain
            && ["guest/", "images/", "templates/"].iter().any(|shelf| path.starts_with(shelf))
            && File::open(self.path(path)).is_ok_and(same)
    }

    /// Stores an archive under names of our own. `admit` sees the manifest first. Blocks.
    pub fn import(
        &self,
        input: impl Read,
        admit: impl FnOnce(&mut Manifest) -> Result<()>,
    ) -> Result<Exported> {
        let mut input = Input(input);
        ensure!(
            &input.array()? == SIGNATURE,
            damaged("it does not begin as a snapshot of a version that this release knows")
        );
        let record =
            serde_json::from_slice(&input.part("record")?).map_err(|error| damaged(error.to_string()))?;
        let mut manifest =
            Manifest::decode(&input.part("manifest")?).map_err(|error| damaged(error.to_string()))?;
        ensure!(manifest.layers().count() <= MAX_FILES, damaged("it has too many layers"));
        admit(&mut manifest)?;

        let (directory, mut fresh) = (self.directory().layers(), Vec::new());
        let mut receive = |path: &mut String, check: &dyn Fn(&File, u64, Digest) -> bool| {
            let new = NewLayer::create(self, &directory)?;
            let (name, id) = (format!("{path:?}"), new.id);
            let (length, digest) = input.file(&name, &new.file)?;
            ensure!(
                check(&new.file, length, digest),
                damaged(format!("{name} in it is not what its manifest says"))
            );
            if !self.shares(path, length, digest) {
                *path = new.finish(self, Some(digest))?.path;
                fresh.push(new);
            }
            Ok(id)
        };
        // Views go by layer ids, so an archive must not choose them.
        let mut renamed = std::collections::HashMap::new();
        for layer in &mut manifest.memory_layers {
            let expected = (layer.length, layer.digest);
            let id = receive(&mut layer.path, &|_, length, digest| (length, digest) == expected)?;
            ensure!(
                renamed.insert(std::mem::replace(&mut layer.id, id), id).is_none(),
                damaged("it holds a layer twice")
            );
        }
        let extents = manifest.memory.extents().iter();
        let extents: Vec<_> = extents
            .map(|extent| Extent {
                source: *renamed.get(&extent.source).unwrap_or(&extent.source),
                ..*extent
            })
            .collect();
        manifest.memory = BlockMap::try_from(extents).map_err(damaged)?;
        for (index, layer) in manifest.disk.iter_mut().enumerate() {
            let (expected, blocks) = ((layer.length, layer.digest), manifest.shape.disk_blocks());
            let check = |file: &File, length, digest| {
                (length, digest) == expected && (index == 0 || qcow2::read_map(file, blocks, 1).is_ok())
            };
            layer.id = receive(&mut layer.path, &check)?;
        }
        let guest = &mut manifest.guest;
        for path in [&mut guest.kernel, &mut guest.initrd, &mut guest.modules, &mut guest.image] {
            receive(path, &|_, _, _| true)?;
        }
        ensure!(input.array::<1>().is_err(), damaged("something follows its end"));
        let stored = fresh
            .iter()
            .map(|new| Ok(std::os::unix::fs::MetadataExt::blocks(&new.file.metadata()?) * 512))
            .sum::<Result<u64>>()?;
        let capture = self.seal(&directory, manifest, fresh)?;
        Ok(Exported { record: SnapshotRecord { size_bytes: stored, ..record }, capture })
    }
}
