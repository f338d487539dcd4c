//! The only cold boot: it ends in a capture, from which machines then start.

use std::sync::Arc;

use sandfork_api::{Code, Result};
use sandfork_engine::{Origin, Shape};
use sandfork_store::{Capture, GuestFiles, Layer, Manifest};

use super::{Afterwards, Agent, Machine, fresh_entropy, interrupted, launch};
use crate::errors::Coded;
use crate::host::Host;

/// Boots today's kernel and agent on `image` and `disk`, lets `prepare` use the guest, and captures it into
/// the directory `shared`, or else among this process's own layers.
pub async fn boot_and_capture<F: Future<Output = ()>>(
    host: &Arc<Host>,
    shape: Shape,
    image: String,
    disk: Vec<Layer>,
    shared: Option<String>,
    prepare: impl FnOnce(Arc<Agent>) -> F,
) -> Result<(Capture, u64)> {
    let bundle = host.engine.bundle.clone();
    let base = Arc::new(Manifest {
        shape,
        engine: host.engine.identity.clone(),
        bundle: host.store.directory().relative(&bundle.directory).internal("name the engine")?,
        guest: GuestFiles { image, ..host.guest.clone() },
        state: Vec::new(),
        memory: Default::default(),
        memory_layers: Vec::new(),
        disk,
        surroundings: Default::default(),
    });
    let origin = Origin::Boot {
        kernel: host.store.path(&base.guest.kernel),
        initrd: host.store.path(&base.guest.initrd),
    };
    let vm =
        launch(host, &base, bundle, &[], origin).await.or_code(Code::SandboxFailed, "boot the machine")?;
    let machine =
        Machine::new(host, vm, base, None, Vec::new()).renewed(Some(fresh_entropy()), "{}".into()).await?;
    prepare(machine.agent.clone()).await;
    let captured = machine.capture(Afterwards::Stop { sync_disks: true }, shared).await;
    machine.destroy(interrupted("captured")).await;
    captured.map(|captured| (captured.capture, captured.bytes))
}
