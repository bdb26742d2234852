//! Keeps registrations for as long as the kernel vouches that their pages are still in place.

use std::{
    cell::OnceCell,
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    DeviceSet, Region, Releases,
    misses::Misses,
    monitor_budget::MonitorBudget,
    ranges::Ranges,
    watcher::{Probe, Watcher},
    whole_pages,
};
use crate::verbs::{Access, Error, Process};

/// Devices have a limited number of keys.
const MAX_ENTRIES: usize = 4096;
/// How long a mapping that cannot be watched is remembered, to spare reading the list of mappings.
const UNWATCHABLE_FOR: Duration = Duration::from_millis(10);
/// How many mappings are monitored or ranges released between two calls of `unmonitor_unused`.
const CHANGES_PER_CLEANUP: usize = 1024;
/// Beyond this many added splits, a cleanup also unmonitors the mappings that hold cached registrations.
const MAX_SPLITS_AT_CLEANUP: usize = 1024;

/// How we learn that a range has lost its pages.
pub enum Guard {
    /// The kernel watches these page ranges, each within one mapping.
    Kernel(Vec<Range<usize>>),
    /// Only the caller's hooks tell.
    Hooks,
}

enum Unmonitored {
    /// There is no userfaultfd, or it cannot monitor this memory.
    Unsupported,
    OverBudget,
}

pub struct Cache {
    regions: Ranges<(Arc<Region>, Guard)>,
    releases: Arc<Releases>,
    /// Started when a buffer is first reused.
    watcher: OnceCell<Option<Watcher>>,
    unwatchable: Vec<(Range<usize>, Instant)>,
    misses: Misses,
    budget: MonitorBudget,
    changes_since_cleanup: usize,
    limit: usize,
    on_disabled: Box<dyn Fn(Error) + Send>,
    pub trusts_hooks: bool,
}

/// A registration serves only requests for the same access flags on the same devices.
fn get_class(access: Access, devices: DeviceSet) -> u32 {
    access.bits() << u16::BITS | u32::from(devices.bits())
}

impl Cache {
    pub fn new(releases: Arc<Releases>, limit: usize, on_disabled: Box<dyn Fn(Error) + Send>) -> Self {
        let (regions, watcher, unwatchable) = (Ranges::new(), OnceCell::new(), Vec::new());
        Self {
            regions,
            releases,
            watcher,
            unwatchable,
            misses: Misses::default(),
            budget: MonitorBudget::new(),
            changes_since_cleanup: 0,
            limit,
            on_disabled,
            trusts_hooks: false,
        }
    }

    pub fn find(&mut self, range: &Range<usize>, access: Access, devices: DeviceSet) -> Option<Arc<Region>> {
        let (region, guard) = self.regions.cover(get_class(access, devices), range)?;
        if let (Guard::Kernel(pieces), Some(Some(watcher))) = (guard, self.watcher.get()) {
            let pages = whole_pages(range);
            let wanted = pieces.iter().map(|piece| piece.start.max(pages.start)..piece.end.min(pages.end));
            if wanted.filter(|piece| !piece.is_empty()).any(|piece| watcher.probe(&piece) != Probe::Watched) {
                self.regions.remove_overlapping(range);
                return None;
            }
        }
        let region = region.clone();
        // After the probe, which proves that every release before it is on record.
        if self.sweep() {
            return self.find(range, access, devices);
        }
        self.misses.record_hit(range.start);
        Some(region)
    }

    /// To be called before `range` is registered. `None` if it is not to be cached.
    pub fn guard(&mut self, range: &Range<usize>) -> Option<Guard> {
        // The lost descriptor may be the userfaultfd. Every hit then fails its probe, and ends up here.
        if Process::current().descriptors.has_loss() {
            self.regions = Ranges::new();
            return None;
        }
        if range.len() > self.limit {
            return None;
        }
        let miss_count = self.misses.record_miss(range.start)?;
        // Not after `monitor_pages`, whose mapping holds no cached registration yet.
        self.unmonitor_unused();
        let pieces = match self.monitor_pages(whole_pages(range), miss_count) {
            Err(Unmonitored::OverBudget) => return None,
            outcome => outcome.ok(),
        };
        let guard = pieces.map(Guard::Kernel).or(self.trusts_hooks.then_some(Guard::Hooks));
        self.misses.record_attempt(range.start, guard.is_none());
        self.remove_released();
        guard
    }

