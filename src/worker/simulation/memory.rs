//! Memory registrations. Every access by a simulated device is checked against them.

use std::{ops::Range, sync::LazyLock};

use crate::{memory::Keys, verbs::sys};

/// Messages and RMA carry slices of these random bytes, so that a comparison is one `memcmp`.
pub static PATTERN: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut bytes = vec![0; 1 << 16];
    fastrand::Rng::with_seed(0).fill(&mut bytes);
    bytes
});

/// A worker's index, and the index of one of its devices.
pub type DeviceId = (usize, usize);

#[derive(Default)]
pub struct Memory {
    /// By key. A key is never reused.
    regions: Vec<Option<(DeviceId, Range<u64>)>>,
    /// The applications' buffers. They outlive the schedule's last work request.
    buffers: Vec<Vec<u64>>,
    pub block_count: usize,
}

impl Memory {
    /// Returns the address of `length` zeroed bytes.
    pub fn allocate_buffer(&mut self, length: usize) -> u64 {
        self.buffers.push_mut(vec![0; length.div_ceil(8)]).as_mut_ptr() as u64
    }

    pub fn register(&mut self, device: DeviceId, address: u64, length: usize) -> u32 {
        self.regions.push(Some((device, address..address + length as u64)));
        self.regions.len() as u32 - 1
    }

    pub fn register_on_all_devices(&mut self, worker: usize, address: u64, length: usize) -> Keys {
        Keys::from_array::<4>(std::array::from_fn(|device| self.register((worker, device), address, length)))
    }

    pub fn deregister(&mut self, key: u32) {
        self.regions[key as usize] = None;
    }

    pub fn get_bytes(&mut self, device: DeviceId, sge: sys::ibv_sge) -> &mut [u8] {
        let sys::ibv_sge { addr, length, lkey } = sge;
        if length == 0 {
            return &mut [];
        }
        let is_registered = self.regions[lkey as usize].as_ref().is_some_and(|(owner, range)| {
            *owner == device && range.start <= addr && addr + u64::from(length) <= range.end
        });
        assert!(is_registered, "device {device:?} accesses {length} bytes that key {lkey} does not cover");
        // SAFETY: registered bytes are valid, and no other thread runs during the borrow.
        unsafe { std::slice::from_raw_parts_mut(addr as *mut u8, length as usize) }
    }
}
