//! E2B's timeouts and pauses, in terms of our timers and suspension.
//!
//! | E2B | Here |
//! |---|---|
//! | A timeout that kills | `ttl_secs` of an ephemeral sandbox |
//! | A timeout that pauses | `idle_suspend_secs` |
//! | Paused | Suspended, with no `ttl_secs` |
//!
//! So one that the daemon suspends while its time runs still counts as running, and wakes on any call.

use jiff::Timestamp;
use sandfork_api::{Code, Map, PatchSandbox, Result, Sandbox, State};
use sandfork_core::{Core, Guest};
use serde::{Deserialize, Serialize};

pub const DEFAULT_TIMEOUT_SECS: u32 = 300;
pub const DEFAULT_TEMPLATE: &str = "base";
/// Holds the [`Terms`], which so outlive the daemon and pass to forks.
const TAG: &str = "sandfork.e2b";
/// The SDKs need an end even for a sandbox that has none.
const NEVER_SECS: u64 = 10 * 365 * 24 * 60 * 60;

/// What was asked for at create, beyond our own settings.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Terms {
    pub template: String,
    pub auto_pause: bool,
    pub auto_pause_drops_memory: bool,
    pub auto_resume: bool,
    pub public_traffic: Option<bool>,
    /// Set from a pause that was asked for until the next resume.
    pub pause_drops_memory: Option<bool>,
}

impl Terms {
    pub fn added_to(&self, mut metadata: Map) -> Map {
        metadata.insert(TAG.into(), serde_json::to_string(self).expect("it has only plain fields"));
        metadata
    }

    fn boots_afresh(&self) -> bool {
        self.pause_drops_memory.unwrap_or(self.auto_pause_drops_memory)
    }
}

pub struct Lease {
    /// Its tags are E2B's metadata.
    pub sandbox: Sandbox,
    /// `None` for a sandbox that was made through another face.
    pub terms: Option<Terms>,
}

impl From<Sandbox> for Lease {
    fn from(mut sandbox: Sandbox) -> Self {
        Self { terms: sandbox.tags.remove(TAG).and_then(|terms| serde_json::from_str(&terms).ok()), sandbox }
    }
}

fn now() -> u64 {
    Timestamp::now().as_second().unsigned_abs()
}

impl Lease {
    pub fn find(core: &Core, id: &str) -> Result<Self> {
        core.summary(id).map(Self::from)
    }

    pub fn template(&self) -> &str {
        let own = self.terms.as_ref().map(|terms| &terms.template);
        own.or(self.sandbox.image_id.as_ref()).map_or(DEFAULT_TEMPLATE, String::as_str)
    }

    pub fn is_paused(&self) -> bool {
        self.sandbox.state == State::Suspended && self.sandbox.ttl_secs.is_none()
    }

    fn pauses_itself(&self) -> bool {
        self.terms.as_ref().is_some_and(|terms| terms.auto_pause)
    }

    pub fn resumes_itself(&self) -> bool {
        self.terms.as_ref().is_none_or(|terms| terms.auto_resume && !terms.boots_afresh())
    }

    /// In Unix seconds.
    pub fn end(&self) -> u64 {
        let idle = self.sandbox.idle_suspend_secs.filter(|_| self.pauses_itself());
        let left = if self.is_paused() { 0 } else { idle.map_or(NEVER_SECS, u64::from) };
        self.sandbox.expires_at_unix.unwrap_or_else(|| now() + left)
    }

    pub fn timer(&self, seconds: u32) -> PatchSandbox {
        match self.pauses_itself() {
            true => PatchSandbox { idle_suspend_secs: Some(Some(seconds)), ..PatchSandbox::default() },
            false => PatchSandbox { ttl_secs: Some(Some(seconds)), ..PatchSandbox::default() },
        }
    }

    /// The tags that say how it was paused, or that it is not.
    fn tags(&self, pause_drops_memory: Option<bool>) -> Option<Map> {
        Some(Terms { pause_drops_memory, ..self.terms.clone()? }.added_to(self.sandbox.tags.clone()))
    }

    pub async fn restart_timer(&self, core: &Core, seconds: u32) -> Result<()> {
        let id = &self.sandbox.id;
        match seconds {
            _ if self.is_paused() => {
                Err(Code::Conflict.because("the sandbox is paused; connect to it first"))
            }
            0 if self.pauses_itself() => core.suspend_synced(id).await,
            0 => core.stop(id).await.map(drop),
            _ => {
                let _idle_from_now_on = core.guest(id).await?;
                core.patch(id, self.timer(seconds)).await.map(drop)
            }
        }
    }

    pub async fn pause(&self, core: &Core, keep_memory: bool) -> Result<()> {
        let id = &self.sandbox.id;
        let _turn = core.take_turn(id).await;
        let now = Self::find(core, id)?;
        (!now.is_paused()).ok_or_else(|| Code::Conflict.because("the sandbox is paused already"))?;
        let tags = now.tags(Some(!keep_memory));
        if tags.is_none() && !keep_memory {
            return Err(
                Code::InvalidRequest.because("only a sandbox made through /e2b can pause without memory")
            );
        }
        // In this order a failure never leaves it running with no end.
        // Synced even with memory, since the resume may ask for a reboot.
        core.suspend_synced(id).await?;
        core.patch(id, PatchSandbox { tags, ttl_secs: Some(None), ..PatchSandbox::default() }).await?;
        // A call may have woken it in between.
        core.suspend(id).await
    }

    /// Makes it run for at least `seconds` more.
    pub async fn resume(&self, core: &Core, seconds: u32, with_memory: bool) -> Result<Guest> {
        // A second reboot would undo what was written after the first.
        let _turn = core.take_turn(&self.sandbox.id).await;
        Self::find(core, &self.sandbox.id)?.resume_in_turn(core, seconds, with_memory).await
    }

    async fn resume_in_turn(&self, core: &Core, seconds: u32, with_memory: bool) -> Result<Guest> {
        let (id, paused) = (&self.sandbox.id, self.is_paused());
        if paused && (!with_memory || self.terms.as_ref().is_some_and(Terms::boots_afresh)) {
            core.reboot(id).await?;
        }
        let guest = core.guest(id).await?;
        let was_paused =
            paused || self.terms.as_ref().is_some_and(|terms| terms.pause_drops_memory.is_some());
        if (was_paused && self.terms.is_some()) || (!paused && self.end() < now() + u64::from(seconds)) {
            core.patch(id, PatchSandbox { tags: self.tags(None), ..self.timer(seconds) }).await?;
        }
        Ok(guest)
    }

    /// Gives a new fork a time of its own.
    pub async fn begin(&self, core: &Core, seconds: u32) -> Result<()> {
        let same = !self.pauses_itself() && self.sandbox.ttl_secs == Some(seconds);
        if !same {
            core.patch(&self.sandbox.id, PatchSandbox { tags: self.tags(None), ..self.timer(seconds) })
                .await?;
        }
        Ok(())
    }
}

pub fn paused() -> sandfork_api::Error {
    Code::SandboxNotFound.because("it is paused, and resumes on connect")
}

/// The sandbox's guest, unless it is paused and must stay so.
pub async fn engage(core: &Core, id: &str) -> Result<Guest> {
    let lease = Lease::find(core, id)?;
    if !lease.is_paused() {
        return core.guest(id).await;
    }
    lease.resumes_itself().ok_or_else(paused)?;
    let seconds = lease.sandbox.idle_suspend_secs.filter(|_| lease.pauses_itself());
    lease.resume(core, seconds.unwrap_or(DEFAULT_TIMEOUT_SECS), true).await
}
