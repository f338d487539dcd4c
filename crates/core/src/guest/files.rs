//! Files. Paths are only ever passed on: none is opened on the host.

use std::io;
use std::ops::Range;
use std::pin::{Pin, pin};

use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use rustix::fs::FileType;
use sandfork_api::{Code, DirEntry, Result};
use sandfork_protocol::{
    ByteRange, Call, CallError, Channel, Entry, FileChange, Opened, Part, Reply, Request,
};
use serde::de::DeserializeOwned;

use super::Guest;
use crate::machine::{CALL_PATIENCE, refusal};
use crate::validate;

/// As base64 this fits the limit on a JSON body, so whatever was written that way can be read back.
const MAX_READ: usize = 96 << 20;
const MAX_ENTRIES: usize = 1_000_000;
const MAX_NAME_BYTES: usize = 128 << 20;

/// It ends in an error if the guest did not send it whole.
pub type Body = Pin<Box<dyn Stream<Item = Result<Bytes>> + Send>>;

pub struct Download {
    /// Unknown for long generated files, as in `/proc`.
    pub file_size: Option<u64>,
    pub range: Option<Range<u64>>,
    pub body: Body,
}

fn dir_entry(entry: Entry) -> DirEntry {
    let kind = FileType::from_raw_mode(entry.mode);
    let Entry { name, mode, size, mtime: mtime_unix, uid, gid } = entry;
    DirEntry {
        name,
        is_dir: kind.is_dir(),
        is_symlink: kind.is_symlink(),
        size,
        mode: mode & 0o7777,
        mtime_unix,
        uid,
        gid,
    }
}

impl Guest {
    pub(super) async fn ask<T: DeserializeOwned>(&self, request: Request) -> Result<T> {
        self.agent.ask(&request, CALL_PATIENCE).await
    }

    pub async fn change(&self, change: FileChange) -> Result<()> {
        if let FileChange::Chmod { mode, .. } = change {
            validate::within("mode", mode, 0..=0o177_777)?;
        }
        self.ask(Request::Change(change)).await
    }

    pub async fn read_link(&self, path: String) -> Result<String> {
        self.ask(Request::ReadLink { path }).await
    }

    /// Does not follow a final link.
    pub async fn stat(&self, path: String) -> Result<DirEntry> {
        self.ask(Request::Stat { path }).await.map(dir_entry)
    }

    /// Sorted by name.
    pub async fn list_dir(&self, path: String) -> Result<Vec<DirEntry>> {
        let (mut batch, mut call) =
            self.agent.open::<Vec<Entry>>(&Request::List { path }, CALL_PATIENCE).await?;
        let (mut entries, mut name_bytes) = (Vec::new(), 0);
        while !batch.is_empty() {
            name_bytes += batch.iter().map(|entry| entry.name.len()).sum::<usize>();
            if entries.len() + batch.len() > MAX_ENTRIES || name_bytes > MAX_NAME_BYTES {
                return Err(Code::TooLarge.because(format!(
                    "the directory has more than {MAX_ENTRIES} entries, or 128 MiB of names"
                )));
            }
            entries.extend(batch.into_iter().map(dir_entry));
            batch = self.agent.reply(&mut call.receiver, Some(CALL_PATIENCE)).await?;
        }
        entries.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        Ok(entries)
    }

    pub async fn read_file(&self, path: String) -> Result<Vec<u8>> {
        let too_large = || {
            Code::TooLarge.because(format!("the file is over {} MiB; stream it from /files", MAX_READ >> 20))
        };
        let mut download = self.download(path, None).await?;
        let size = usize::try_from(download.file_size.unwrap_or(0)).ok().filter(|&size| size <= MAX_READ);
        let mut content = Vec::with_capacity(size.ok_or_else(too_large)?);
        while let Some(data) = download.body.try_next().await? {
            (content.len() + data.len() <= MAX_READ).ok_or_else(too_large)?;
            content.extend_from_slice(&data);
        }
        Ok(content)
    }

