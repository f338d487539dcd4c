//! The bytes of files, streamed both ways.

use std::io::{self, Write};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::Poll;

use axum::body::Body;
use axum::http::{HeaderMap, header};
use bytes::{Buf, Bytes};
use flate2::write::MultiGzDecoder;
use futures_util::stream::BoxStream;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use sandfork_api::{Code, Map, Result};
use sandfork_core::Home;
use serde::Deserialize;
use serde_json::{Value, json};

use super::credentials::Envd;
use crate::range;
use crate::reply::{self, Reply, json};
use crate::request::{self, Query};

const METADATA_HEADER: &str = "x-metadata-";
/// The form's parser keeps all that it has read and not yet passed on.
const MAX_FORM_BACKLOG: usize = 16 << 20;
const AMPLE_BACKLOG: usize = 1 << 20;
/// Polls that pass nothing on.
const STUCK_AFTER: usize = 16;
/// At least what a part's boundary and line ends take.
const FRAMING_BYTES: usize = 128;
const MAX_FILES: usize = 100_000;

#[derive(Deserialize)]
pub struct File {
    path: Option<String>,
    username: Option<String>,
}

fn no_path() -> sandfork_api::Error {
    Code::InvalidRequest.because("give the file's path as ?path=")
}

pub async fn download(Envd { guest, .. }: Envd, Query(file): Query<File>, headers: HeaderMap) -> Reply {
    let (path, range) = (file.path.ok_or_else(no_path)?, range::requested(&headers)?);
    reply::download(guest.home(file.username).download(path, range).await?).await
}

pub async fn upload(
    Envd { guest, .. }: Envd,
    Query(file): Query<File>,
    headers: HeaderMap,
    body: Body,
) -> Reply {
    let metadata = headers.iter().filter_map(|(name, value)| {
        Some((
            name.as_str().strip_prefix(METADATA_HEADER)?.into(),
            String::from_utf8_lossy(value.as_bytes()).into(),
        ))
    });
    let upload = Upload { home: guest.home(file.username), metadata: metadata.collect() };
    let body = match headers.get(header::CONTENT_ENCODING).map(|encoding| encoding.as_bytes()) {
        None | Some(b"identity") => request::raw(body).boxed(),
        Some(b"gzip") => gunzip(request::raw(body)).boxed(),
        Some(_) => Err(Code::UnsupportedMediaType.because("Content-Encoding must be gzip, or absent"))?,
    };
    let content_type = headers.get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok());
    match content_type.and_then(|value| multer::parse_boundary(value).ok()) {
        Some(boundary) => json(upload.form(file.path, boundary, body).await?),
        None => json([upload.file(file.path.ok_or_else(no_path)?, body).await?]),
    }
}

struct Upload {
    home: Home,
    metadata: Map,
}

impl Upload {
    async fn file(&self, path: String, content: impl Stream<Item = io::Result<Bytes>>) -> Result<Value> {
        let path = self.home.write(path, self.metadata.clone().into_iter().collect(), content).await?;
        Ok(
            json!({ "name": path.rsplit('/').next(), "type": "file", "path": path, "metadata": self.metadata }),
        )
    }

    /// Each part named `file` is one file, at `path` or else at its own file name.
    async fn form(
        &self,
        path: Option<String>,
        boundary: String,
        mut body: BoxStream<'static, io::Result<Bytes>>,
    ) -> Result<Vec<Value>> {
        let (backlog, idle_polls) = (AtomicUsize::new(0), AtomicUsize::new(0));
        let pass_on = |bytes| {
            backlog.update(Ordering::Relaxed, Ordering::Relaxed, |held| held.saturating_sub(bytes));
            idle_polls.store(0, Ordering::Relaxed);
        };
        // The parser reads all that is ready whenever it is asked for anything, so it gets more only if it needs it.
        let body = stream::poll_fn(|cx| {
            if backlog.load(Ordering::Relaxed) > AMPLE_BACKLOG
                && idle_polls.fetch_add(1, Ordering::Relaxed) < STUCK_AFTER
            {
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
            idle_polls.store(0, Ordering::Relaxed);
            body.poll_next_unpin(cx)
        });
        let body = body.map(|data| {
            let data = data?;
            let fits = backlog.fetch_add(data.len(), Ordering::Relaxed) < MAX_FORM_BACKLOG;
            fits.then_some(data).ok_or_else(|| io::Error::other("too much of it is not a file's content"))
        });
        let (mut form, mut written) = (multer::Multipart::new(body, boundary), Vec::new());
        let malformed = |error| Code::InvalidRequest.because(format!("bad form: {error:?}"));
        while let Some(part) = form.next_field().await.map_err(malformed)? {
            if part.name() != Some("file") {
                continue;
            }
            (written.len() < MAX_FILES)
                .ok_or_else(|| Code::TooLarge.because(format!("a form may hold {MAX_FILES} files")))?;
            let path = path
                .clone()
                .or_else(|| part.file_name().map(|name| name.replace(r"\\", r"\")))
                .ok_or_else(no_path)?;
            let header_bytes = part.headers().iter().map(|(name, value)| name.as_str().len() + value.len());
            pass_on(header_bytes.sum::<usize>() + FRAMING_BYTES);
            let content = part.map_err(io::Error::other).inspect_ok(|data| pass_on(data.len()));
            written.push(self.file(path, content).await?);
        }
        Ok(written)
    }
}

/// In small pieces, however far the input expands.
fn gunzip(
    body: impl Stream<Item = io::Result<Bytes>> + Send + Unpin + 'static,
) -> impl Stream<Item = io::Result<Bytes>> + Send + 'static {
    stream::try_unfold(Some((body, Bytes::new(), MultiGzDecoder::new(Vec::new()))), |state| async move {
        let Some((mut body, mut unread, mut decoder)) = state else { return Ok(None) };
        while unread.is_empty() {
            match body.try_next().await? {
                Some(data) => unread = data,
                None => return Ok(Some((decoder.finish()?.into(), None))),
            }
        }
        // A reader that takes all that is ready would otherwise get a whole expansion at once.
        tokio::task::yield_now().await;
        let taken = decoder.write(&unread)?;
        unread.advance(taken);
        Ok(Some((std::mem::take(decoder.get_mut()).into(), Some((body, unread, decoder)))))
    })
    .try_filter(|data: &Bytes| std::future::ready(!data.is_empty()))
}

#[cfg(test)]
mod tests {
    use flate2::write::GzEncoder;

    use super::*;

    async fn unzipped(wire: &[u8]) -> io::Result<Vec<Bytes>> {
        let pieces: Vec<_> = wire.chunks(1000).map(|piece| Ok(Bytes::copy_from_slice(piece))).collect();
        gunzip(stream::iter(pieces)).try_collect().await
    }

    #[tokio::test]
    async fn gzip_expands_in_small_pieces_and_a_cut_is_an_error() {
        let mut encoder = GzEncoder::new(Vec::new(), Default::default());
        encoder.write_all(&vec![7; 4 << 20]).unwrap();
        let wire = encoder.finish().unwrap();
        let pieces = unzipped(&wire).await.unwrap();
        assert!(pieces.iter().all(|piece| piece.len() <= 256 << 10));
        assert!(pieces.concat() == vec![7; 4 << 20]);
        assert!(unzipped(&wire[..wire.len() - 3]).await.is_err());
    }
}
