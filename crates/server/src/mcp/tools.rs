//! What each tool takes and does. The comments on fields are what a model reads about them.

use axum::http::HeaderMap;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use futures_util::{TryStreamExt, stream};
use rmcp::schemars::{self, JsonSchema};
use sandfork_api::{self as api, Code, CreateSandbox, ForkSandbox, GrantPreview, Result, SnapshotFilter};
use sandfork_core::{ByteRange, Core, Guest, Shelf};
use serde::Deserialize;

use super::Backend;
use super::render::{self, Answer, MAX_IMAGE_BYTES, MAX_TEXT_BYTES, Piece};

const DEFAULT_TIMEOUT_SECS: u64 = 120;
/// Models forget to destroy their sandboxes, and a suspended one takes no memory.
const IDLE_SUSPEND_SECS: u32 = 30 * 60;
const IMAGES: [(&str, &str); 5] = [
    (".png", "image/png"),
    (".jpg", "image/jpeg"),
    (".jpeg", "image/jpeg"),
    (".gif", "image/gif"),
    (".webp", "image/webp"),
];

pub struct Caller {
    pub backend: Backend,
    pub headers: HeaderMap,
}

impl Caller {
    fn core(&self) -> &Core {
        &self.backend.core
    }

    async fn guest(&self, id: &str) -> Result<Guest> {
        self.core().guest(id).await
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Create {
    /// "code-interpreter", or the id of an image that the user has added.
    image: Option<String>,
    /// Memory in MiB. Usually 512 unless given.
    memory_mib: Option<u32>,
}

impl Create {
    pub async fn call(self, caller: Caller) -> Result<Answer> {
        let settings = CreateSandbox {
            image_id: self.image,
            mem_size_mib: self.memory_mib,
            idle_suspend_secs: Some(IDLE_SUSPEND_SECS),
            ..CreateSandbox::default()
        };
        caller.core().create(settings, None).await.map(Answer::text)
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Exec {
    sandbox_id: String,
    /// Run by bash, or by sh in an image without it.
    command: String,
    /// The directory to start in.
    cwd: Option<String>,
    /// After this the command is killed. 120 unless given.
    timeout_secs: Option<u64>,
}

impl Exec {
    pub async fn call(self, caller: Caller) -> Result<Answer> {
        let guest = caller.guest(&self.sandbox_id).await?;
        let with = |shell: &str| api::Exec {
            command: shell.into(),
            args: Some(vec!["-c".into(), self.command.clone()]),
            cwd: self.cwd.clone(),
            timeout_secs: self.timeout_secs.or(Some(DEFAULT_TIMEOUT_SECS)),
            ..api::Exec::default()
        };
        let output = guest.exec(with("bash")).await?;
        let no_bash = output.exit.exit_code == 127 && output.stderr == "bash: command not found\n";
        Ok(render::command(if no_bash { guest.exec(with("sh")).await? } else { output }))
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RunCode {
    sandbox_id: String,
    /// Python. `!command` and IPython's magics work too.
    code: String,
    /// A name for a separate set of variables.
    context: Option<String>,
    /// After this the code is interrupted, and the variables stay. 120 unless given.
    timeout_secs: Option<u64>,
}

impl RunCode {
    pub async fn call(self, caller: Caller) -> Result<Answer> {
        let timeout_secs = self.timeout_secs.or(Some(DEFAULT_TIMEOUT_SECS));
        let cell =
            api::RunCode { code: self.code, context: self.context, timeout_secs, ..Default::default() };
        caller.guest(&self.sandbox_id).await?.interpreter().run(cell).await.map(render::cell)
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ReadFile {
    sandbox_id: String,
    /// An absolute path.
    path: String,
    /// The byte to start at, as the end of the part before gives it.
    offset: Option<u64>,
}

impl ReadFile {
    pub async fn call(self, caller: Caller) -> Result<Answer> {
        let lowercase = self.path.to_lowercase();
        let image = IMAGES.into_iter().find(|(suffix, _)| lowercase.ends_with(suffix));
        let (limit, start) =
            if image.is_some() { (MAX_IMAGE_BYTES, 0) } else { (MAX_TEXT_BYTES, self.offset.unwrap_or(0)) };
        let range = (start > 0).then_some(ByteRange::From { start, last: None });
        let mut download = caller.guest(&self.sandbox_id).await?.download(self.path, range).await?;
        // A generated file, as in /proc, ignores a range.
        let (mut content, mut skip) = (Vec::new(), if download.range.is_some() { 0 } else { start });
        while content.len() <= limit
            && let Some(data) = download.body.try_next().await?
        {
            content.extend_from_slice(
                data.get(usize::try_from(skip).unwrap_or(usize::MAX)..).unwrap_or_default(),
            );
            skip = skip.saturating_sub(data.len() as u64);
        }
        // A model refuses a whole turn for one image that is none, such as a saved error page.
        let is_binary = content.contains(&0) || str::from_utf8(&content).is_err();
        if let Some((_, media_type)) = image.filter(|_| is_binary) {
            (content.len() <= limit).ok_or_else(|| {
                Code::TooLarge.because(format!("an image may hold {} MiB; shrink it", limit >> 20))
            })?;
            let pieces = vec![Piece::Image { base64: BASE64_STANDARD.encode(content), media_type }];
            return Ok(Answer { pieces, failed: false });
        }
        let limit = MAX_TEXT_BYTES;
        (!content.contains(&0))
            .ok_or_else(|| Code::InvalidRequest.because("this is no text file; use exec"))?;
        if content.len() <= limit {
            return Ok(Answer::text(String::from_utf8_lossy_owned(content)));
        }
        let is_start_of_character = |end: &usize| content[*end] & 0xc0 != 0x80;
        let end = (limit - 3..=limit).rfind(is_start_of_character).unwrap_or(limit);
        let size = download.file_size.map_or_default(|size| format!(" of {size} bytes"));
        let (text, next) = (String::from_utf8_lossy(&content[..end]), start.saturating_add(end as u64));
        Ok(Answer::text(format!(
            "{text}\n[... the file{size} goes on: read it again with offset {next} ...]"
        )))
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct WriteFile {
    sandbox_id: String,
    /// An absolute path.
    path: String,
    content: String,
}

impl WriteFile {
    pub async fn call(self, caller: Caller) -> Result<Answer> {
        let written = format!("Wrote {} bytes.", self.content.len());
        caller
            .guest(&self.sandbox_id)
            .await?
            .upload(self.path, stream::iter([Ok(self.content.into())]))
            .await?;
        Ok(Answer::text(written))
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ListFiles {
    sandbox_id: String,
    /// An absolute path.
    path: String,
}

impl ListFiles {
    pub async fn call(self, caller: Caller) -> Result<Answer> {
        let entries = caller.guest(&self.sandbox_id).await?.list_dir(self.path).await?;
        let lines = entries.into_iter().map(|entry| match (entry.is_dir, entry.is_symlink) {
            (true, _) => format!("{}/\n", entry.name),
            (_, true) => format!("{}@\n", entry.name),
            _ => format!("{}\t{}\n", entry.name, entry.size),
        });
        let listing: String = lines.collect();
        Ok(Answer::text(if listing.is_empty() { "[empty]".into() } else { render::shorten(&listing) }))
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Checkpoint {
    sandbox_id: String,
}

impl Checkpoint {
    pub async fn call(self, caller: Caller) -> Result<Answer> {
        caller.core().snapshot(&self.sandbox_id, false).await.map(Answer::text)
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Rollback {
    sandbox_id: String,
    /// What `checkpoint` returned.
    checkpoint_id: String,
}

impl Rollback {
    pub async fn call(self, caller: Caller) -> Result<Answer> {
        caller
            .core()
            .rollback(&self.sandbox_id, &self.checkpoint_id)
            .await
            .map(|()| Answer::text("Rolled back."))
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Fork {
    sandbox_id: String,
    /// How many copies. 1 unless given.
    count: Option<u32>,
}

impl Fork {
    pub async fn call(self, caller: Caller) -> Result<Answer> {
        let request = ForkSandbox { count: self.count, ..ForkSandbox::default() };
        Ok(Answer::text(caller.core().fork_sandbox(&self.sandbox_id, request, None).await?.ids.join("\n")))
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PreviewUrl {
    sandbox_id: String,
    /// The port on which the server listens in the sandbox. Loopback will do.
    port: u16,
}

impl PreviewUrl {
    pub async fn call(self, caller: Caller) -> Result<Answer> {
        let grant = GrantPreview { port: self.port, ttl_secs: None };
        Ok(Answer::text(caller.backend.previews.link(&self.sandbox_id, &grant, "/", &caller.headers)?.url))
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Destroy {
    sandbox_id: String,
}

impl Destroy {
    pub async fn call(self, caller: Caller) -> Result<Answer> {
        let (core, id) = (caller.core(), caller.core().summary(&self.sandbox_id)?.id);
        core.destroy(&id).await?;
        let its_own = SnapshotFilter { source_sandbox_id: Some(id), ..SnapshotFilter::default() };
        for checkpoint in core.snapshots(Shelf::Held, its_own).await? {
            match core.delete_snapshot(Shelf::Held, &checkpoint.id).await {
                Err(error) if error.code != Code::SnapshotNotFound => return Err(error),
                _ => {}
            }
        }
        Ok(Answer::text("Destroyed."))
    }
}
