//! Registered memory: the transport's own buffers, and the application's through the cache.

mod buffer;
mod cache;
mod domain;
mod keys;
mod mappings;
mod misses;
mod monitor_budget;
mod ranges;
mod releases;
mod rings;
mod watcher;

use std::ops::Range;

pub use buffer::{Block, Buffer, CACHE_LINE};
pub use domain::{MemoryDomain, Region};
pub use keys::{DeviceSet, Keys};
pub use releases::Releases;

pub use crate::runtime::memlock::Purpose;

/// The pages that `range` touches.
fn whole_pages(range: &Range<usize>) -> Range<usize> {
    // SAFETY: it only reads a constant of the process.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    range.start & !(page - 1)..range.end.next_multiple_of(page)
}
