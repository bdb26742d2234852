//! Registers memory with the devices, within the locked-memory limit.

use std::{
    ops::Range,
    sync::{Arc, OnceLock, Weak},
};

use memmap2::MmapRaw;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::{
    Block, DeviceSet, Keys, Releases, cache::Cache, mappings::mappings, rings::PinnedRing, whole_pages,
};
use crate::{
    config::Settings,
    counters::Counters,
    discovery::{LaneKind, Plan, locked_memory_limit},
    runtime::{
        Alarm,
        memlock::{Budget, Purpose, Reservation},
    },
    verbs::{Access, Error, MemoryRegion, ProtectionDomain, Result, RingReservation},
};

/// A registration on one device, counted for as long as it lives.
struct Pinned {
    region: MemoryRegion,
    bytes: usize,
    counters: Arc<Counters>,
}

/// What a refusal by the budget is reported as, since the kernel would say the same.
const OVER_BUDGET: Error = Error { call: "ibv_reg_mr", errno: libc::ENOMEM };

impl Drop for Pinned {
    fn drop(&mut self) {
        self.counters.note_unpinned(self.bytes);
    }
}

/// Application memory that is registered on some of the devices.
#[repr(C)]
pub struct Region {
    /// These two are first, because Open MPI sends the first bytes of a registration handle to the peer.
    pub remote_keys: Keys,
    pub access: Access,
    pub local_keys: Keys,
    pub range: Range<usize>,
    pub(super) devices: DeviceSet,
    shared_file: OnceLock<Option<String>>,
    _pinned: Vec<Pinned>,
    _reservation: Reservation,
}

pub struct MemoryDomain {
    cache: Mutex<Cache>,
    /// The regions on which peers may ask for atomics, by their first remote key.
    atomic_regions: Mutex<FxHashMap<u32, Weak<Region>>>,
    budget: Budget,
    pub releases: Arc<Releases>,
    pub(crate) domains: Vec<Arc<ProtectionDomain>>,
    iwarp: Vec<bool>,
    max_uncached_copy_size: usize,
    /// The device that does every atomic on this process's memory. Without one the CPU does.
    pub(crate) atomic_device: Option<usize>,
    counters: Arc<Counters>,
}

impl MemoryDomain {
    /// `on_cache_disabled` gets the reason if the userfaultfd monitor cannot start.
    pub fn new(
        plan: &Plan,
        domains: Vec<Arc<ProtectionDomain>>,
        settings: &Settings,
        counters: Arc<Counters>,
        on_cache_disabled: Box<dyn Fn(Error) + Send>,
    ) -> Result<Arc<Self>> {
        let releases = Arc::new(Releases::new(Alarm::new()?));
        let has_per_peer_queues =
            plan.devices.iter().any(|device| device.max_shared_depth == 0 || device.tuning.pinned_rings)
                || plan.lanes.iter().any(|lane| lane.kind == LaneKind::PerPeer);
        Ok(Arc::new(Self {
            cache: Mutex::new(Cache::new(releases.clone(), settings.cache_limit, on_cache_disabled)),
            atomic_regions: Mutex::default(),
            budget: Budget { limit: locked_memory_limit(), has_per_peer_queues },
            releases,
            domains,
            iwarp: plan.devices.iter().map(|device| device.iwarp).collect(),
            max_uncached_copy_size: plan
                .devices
                .iter()
                .map(|device| device.tuning.max_uncached_copy_size)
                .min()
                .unwrap_or(0),
            atomic_device: plan.find_atomic_device(),
            counters,
        }))
    }

    /// The caller promises to record every release in `releases`, so any memory may be cached.
    pub fn trust_hooks(&self) {
        self.cache.lock().trusts_hooks = true;
    }

    /// Whether a pipelined copy is cheaper than a registration, because that would be made anew for each transfer.
    pub fn should_copy(&self, range: &Range<usize>) -> bool {
        range.len() <= self.max_uncached_copy_size && self.cache.lock().is_uncacheable(range.start)
    }

    /// The cached registration that `register` would return now. A miss registers nothing, and counts as no use.
    pub fn find_cached(
        &self,
        range: &Range<usize>,
        access: Access,
        devices: DeviceSet,
    ) -> Option<Arc<Region>> {
        self.cache.lock().find(range, access, devices).inspect(|_| self.counters.cache_hits.add(1))
    }

