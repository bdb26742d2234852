//! The messages of a link through another BTL: shared memory, TCP or `self`.
//!
//! A BTL may call back at once, so it is never called under a lock.

use std::{
    collections::VecDeque,
    ffi::{c_int, c_void},
    mem::MaybeUninit,
    ops::{Deref, Range},
    ptr::{NonNull, null_mut},
    slice,
    sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::*},
};

use parking_lot::Mutex;

use super::btl_put;
use crate::{
    ompi::{
        abi::{
            layout::*,
            pml_layout::{BmlBtl, FIRST_PML_TAG},
        },
        guarded,
        pml::{
            Pml,
            data::Data,
            progress::{MALFORMED_MESSAGE, request_progress},
            receive::try_deliver_eager,
            request::Transfer,
        },
    },
    tag,
    wire::tagged::Kind,
};

/// Above those of ob1 and of the worker's link, so that even our own BTL could carry them.
const FIRST_TAG: u8 = FIRST_PML_TAG + 0x30;
pub(super) const PUT_TAG: u8 = FIRST_TAG + Kind::ALL.len() as u8;
/// The `sendi` of these takes a header of any length up to the eager limit. That of others may assume a short one.
const JOINING_BTLS: [&[u8]; 4] = [b"self", b"sm", b"smcuda", b"vader"];
/// That of shared memory's default eager limit.
const MAX_JOINED_LENGTH: usize = 4 << 10;
/// Shared memory's `sendi` copies these into a ring of 4 KiB, where a descriptor takes 32 bytes.
const MEDIUM_LENGTHS: Range<usize> = 257..1025;
const MAX_MEDIUM_BURST: u32 = 3;
/// A stream waits while the BTL has this many of the link's fragments.
const MAX_UNSENT_FRAGMENTS: u64 = 4;

enum Unsent {
    /// With the send that completes once it has gone.
    Bytes(Vec<u8>, Option<Transfer>),
    Descriptor(*mut Descriptor),
}

#[derive(Default)]
struct Backlog {
    /// What the BTL has refused for lack of resources.
    messages: VecDeque<(u8, Unsent)>,
    /// Each completes when the link has sent that many fragments.
    streamed_sends: VecDeque<(u64, Transfer)>,
    /// Whether `Links::busy_links` has the link.
    is_listed: bool,
}

pub struct BtlLink {
    pub(super) entry: BmlBtl,
    /// For puts: the peer's further modules of the same BTL.
    pub(super) other_interfaces: Vec<Self>,
    sendi: Option<SendiFunction>,
    eager_limit: usize,
    max_message_length: usize,
    has_refused_messages: AtomicBool,
    burst_wait_count: AtomicU32,
    burst_length: AtomicU32,
    queued_fragment_count: AtomicU64,
    sent_fragment_count: AtomicU64,
    backlog: Mutex<Backlog>,
}

impl BtlLink {
    /// # Safety
    /// The entries are the BML's for one peer, and stay valid for as long as the link is used.
    pub unsafe fn new(entry: BmlBtl, all_entries: &[BmlBtl]) -> Self {
        // SAFETY: the caller's promise.
        let other_interfaces = unsafe {
            let is_sibling =
                |other: &&BmlBtl| other.btl != entry.btl && (*other.btl).component == (*entry.btl).component;
            all_entries
                .iter()
                .filter(is_sibling)
                .map(|&other| Self::new(other, &[]))
                .filter(Self::can_only_put)
                .collect()
        };
        let (has_refused_messages, queued_fragment_count, sent_fragment_count, backlog) = Default::default();
        // SAFETY: the caller's promise.
        let sendi = unsafe { (*entry.btl).sendi.filter(|_| JOINING_BTLS.contains(&get_btl_name(entry.btl))) };
        // SAFETY: the caller's promise. The descriptor is freed unused.
        let (eager_limit, max_message_length) = unsafe {
            let &Btl { eager_limit, max_send_size, alloc, free, .. } = &*entry.btl;
            // With XPMEM, shared memory has no descriptors above its eager limit.
            let trial = alloc.map(|alloc| alloc(entry.btl, entry.endpoint, NO_ORDER, max_send_size, 0));
            let is_available =
                trial.filter(|trial| !trial.is_null()).zip(free).map(|(trial, free)| free(entry.btl, trial));
            (eager_limit, is_available.map_or(eager_limit, |_| max_send_size))
        };
        Self {
            entry,
            other_interfaces,
            sendi,
            eager_limit,
            max_message_length,
            has_refused_messages,
            burst_wait_count: AtomicU32::new(0),
            burst_length: AtomicU32::new(0),
            queued_fragment_count,
            sent_fragment_count,
            backlog,
        }
    }

