//! The keys of a registration, and the devices that it covers.

use crate::discovery::MAX_DEVICES;

/// Indexes of a process's devices.
#[repr(transparent)]
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct DeviceSet(u16);

const _: () = assert!(MAX_DEVICES <= u16::BITS as usize);

impl DeviceSet {
    pub const ALL: Self = Self(u16::MAX);

    #[inline]
    pub fn contains(self, device: usize) -> bool {
        self.0 & 1 << device != 0
    }

    #[inline]
    pub fn with(self, device: usize) -> Self {
        Self(self.0 | 1 << device)
    }

    /// Its members below `device_count`.
    pub fn iter(self, device_count: usize) -> impl Iterator<Item = usize> {
        (0..device_count).filter(move |&device| self.contains(device))
    }

    pub(super) fn bits(self) -> u16 {
        self.0
    }
}

/// It has no padding, since a front end may copy it to a peer byte for byte.
#[repr(C)]
#[derive(Clone, Copy, Default, serde::Serialize, serde::Deserialize)]
pub struct Keys {
    values: [u32; MAX_DEVICES],
    device_bits: u32,
}

impl Keys {
    /// For the first devices, in order.
    #[inline]
    pub fn from_array<const N: usize>(values: [u32; N]) -> Self {
        let mut keys = Self { device_bits: (1 << N) - 1, ..Self::default() };
        keys.values[..N].copy_from_slice(&values);
        keys
    }

    #[inline]
    pub fn get(&self, device: usize) -> Option<u32> {
        self.values.get(device).copied().filter(|_| self.device_bits & 1 << device != 0)
    }

    pub fn insert(&mut self, device: usize, key: u32) {
        self.values[device] = key;
        self.device_bits |= 1 << device;
    }

    /// A window is registered on every device, and its key on the first identifies it.
    pub fn first(&self) -> u32 {
        self.values[0]
    }
}
