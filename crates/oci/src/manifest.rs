//! From an index or a manifest to the layers and config for this platform. OCI's formats and Docker's differ
//! only in their media types, so documents are told apart by their fields.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::{Blobs, Defaults, Digest, Layer};

const MAX_DOCUMENT: usize = 8 << 20;
const MAX_NESTING: usize = 4;
const MAX_LAYERS: usize = 1024;

pub(crate) struct Image {
    pub layers: Vec<Layer>,
    pub defaults: Defaults,
}

#[derive(Deserialize)]
pub(crate) struct Document {
    pub manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

#[derive(Deserialize)]
pub(crate) struct Descriptor {
    #[serde(rename = "mediaType", default)]
    media_type: String,
    pub digest: Digest,
    size: u64,
    platform: Option<Platform>,
    pub annotations: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize, Default)]
#[serde(default)]
struct Platform {
    os: String,
    architecture: String,
    variant: Option<String>,
}

impl Platform {
    /// Some tools leave these out.
    fn is_ours(&self) -> bool {
        matches!(&*self.os, "linux" | "") && matches!(&*self.architecture, "amd64" | "x86_64" | "")
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:.20}/{:.20}", self.os, self.architecture)
    }
}

fn wrong_platform(platforms: impl fmt::Display) -> anyhow::Error {
    anyhow::anyhow!("it is for another architecture or system ({platforms}); sandboxes run linux/amd64")
}

#[derive(Deserialize)]
pub(crate) struct Config {
    #[serde(flatten)]
    platform: Platform,
    config: Option<Process>,
    #[serde(default)]
    pub rootfs: RootFs,
}

#[derive(Deserialize, Default)]
pub(crate) struct RootFs {
    pub diff_ids: Option<Vec<Digest>>,
}

#[derive(Deserialize, Default)]
#[serde(rename_all = "PascalCase")]
struct Process {
    env: Option<Vec<String>>,
    working_dir: Option<String>,
    user: Option<String>,
}

impl Config {
    pub fn into_image(self, layers: Vec<Layer>) -> Result<Image> {
        ensure!(self.platform.is_ours(), wrong_platform(&self.platform));
        ensure!(layers.len() <= MAX_LAYERS, "it has more than {MAX_LAYERS} layers");
        let process = self.config.unwrap_or_default();
        let pairs = process.env.iter().flatten().filter_map(|pair| pair.split_once('='));
        let [workdir, user] =
            [process.working_dir, process.user].map(|text| text.filter(|text| !text.is_empty()));
        ensure!(
            workdir.iter().chain(&user).all(|text| text.len() < 4096 && !text.contains('\0')),
            "its WORKDIR or USER is too long, or holds a NUL"
        );
        let defaults = Defaults {
            env: pairs.map(|(name, value)| (name.into(), value.into())).collect(),
            workdir: workdir.map(|path| format!("/{}", path.trim_start_matches('/'))),
            user,
        };
        Ok(Image { layers, defaults })
    }
}

/// The whole of a small blob.
pub(crate) fn read(blobs: &dyn Blobs, name: &str, digest: Option<&Digest>) -> Result<Vec<u8>> {
    let mut content = Vec::new();
    blobs.stream(name, &mut |piece| append(&mut content, &piece))?;
    digest.map_or(Ok(()), |digest| digest.verify(&content)).with_context(|| format!("{name} is damaged"))?;
    Ok(content)
}

pub(crate) fn append(document: &mut Vec<u8>, piece: &[u8]) -> Result<()> {
    ensure!(
        document.len() + piece.len() <= MAX_DOCUMENT,
        "a document is larger than {} MiB",
        MAX_DOCUMENT >> 20
    );
    document.extend_from_slice(piece);
    Ok(())
}

pub(crate) fn parse<T: DeserializeOwned>(what: &str, content: &[u8]) -> Result<T> {
    // serde quotes the offending value, which may be as large as the document.
    serde_json::from_slice(content)
        .map_err(|error| anyhow::anyhow!("its {what} is malformed: {:.300}", error.to_string()))
}

/// The first that runs here. An emulated processor lacks what `amd64/v3` and the like need.
pub(crate) fn for_our_platform<'a>(
    manifests: impl Iterator<Item = &'a Descriptor> + Clone,
) -> Result<&'a Descriptor> {
    let fitting = manifests.clone().filter(|entry| entry.platform.as_ref().is_none_or(Platform::is_ours));
    let rank = |entry: &&'a Descriptor| {
        (entry.platform.is_none(), entry.platform.as_ref().and_then(|platform| platform.variant.as_ref()))
    };
    fitting.min_by_key(rank).ok_or_else(|| {
        let platforms =
            manifests.filter_map(|entry| entry.platform.as_ref()).filter(|each| each.os != "unknown");
        let names: BTreeSet<_> = platforms.take(32).map(Platform::to_string).collect();
        match Vec::from_iter(names).join(", ") {
            names if names.is_empty() => anyhow::anyhow!("its index lists no image"),
            names => wrong_platform(names),
        }
    })
}

/// `top` is an index or a manifest, already verified.
pub(crate) fn resolve(blobs: &dyn Blobs, top: &[u8]) -> Result<Image> {
    let mut document: Document = parse("manifest", top)?;
    for _ in 0..MAX_NESTING {
        let Some(manifests) = &document.manifests else { break };
        let digest = &for_our_platform(manifests.iter())?.digest;
        document = parse("manifest", &read(blobs, &blobs.manifest_name(digest), Some(digest))?)?;
    }
    let Some(Descriptor { digest, media_type, .. }) = &document.config else {
        bail!("its manifest is neither OCI's nor Docker's schema 2");
    };
    ensure!(
        media_type.is_empty() || media_type.contains(".image.") || media_type == "application/octet-stream",
        "it is not a container image, but {media_type:.100?}"
    );
    let config: Config = parse("config", &read(blobs, &blobs.blob_name(digest), Some(digest))?)?;
    let layers =
        document.layers.into_iter().flatten().map(|Descriptor { media_type, digest, size, .. }| {
            ensure!(!media_type.ends_with("+encrypted"), "its layers are encrypted");
            Ok(Layer { name: blobs.blob_name(&digest), size, digest: Some(digest), plain_digest: None })
        });
    config.into_image(layers.collect::<Result<_>>()?)
}