    #[inline(always)]
    pub(super) fn btl(&self) -> &Btl {
        // SAFETY: the promise of the caller of `new`.
        unsafe { &*self.entry.btl }
    }

    #[inline(always)]
    pub fn eager_limit(&self) -> usize {
        self.eager_limit
    }

    pub fn max_message_length(&self) -> usize {
        self.max_message_length
    }

    /// Only the first few since the last wait, or a burst would fill the ring.
    fn admit_medium_message(&self, pml: &Pml) -> bool {
        let wait_count = pml.waiters.wait_count();
        let is_same_burst = self.burst_wait_count.load(Relaxed) == wait_count;
        let count = if is_same_burst { self.burst_length.load(Relaxed) } else { 0 };
        self.burst_wait_count.store(wait_count, Relaxed);
        self.burst_length.store(count.saturating_add(1), Relaxed);
        count < MAX_MEDIUM_BURST
    }

    /// The header and the data go as one, since joining them costs less than a convertor.
    #[inline(always)]
    pub fn try_send(&self, pml: &Pml, kind: Kind, header: &[u8], data: &Data) -> bool {
        let (BmlBtl { btl, endpoint, .. }, length) = (self.entry, header.len() + data.length);
        let may_send = length <= MAX_JOINED_LENGTH && !self.has_refused_messages.load(Relaxed);
        let may_send = may_send && (!MEDIUM_LENGTHS.contains(&data.length) || self.admit_medium_message(pml));
        let Some(sendi) = self.sendi.filter(|_| may_send) else { return false };
        let mut storage = MaybeUninit::<[u64; MAX_JOINED_LENGTH / 8]>::uninit();
        let (bytes, flags, tag) =
            (storage.as_mut_ptr().cast::<u8>(), PRIORITY | BTL_OWNERSHIP, get_tag(kind));
        // SAFETY: the storage has that length, and is written before it is read. Without a payload the convertor is only read.
        unsafe {
            data.read_all(header, slice::from_raw_parts_mut(bytes, length));
            sendi(
                btl,
                endpoint,
                pml.links.empty_convertor,
                bytes,
                length,
                0,
                NO_ORDER,
                flags,
                tag,
                null_mut(),
            ) == SUCCESS
        }
    }

    /// A descriptor of `length` bytes that `fill` has written. It holds no send, and counts as no fragment.
    #[inline]
    fn allocate<'a>(&self, length: usize, fill: impl FnOnce(&mut [u8])) -> Option<&'a mut Descriptor> {
        let flags = PRIORITY | BTL_OWNERSHIP | ALWAYS_CALLBACK;
        // SAFETY: a descriptor has one segment of the requested length, and is ours until it is sent.
        unsafe {
            let descriptor =
                self.btl().alloc?(self.entry.btl, self.entry.endpoint, NO_ORDER, length, flags).as_mut()?;
            let segment = &mut *descriptor.segments;
            segment.length = length as u64;
            fill(slice::from_raw_parts_mut(segment.address, length));
            descriptor.callback = Some(complete_message);
            descriptor.callback_data = null_mut();
            Some(descriptor)
        }
    }

    /// Returns the message if the BTL lacks resources.
    fn post(&self, pml: &Pml, tag: u8, message: Unsent) -> Result<(), Unsent> {
        let descriptor = match message {
            Unsent::Descriptor(descriptor) => descriptor,
            Unsent::Bytes(bytes, send) => {
                match self.allocate(bytes.len(), |target| target.copy_from_slice(&bytes)) {
                    Some(descriptor) => attach_send(descriptor, send),
                    None => return Err(Unsent::Bytes(bytes, send)),
                }
            }
        };
        // SAFETY: the descriptor is this BTL's.
        let status =
            self.btl().send.map(|send| unsafe { send(self.entry.btl, self.entry.endpoint, descriptor, tag) });
        match status.unwrap_or(ERROR) {
            SUCCESS.. | RESOURCE_BUSY => {}
            OUT_OF_RESOURCE => return Err(Unsent::Descriptor(descriptor)),
            status => check_status(pml, self.entry.btl, status),
        }
        Ok(())
    }
}