    /// Whether the buffer at `address` is known to be uncacheable. That counts as a use of it, and expires.
    pub fn is_uncacheable(&mut self, address: usize) -> bool {
        (matches!(self.watcher.get(), Some(None)) && !self.trusts_hooks)
            || self.misses.record_miss_if_uncacheable(address)
    }

    /// Returns the part of `pages` in each mapping.
    fn monitor_pages(
        &mut self,
        pages: Range<usize>,
        miss_count: u32,
    ) -> Result<Vec<Range<usize>>, Unmonitored> {
        let start = || Watcher::start(self.releases.clone()).map_err(&self.on_disabled).ok();
        let watcher = self.watcher.get_or_init(start).as_ref().ok_or(Unmonitored::Unsupported)?;
        if watcher.probe(&pages) == Probe::Watched {
            return watcher.watch(&pages).map(|()| vec![pages]).or(Err(Unmonitored::Unsupported));
        }
        self.unwatchable.retain(|(_, seen)| seen.elapsed() < UNWATCHABLE_FOR);
        if self.unwatchable.iter().any(|(range, _)| range.contains(&pages.start)) {
            return Err(Unmonitored::Unsupported);
        }
        if !self.budget.admit_request(miss_count) {
            return Err(Unmonitored::OverBudget);
        }

        let mut pieces: Vec<Range<usize>> = Vec::new();
        for mapping in self.budget.read_mappings().skip_while(|mapping| mapping.range.end <= pages.start) {
            let start = pieces.last().map_or(pages.start, |piece| piece.end);
            if !mapping.private_anonymous || mapping.range.start > start {
                self.unwatchable
                    .push((pages.start.min(mapping.range.start)..mapping.range.end, Instant::now()));
                break;
            }
            // What was cached at these addresses belongs to an earlier mapping, and would now pass the probe.
            if watcher.probe(&mapping.range) != Probe::Watched {
                self.regions.remove_overlapping(&mapping.range);
            }
            watcher.watch(&mapping.range).or(Err(Unmonitored::Unsupported))?;
            self.changes_since_cleanup += 1;
            pieces.push(start..mapping.range.end.min(pages.end));
            if mapping.range.end >= pages.end {
                return Ok(pieces);
            }
        }
        Err(Unmonitored::Unsupported)
    }

    /// Bounds the number of monitored mappings, which also grows as the application unmaps parts of them.
    fn unmonitor_unused(&mut self) {
        if self.changes_since_cleanup < CHANGES_PER_CLEANUP {
            return;
        }
        self.changes_since_cleanup = 0;
        let Some(Some(watcher)) = self.watcher.get() else { return };
        if self.budget.count_added_splits() > MAX_SPLITS_AT_CLEANUP {
            self.regions = Ranges::new();
        }
        watcher.unwatch_mappings(|range| !self.regions.overlaps(range));
    }

    pub fn insert(&mut self, region: Arc<Region>, guard: Guard) {
        self.regions.insert(get_class(region.access, region.devices), region.range.clone(), (region, guard));
        while self.regions.bytes() > self.limit || self.regions.len() > MAX_ENTRIES {
            self.regions.remove_oldest(|_| true);
        }
    }

    /// Forgets what has been released, and says whether any of it was cached.
    pub fn sweep(&mut self) -> bool {
        let initial_count = self.regions.len();
        self.remove_released();
        self.unmonitor_unused();
        self.regions.len() != initial_count
    }

    fn remove_released(&mut self) {
        let Some(log) = self.releases.take() else { return };
        self.changes_since_cleanup += log.release_count;
        log.ranges.iter().for_each(|range| self.regions.remove_overlapping(range));
    }

    /// Unpins one region that nobody is using, if there is one.
    pub fn evict(&mut self) -> bool {
        self.regions.remove_oldest(|(region, _)| Arc::strong_count(region) == 1)
    }
}
