//! Streams to and from one file on this machine. `-` is standard input or output.

use std::fs::Permissions;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use bytes::Bytes;
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use sandfork_client::Download;
use tokio::fs::File;
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio_util::io::ReaderStream;

use crate::output::write_failure;

pub const CHUNK_BYTES: usize = 256 * 1024;

pub fn is_standard_stream(path: &Path) -> bool {
    path == "-"
}

pub async fn read(path: &Path) -> Result<BoxStream<'static, io::Result<Bytes>>> {
    if is_standard_stream(path) {
        return Ok(ReaderStream::with_capacity(tokio::io::stdin(), CHUNK_BYTES).boxed());
    }
    let file = File::open(path).await.with_context(|| format!("cannot read {}", path.display()))?;
    Ok(ReaderStream::with_capacity(file, CHUNK_BYTES).boxed())
}

/// A regular file is replaced only once all of `content` has arrived, and keeps its mode. A new one gets
/// `mode`, subject to the umask.
pub async fn write(path: &Path, mode: u32, content: Download) -> Result<()> {
    if is_standard_stream(path) {
        return pour(content, tokio::io::stdout()).await;
    }
    let written = async {
        if path.metadata().is_ok_and(|existing| !existing.is_file()) {
            return pour(content, File::options().write(true).open(path).await?).await;
        }
        let target = path.canonicalize().or_else(|_| std::path::absolute(path))?;
        let draft = tempfile::Builder::new()
            .prefix(".sandfork-")
            .permissions(Permissions::from_mode(mode))
            .tempfile_in(target.parent().context("it has no parent directory")?)?;
        if let Ok(existing) = target.metadata() {
            draft.as_file().set_permissions(Permissions::from_mode(existing.permissions().mode() & 0o777))?;
        }
        pour(content, File::from_std(draft.as_file().try_clone()?)).await?;
        draft.persist(target).map_err(|failure| failure.error)?;
        Ok(())
    };
    written.await.with_context(|| format!("cannot write {}", path.display()))
}

async fn pour(mut content: Download, mut sink: impl AsyncWrite + Unpin) -> Result<()> {
    while let Some(chunk) = content.try_next().await? {
        sink.write_all(&chunk).await.map_err(write_failure)?;
    }
    sink.flush().await.map_err(write_failure)
}