/// # Safety
/// `btl` is a module, which its component outlives.
pub(super) unsafe fn get_btl_name<'a>(btl: *const Btl) -> &'a [u8] {
    // SAFETY: the caller's promise.
    let name = unsafe { &(*(*btl).component).name };
    name.split(|&byte| byte == 0).next().unwrap_or_default()
}

/// Ends the job if a message is lost, since its receiver would wait for ever.
pub(super) fn check_status(pml: &Pml, btl: *const Btl, status: c_int) {
    if status != SUCCESS {
        // SAFETY: only a module reports a status.
        let name = String::from_utf8_lossy(unsafe { get_btl_name(btl) });
        pml.abort_job(&format!("pml/verbs could not send a message through btl/{name} (status {status}). Check that transport's network."));
    }
}

/// Until the message has gone the BTL may need progress calls, which the application makes only while a request is
/// incomplete.
fn attach_send(descriptor: &mut Descriptor, send: Option<Transfer>) -> *mut Descriptor {
    descriptor.callback_data = send.map_or(null_mut(), Transfer::into_raw);
    descriptor
}

/// A link that the PML owns.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct BtlLinkRef(NonNull<BtlLink>);

// SAFETY: the event thread only compares and moves it. A BTL allows its calls on each of the application's threads.
unsafe impl Send for BtlLinkRef {}

impl Deref for BtlLinkRef {
    type Target = BtlLink;

    #[inline(always)]
    fn deref(&self) -> &BtlLink {
        // SAFETY: the promise of the caller of `new`.
        unsafe { self.0.as_ref() }
    }
}

impl BtlLinkRef {
    /// # Safety
    /// `link` outlives every use of the result.
    pub unsafe fn new(link: &BtlLink) -> Self {
        Self(link.into())
    }

    /// Takes a copy of the header, and of the data of `send`, which it completes.
    pub fn queue_message(self, pml: &Pml, kind: Kind, header: &[u8], send: Option<Transfer>) {
        self.queue_tagged(pml, get_tag(kind), header, send);
    }

    pub(super) fn queue_tagged(self, pml: &Pml, tag: u8, header: &[u8], send: Option<Transfer>) {
        let (no_data, may_send) = (Data::EMPTY, !self.has_refused_messages.load(Relaxed));
        let data = send.as_ref().map_or(&no_data, Transfer::data);
        match may_send
            .then(|| self.allocate(header.len() + data.length, |target| data.read_all(header, target)))
            .flatten()
        {
            Some(descriptor) => self.post_or_keep(pml, tag, attach_send(descriptor, send)),
            None => self.keep_refused(pml, tag, Unsent::Bytes(data.to_vec(header), send)),
        }
    }

    fn post_or_keep(self, pml: &Pml, tag: u8, descriptor: *mut Descriptor) {
        if let Err(message) = self.post(pml, tag, Unsent::Descriptor(descriptor)) {
            self.keep_refused(pml, tag, message);
        }
    }

    fn keep_refused(self, pml: &Pml, tag: u8, message: Unsent) {
        self.update_backlog(pml, |backlog| backlog.messages.push_back((tag, message)));
    }

    /// Sends a message of up to `max_length` bytes, and returns its length or 0.
    pub fn try_send_fragment(self, pml: &Pml, max_length: usize, fill: impl FnOnce(&mut [u8])) -> usize {
        let has_capacity = self.queued_fragment_count.load(Relaxed)
            < self.sent_fragment_count.load(Relaxed) + MAX_UNSENT_FRAGMENTS;
        let length = max_length.min(self.max_message_length);
        let Some(descriptor) = has_capacity.then(|| self.allocate(length, fill)).flatten() else { return 0 };
        descriptor.callback = Some(complete_fragment);
        descriptor.callback_data = self.0.as_ptr().cast();
        self.queued_fragment_count.fetch_add(1, Relaxed);
        self.post_or_keep(pml, get_tag(Kind::Fragment), descriptor);
        length
    }

    /// For a send whose fragments have all been queued.
    pub fn complete_when_sent(self, pml: &Pml, send: Transfer) {
        let count = self.queued_fragment_count.load(Relaxed);
        if self.sent_fragment_count.load(Relaxed) >= count {
            return send.complete(pml);
        }
        self.update_backlog(pml, |backlog| backlog.streamed_sends.push_back((count, send)));
    }