    pub async fn download(&self, path: String, range: Option<ByteRange>) -> Result<Download> {
        self.open_download(&Request::Read { path, range }, range).await
    }

    pub(super) async fn open_download(
        &self,
        request: &Request,
        range: Option<ByteRange>,
    ) -> Result<Download> {
        let (Opened { size, range: given }, call) = self.agent.open(request, CALL_PATIENCE).await?;
        let expected = range.zip(size).and_then(|(range, size)| range.within(size));
        (given == expected).ok_or_else(|| self.agent.lost(CallError::Malformed))?;
        let length = given.as_ref().map(|range| range.end - range.start).or(size);
        Ok(Download { file_size: size, range: given, body: self.body(call, length) })
    }

    /// A tar of a directory's content, or of one file under its own name.
    pub async fn pack(&self, path: String) -> Result<Body> {
        let ((), call) = self.agent.open(&Request::Pack { path }, CALL_PATIENCE).await?;
        Ok(self.body(call, None))
    }

    fn body(&self, call: Call, length: Option<u64>) -> Body {
        Box::pin(stream::try_unfold((self.clone(), call, length), async |(guest, mut call, left)| {
            let malformed = || guest.agent.lost(CallError::Malformed);
            match guest.agent.step(call.receiver.next::<Reply<()>>(), Some(CALL_PATIENCE)).await? {
                Part::Data(_, data) => {
                    let left = left
                        .map(|left| left.checked_sub(data.len() as u64).ok_or_else(malformed))
                        .transpose()?;
                    Ok(Some((data, (guest, call, left))))
                }
                Part::Message(Err(failure)) => Err(refusal(failure)),
                Part::Message(Ok(())) if left.unwrap_or(0) == 0 => Ok(None),
                Part::Message(Ok(())) | Part::End => Err(malformed()),
            }
        }))
    }

    /// In place, as `>` does in a shell.
    pub async fn write_file(&self, path: String, content: Bytes) -> Result<()> {
        self.send(Request::Write { path, atomic: false }, stream::iter([Ok(content)])).await
    }

    /// Makes parents, and replaces the file only once all of `body` has arrived.
    pub async fn upload(&self, path: String, body: impl Stream<Item = io::Result<Bytes>>) -> Result<()> {
        self.send(Request::Write { path, atomic: true }, body).await
    }

    pub async fn unpack(&self, path: String, tar: impl Stream<Item = io::Result<Bytes>>) -> Result<()> {
        self.send(Request::Unpack { path }, tar).await
    }

    /// Sends `request` and `body`, and returns the guest's verdict, which may come before the body's end.
    pub(super) async fn send<T: DeserializeOwned>(
        &self,
        request: Request,
        body: impl Stream<Item = io::Result<Bytes>>,
    ) -> Result<T> {
        let Call { sender, mut receiver } = self.agent.begin(&request).await?;
        let sending = async {
            let mut body = pin!(body);
            // A body that is all there leaves in one write.
            while let Some(data) = poll_or_flush(body.next(), &sender).await {
                let data = data
                    .map_err(|error| Code::InvalidRequest.because(format!("the body broke off: {error}")))?;
                if self
                    .agent
                    .wait(sender.queue_data(Channel::Main, data), Some(CALL_PATIENCE))
                    .await?
                    .is_err()
                {
                    break;
                }
            }
            let _ = self.agent.wait(sender.send_end(), Some(CALL_PATIENCE)).await?;
            tokio::time::sleep(CALL_PATIENCE).await;
            Err(Code::SandboxUnresponsive.because("the guest did not finish writing"))
        };
        tokio::select! { biased; verdict = self.agent.reply(&mut receiver, None) => verdict, failed = sending => failed }
    }
}

async fn poll_or_flush<T>(next: impl Future<Output = T>, sender: &sandfork_protocol::Sender) -> T {
    let mut next = pin!(next);
    std::future::poll_fn(|cx| {
        let polled = next.as_mut().poll(cx);
        if polled.is_pending() {
            sender.flush();
        }
        polled
    })
    .await
}
