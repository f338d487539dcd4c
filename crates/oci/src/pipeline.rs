//! Layers pass through three threads joined by short queues, so an import takes as long as its slowest step and
//! its memory does not grow with the content.
//!
//! ```text
//! fetch and verify  ->  decompress  ->  write EROFS
//! ```

use std::fs::File;
use std::io::{self, BufRead, Read};
use std::sync::OnceLock;
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, sync_channel};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytes::{Buf, Bytes};
use sandfork_image::erofs::Writer;

use crate::compression::decompress;
use crate::{Blobs, Digest, Job, Layer, Sink};

pub(crate) const PIECE: usize = 256 << 10;
const QUEUE: usize = 32;
const SYNC_EVERY: Duration = Duration::from_millis(50);

/// `None` ends a layer.
type Piece = Option<Bytes>;

/// One layer, as it comes out of a queue.
struct Incoming<'a> {
    queue: &'a Receiver<Piece>,
    piece: Piece,
}

impl<'a> Incoming<'a> {
    fn new(queue: &'a Receiver<Piece>) -> Self {
        Self { queue, piece: Some(Bytes::new()) }
    }
}

impl BufRead for Incoming<'_> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while self.piece.as_ref().is_some_and(Bytes::is_empty) {
            self.piece = self.queue.recv().map_err(io::Error::other)?;
        }
        Ok(self.piece.as_deref().unwrap_or_default())
    }

    fn consume(&mut self, amount: usize) {
        self.piece.iter_mut().for_each(|piece| piece.advance(amount));
    }
}

impl Read for Incoming<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.fill_buf()?.read(buffer).inspect(|&count| self.consume(count))
    }
}

pub(crate) fn pump(mut from: impl Read, sink: Sink<'_>) -> Result<()> {
    loop {
        let mut piece = Vec::with_capacity(PIECE);
        if from.by_ref().take(PIECE as u64).read_to_end(&mut piece)? == 0 {
            return Ok(());
        }
        sink(piece.into())?;
    }
}

/// Queues what `produce` gives as one layer, which ends only if it has `digest`.
fn send_layer(
    queue: &SyncSender<Piece>,
    digest: Option<&Digest>,
    produce: impl FnOnce(Sink<'_>) -> Result<()>,
) -> Result<()> {
    let mut verifier = digest.map(Digest::verifier);
    produce(&mut |piece| {
        verifier.iter_mut().for_each(|verifier| verifier.add(&piece));
        Ok(queue.send(Some(piece))?)
    })?;
    verifier.map_or(Ok(()), |verifier| verifier.finish())?;
    Ok(queue.send(None)?)
}

pub(crate) fn apply(blobs: &dyn Blobs, layers: &[Layer], writer: &mut Writer<'_>, job: &Job) -> Result<()> {
    // A step that fails says why before it lets go of its queues, which then fails the others.
    let cause = OnceLock::new();
    let for_each_layer = &|step: &mut dyn FnMut(&Layer) -> Result<()>| {
        let named = |layer| step(layer).with_context(|| describe(layer));
        if let Err(error) = layers.iter().try_for_each(named) {
            let _ = cause.set(error);
            job.stop.cancel();
        }
    };
    thread::scope(|scope| {
        let ((to_stored, stored), (to_plain, plain)) = (sync_channel(QUEUE), sync_channel(QUEUE));
        scope.spawn(move || {
            for_each_layer(&mut |layer| {
                send_layer(&to_stored, layer.digest.as_ref(), |sink| fetch(blobs, layer, job, sink))
            })
        });
        scope.spawn(move || {
            let mut total = 0;
            for_each_layer(&mut |layer| {
                send_layer(&to_plain, layer.plain_digest.as_ref(), |sink| {
                    let mut bounded = |piece: Bytes| {
                        total += piece.len() as u64;
                        sandfork_image::check_size(total, job.max_bytes).and_then(|()| job.check())?;
                        sink(piece)
                    };
                    pump(decompress(Incoming::new(&stored))?, &mut bounded).context("cannot decompress it")
                })
            })
        });
        for_each_layer(&mut |_| {
            let mut tar = Incoming::new(&plain);
            writer.append_tar(&mut tar)?;
            // The digests are checked only at the very end.
            Ok(io::copy(&mut tar, &mut io::sink()).map(drop)?)
        });
    });
    cause.into_inner().map_or(Ok(()), Err)
}

fn describe(layer: &Layer) -> String {
    match layer.digest.as_ref().or(layer.plain_digest.as_ref()) {
        Some(digest) => format!("layer {digest:.19}"),
        None => "as a root file system".into(),
    }
}

fn fetch(blobs: &dyn Blobs, layer: &Layer, job: &Job, sink: Sink<'_>) -> Result<()> {
    let mut count = 0;
    blobs.stream(&layer.name, &mut |piece| {
        count += piece.len() as u64;
        ensure!(count <= layer.size, "it is longer than the {} bytes that it should have", layer.size);
        job.advance(piece.len()).and_then(|()| sink(piece))
    })?;
    ensure!(count == layer.size, "it has {count} bytes, not {}", layer.size);
    Ok(())
}

/// Syncs `file` all the while that `fill` writes it, so that little is left to wait for at the end.
pub(crate) fn syncing(file: &File, fill: impl FnOnce() -> Result<()>) -> Result<()> {
    thread::scope(|scope| {
        let (filling, filled) = sync_channel::<!>(0);
        let syncer = scope.spawn(move || {
            while let Err(RecvTimeoutError::Timeout) = filled.recv_timeout(SYNC_EVERY) {
                file.sync_data()?;
            }
            Ok(())
        });
        fill()?;
        drop(filling);
        let synced = syncer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        synced.and_then(|()| file.sync_all()).context("cannot write to the image")
    })
}
