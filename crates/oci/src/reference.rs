//! The name of an image in a registry, with Docker's defaults.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Error, Result, ensure};

use crate::Digest;

pub(crate) const DOCKER_HUB: &str = "docker.io";
const MAX_NAME: usize = 255;
const MAX_TAG: usize = 128;

/// It has a tag, a digest or both, and the digest decides. Every part is safe in a URL.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Reference {
    /// A host, maybe with a port.
    pub registry: String,
    pub repository: String,
    pub tag: Option<String>,
    pub digest: Option<Digest>,
}

impl FromStr for Reference {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        parse(text).with_context(|| format!("{text:.300?} is not an image reference"))
    }
}

fn parse(text: &str) -> Result<Reference> {
    let (rest, digest) = match text.split_once('@') {
        Some((rest, digest)) => (rest, Some(digest.parse()?)),
        None => (text, None),
    };
    let (name, tag) = match rest.rsplit_once(':') {
        Some((name, tag)) if !tag.contains('/') => (name, Some(tag)),
        _ => (rest, digest.is_none().then_some("latest")),
    };
    let (registry, repository) = match name.split_once('/') {
        Some((host, rest)) if host.contains(['.', ':']) || host == "localhost" => {
            (canonical_host(host), rest)
        }
        _ => (DOCKER_HUB.into(), name),
    };
    let official = if registry == DOCKER_HUB && !repository.contains('/') { "library/" } else { "" };
    let repository = format!("{official}{repository}");
    ensure!(is_host(&registry), "its registry is not a host with an optional port");
    ensure!(
        repository.len() <= MAX_NAME && repository.split('/').all(is_component),
        "its name must be at most {MAX_NAME} lower-case letters and digits, joined by `.`, `_`, `-` or `/`"
    );
    ensure!(tag.is_none_or(is_tag), "its tag must be 1 to {MAX_TAG} letters, digits, `.`, `_` or `-`");
    Ok(Reference { registry, repository, tag: tag.map(str::to_owned), digest })
}

/// Docker Hub goes by three names.
pub(crate) fn canonical_host(host: &str) -> String {
    match host.to_ascii_lowercase() {
        host if host == "index.docker.io" || host == "registry-1.docker.io" => DOCKER_HUB.into(),
        host => host,
    }
}

fn is_host(authority: &str) -> bool {
    let host = match authority.rsplit_once(':') {
        Some((host, port)) if port.parse::<u16>().is_ok() && !port.starts_with('+') => host,
        _ => authority,
    };
    let is_label = |label: &str| {
        !label.is_empty() && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
    };
    match host.strip_circumfix('[', ']') {
        Some(address) => address.parse::<std::net::Ipv6Addr>().is_ok(),
        None => host.len() <= MAX_NAME && host.split('.').all(is_label),
    }
}

fn is_component(text: &str) -> bool {
    let plain = |character: char| matches!(character, 'a'..='z' | '0'..='9');
    text.starts_with(plain)
        && text.ends_with(plain)
        && text
            .split(plain)
            .all(|joint| matches!(joint, "." | "_" | "__") || joint.bytes().all(|b| b == b'-'))
}

fn is_tag(tag: &str) -> bool {
    (1..=MAX_TAG).contains(&tag.len())
        && !tag.starts_with(['.', '-'])
        && tag.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
}

impl fmt::Display for Reference {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/{}", self.registry, self.repository)?;
        self.tag.iter().try_for_each(|tag| write!(formatter, ":{tag}"))?;
        self.digest.iter().try_for_each(|digest| write!(formatter, "@{digest}"))
    }
}
