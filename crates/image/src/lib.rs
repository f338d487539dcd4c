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
mod kernel;
mod prepare;
mod scratch;
mod tools;

pub use disk::format_disk;
pub use initrd::read_drivers;
pub use prepare::{Base, Guest, RECORD_FILE, prepare, prepare_base};
pub use tools::{MissingTool, missing_tools};

/// Receives one short line for each step of a slow job.
pub type Progress<'a> = &'a (dyn Fn(&str) + Sync);
