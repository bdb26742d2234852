//! References to Open MPI's objects, as `OBJ_RETAIN` and `OBJ_RELEASE` count them.

use std::sync::atomic::{AtomicI32, Ordering::*};

use super::layout::Object;

/// Returns the new value. Unless `is_concurrent`, it is not an atomic operation.
#[inline(always)]
pub fn add_to_count(count: &AtomicI32, amount: i32, is_concurrent: bool) -> i32 {
    if is_concurrent {
        return count.fetch_add(amount, AcqRel) + amount;
    }
    let value = count.load(Relaxed) + amount;
    count.store(value, Relaxed);
    value
}

/// # Safety
/// `object` is alive. Unless `is_concurrent`, no other thread is inside Open MPI.
#[inline(always)]
pub unsafe fn retain(object: *mut Object, is_concurrent: bool) {
    // SAFETY: the caller's promise.
    add_to_count(unsafe { AtomicI32::from_ptr(&raw mut (*object).reference_count) }, 1, is_concurrent);
}

/// # Safety
/// As for `retain`, and the caller gives up a reference.
#[inline(always)]
pub unsafe fn release(object: *mut Object, is_concurrent: bool) {
    // SAFETY: the caller's promise.
    unsafe {
        if add_to_count(AtomicI32::from_ptr(&raw mut (*object).reference_count), -1, is_concurrent) == 0 {
            destroy(object);
        }
    }
}

/// # Safety
/// `object` came from `malloc`, and has no other reference.
#[cold]
pub unsafe fn destroy(object: *mut Object) {
    // SAFETY: the caller's promise. A class's list of destructors ends with a null.
    unsafe {
        let mut destructor = (*(*object).class).destructors;
        while let Some(run) = *destructor {
            run(object.cast());
            destructor = destructor.add(1);
        }
        libc::free(object.cast());
    }
}
