//! Fetches the pinned upstream release.

use std::fs;
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};

pub const RELEASE: &str = "v1.16.1";
pub const UPSTREAM: &str = "https://github.com/firecracker-microvm/firecracker/releases/download";
/// Several times the size of the archive, and of the binary in it.
const MAX_BYTES: usize = 128 << 20;

pub fn path(engines: &Path) -> PathBuf {
    engines.join(format!("firecracker-{RELEASE}-x86_64"))
}

async fn get(client: &reqwest::Client, url: &str) -> Result<Vec<u8>> {
    let mut response = client.get(url).send().await?.error_for_status()?;
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        body.extend_from_slice(&chunk);
        ensure!(body.len() <= MAX_BYTES, "{url} is larger than {MAX_BYTES} bytes");
    }
    Ok(body)
}

/// Puts the binary in `engines`, if the archive under `releases` matches the checksum published beside it.
pub async fn download(releases: &str, engines: &Path) -> Result<PathBuf> {
    let url = format!("{}/{RELEASE}/firecracker-{RELEASE}-x86_64.tgz", releases.trim_end_matches('/'));
    let client = reqwest::Client::builder()
        .connect_timeout(Duration::from_secs(10))
        .read_timeout(Duration::from_secs(30));
    let (client, checksum_url) = (client.build()?, format!("{url}.sha256.txt"));
    let (checksum, archive) = tokio::try_join!(get(&client, &checksum_url), get(&client, &url))
        .context("cannot download Firecracker (set SANDFORK_FIRECRACKER to a copy)")?;
    let actual: String = Sha256::digest(&archive).iter().map(|byte| format!("{byte:02x}")).collect();
    ensure!(checksum.starts_with(actual.as_bytes()), "{url} does not match its checksum");
    let (engines, target) = (engines.to_owned(), path(engines));
    crate::blocking(move || {
        let mut archive = tar::Archive::new(flate2::read::GzDecoder::new(&archive[..]));
        let mut entries = archive.entries()?.map_while(Result::ok);
        let binary =
            entries.find(|entry| entry.path().is_ok_and(|path| path.file_name() == target.file_name()));
        fs::create_dir_all(&engines)?;
        let mut file = tempfile::NamedTempFile::new_in(engines)?;
        std::io::copy(
            &mut binary.with_context(|| format!("{url} holds no Firecracker"))?.take(MAX_BYTES as u64),
            &mut file,
        )?;
        file.as_file().set_permissions(fs::Permissions::from_mode(0o555))?;
        file.as_file().sync_all()?;
        file.persist(&target)?;
        Ok(target)
    })
    .await
}
