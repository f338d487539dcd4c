use sandfork_api::{Counts, DiskSpace, EngineStatus, Slots, Status};
use sandfork_engine::Kind;

use crate::Core;

impl Core {
    /// The face that knows sets `auth_enabled`.
    pub async fn status(&self) -> Status {
        let (host, pools) = (&self.0.host, self.pools());
        let troubles = pools.iter().filter_map(|pool| Some((&pool.id, pool.last_error.as_ref()?)));
        let mut warnings: Vec<_> =
            troubles.map(|(id, why)| format!("pool {id} cannot be filled: {why}")).collect();
        warnings.extend(host.admit(1).err().map(|error| error.message));
        let counted = host.store.read(|records| records.count_snapshots()).await;
        let (held, retired) =
            counted.inspect_err(|error| warnings.push(format!("{error:#}"))).unwrap_or_default();
        let (total_bytes, free_bytes) = host.disk_space().unwrap_or_default();
        let (size, free) = (u64::from(self.0.config.max_sandboxes), self.0.slots.available_permits() as u64);
        let identity = &host.engine.identity;
        Status {
            version: env!("CARGO_PKG_VERSION").into(),
            uptime_secs: self.0.started.elapsed().as_secs(),
            auth_enabled: false,
            jailer_enabled: host.jail.confined,
            engine: EngineStatus {
                name: identity.kind.name().into(),
                version: identity.version.clone(),
                emulated: identity.kind == Kind::QemuEmulated,
                reason: host.engine.reason.clone(),
            },
            counts: Counts {
                sandboxes: self.0.registry.all().len() as u64,
                held_snapshots: held.into(),
                retired_checkpoints: retired.into(),
                pools: pools.len() as u64,
                pool_warm_ready: pools.iter().map(|pool| pool.warm_ready).sum(),
            },
            tap_pool: Slots { size, free, in_use: size.saturating_sub(free) },
            sandboxes_created_total: host.metrics.births(),
            rootfs_clones: host.metrics.disk_clones(),
            disk: vec![DiskSpace {
                path: host.store.directory().root().display().to_string(),
                total_bytes,
                free_bytes,
            }],
            warnings,
        }
    }

    /// In the Prometheus text format.
    pub fn metrics(&self) -> String {
        self.0.host.metrics.render(self.0.registry.all().len())
    }
}
