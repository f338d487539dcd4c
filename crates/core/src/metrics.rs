//! Prometheus metrics, under sandkiln's names where it has them.

use std::time::Instant;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use sandfork_api::DiskClones;
use sandfork_engine::DiskMethod;

type Label = [(&'static str, &'static str); 1];

pub struct Metrics {
    registry: Registry,
    births: Counter,
    exits: Counter,
    active: Gauge,
    disks: Family<Label, Counter>,
    claims: Family<Label, Counter>,
    starts: Histogram,
    captures: Histogram,
    execs: Histogram,
    creates: Family<Label, Histogram>,
}

fn milliseconds() -> Histogram {
    Histogram::new(exponential_buckets(0.5, 2.0, 18))
}

fn observe(histogram: &Histogram, began: Instant) {
    histogram.observe(began.elapsed().as_secs_f64() * 1000.0);
}

impl Metrics {
    pub fn new() -> Self {
        let mut metrics = Self {
            registry: Registry::default(),
            births: Counter::default(),
            exits: Counter::default(),
            active: Gauge::default(),
            disks: Family::default(),
            claims: Family::default(),
            starts: milliseconds(),
            captures: milliseconds(),
            execs: milliseconds(),
            creates: Family::new_with_constructor(milliseconds),
        };
        let registry = &mut metrics.registry;
        registry.register(
            "sandboxes_created",
            "Sandboxes created, resumed, forked or restored",
            metrics.births.clone(),
        );
        registry.register(
            "sandbox_vm_exits",
            "Guests that ended by themselves or were killed",
            metrics.exits.clone(),
        );
        registry.register(
            "sandboxes_active",
            "Sandboxes that are running or suspended",
            metrics.active.clone(),
        );
        registry.register("rootfs_clone", "Writable disks made", metrics.disks.clone());
        registry.register("pool_claims", "Creates that looked for a ready machine", metrics.claims.clone());
        registry.register(
            "boot_duration_ms",
            "From a snapshot to a guest that answers",
            metrics.starts.clone(),
        );
        registry.register(
            "capture_duration_ms",
            "From a running guest to files on disk",
            metrics.captures.clone(),
        );
        registry.register("exec_latency_ms", "Commands, to their exit", metrics.execs.clone());
        registry.register("create_phase_duration_ms", "Creates", metrics.creates.clone());
        metrics
    }

    pub fn count_birth(&self) {
        self.births.inc();
    }

    pub fn births(&self) -> u64 {
        self.births.get()
    }

    pub fn count_exit(&self) {
        self.exits.inc();
    }

    pub fn count_claim(&self, result: &'static str) {
        self.claims.get_or_create(&[("result", result)]).inc();
    }

    fn disks(&self, method: DiskMethod) -> Counter {
        let method = match method {
            DiskMethod::Reflink => "reflink",
            DiskMethod::Copy => "copy",
            DiskMethod::Overlay => "overlay",
        };
        self.disks.get_or_create_owned(&[("method", method)])
    }

    pub fn count_disk(&self, method: DiskMethod) {
        self.disks(method).inc();
    }

    pub fn disk_clones(&self) -> DiskClones {
        let [reflink, copy, overlay] = [DiskMethod::Reflink, DiskMethod::Copy, DiskMethod::Overlay]
            .map(|method| self.disks(method).get());
        DiskClones { reflink, copy, overlay }
    }

    pub fn time_start(&self, began: Instant) {
        observe(&self.starts, began);
    }

    pub fn time_capture(&self, began: Instant) {
        observe(&self.captures, began);
    }

    pub fn time_exec(&self, began: Instant) {
        observe(&self.execs, began);
    }

    pub fn time_create(&self, began: Instant) {
        observe(&self.creates.get_or_create(&[("phase", "total")]), began);
    }

    pub fn render(&self, active: usize) -> String {
        self.active.set(active.try_into().unwrap_or(i64::MAX));
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &self.registry)
            .expect("writing to a string cannot fail");
        text
    }
}
