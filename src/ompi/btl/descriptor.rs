//! Messages that the host builds before it sends them, or that must wait.
//!
//! They are in ordinary memory, and are copied into a frame as they go. So however many wait, none takes
//! locked memory, and an allocation is never refused, which Open MPI would not always retry.

use std::ptr::null_mut;

use crossbeam_queue::ArrayQueue;

use super::module::{Module, peer_of};
use crate::{
    ompi::abi::layout::{
        ALWAYS_CALLBACK, BTL_OWNERSHIP, Btl, Descriptor, ERROR, Endpoint, NO_ORDER, SUCCESS, Segment,
    },
    worker::{CompletionHandler, Outcome, SendRequest, Slices},
};

const MOST_SPARES: usize = 256;
const NO_SEGMENT: Segment = Segment { address: null_mut(), length: 0 };

#[repr(C)]
pub struct Fragment {
    /// First, so that the host's pointer to it is one to the fragment.
    pub descriptor: Descriptor,
    /// The second is used for data that is still in the program's buffer.
    pub segments: [Segment; 2],
    /// Only its capacity is used.
    storage: Vec<u64>,
    btl: *mut Btl,
    pub endpoint: Endpoint,
    pub tag: u8,
}

// SAFETY: it has one user at a time, and what it points to stays valid until its completion.
unsafe impl Send for Fragment {}

pub struct Spares(ArrayQueue<Box<Fragment>>);

impl Spares {
    pub fn new() -> Self {
        Self(ArrayQueue::new(MOST_SPARES))
    }

    pub fn keep(&self, fragment: Box<Fragment>) {
        let _ = self.0.push(fragment);
    }
}

impl Fragment {
    /// With one segment of `length` bytes.
    pub fn new(module: &Module, length: usize, flags: u32) -> Box<Self> {
        let mut fragment = module.spares.0.pop().unwrap_or_else(|| {
            let (descriptor, segments) = (Descriptor::of(null_mut()), [NO_SEGMENT; 2]);
            Box::new(Self {
                descriptor,
                segments,
                storage: Vec::new(),
                btl: module.as_btl(),
                endpoint: null_mut(),
                tag: 0,
            })
        });
        fragment.storage.reserve(length.div_ceil(8));
        fragment.segments =
            [Segment { address: fragment.storage.as_mut_ptr().cast(), length: length as u64 }, NO_SEGMENT];
        fragment.descriptor = Descriptor { flags, ..Descriptor::of(null_mut()) };
        fragment
    }

    pub fn into_descriptor(self: Box<Self>) -> *mut Descriptor {
        let fragment = Box::into_raw(self);
        // SAFETY: it has just left its box.
        unsafe { (*fragment).descriptor.segments = (&raw mut (*fragment).segments).cast() };
        fragment.cast()
    }

    /// # Safety
    /// `descriptor` came from `into_descriptor`, and the host does not touch it until it gets it again.
    pub unsafe fn from_descriptor(descriptor: *mut Descriptor) -> Box<Self> {
        // SAFETY: the caller's promise.
        unsafe { Box::from_raw(descriptor.cast()) }
    }

    /// Lets go of a fragment that has been sent, and needs no callback.
    pub fn finish(self: Box<Self>, module: &Module) {
        if self.descriptor.flags & BTL_OWNERSHIP != 0 {
            module.spares.keep(self);
        } else {
            self.into_descriptor();
        }
    }
}

impl Descriptor {
    #[inline]
    pub fn of(segment: *mut Segment) -> Self {
        let (callback_data, context) = (null_mut(), null_mut());
        Self {
            list_item: [0; 7],
            segments: segment,
            segment_count: 1,
            callback: None,
            callback_data,
            context,
            flags: 0,
            order: NO_ORDER,
        }
    }
}

impl SendRequest for Fragment {
    fn tag(&self) -> u8 {
        self.tag
    }

    fn is_eager(&self) -> bool {
        self.descriptor.flags & ALWAYS_CALLBACK == 0
    }

    fn slices(&self) -> Slices<'_> {
        self.segments.map(|Segment { address, length }| match length {
            0 => &[][..],
            // SAFETY: the host has filled each segment, and keeps it readable until the completion.
            _ => unsafe { std::slice::from_raw_parts(address, length as usize) },
        })
    }
}

impl CompletionHandler for Fragment {
    fn complete(self: Box<Self>, outcome: Outcome) {
        let Self { btl, endpoint, descriptor: Descriptor { callback, flags, .. }, .. } = *self;
        let descriptor = self.into_descriptor();
        // SAFETY: the callback is the host's for this descriptor. It frees the descriptor only if it owns it.
        unsafe {
            if let Some(callback) = callback.filter(|_| !Module::of(btl).has_failed(peer_of(endpoint))) {
                callback(btl, endpoint, descriptor, if outcome == Outcome::Failed { ERROR } else { SUCCESS });
            }
            if flags & BTL_OWNERSHIP != 0 {
                Module::of(btl).spares.keep(Self::from_descriptor(descriptor));
            }
        }
    }
}
