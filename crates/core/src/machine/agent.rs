//! The host's end of a session with a guest's agent. No wait on the guest is unbounded.

use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use sandfork_api::{Code, Error, Result};
use sandfork_engine::{Engine, Vm};
use sandfork_protocol::{Call, CallError, Failure, FailureKind, Receiver, Reply, Request, Session};
use serde::de::DeserializeOwned;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::locks::hold;

/// A call that has waited this long has the agent pinged, and fails if even that gets no answer.
const PING_AFTER: Duration = Duration::from_secs(10);
const PING_PATIENCE: Duration = Duration::from_secs(50);
/// A link can stall while its guest is well, and a new one loses nothing.
const RELINK_AFTER: Duration = Duration::from_secs(15);
/// For each step of a file call, however lively the agent is.
pub const CALL_PATIENCE: Duration = Duration::from_mins(10);
const CONNECT_PATIENCE: Duration = Duration::from_secs(5);
const MAX_FAILURE_TEXT: usize = 8192;

pub struct Agent {
    session: Session,
    /// The machine to link to. Each send drops the present link.
    target: watch::Sender<Option<Arc<Vm>>>,
    ended: OnceLock<Error>,
    last_mended: Mutex<Option<Instant>>,
}

impl Agent {
    /// Starts a new session, which makes the agent drop all calls of the one before.
    pub fn attach(engine: &'static dyn Engine, vm: Arc<Vm>) -> Arc<Self> {
        let session = Session::new(uuid::Uuid::new_v4().as_u64_pair().1);
        let agent = Arc::new(Self {
            session,
            target: watch::Sender::new(Some(vm)),
            ended: OnceLock::new(),
            last_mended: Mutex::default(),
        });
        tokio::spawn(agent.clone().keep_linked(engine));
        agent
    }

    /// Carries the session on over a new link to `vm`, which must be the same guest as before.
    pub fn relink(&self, vm: Arc<Vm>) {
        self.target.send_modify(|target| *target = target.as_ref().and(Some(vm)));
    }

    /// Many calls notice the same silence, and a new link needs time to prove itself.
    fn replace_stalled_link(&self) {
        let mut last = hold(&self.last_mended);
        if last.is_none_or(|at| at.elapsed() > RELINK_AFTER) {
            tracing::warn!("a guest is silent; trying a new link");
            *last = Some(Instant::now());
            self.target.send_modify(|_| {});
        }
    }

    /// Fails every call with `why`, unless there is a reason already.
    pub fn end(&self, why: Error) {
        let _ = self.ended.set(why);
        self.session.end();
        self.target.send_replace(None);
    }

    pub fn session_id(&self) -> u64 {
        self.session.id()
    }

    pub fn why_ended(&self) -> Option<&Error> {
        self.ended.get()
    }

    async fn keep_linked(self: Arc<Self>, engine: &'static dyn Engine) {
        let mut targets = self.target.subscribe();
        loop {
            let Some(vm) = targets.borrow_and_update().clone() else { return };
            let why = tokio::select! {
                biased;
                _ = targets.changed() => continue,
                why = vm.ended() => why,
                violation = self.serve(engine, &vm) => format!("the guest's agent broke the protocol: {violation}"),
            };
            self.end(Code::SandboxFailed.because(why));
            vm.process().kill();
        }
    }

    /// Makes link after link, and returns only if the guest misbehaves.
    async fn serve(&self, engine: &dyn Engine, vm: &Vm) -> std::io::Error {
        let mut pause = Duration::from_millis(1);
        loop {
            if let Ok(Ok(mut link)) = timeout(CONNECT_PATIENCE, engine.connect(vm)).await {
                tracing::trace!("agent linked");
                let Err(broken) = self.session.serve_host(&mut link.reader, &mut link.writer).await;
                // The session ends by itself when the guest leaves too much unacknowledged.
                if matches!(broken.kind(), std::io::ErrorKind::InvalidData | std::io::ErrorKind::Other) {
                    return broken;
                }
            }
            sleep(pause).await;
            pause = (pause * 2).min(Duration::from_millis(50));
        }
    }

    /// What to tell the caller of a call that broke.
    pub fn lost(&self, error: CallError) -> Error {
        match error {
            CallError::SessionEnded if let Some(why) = self.ended.get() => why.clone(),
            _ => Code::SandboxFailed.because(format!("the guest's agent failed a call: {error}")),
        }
    }

    /// The request leaves with the call's next flush.
    pub async fn begin(&self, request: &Request) -> Result<Call> {
        let call = self.session.open();
        match self.wait(call.sender.queue_message(request), Some(CALL_PATIENCE)).await? {
            Err(CallError::TooLarge) => {
                Err(Code::InvalidRequest.because("the request is too large for the guest"))
            }
            queued => queued.map(|()| call).map_err(|error| self.lost(error)),
        }
    }

    /// Sends a request, and returns its first reply with the call.
    pub async fn open<T: DeserializeOwned>(
        &self,
        request: &Request,
        patience: Duration,
    ) -> Result<(T, Call)> {
        let mut call = self.begin(request).await?;
        call.sender.flush();
        Ok((self.reply(&mut call.receiver, Some(patience)).await?, call))
    }

    pub async fn ask<T: DeserializeOwned>(&self, request: &Request, patience: Duration) -> Result<T> {
        Ok(self.open(request, patience).await?.0)
    }

    pub async fn reply<T: DeserializeOwned>(
        &self,
        receiver: &mut Receiver,
        patience: Option<Duration>,
    ) -> Result<T> {
        self.step(receiver.message::<Reply<T>>(), patience).await?.map_err(refusal)
    }

    /// Waits for one step of a call.
    pub async fn step<T>(
        &self,
        step: impl Future<Output = Result<T, CallError>>,
        patience: Option<Duration>,
    ) -> Result<T> {
        self.wait(step, patience).await?.map_err(|error| self.lost(error))
    }

    pub async fn wait<T>(&self, step: impl Future<Output = T>, patience: Option<Duration>) -> Result<T> {
        let silent = async {
            loop {
                sleep(PING_AFTER).await;
                let Call { sender, mut receiver } = self.session.open();
                let ping = async {
                    sender.send_message(&Request::Ping).await.and(receiver.message::<Reply<()>>().await)
                };
                let mend = async {
                    sleep(RELINK_AFTER).await;
                    self.replace_stalled_link();
                    sleep(PING_PATIENCE - RELINK_AFTER).await;
                };
                tokio::select! { _ = ping => {}, () = mend => return }
            }
        };
        let unresponsive =
            |seconds| Code::SandboxUnresponsive.because(format!("the guest did not answer for {seconds} s"));
        tokio::select! {
            biased;
            done = step => Ok(done),
            () = silent => Err(unresponsive(PING_PATIENCE.as_secs())),
            () = sleep(patience.unwrap_or(Duration::MAX)) => Err(unresponsive(patience.unwrap_or_default().as_secs())),
        }
    }
}

pub fn refusal(Failure { kind, mut message }: Failure) -> Error {
    message.truncate(message.floor_char_boundary(MAX_FAILURE_TEXT));
    let code = match kind {
        FailureKind::NoSuchFile => Code::FileNotFound,
        FailureKind::NoSuchProcess => Code::ProcessNotFound,
        FailureKind::BadRange => Code::RangeNotSatisfiable,
        FailureKind::Conflict => Code::Conflict,
        FailureKind::Other => Code::GuestError,
    };
    code.because(message)
}
