//! Builds what a guest boots from: Debian's kernel, an initrd that holds the agent, the kernel's modules,
//! the default root image, and empty writable disks.
//!
//! Everything here blocks, and none of it needs root.

mod bootstrap;
mod default_image;
mod directory;
mod disk;
pub mod erofs;
mod initrd;
mod interpreter_image;
mod kernel;
mod prepare;
mod scratch;
mod tools;

pub use disk::format_disk;
pub use initrd::read_drivers;
pub use interpreter_image::{interpreter_file, prepare_interpreter};
pub use prepare::{Base, Guest, RECORD_FILE, prepare, prepare_base};
pub use tools::{MissingTool, missing_tools};

/// Receives one short line for each step of a slow job.
pub type Progress<'a> = &'a (dyn Fn(&str) + Sync);

/// Refuses an image of more than `max_bytes`.
pub fn check_size(bytes: u64, max_bytes: u64) -> anyhow::Result<()> {
    anyhow::ensure!(
        bytes <= max_bytes,
        "the image passes the limit of {} MiB (--max-image-mib)",
        max_bytes >> 20
    );
    Ok(())
}
