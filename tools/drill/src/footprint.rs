//! What a process holds, to tell whether some work has left anything behind.

use std::alloc::System;
use std::fs;

use anyhow::{Result, ensure};
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};

/// It counts the library's heap and ours, and not the soft adapter's.
#[global_allocator]
static HEAP: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

/// Each kind, with the growth that is no leak: threads take a moment to go, and libc keeps their stacks and arenas.
const SLACK: [(&str, usize); 4] =
    [("bytes of heap", 2048), ("descriptors", 1), ("threads", 2), ("mappings", 40)];

pub struct Footprint([usize; SLACK.len()]);

impl Footprint {
    pub fn now() -> Result<Self> {
        let entries = |path| fs::read_dir(path).map(Iterator::count);
        let heap = HEAP.stats();
        Ok(Self([
            heap.bytes_allocated.saturating_sub(heap.bytes_deallocated),
            entries("/proc/self/fd")?,
            entries("/proc/self/task")?,
            fs::read_to_string("/proc/self/maps")?.lines().count(),
        ]))
    }

    pub fn require_no_growth(&self) -> Result<()> {
        for (((kind, slack), before), after) in SLACK.into_iter().zip(self.0).zip(Self::now()?.0) {
            ensure!(after <= before + slack, "{before} {kind} have become {after}");
        }
        Ok(())
    }
}
