//! Permission to see one port of one sandbox, for a time. A grant is its expiry and a MAC, so nothing is
//! recorded but the key, and it outlives the daemon.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::Context;
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use hmac::{Hmac, KeyInit, Mac};
use rustix::rand::{GetRandomFlags, getrandom};
use sandfork_api::{GrantPreview, Result};
use sha2::Sha256;

use crate::{Core, since_epoch, validate};

const DAY_SECS: u64 = 24 * 60 * 60;
const KEY_BYTES: usize = 32;

pub struct Grant {
    pub sandbox_id: String,
    pub token: String,
    pub expires_at_unix: u64,
}

pub(crate) struct GrantKey(Hmac<Sha256>);

impl GrantKey {
    /// Makes a new key unless `path` holds a whole one.
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        let mut key = fs::read(path).unwrap_or_default();
        if key.len() != KEY_BYTES {
            key = vec![0; KEY_BYTES];
            getrandom(&mut key[..], GetRandomFlags::empty()).context("make a key for previews")?;
            let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(path);
            file.and_then(|mut file| file.write_all(&key))
                .with_context(|| format!("write {}", path.display()))?;
        }
        Ok(Self(Hmac::new_from_slice(&key)?))
    }

    fn mac(&self, sandbox_id: &str, port: u16, expiry: u64) -> Hmac<Sha256> {
        self.0
            .clone()
            .chain_update(expiry.to_be_bytes())
            .chain_update(port.to_be_bytes())
            .chain_update(sandbox_id)
    }

    pub fn sign(&self, sandbox_id: &str, port: u16, expiry: u64) -> String {
        let tag = self.mac(sandbox_id, port, expiry).finalize().into_bytes();
        format!("{expiry}.{}", BASE64_URL_SAFE_NO_PAD.encode(tag))
    }

    fn expiry(&self, sandbox_id: &str, port: u16, token: &str) -> Option<u64> {
        let (expiry, tag) = token.split_once('.')?;
        let (expiry, tag) = (expiry.parse().ok()?, BASE64_URL_SAFE_NO_PAD.decode(tag).ok()?);
        self.mac(sandbox_id, port, expiry).verify_slice(&tag).ok().map(|()| expiry)
    }
}

impl Core {
    /// Does not wake the sandbox.
    pub fn grant_preview(&self, key: &str, request: &GrantPreview) -> Result<Grant> {
        let sandbox_id = self.0.registry.find(key)?.id.clone();
        let port = validate::within("port", request.port, 1..=u16::MAX)?;
        let ttl = validate::within("ttl_secs", request.ttl_secs.unwrap_or(DAY_SECS), 1..=30 * DAY_SECS)?;
        let expires_at_unix = since_epoch().as_secs() + ttl;
        Ok(Grant {
            token: self.0.grant_key.sign(&sandbox_id, port, expires_at_unix),
            sandbox_id,
            expires_at_unix,
        })
    }

    /// The seconds that `token` has left, if it is good for this port.
    pub fn check_grant(&self, sandbox_id: &str, port: u16, token: &str) -> Option<u64> {
        Some(self.0.grant_key.expiry(sandbox_id, port, token)?.checked_sub(since_epoch().as_secs())? + 1)
    }
}
