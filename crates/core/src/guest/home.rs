//! Files on behalf of a user: relative paths and `~` start at their home, and what is made is theirs.
//! Permissions are not checked.

use std::io;

use bytes::Bytes;
use futures_util::Stream;
use sandfork_api::{Code, Result};
use sandfork_protocol::{ByteRange, Call, Details, FileEvent, HomeCall, Request, WatcherId};
use serde::de::DeserializeOwned;
use uuid::Uuid;

use super::{Download, Guest};
use crate::machine::CALL_PATIENCE;

/// Of one listing, or one poll of a watcher.
const MAX_LISTED_BYTES: usize = 128 << 20;

pub struct Home {
    guest: Guest,
    user: Option<String>,
}

/// Ends when it is dropped.
pub struct Watch {
    guest: Guest,
    call: Call,
}

impl Watch {
    /// Cancel-safe. A batch may be empty.
    pub async fn next(&mut self) -> Result<Vec<FileEvent>> {
        self.guest.agent.reply(&mut self.call.receiver, None).await
    }
}

fn weight(details: &Details) -> usize {
    let Details { entry, path, owner, group, link, labels, .. } = details;
    let texts = [&entry.name, path, owner, group].into_iter().chain(link.as_ref().map(|link| &link.path));
    let texts = texts.chain(labels.iter().flat_map(|(name, value)| [name, value]));
    size_of::<Details>() + texts.map(|text| size_of::<String>() + text.len()).sum::<usize>()
}

fn watcher_id(id: &str) -> Result<WatcherId> {
    Uuid::try_parse(id).map(|id| id.as_u128()).map_err(|_| Code::FileNotFound.because("no such watcher"))
}

impl Guest {
    /// With no user, the sandbox's; else the one named `user`; else root.
    pub fn home(&self, user: Option<String>) -> Home {
        Home { guest: self.clone(), user: user.or_else(|| self.record.settings.user.clone()) }
    }

    /// What has happened since the last poll.
    pub async fn poll_watcher(&self, id: &str) -> Result<Vec<FileEvent>> {
        let weigh = |event: &FileEvent| {
            size_of::<FileEvent>() + event.name.len() + event.details.as_ref().map_or(0, weight)
        };
        self.batches(Request::PollWatcher(watcher_id(id)?), weigh).await
    }

    pub async fn remove_watcher(&self, id: &str) -> Result<()> {
        self.ask(Request::RemoveWatcher(watcher_id(id)?)).await
    }

    async fn batches<T: DeserializeOwned>(&self, request: Request, weigh: fn(&T) -> usize) -> Result<Vec<T>> {
        let (mut batch, mut call) = self.agent.open::<Vec<T>>(&request, CALL_PATIENCE).await?;
        let (mut all, mut bytes) = (Vec::new(), 0);
        while !batch.is_empty() {
            bytes += batch.iter().map(weigh).sum::<usize>();
            (bytes <= MAX_LISTED_BYTES).ok_or_else(|| {
                Code::TooLarge.because(format!("the listing is over {} MiB", MAX_LISTED_BYTES >> 20))
            })?;
            all.append(&mut batch);
            batch = self.agent.reply(&mut call.receiver, Some(CALL_PATIENCE)).await?;
        }
        Ok(all)
    }
}

impl Home {
    fn request(&self, call: HomeCall) -> Request {
        Request::AtHome { user: self.user.clone(), call }
    }

    pub async fn describe(&self, path: String) -> Result<Details> {
        self.guest.ask(self.request(HomeCall::Describe { path })).await
    }

    /// By name, and each directory before its content. Links are not followed, except at `path` itself.
    pub async fn walk(&self, path: String, depth: u32) -> Result<Vec<Details>> {
        self.guest.batches(self.request(HomeCall::Walk { path, depth }), weight).await
    }

    /// Makes parents. A conflict if the directory exists.
    pub async fn make_dir(&self, path: String) -> Result<Details> {
        self.guest.ask(self.request(HomeCall::MakeDir { path })).await
    }

    /// Makes parents.
    pub async fn rename(&self, from: String, to: String) -> Result<Details> {
        self.guest.ask(self.request(HomeCall::Move { from, to })).await
    }

    /// Recursive, and no error if there is nothing to remove.
    pub async fn remove(&self, path: String) -> Result<()> {
        self.guest.ask(self.request(HomeCall::Remove { path })).await
    }

    pub async fn download(&self, path: String, range: Option<ByteRange>) -> Result<Download> {
        self.guest.open_download(&self.request(HomeCall::Read { path, range }), range).await
    }

    /// In place, so that watchers see a write. Makes parents, and returns the absolute path.
    pub async fn write(
        &self,
        path: String,
        labels: Vec<(String, String)>,
        body: impl Stream<Item = io::Result<Bytes>>,
    ) -> Result<String> {
        self.guest.send(self.request(HomeCall::Write { path, labels }), body).await
    }

    pub async fn watch(&self, path: String, recursive: bool, with_details: bool) -> Result<Watch> {
        let request = self.request(HomeCall::Watch { path, recursive, with_details, id: None });
        let ((), call) = self.guest.agent.open(&request, CALL_PATIENCE).await?;
        Ok(Watch { guest: self.guest.clone(), call })
    }

    /// It lives in the guest, so it carries on after any capture or start. See [`Guest::poll_watcher`].
    pub async fn add_watcher(&self, path: String, recursive: bool, with_details: bool) -> Result<String> {
        let id = Uuid::new_v4();
        let request = self.request(HomeCall::Watch { path, recursive, with_details, id: Some(id.as_u128()) });
        self.guest.ask(request).await.map(|()| id.to_string())
    }
}
