//! What an instance tells of itself: its ports, its limit and its counters.

use std::{
    ffi::{c_char, c_int},
    mem::MaybeUninit,
    ptr::NonNull,
};

use super::{
    error::*,
    instance::{Instance, with_instance},
};

/// A port in use.
#[repr(C)]
pub struct Port {
    /// Such as "mlx5_0".
    pub device: [c_char; 64],
    /// "InfiniBand", "RoCE" or "iWARP".
    pub link: [c_char; 16],
    /// Counted from 1.
    pub number: u32,
    /// The largest path MTU, in bytes.
    pub mtu: u32,
    /// The speed, in Mbit/s.
    pub megabits: u32,
}

/// One of the figures that btl_verbs_stats prints for an MPI job.
#[repr(C)]
pub struct Counter {
    /// Such as "messages_sent".
    pub name: [c_char; 32],
    pub value: u64,
}

fn c_text<const N: usize>(text: &str) -> [c_char; N] {
    let mut array = [0; N];
    array[..N - 1].iter_mut().zip(text.bytes()).for_each(|(place, byte)| *place = byte as c_char);
    array
}

/// Returns the number of items, however many fit.
///
/// # Safety
/// `array` is null, or has room for `capacity` items.
unsafe fn list<T>(items: impl Iterator<Item = T>, array: *mut T, capacity: usize, name: &str) -> Result {
    if capacity > 0 {
        required(NonNull::new(array), name)?;
    }
    let mut count = 0;
    for item in items {
        if count < capacity {
            // SAFETY: the caller's promise.
            unsafe { array.add(count).write(item) };
        }
        count += 1;
    }
    Ok(count as c_int)
}

/// Returns the number of ports in use, and copies up to `capacity` of them, best first, into your array.
///
/// `ports` may be null if `capacity` is 0. Any thread may call it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn btl_verbs_ports(
    instance: Option<&Instance>,
    ports: *mut Port,
    capacity: usize,
) -> c_int {
    with_instance(instance, |instance| {
        let plan = instance.worker.read_plan();
        let all = plan.rails.iter().map(|rail| Port {
            device: c_text(&plan.devices[rail.device].name),
            link: c_text(&rail.link.to_string()),
            number: rail.port.into(),
            // IBV_MTU_256 is 1.
            mtu: 128 << rail.mtu,
            megabits: rail.megabits,
        });
        // SAFETY: the caller's array has that room.
        unsafe { list(all, ports, capacity, "ports") }
    })
}

/// Returns the number of counters, and copies up to `capacity` of them into your array.
///
/// Find them by name: later releases may add some. `counters` may be null if `capacity` is 0. Any thread may call it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn btl_verbs_counters(
    instance: Option<&Instance>,
    counters: *mut Counter,
    capacity: usize,
) -> c_int {
    with_instance(instance, |instance| {
        let all = instance
            .counters
            .all()
            .map(|(name, _, counter)| Counter { name: c_text(name), value: counter.get() });
        // SAFETY: the caller's array has that room.
        unsafe { list(all, counters, capacity, "counters") }
    })
}

/// Stores the most bytes that btl_verbs_send takes, which is the size of the largest receive queue that all peers have.
///
/// Any thread may call it.
#[unsafe(no_mangle)]
pub extern "C" fn btl_verbs_longest_message(
    instance: Option<&Instance>,
    length: Option<&mut MaybeUninit<usize>>,
) -> c_int {
    with_instance(instance, |instance| {
        required(length, "length")?.write(instance.worker.limits().max_common_queue_size);
        Ok(BTL_VERBS_OK)
    })
}
