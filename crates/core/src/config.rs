use std::path::PathBuf;

use crate::{EngineChoice, Role, UplinkConfig};

#[derive(Debug, Clone)]
pub struct Config {
    pub data_dir: PathBuf,
    pub engine: EngineChoice,
    pub firecracker: Option<PathBuf>,
    pub jail: bool,
    pub role: Role,
    /// Machines of the default shape that are kept ready.
    pub warm_count: u32,
    /// Whether opening prepares the default image's template, which its first sandbox otherwise does.
    pub boot_default: bool,
    pub max_image_mib: u32,
    /// Hosts that may be spoken to over plain HTTP, as loopback may.
    pub insecure_registries: Vec<String>,
    /// Whether a private core asks the registry about a tag that an earlier one has pulled.
    pub pull_always: bool,
    /// Running at once; suspended ones do not count.
    pub max_sandboxes: u32,
    pub max_vcpu_count: u32,
    pub max_mem_size_mib: u32,
    pub default_vcpu_count: u32,
    pub default_mem_size_mib: u32,
    /// For sandboxes that are created without one.
    pub idle_suspend_secs: Option<u32>,
    pub retain_secs: Option<u64>,
    pub retain_bytes: Option<u64>,
    pub uplink: UplinkConfig,
}

impl Config {
    pub fn new(data_dir: PathBuf) -> Self {
        Self {
            data_dir,
            engine: EngineChoice::Auto,
            firecracker: None,
            jail: true,
            role: Role::Daemon,
            warm_count: 2,
            boot_default: true,
            max_image_mib: 32 << 10,
            insecure_registries: Vec::new(),
            pull_always: false,
            max_sandboxes: 1024,
            max_vcpu_count: 16,
            max_mem_size_mib: 16384,
            default_vcpu_count: 2,
            default_mem_size_mib: 512,
            idle_suspend_secs: None,
            retain_secs: None,
            retain_bytes: None,
            uplink: UplinkConfig::default(),
        }
    }
}
