//! What this crate writes, as the file systems' own tools see it.

mod disk;
mod erofs;