    /// Has `progress` called for as long as the backlog is not empty.
    fn update_backlog<T>(self, pml: &Pml, update: impl FnOnce(&mut Backlog) -> T) -> T {
        let mut backlog = self.backlog.lock();
        let result = update(&mut backlog);
        self.has_refused_messages.store(!backlog.messages.is_empty(), Relaxed);
        if !(backlog.is_listed || backlog.messages.is_empty() && backlog.streamed_sends.is_empty()) {
            backlog.is_listed = true;
            pml.links.busy_links.lock().push(self);
            request_progress(pml);
        }
        result
    }

    /// For a link that has been taken from the list. Returns the number of things that it has done.
    pub fn progress(self, pml: &Pml) -> usize {
        self.backlog.lock().is_listed = false;
        let mut count = 0;
        while let Some((tag, message)) = self.update_backlog(pml, |backlog| backlog.messages.pop_front()) {
            if let Err(message) = self.post(pml, tag, message) {
                self.update_backlog(pml, |backlog| backlog.messages.push_front((tag, message)));
                break;
            }
            count += 1;
        }
        let is_sent = |(count, _): &mut (u64, Transfer)| self.sent_fragment_count.load(Relaxed) >= *count;
        while let Some((_, send)) =
            self.update_backlog(pml, |backlog| backlog.streamed_sends.pop_front_if(is_sent))
        {
            send.complete(pml);
            count += 1;
        }
        count
    }
}

unsafe extern "C" fn complete_message(
    btl: *mut Btl,
    _: Endpoint,
    descriptor: *mut Descriptor,
    status: c_int,
) {
    guarded((), || {
        let Some(pml) = Pml::current() else { return };
        check_status(pml, btl, status);
        // SAFETY: the descriptor came from `allocate`, and this runs once for it.
        if let Some(send) = unsafe { Transfer::from_raw((*descriptor).callback_data) } {
            send.complete(pml);
        }
    });
}

unsafe extern "C" fn complete_fragment(
    btl: *mut Btl,
    _: Endpoint,
    descriptor: *mut Descriptor,
    status: c_int,
) {
    guarded((), || {
        let Some(pml) = Pml::current() else { return };
        check_status(pml, btl, status);
        // SAFETY: the descriptor came from `try_send_fragment`, and its link lives as long as the PML.
        unsafe { &*(*descriptor).callback_data.cast::<BtlLink>() }.sent_fragment_count.fetch_add(1, Relaxed);
    });
}

#[inline(always)]
fn get_tag(kind: Kind) -> u8 {
    FIRST_TAG + kind as u8
}

/// Returns Open MPI's status.
pub fn register_callbacks(pml: &Pml) -> c_int {
    let callback = if pml.host.is_v5() {
        ReceiveCallback { v5: Some(receive_v5) }
    } else {
        ReceiveCallback { v4: Some(receive_v4) }
    };
    // SAFETY: the BML has been initialized, and the callback has this release's signature.
    let register = |tag| unsafe {
        (*pml.libmpi.symbols.mca_bml).register.map_or(ERROR, |register| register(tag, callback, null_mut()))
    };
    (FIRST_TAG..=PUT_TAG).map(register).find(|&status| status != SUCCESS).unwrap_or(SUCCESS)
}

unsafe extern "C" fn receive_v4(_: *mut Btl, tag: u8, descriptor: *mut Descriptor, _: *mut c_void) {
    // SAFETY: the BTL passes a descriptor of a received message.
    unsafe { receive(tag, (*descriptor).segments) };
}

unsafe extern "C" fn receive_v5(_: *mut Btl, descriptor: *const ReceiveDescriptor) {
    // SAFETY: the BTL passes a descriptor of a received message.
    unsafe { receive((*descriptor).tag, (*descriptor).segments) };
}

/// # Safety
/// `segment` describes readable bytes. A message that was sent as one segment arrives as one.
#[inline(always)]
unsafe fn receive(tag: u8, segment: *const Segment) {
    guarded(
        (),
        #[inline(always)]
        move || {
            let Some(pml) = Pml::current() else { return };
            // SAFETY: the caller's promise.
            let bytes = unsafe { slice::from_raw_parts((*segment).address, (*segment).length as usize) };
            if tag == get_tag(Kind::SequencedEager) && try_deliver_eager::<false>(pml, bytes, true) {
                return;
            }
            let result = match Kind::ALL.get(usize::from(tag - FIRST_TAG)) {
                Some(&kind) => tag::handle_message(pml, None, kind, bytes),
                // SAFETY: the BTLs carry only the job's messages.
                None => unsafe { btl_put::handle_message(pml, bytes) },
            };
            if result.is_err() {
                pml.abort_job(MALFORMED_MESSAGE);
            }
        },
    );
}
