//! What the host asks of the bare agent: one of these bytes, then a length as a little-endian `u64`.
//! Every order ends with the agent sending the same byte back.

pub const SIZE: usize = 9;

pub const ECHO: u8 = b'e';
/// Runs `/bin/true`.
pub const SPAWN: u8 = b'x';
/// Reads that many bytes, and drops them.
pub const SINK: u8 = b'<';
/// Writes that many bytes.
pub const SOURCE: u8 = b'>';
/// Reads a script of that many bytes, and runs it.
pub const SHELL: u8 = b'$';
/// Flushes the file systems.
pub const SYNC: u8 = b's';
/// Waits for a new link.
pub const HANG_UP: u8 = b'.';
