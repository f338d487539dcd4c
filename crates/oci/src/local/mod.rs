//! Images in files on this host.

mod members;

use std::fs::File;
use std::io::{BufReader, Seek, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use members::Members;
use rustix::fs::{Mode, OFlags};
use sandfork_image::erofs::Entry;
use serde::Deserialize;

use crate::compression::{self, Compression, decompress};
use crate::manifest::{self, Config, Descriptor, Document, Image};
use crate::{
    Blobs, Content, Defaults, Digest, FORMAT, Job, Layer, Reference, Source, ext4, pipeline, short_hash,
};

const NAME_ANNOTATIONS: [&str; 2] = ["org.opencontainers.image.ref.name", "io.containerd.image.name"];

pub(crate) fn open(path: &Path, name: Option<&str>, scratch: &Path, job: Arc<Job>) -> Result<Source> {
    // Opening a FIFO would otherwise wait for a writer.
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
    let status = file.metadata()?;
    if status.is_dir() {
        let members = Members::Directory(file);
        ensure!(members.has("index.json"), "it is a directory, but not an OCI layout: it has no index.json");
        return from_layout(members, name, job);
    }
    ensure!(status.is_file(), "it is not a file");
    let content = if ext4::detect(&file)? {
        Content::Ext4(file)
    } else {
        match image_archive(&file, scratch, &job)? {
            Some(members) if members.has("index.json") => return from_layout(members, name, job),
            Some(members) if members.has("manifest.json") => return from_docker_save(members, name, job),
            _ => {}
        }
        let layer = Layer { name: String::new(), size: status.len(), digest: None, plain_digest: None };
        Content::Layers(Box::new(Members::whole(file, status.len())), vec![layer])
    };
    ensure!(name.is_none(), "it holds a file system, and no named images to choose from");
    let version = (FORMAT, status.dev(), status.ino(), status.len(), status.ctime(), status.ctime_nsec());
    Ok(Source {
        key: short_hash(&format!("{version:?}")),
        digest: None,
        defaults: Defaults::default(),
        content,
        job,
    })
}

/// The members of `file`, unless it begins as no archive of images does.
fn image_archive(mut file: &File, scratch: &Path, job: &Job) -> Result<Option<Members>> {
    let unknown = "it is not an ext4 file system or a tar archive";
    let mut tar = decompress(BufReader::new(file))?;
    let mut first = Entry::read(&mut tar).context(unknown)?.context(unknown)?;
    if members::normalize(&first.path()).is_empty() {
        let Some(second) = Entry::read(&mut tar).context(unknown)? else { return Ok(None) };
        first = second;
    }
    let first = members::normalize(&first.path());
    let stem = first.trim_prefix("sha256:").split(['/', '.']).next().unwrap_or_default();
    let is_hash = stem.len() == 64 && stem.bytes().all(|digit| digit.is_ascii_hexdigit());
    if !is_hash && !matches!(stem, "blobs" | "index" | "ingest" | "manifest" | "oci-layout" | "repositories")
    {
        return Ok(None);
    }
    let mut head = [0; compression::HEAD];
    file.read_exact_at(&mut head, 0)?;
    if Compression::of(&head)? == Compression::None {
        return Members::of_tar(file.try_clone()?, job).map(Some);
    }
    // Layers are needed in the manifest's order, which a compressed stream cannot give.
    let (mut plain, mut size) = (tempfile::tempfile_in(scratch).context("cannot make a scratch file")?, 0);
    file.rewind()?;
    pipeline::pump(decompress(BufReader::with_capacity(pipeline::PIECE, file))?, &mut |piece| {
        size += piece.len() as u64;
        sandfork_image::check_size(size, job.max_bytes).and_then(|()| job.check())?;
        plain.write_all(&piece).context("cannot write a scratch file")
    })?;
    Members::of_tar(plain, job).map(Some)
}

/// Those of `images` that go by `wanted`. Without it, they must all be one image.
fn choose<'a, T>(
    images: &'a [T],
    names: impl Fn(&'a T) -> Vec<&'a str>,
    wanted: Option<&str>,
) -> Result<Vec<&'a T>> {
    let mut known: Vec<_> = images.iter().flat_map(&names).collect();
    known.sort_unstable();
    known.dedup();
    let known = format!("{:.500?}", known.join(", "));
    let Some(wanted) = wanted else {
        let mut named = images.iter().map(&names).filter(|names| !names.is_empty());
        let first = named.next();
        ensure!(
            named.all(|names| Some(names) == first),
            "it holds several images; pick one of {known} with ref"
        );
        return Ok(images.iter().collect());
    };
    let reference = wanted.parse::<Reference>().ok();
    let matches = |name: &str| name == wanted || (reference.is_some() && name.parse().ok() == reference);
    let chosen: Vec<_> = images.iter().filter(|image| names(image).into_iter().any(matches)).collect();
    ensure!(!chosen.is_empty(), "it holds no image named {wanted:.300?}, only {known}");
    Ok(chosen)
}

fn from_layout(members: Members, name: Option<&str>, job: Arc<Job>) -> Result<Source> {
    fn names(entry: &Descriptor) -> Vec<&str> {
        NAME_ANNOTATIONS
            .iter()
            .filter_map(|&key| Some(entry.annotations.as_ref()?.get(key)?.as_str()))
            .collect()
    }
    let index: Document = manifest::parse("index.json", &manifest::read(&members, "index.json", None)?)?;
    let entries = index.manifests.unwrap_or_default();
    // Several names for one image leave nothing to choose.
    let all_same = name.is_none() && entries.iter().all(|entry| entry.digest == entries[0].digest);
    let candidates = if all_same { entries.iter().collect() } else { choose(&entries, names, name)? };
    let digest = manifest::for_our_platform(candidates.into_iter())?.digest.clone();
    let image = manifest::resolve(
        &members,
        &manifest::read(&members, &members.manifest_name(&digest), Some(&digest))?,
    )?;
    Ok(Source::layered(Box::new(members), image, Some(digest), job))
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: String,
    repo_tags: Option<Vec<String>>,
    layers: Option<Vec<String>>,
}

/// The format before Docker 25, whose only digests are the config's name and those that the config holds.
fn from_docker_save(members: Members, name: Option<&str>, job: Arc<Job>) -> Result<Source> {
    let all: Vec<Saved> =
        manifest::parse("manifest.json", &manifest::read(&members, "manifest.json", None)?)?;
    let [saved, ..] =
        choose(&all, |saved| saved.repo_tags.iter().flatten().map(String::as_str).collect(), name)?[..]
    else {
        bail!("its manifest.json lists no image");
    };
    let digits = saved.config.trim_suffix(".json").rsplit(['/', ':']).next().unwrap_or_default();
    let digest = format!("sha256:{digits}").parse::<Digest>().ok();
    let mut config: Config =
        manifest::parse("config", &manifest::read(&members, &saved.config, digest.as_ref())?)?;
    let (names, digests) =
        (saved.layers.as_deref().unwrap_or_default(), config.rootfs.diff_ids.take().unwrap_or_default());
    ensure!(names.len() == digests.len(), "its manifest and its config disagree on the number of layers");
    let layers = names.iter().zip(digests).map(|(name, digest)| {
        Ok(Layer { name: name.clone(), size: members.size(name)?, digest: None, plain_digest: Some(digest) })
    });
    let image: Image = config.into_image(layers.collect::<Result<_>>()?)?;
    Ok(Source::layered(Box::new(members), image, None, job))
}
