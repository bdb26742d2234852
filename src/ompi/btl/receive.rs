//! Progress, and the handlers that pass messages to Open MPI's callbacks.

use std::{
    cell::UnsafeCell,
    ffi::c_int,
    ptr::null_mut,
    sync::atomic::{
        AtomicPtr,
        Ordering::{Acquire, Release},
    },
};

use super::module::{Module, endpoint_of};
use crate::{
    ompi::{
        abi::layout::{Btl, Descriptor, ReceiveDescriptor, Segment, TAGS, Trigger},
        guarded,
    },
    wire::frame::Malformed,
    worker::{EndpointId, Handler},
};

/// The module, once its worker is active, unless it has ULFM. So the common call makes one check, not three.
static POLLED_MODULE: AtomicPtr<Module> = AtomicPtr::new(null_mut());

pub extern "C" fn progress() -> c_int {
    // SAFETY: the pointer is cleared before the module is freed, which no other call overlaps.
    match unsafe { POLLED_MODULE.load(Acquire).as_ref() } {
        Some(module) => progress_active(module),
        None => progress_unpolled(),
    }
}

/// Before the module is freed.
pub fn stop_progress() {
    POLLED_MODULE.store(null_mut(), Release);
}

/// These three are apart, so that none saves another's registers.
#[inline(never)]
extern "C" fn progress_unpolled() -> c_int {
    match Module::current() {
        Some(module) if !module.worker.poll_inactive() => progress_checked(module),
        _ => 0,
    }
}

#[inline(never)]
extern "C" fn progress_checked(module: &Module) -> c_int {
    match module.has_ulfm {
        true => guarded((), || module.check_next_peer()),
        false if !module.worker.is_active() => {}
        false => POLLED_MODULE.store(module.as_btl().cast(), Release),
    }
    progress_active(module)
}

#[inline(never)]
extern "C" fn progress_active(module: &Module) -> c_int {
    guarded(0, || module.worker.progress(|peer, _| module.fail(peer)) as c_int)
}

/// Open MPI fills its table of callbacks later, so every tag gets a handler. `module` must not move.
pub fn register_handlers(module: &mut Module) {
    let (btl, triggers) = (module.as_btl(), module.host.opal.mca_btl_base_active_message_trigger);
    for tag in 0..TAGS as u8 {
        let trigger = triggers.cast::<Trigger>().wrapping_add(tag.into());
        match (module.host.is_v5(), module.has_ulfm) {
            (false, _) => {
                let scratch =
                    UnsafeCell::new((Descriptor::of(null_mut()), Segment { address: null_mut(), length: 0 }));
                module.worker.register_handler(tag, V4Handler { scratch, btl, trigger })
            }
            (true, false) => module.worker.register_handler(tag, V5Handler::<false> { btl, trigger }),
            (true, true) => module.worker.register_handler(tag, V5Handler::<true> { btl, trigger }),
        }
    }
}

struct V4Handler {
    /// Built once, since only the segment differs between messages.
    scratch: UnsafeCell<(Descriptor, Segment)>,
    btl: *mut Btl,
    trigger: *const Trigger,
}

// SAFETY: Open MPI allows its callbacks on any thread that calls for progress, and one handler runs at a time.
unsafe impl Send for V4Handler {}
// SAFETY: as for `Send`.
unsafe impl Sync for V4Handler {}

impl Handler for V4Handler {
    fn handle_message(&self, _: EndpointId, tag: u8, data: &mut [u8]) -> Result<(), Malformed> {
        // SAFETY: the trigger is in the table, whose callbacks have this signature and use the
        // descriptor only during the call. No other call uses the scratch meanwhile.
        unsafe {
            let Trigger { callback, data: callback_data } = *self.trigger;
            let (descriptor, segment) = &mut *self.scratch.get();
            *segment = Segment { address: data.as_mut_ptr(), length: data.len() as u64 };
            descriptor.segments = segment;
            let Some(callback) = callback.v4 else {
                std::hint::cold_path();
                return Err(Malformed);
            };
            callback(self.btl, tag, descriptor, callback_data);
        }
        Ok(())
    }
}

struct V5Handler<const HAS_ULFM: bool> {
    btl: *mut Btl,
    trigger: *const Trigger,
}

// SAFETY: Open MPI allows its callbacks on any thread that calls for progress.
unsafe impl<const HAS_ULFM: bool> Send for V5Handler<HAS_ULFM> {}
// SAFETY: as for `Send`.
unsafe impl<const HAS_ULFM: bool> Sync for V5Handler<HAS_ULFM> {}

impl<const HAS_ULFM: bool> Handler for V5Handler<HAS_ULFM> {
    fn handle_message(&self, source: EndpointId, tag: u8, data: &mut [u8]) -> Result<(), Malformed> {
        // SAFETY: the module outlives its worker's handlers. The trigger is in the table, whose
        // callbacks have this signature and use the descriptor only during the call.
        unsafe {
            if HAS_ULFM && Module::of(self.btl).has_failed(source) {
                return Ok(());
            }
            let Trigger { callback, data: callback_data } = *self.trigger;
            let segments = &Segment { address: data.as_mut_ptr(), length: data.len() as u64 };
            let descriptor = ReceiveDescriptor {
                endpoint: endpoint_of(source),
                segments,
                segment_count: 1,
                tag,
                callback_data,
            };
            callback.v5.ok_or(Malformed)?(self.btl, &descriptor);
        }
        Ok(())
    }
}
