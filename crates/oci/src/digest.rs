//! Content addresses, such as `sha256:` and 64 hex digits.

use std::fmt;
use std::str::FromStr;

use anyhow::{Error, Result, ensure};
use serde::Deserialize;
use sha2::{Digest as _, Sha256, Sha512};

/// Well-formed, and so safe in a path or URL.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Digest(String);

impl Digest {
    pub fn of(content: &[u8]) -> Self {
        Self(format!("sha256:{}", hex(&Sha256::digest(content))))
    }

    pub(crate) fn verifier(&self) -> Verifier<'_> {
        let hash = if self.0.starts_with("sha256") {
            Hash::Sha256(Sha256::new())
        } else {
            Hash::Sha512(Sha512::new())
        };
        Verifier { expected: self, hash }
    }

    pub(crate) fn verify(&self, content: &[u8]) -> Result<()> {
        let mut verifier = self.verifier();
        verifier.add(content);
        verifier.finish()
    }
}

impl FromStr for Digest {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (algorithm, digits) = text.split_once(':').unwrap_or_default();
        ensure!(
            matches!((algorithm, digits.len()), ("sha256", 64) | ("sha512", 128))
                && digits.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f')),
            "{text:.150?} is not a sha256 or sha512 digest"
        );
        Ok(Self(text.into()))
    }
}

impl TryFrom<String> for Digest {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&self.0)
    }
}

enum Hash {
    Sha256(Sha256),
    Sha512(Sha512),
}

pub(crate) struct Verifier<'a> {
    expected: &'a Digest,
    hash: Hash,
}

impl Verifier<'_> {
    pub fn add(&mut self, content: &[u8]) {
        match &mut self.hash {
            Hash::Sha256(hash) => hash.update(content),
            Hash::Sha512(hash) => hash.update(content),
        }
    }

    pub fn finish(self) -> Result<()> {
        let actual = match self.hash {
            Hash::Sha256(hash) => format!("sha256:{}", hex(&hash.finalize())),
            Hash::Sha512(hash) => format!("sha512:{}", hex(&hash.finalize())),
        };
        ensure!(actual == self.expected.0, "its digest should be {}, but is {actual}", self.expected);
        Ok(())
    }
}

/// 32 hex digits that stand for `text`.
pub fn short_hash(text: &str) -> String {
    hex(&Sha256::digest(text)[..16])
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
