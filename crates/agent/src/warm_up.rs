//! Under emulation, most of a new machine's first command goes to translating the kernel's code for starting and
//! ending a process. The second processor does that while the first is still greeting the host.

use std::process::Command;
use std::sync::mpsc;

use sandfork_protocol::EMULATED_PARAMETER;

pub struct WarmUp(Option<mpsc::SyncSender<()>>);

impl WarmUp {
    /// Call it once the reaper has blocked SIGCHLD, or its thread would swallow that signal.
    pub fn new() -> Self {
        let has_spare_processor = std::path::Path::new("/sys/devices/system/cpu/cpu1").exists();
        Self((has_spare_processor && std::env::var_os(EMULATED_PARAMETER).is_some()).then(|| {
            let (start, starts) = mpsc::sync_channel(1);
            std::thread::spawn(move || {
                let _aside = crate::affinity::step_aside();
                // Nothing of the image's runs: as any process but the first, this program ends at once.
                starts.iter().for_each(|()| drop(Command::new("/proc/self/exe").spawn()));
            });
            start
        }))
    }

    pub fn start(&self) {
        self.0.iter().for_each(|start| _ = start.try_send(()));
    }
}
