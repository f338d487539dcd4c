//! Under emulation, much of a new machine's first command goes to translating the kernel's code for starting and
//! ending a process. The second processor does that while the first is still being renewed.

use std::process::Command;
use std::sync::mpsc;

pub struct WarmUp(mpsc::SyncSender<()>);

impl WarmUp {
    /// Call it once the reaper has blocked SIGCHLD, or its thread would swallow that signal.
    pub fn new() -> Self {
        let (start, starts) = mpsc::sync_channel(1);
        std::thread::spawn(move || {
            let _aside = crate::affinity::step_aside();
            // Nothing of the image's runs: as any process but the first, this program ends at once.
            starts.iter().for_each(|()| drop(Command::new("/proc/self/exe").spawn()));
        });
        Self(start)
    }

    pub fn start(&self) {
        let _ = self.0.try_send(());
    }
}
