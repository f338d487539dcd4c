//! One running guest: its VMM, its agent, and the capture that it descends from.

mod agent;
mod boot;
mod capture;
mod outfit;

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

pub use agent::{Agent, CALL_PATIENCE, refusal};
pub use boot::boot_and_capture;
pub use capture::{Afterwards, Captured};
use rustix::rand::{GetRandomFlags, getrandom};
use sandfork_api::{Code, Error, RateLimit, Result};
use sandfork_engine::{Bundle, Engine, Launch, Origin, Vm};
use sandfork_net::{Attachment, Network};
use sandfork_protocol::{Renewal, Request};
use sandfork_store::{Capture, Manifest, Settings, View};

use crate::errors::Coded;
use crate::host::Host;
use crate::{crash, new_id};

/// Above this, writing a difference into every machine costs more than folding it into a file that they share.
const PATCH_BLOCKS: u64 = 3072;
/// For a guest's first answer on a very busy host.
const START_PATIENCE: Duration = Duration::from_mins(1);
/// If setting the clock took longer than this, the time that was sent is too stale.
const CLOCK_TOLERANCE: Duration = Duration::from_millis(400);

pub struct Machine {
    host: Arc<Host>,
    pub vm: Arc<Vm>,
    pub agent: Arc<Agent>,
    /// The state that its next capture is compared with.
    base: Arc<Manifest>,
    _memory: Option<Arc<View>>,
    /// Ids, in the order of the shape's slots. None in a template.
    drives: Vec<String>,
    limit: Option<RateLimit>,
    /// Until it has one, its frames go nowhere.
    attachment: Option<Attachment>,
}

fn engine_of(manifest: &Manifest) -> &'static dyn Engine {
    manifest.engine.kind.engine()
}

async fn launch(
    host: &Host,
    manifest: &Arc<Manifest>,
    bundle: Bundle,
    drives: &[String],
    origin: Origin,
) -> anyhow::Result<Arc<Vm>> {
    let (engine, store) = (engine_of(manifest), &host.store);
    let (disk, _merged) = store.disk_paths(manifest.clone(), !engine.starts_from_layers()).await?;
    let (image, modules) = (store.path(&manifest.guest.image), store.path(&manifest.guest.modules));
    let directory = store.directory().vms().join(new_id());
    let (shape, drives) = (manifest.shape, drives.iter().map(|id| store.drive_path(id)).collect());
    let launch =
        Launch { directory, bundle, shape, image, modules, disk, drives, origin, engines_own_network: false };
    let (vm, method) = engine.start(&host.jail, launch).await?;
    host.metrics.count_disk(method);
    Ok(Arc::new(vm))
}

/// The guest runs, with its user processes still frozen. `siblings` start from the same capture now.
async fn load(
    host: &Host,
    manifest: &Arc<Manifest>,
    drives: &[String],
    siblings: u32,
) -> Result<(Arc<Vm>, Arc<View>)> {
    let bundle = host.bundle_for(manifest)?;
    host.require_unchanged(manifest, drives)?;
    let allowance =
        if engine_of(manifest).starts_from_layers() { PATCH_BLOCKS / u64::from(siblings) } else { 0 };
    let (view, patch) =
        host.store.view(manifest.clone(), allowance).await.internal("read the saved memory")?;
    let origin = Origin::Snapshot { state: manifest.state.clone(), memory: view.path.clone(), patch };
    Ok((
        launch(host, manifest, bundle, drives, origin)
            .await
            .or_code(Code::SandboxFailed, "start the machine")?,
        view,
    ))
}

impl Machine {
    fn new(
        host: &Arc<Host>,
        vm: Arc<Vm>,
        base: Arc<Manifest>,
        memory: Option<Arc<View>>,
        drives: Vec<String>,
    ) -> Self {
        Self {
            host: host.clone(),
            agent: Agent::attach(engine_of(&base), vm.clone()),
            vm,
            base,
            _memory: memory,
            drives,
            limit: None,
            attachment: None,
        }
    }

