//! The link through our own worker: its handlers, its sends and its RDMA reads.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::{PeerLink, Registration};
use crate::{
    config::Protocols,
    memory::{Keys, Purpose, Region},
    ompi::{
        abi::pml_layout::{FIRST_PML_TAG, MPI_ERR_OTHER},
        btl::Module,
        pml::{
            Pml, data::Data, progress::progress_on_event_thread, receive::try_deliver_eager,
            request::Transfer,
        },
    },
    tag::{self, Assembly, Read},
    verbs::Access,
    wire::{
        frame::Malformed,
        tagged::{Kind, MAX_HEADER_LENGTH, decode_record},
    },
    worker::{
        CompletionHandler, EndpointId, FragmentSink, Handler, Outcome, RmaKind, RmaOp, SendRequest, Slices,
        Worker,
    },
};

/// A message up to this length that has no credit is copied at once. A longer one first waits in its buffer.
const MAX_COPIED_LENGTH: usize = 256;
/// Starts the description of a region. Those of other BTLs start with a letter.
const REGION_PREFIX: u8 = 0;

/// Above those of ob1.
#[inline(always)]
pub const fn get_worker_tag(kind: Kind) -> u8 {
    FIRST_PML_TAG + 0x20 + kind as u8
}

/// Whether or not the PML is selected later.
pub fn attach_to_worker(worker: &mut Worker) {
    worker.register_handler(get_worker_tag(Kind::Eager), EagerHandler);
    for kind in [Kind::Announcement, Kind::Reply, Kind::Fragment] {
        worker.register_handler(get_worker_tag(kind), GeneralHandler(kind));
    }
    worker.set_async_callback(progress_on_event_thread);
}

struct EagerHandler;

impl Handler for EagerHandler {
    fn handle_message(&self, _: EndpointId, _: u8, data: &mut [u8]) -> Result<(), Malformed> {
        match Pml::current() {
            Some(pml) if !try_deliver_eager::<false>(pml, data, false) => handle_eager(pml, data),
            _ => Ok(()),
        }
    }

    fn open_sink(&self, _: EndpointId, _: u8, length: usize, first: &[u8]) -> Option<Box<dyn FragmentSink>> {
        let mut sink = SPARE_SINK.lock().take().unwrap_or_default();
        sink.0 = Some(Assembly::new(Pml::current()?, length, first)?);
        Some(sink)
    }

    fn is_async_safe(&self) -> bool {
        true
    }
}

#[inline(never)]
fn handle_eager(pml: &Pml, data: &[u8]) -> Result<(), Malformed> {
    if try_deliver_eager::<true>(pml, data, false) {
        Ok(())
    } else {
        tag::handle_message(pml, None, Kind::Eager, data)
    }
}

/// So that a message takes no allocation.
static SPARE_SINK: Mutex<Option<Box<EagerSink>>> = Mutex::new(None);

#[derive(Default)]
struct EagerSink(Option<Assembly<Pml>>);

impl FragmentSink for EagerSink {
    fn write(&mut self, _: usize, data: &[u8]) {
        if let (Some(assembly), Some(pml)) = (&mut self.0, Pml::current()) {
            assembly.append(pml, data);
        }
    }

    fn finish(mut self: Box<Self>) {
        let assembly = self.0.take();
        *SPARE_SINK.lock() = Some(self);
        if let (Some(assembly), Some(pml)) = (assembly, Pml::current()) {
            assembly.finish(pml);
        }
    }
}

struct GeneralHandler(Kind);

impl Handler for GeneralHandler {
    fn handle_message(&self, source: EndpointId, _: u8, data: &mut [u8]) -> Result<(), Malformed> {
        Pml::current()
            .map_or(Ok(()), |pml| tag::handle_message(pml, Some(PeerLink::Worker(source)), self.0, data))
    }

    fn is_async_safe(&self) -> bool {
        true
    }
}

#[inline(always)]
fn get_worker(pml: &Pml) -> &Worker {
    &pml.module.expect("a link through the worker has a module").worker
}

#[inline(always)]
pub fn get_eager_limit(pml: &Pml) -> usize {
    get_worker(pml).limits().eager_limit
}

pub fn get_min_rendezvous_length(module: &Module) -> usize {
    module.worker.limits().eager_limit.saturating_sub(MAX_HEADER_LENGTH)
}

#[inline(never)]
pub fn try_send(pml: &Pml, peer: EndpointId, kind: Kind, header: &[u8], data: &Data) -> bool {
    let (tag, length, mut path) = (get_worker_tag(kind), header.len() + data.length, get_worker(pml).lock());
    path.try_send_parts(peer, tag, length, |offset, target| data.read_after_header(header, offset, target))
        || (data.length <= MAX_COPIED_LENGTH
            && path.try_buffer(peer, tag, length, |target| data.read_all(header, target)))
}

pub fn try_send_uncoalesced(pml: &Pml, peer: EndpointId, kind: Kind, bytes: &[u8]) -> bool {
    get_worker(pml).try_send_uncoalesced(peer, get_worker_tag(kind), bytes)
}

/// A message that waits for a connection or a credit.
struct QueuedMessage {
    tag: u8,
    /// The header, and the data too unless that is plain.
    bytes: Vec<u8>,
    transfer: Option<Transfer>,
}