    /// # Safety
    /// Devices and peers may use `range` as `access` allows, until the region is dropped.
    pub unsafe fn register(
        &self,
        mut range: Range<usize>,
        access: Access,
        purpose: Purpose,
        devices: DeviceSet,
    ) -> Result<Arc<Region>> {
        let mut cache = self.cache.lock();
        if let Some(region) = cache.find(&range, access, devices) {
            self.counters.cache_hits.add(1);
            return Ok(region);
        }
        self.counters.cache_misses.add(1);
        // A window lives long and cannot be copied instead, and its rights must end with it.
        let is_window = access.contains(Access::REMOTE_ATOMIC);
        if is_window {
            // An atomic on a part of a word works on the whole.
            range = range.start & !7..range.end.saturating_add(7) & !7;
        }
        let purpose = if is_window { Purpose::Required } else { purpose };
        let bytes = whole_pages(&range).len().saturating_mul(devices.iter(self.domains.len()).count());
        let _reservation = self.reserve(purpose, bytes, || cache.evict())?;
        let guard = if is_window { None } else { cache.guard(&range) };
        // A transfer's buffer is read only after a completion. Other memory may be polled for a flag, and the target of
        // a put may learn of it through another device.
        let is_relaxed = purpose == Purpose::ZeroCopy && access != Access::REMOTE_WRITE;
        let flags = if is_relaxed { access | Access::RELAXED_ORDERING } else { access };
        // SAFETY: the caller's promise.
        let _pinned =
            evicting(|| cache.evict(), || unsafe { self.pin_on_devices(devices, range.clone(), flags) })?;
        let (mut remote_keys, mut local_keys) = (Keys::default(), Keys::default());
        for (device, Pinned { region, .. }) in devices.iter(self.domains.len()).zip(&_pinned) {
            remote_keys.insert(device, region.rkey);
            local_keys.insert(device, region.lkey);
        }
        let shared_file = OnceLock::new();
        let region = Arc::new(Region {
            remote_keys,
            access,
            local_keys,
            range,
            devices,
            shared_file,
            _pinned,
            _reservation,
        });
        if let Some(guard) = guard {
            cache.insert(region.clone(), guard);
        } else if is_window {
            let mut regions = self.atomic_regions.lock();
            if regions.len() == regions.capacity() {
                regions.retain(|_, region| region.strong_count() > 0);
            }
            regions.insert(region.remote_keys.first(), Arc::downgrade(&region));
        }
        Ok(region)
    }

    /// A length that can be registered for a put or a get, unless windows take nearly all the locked memory.
    /// `None` if there is no limit.
    pub fn safe_length(&self) -> Option<usize> {
        let share = |limit: u64| (limit as usize / 32 / self.domains.len()).max(4096);
        self.budget.limit.map(share)
    }

    /// The locked-memory limit under which `length` more bytes could be registered.
    pub fn limit_needed_for(&self, length: usize) -> u64 {
        (self.counters.pinned_bytes.get() + (length * self.domains.len()) as u64) / 15 * 16
    }

    fn reserve(
        &self,
        purpose: Purpose,
        bytes: usize,
        mut evict: impl FnMut() -> bool,
    ) -> Result<Reservation> {
        loop {
            match self.budget.reserve(purpose, bytes) {
                Some(reservation) => return Ok(reservation),
                None if self.budget.could_reserve(purpose, bytes) && evict() => {}
                None => return Err(OVER_BUDGET),
            }
        }
    }

    /// # Safety
    /// As for `register`.
    unsafe fn pin_on_devices(
        &self,
        devices: DeviceSet,
        range: Range<usize>,
        access: Access,
    ) -> Result<Vec<Pinned>> {
        let mut all = Vec::new();
        for device in devices.iter(self.domains.len()) {
            let mut rights = access;
            if access.contains(Access::REMOTE_ATOMIC) && self.atomic_device != Some(device) {
                rights.remove(Access::REMOTE_ATOMIC);
            }
            if access.contains(Access::LOCAL_WRITE) {
                rights.insert(Access::for_read_target(self.iwarp[device]));
            }
            // SAFETY: the caller's promise.
            all.push(unsafe { self.pin(device, range.clone(), rights) }?);
        }
        Ok(all)
    }

