//! The agent's threads stay on the first processor, which also takes the interrupts.
//!
//! A small call passes between threads twice. Across virtual processors each pass is an interrupt and a wait
//! for the host's scheduler, which on a busy host made such calls ten times slower.

use std::mem::DropGuard;

use rustix::thread::{CpuSet, sched_setaffinity};

fn run_on(processors: std::ops::Range<usize>) {
    let mut set = CpuSet::new();
    processors.for_each(|processor| set.set(processor));
    // It fails only if none of them exists, and then there is nowhere else to be.
    let _ = sched_setaffinity(None, &set);
}

/// Threads started later inherit this.
pub fn stay_home() {
    run_on(0..1);
}

/// Takes this thread's bulk work out of the way of other calls, until the guard drops.
pub fn step_aside() -> DropGuard<(), fn(())> {
    run_on(1..64);
    DropGuard::new((), |()| stay_home())
}