impl SendRequest for QueuedMessage {
    fn tag(&self) -> u8 {
        self.tag
    }

    fn slices(&self) -> Slices<'_> {
        let data =
            self.transfer.as_ref().map(Transfer::data).filter(|data| data.is_plain() && data.length > 0);
        // SAFETY: the application keeps the buffer valid until the transfer completes.
        [
            &self.bytes,
            data.map_or(&[], |data| unsafe { std::slice::from_raw_parts(data.address, data.length) }),
        ]
    }
}

impl CompletionHandler for QueuedMessage {
    fn complete(self: Box<Self>, outcome: Outcome) {
        if let (Some(mut transfer), Some(pml)) = (self.transfer, Pml::current()) {
            if outcome == Outcome::Failed {
                transfer.status_mut().error = MPI_ERR_OTHER;
            }
            transfer.complete(pml);
        }
    }
}

pub fn queue_message(pml: &Pml, peer: EndpointId, kind: Kind, header: &[u8], transfer: Option<Transfer>) {
    let packed_data = transfer.as_ref().map(Transfer::data).filter(|data| !data.is_plain());
    let bytes = packed_data.map_or_else(|| header.to_vec(), |data| data.to_vec(header));
    get_worker(pml).lock().send(peer, Box::new(QueuedMessage { tag: get_worker_tag(kind), bytes, transfer }));
}

/// Sends a message of up to `max_length` bytes, and returns its length or 0.
pub fn try_send_fragment(
    pml: &Pml,
    peer: EndpointId,
    max_length: usize,
    fill: impl FnOnce(&mut [u8]) + Copy,
) -> usize {
    let mut path = get_worker(pml).lock();
    let length = max_length.min(path.get_max_unfragmented_length(peer));
    if path.try_send(peer, get_worker_tag(Kind::Fragment), length, fill) { length } else { 0 }
}

/// `None` if a copy is cheaper, or the registration has failed.
fn register(pml: &Pml, peer: EndpointId, data: &Data, length: usize, access: Access) -> Option<Arc<Region>> {
    let (worker, range) = (get_worker(pml), data.get_range(length));
    if worker.domain().should_copy(&range) {
        return None;
    }
    // SAFETY: the application leaves the buffer to the transfer, which holds the region no longer than that.
    unsafe { worker.register(range, access, Purpose::ZeroCopy, Some(peer)) }.ok()
}

/// For a receive of `data` from `peer` or from any source, so that its read need not wait for the cache's confirmation.
///
/// The result is valid until the receive completes, since the application must keep the buffer mapped. It is weak so
/// that the cache can still evict it.
pub fn find_receive_region(pml: &Pml, peer: Option<EndpointId>, data: &Data) -> Option<Weak<Region>> {
    let (worker, range) = (get_worker(pml), data.get_range(data.length));
    let devices = worker.get_transfer_devices(peer, data.length);
    worker.domain().find_cached(&range, Access::LOCAL_WRITE, devices).as_ref().map(Arc::downgrade)
}

pub fn expose(pml: &Pml, peer: EndpointId, send: &mut Transfer, bytes: &mut Vec<u8>) {
    let (data, may_read) =
        (send.data(), pml.module.is_some_and(|module| module.settings.flags.contains(Protocols::GET)));
    match may_read.then(|| register(pml, peer, data, data.length, Access::REMOTE_READ)).flatten() {
        Some(region) => {
            let description = (REGION_PREFIX, data.address.addr() as u64, region.remote_keys);
            *bytes =
                postcard::to_extend(&description, std::mem::take(bytes)).expect("a vector holds any record");
            send.resources_mut().registration = Some(Registration::Worker(region));
        }
        // The receiver will ask for fragments.
        None if !send.is_blocking() => pml.begin_async_transfer(send),
        None => {}
    }
}

struct PendingRead {
    read: Read<Pml>,
    region: Option<Arc<Region>>,
}

impl CompletionHandler for PendingRead {
    fn complete(self: Box<Self>, outcome: Outcome) {
        drop(self.region);
        if let Some(pml) = Pml::current() {
            tag::finish_read(pml, self.read, outcome != Outcome::Failed);
        }
    }

    fn is_async_safe(&self) -> bool {
        true
    }
}

pub fn start_read(pml: &Pml, peer: EndpointId, mut read: Read<Pml>, description: &[u8]) {
    let Ok(((REGION_PREFIX, remote, remote_keys), _)) = decode_record::<(u8, u64, Keys)>(description) else {
        return tag::finish_read(pml, read, false);
    };
    let confirmed = read.receive.resources_mut().receive_region.as_ref().and_then(Weak::upgrade);
    let (data, length) = (read.receive.data(), read.get_length());
    let region = confirmed.or_else(|| register(pml, peer, data, length, Access::LOCAL_WRITE));
    let (local, local_keys) =
        (data.get_range(length).start as u64, region.as_ref().map(|region| region.local_keys));
    let op = RmaOp { kind: RmaKind::Get, local, local_keys, remote, remote_keys, length };
    // SAFETY: the handler holds the receive and the region until the completion.
    unsafe { get_worker(pml).lock().post_rma(peer, op, Box::new(PendingRead { read, region })) };
}