    /// # Safety
    /// As for `register`.
    unsafe fn pin(&self, device: usize, range: Range<usize>, access: Access) -> Result<Pinned> {
        let bytes = whole_pages(&range).len();
        // SAFETY: the caller's promise.
        let region = unsafe { MemoryRegion::new(&self.domains[device], range, access) }?;
        self.counters.note_pinned(bytes);
        Ok(Pinned { region, bytes, counters: self.counters.clone() })
    }

    /// Zeroed memory, aligned to a page.
    pub(crate) fn allocate_block(
        &self,
        device: usize,
        bytes: usize,
        access: Access,
        purpose: Purpose,
    ) -> Result<Block> {
        let _reservation =
            self.reserve(purpose, whole_pages(&(0..bytes)).len(), || self.cache.lock().evict())?;
        let memory = memmap2::MmapOptions::new().len(bytes).map_anon().map_err(|_| Error::last("mmap"))?;
        let memory = MmapRaw::from(memory);
        let start = memory.as_ptr() as usize;
        // SAFETY: the block owns the memory, and ends the registration before it unmaps it.
        let pinned =
            self.retry_with_eviction(|| unsafe { self.pin(device, start..start + bytes, access) })?;
        let keys = [pinned.region.lkey, pinned.region.rkey];
        // SAFETY: the mapping is new, and the owner does nothing but drop it.
        Ok(unsafe { Block::new(start as u64, bytes, keys, Box::new((pinned, memory, _reservation))) })
    }

    /// For a queue of whose ring the driver will pin about `bytes`.
    pub(crate) fn reserve_ring(&self, bytes: usize) -> Result<RingReservation> {
        let bytes = whole_pages(&(0..bytes)).len();
        let reservation = self.reserve(Purpose::Required, bytes, || self.cache.lock().evict())?;
        Ok(Some(Arc::new(PinnedRing::new(bytes, self.counters.clone(), reservation))))
    }

    /// Creates something that counts against the locked-memory limit, at the cache's expense if need be.
    pub(crate) fn retry_with_eviction<T>(&self, create: impl Fn() -> Result<T>) -> Result<T> {
        evicting(|| self.cache.lock().evict(), create)
    }

    pub(crate) fn has_windows(&self) -> bool {
        self.atomic_regions.lock().values().any(|region| region.strong_count() > 0)
    }

    /// The region that lets a peer with this key do atomics on the word at `address`.
    pub(crate) fn atomic_region(&self, address: u64, key: u32) -> Option<Arc<Region>> {
        let region = self.atomic_regions.lock().get(&key)?.upgrade()?;
        let inside =
            address >= region.range.start as u64 && address.checked_add(8)? <= region.range.end as u64;
        (inside && address.is_multiple_of(8)).then_some(region)
    }

    /// The keys of a region of ours that is open to atomics at `address`, unless it maps a file so named.
    pub fn keys_of_window(&self, address: u64, except_file: &str) -> Option<Keys> {
        let address = address as usize;
        let region = self
            .atomic_regions
            .lock()
            .values()
            .filter_map(Weak::upgrade)
            .find(|region| region.range.contains(&address))?;
        let file = || mappings().find(|mapping| mapping.range.contains(&address))?.shared_file;
        let file = region.shared_file.get_or_init(file).as_deref().unwrap_or_default();
        (!file.contains(except_file)).then_some(region.remote_keys)
    }

    /// Unpins the memory that the application has released.
    pub fn sweep(&self) {
        self.releases.sweep.acknowledge();
        // A thread that holds the cache may be busy for long, and has just swept it.
        match self.cache.try_lock() {
            Some(mut cache) => drop(cache.sweep()),
            None => self.releases.sweep_later(),
        }
    }
}

/// Tries `create` again for as long as it meets a shortage and `evict` can free something.
fn evicting<T>(mut evict: impl FnMut() -> bool, create: impl Fn() -> Result<T>) -> Result<T> {
    let mut count = 1usize;
    loop {
        match create() {
            Err(error) if error.is_shortage() && (0..count).take_while(|_| evict()).count() > 0 => {}
            outcome => return outcome,
        }
        // So that a large need takes few attempts.
        count = count.saturating_mul(2);
    }
}
