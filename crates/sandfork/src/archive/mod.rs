//! Copies directories between this machine and a sandbox, as tar streams.

mod pack;
mod unpack;

use std::io::{self, BufWriter, Write};
use std::path::Path;

use anyhow::{Context, Result};
use futures_util::{StreamExt, stream};
use sandfork_client::Client;
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;
use tokio_util::io::{ReaderStream, StreamReader, SyncIoBridge};

use crate::local_file::CHUNK_BYTES;
use crate::output;

/// Copies the content of the directory `from` into the sandbox's directory `to`.
pub async fn send(client: &Client, from: &Path, key: &str, to: &str) -> Result<()> {
    let (writer, reader) = tokio::io::duplex(CHUNK_BYTES);
    let (complete, completion) = oneshot::channel();
    let (from, writer) = (from.to_owned(), SyncIoBridge::new(writer));
    let packing = spawn_blocking(move || {
        let mut tar = BufWriter::with_capacity(CHUNK_BYTES, writer);
        pack::directory(&from, &mut tar)?;
        tar.flush()?;
        let _ = complete.send(());
        anyhow::Ok(())
    });
    // A partial archive can look whole, so it has to end in an error.
    let verdict =
        stream::once(completion).filter_map(async |verdict| Some(Err(io::Error::other(verdict.err()?))));
    let sent = client.unpack(key, to, ReaderStream::with_capacity(reader, CHUNK_BYTES).chain(verdict)).await;
    match sent {
        Err(sandfork_client::Error::Broken(_)) | Ok(()) => match packing.await? {
            Err(error) if !is_broken_pipe(&error) => Err(error),
            _ => Ok(sent?),
        },
        Err(refusal) => Err(refusal.into()),
    }
}

/// Copies the content of the sandbox's directory `from` into the directory `to`.
pub async fn receive(client: &Client, key: &str, from: &str, to: &Path) -> Result<()> {
    let tar = SyncIoBridge::new(StreamReader::new(client.pack(key, from).await?));
    let destination = to.to_owned();
    let unpacked = spawn_blocking(move || unpack::untrusted(tar, &destination, report_skipped)).await?;
    unpacked.with_context(|| format!("cannot copy into {}", to.display()))
}

fn report_skipped(path: &Path) {
    output::note(format_args!("skipped {}: not a file, directory or link", path.display()));
}

fn is_broken_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}