    /// Returns when the guest has fresh entropy, the right clock and `metadata`, and runs user code.
    pub async fn start(
        host: &Arc<Host>,
        capture: &Capture,
        drives: Vec<String>,
        siblings: u32,
        metadata: String,
    ) -> Result<Self> {
        let (began, _starting) = (Instant::now(), host.starts.token());
        let (vm, memory) = load(host, &capture.manifest, &drives, siblings).await?;
        crash::point("start.spawned");
        let machine = Self::new(host, vm, capture.manifest.clone(), Some(memory), drives)
            .renewed(Some(fresh_entropy()), metadata)
            .await?;
        crash::point("start.running");
        host.metrics.time_start(began);
        Ok(machine)
    }

    /// Takes over what an earlier daemon left running, in whatever step of a capture that was.
    pub async fn adopt(
        host: &Arc<Host>,
        directory: &Path,
        base: &Capture,
        settings: &Settings,
        network: &Arc<Network>,
    ) -> Option<Self> {
        let vm = Arc::new(Vm::adopt(&host.jail, directory, base.manifest.shape)?);
        let mut machine = Self::new(host, vm, base.manifest.clone(), None, settings.drive_ids());
        machine.limit = settings.rate_limit;
        machine.carry_on().await;
        if let Err(error) = machine.connect(network, true).await {
            tracing::warn!(machine = machine.name(), "it has no network until it is suspended: {error}");
        }
        Some(machine)
    }

    pub fn name(&self) -> String {
        self.vm.name()
    }

    /// Gives it the time, its identity and maybe entropy, or else destroys it.
    pub async fn renewed(self, entropy: Option<[u8; 32]>, metadata: String) -> Result<Self> {
        // It does some work twice, which pays only while the host has cores to spare.
        let warm_up = entropy.is_some()
            && engine_of(&self.base).translates_code()
            && self.base.shape.vcpus > 1
            && self.host.has_two_cores_for_each_start();
        match renew(&self.agent, Renewal { warm_up, entropy, metadata: Some(metadata), ..Renewal::default() })
            .await
        {
            Ok(()) => Ok(self),
            Err(error) => {
                self.destroy(error.clone()).await;
                Err(Code::SandboxFailed.because(format!("the guest did not start: {error}")))
            }
        }
    }

    /// Tells the running guest of new metadata. It waits only briefly: a guest cannot hold a change up.
    pub async fn inform(&self, metadata: String) {
        let request = Request::Renew(Renewal { metadata: Some(metadata), ..Renewal::default() });
        let _ = self.agent.ask::<()>(&request, Duration::from_secs(2)).await;
    }

    /// Waits until the guest is gone, and says why.
    pub async fn ended(&self) -> String {
        let why = self.vm.ended().await;
        self.agent.why_ended().map_or(why, |error| error.message.clone())
    }

    /// Calls in flight fail with `why`.
    pub async fn destroy(self, why: Error) {
        self.agent.end(why);
        self.vm.destroy().await;
    }
}

fn fresh_entropy() -> [u8; 32] {
    let mut entropy = [0; 32];
    getrandom(&mut entropy, GetRandomFlags::empty())
        .expect("a short read of the kernel's generator cannot fail");
    entropy
}

/// Thaws the guest once it has the time, and whatever else is given.
async fn renew(agent: &Agent, renewal: Renewal) -> Result<()> {
    let mut renewal = Renewal { thaw: true, ..renewal };
    for _ in 0..3 {
        // A repeat only sets the clock: the guest may have been frozen again since.
        let (began, now) = (Instant::now(), Some(SystemTime::now()));
        agent
            .ask::<()>(&Request::Renew(Renewal { now, ..std::mem::take(&mut renewal) }), START_PATIENCE)
            .await?;
        if began.elapsed() < CLOCK_TOLERANCE {
            break;
        }
    }
    Ok(())
}

pub fn interrupted(how: &str) -> Error {
    Code::Interrupted.because(format!("the sandbox was {how} during this call"))
}
