//! Creates a worker's CQs, SRQs, queue pairs and buffers, outside its lock, and hands them to the data path.

use std::sync::Arc;

use crate::{
    cm::{ConnectionError, Slot},
    config::LaneKind,
    memory::{Block, Buffer, CACHE_LINE, Purpose},
    verbs::{Access, Error, Result, Srq},
    wire::connection::ConnParams,
    worker::{
        config::{Config, SEND_DEPTH},
        data_path::DataPath,
        lock::WorkerLock,
        provider::Provider,
        qp::{Credits, QpParts, ReceiveBuffers},
        resources::{RecvRing, SharedRing, SrqSizes},
    },
};

/// Few CQs keep a progress call short.
const CQ_GROWTH_FACTOR: u32 = 8;
/// An SRQ starts with fewer buffers than configured if locked memory is short, but not with less than this.
const MIN_SRQ_BYTES: usize = 256 << 10;

struct CqSlot<P: Provider> {
    cq: P::Cq,
    size: u32,
    /// The entries that queue pairs may fill.
    reserved_count: u32,
    is_polled: bool,
}

/// A queue pair's entries in a CQ, which must be given back to `Allocator::release`.
pub struct CqReservation {
    device: usize,
    cq_index: usize,
    count: u32,
}

struct DeviceResources<P: Provider> {
    /// More are added as connections need them, since not every device can resize one.
    cqs: Vec<CqSlot<P>>,
    max_srq_depth: u32,
    /// On iWARP: a word for the peers' flushes to read, and one for ours to write.
    flush_words: Option<Block>,
    has_send_buffer: bool,
    error: Option<ConnectionError>,
}

struct SrqSlot<P: Provider> {
    srq: P::Srq,
    device: usize,
    queue_index: usize,
}

pub struct Allocator<P: Provider> {
    devices: Vec<DeviceResources<P>>,
    /// In the order of the data path's.
    srqs: Vec<SrqSlot<P>>,
    path: Arc<WorkerLock<DataPath<P>>>,
    provider: Arc<P>,
    config: Arc<Config>,
}

impl<P: Provider> Allocator<P> {
    /// Only the first device gets its queues and buffers now, so that a shortage shows at start-up. The others pin
    /// nothing until their first connection.
    pub fn new(path: Arc<WorkerLock<DataPath<P>>>, provider: Arc<P>, config: Arc<Config>) -> Result<Self> {
        let devices = config.devices.iter().map(|device| DeviceResources {
            cqs: Vec::new(),
            max_srq_depth: device.max_srq_depth,
            flush_words: None,
            has_send_buffer: false,
            error: None,
        });
        let mut allocator =
            Self { devices: devices.collect(), srqs: Vec::new(), path, provider, config: config.clone() };
        allocator.allocate_send_buffers(0)?;
        allocator.add_cq(0, (SEND_DEPTH + Credits::MIN_WINDOW).min(config.devices[0].max_cq_size))?;
        allocator.get_or_create_srq(0, config.find_primary_queue())?;
        Ok(allocator)
    }

    /// Those that every queue pair of the device relies on, unless it has them.
    fn allocate_send_buffers(&mut self, device: usize) -> Result<()> {
        if self.config.devices[device].is_iwarp && self.devices[device].flush_words.is_none() {
            let access = Access::REMOTE_READ | Access::REMOTE_WRITE;
            let words = self.provider.allocate_block(device, 16, access, Purpose::Required)?;
            self.devices[device].flush_words = Some(words);
        }
        if !self.devices[device].has_send_buffer {
            let largest_class = self.path.lock().resources().pools[device].largest_class();
            self.grow_pool(device, largest_class, Purpose::Required)?;
            self.devices[device].has_send_buffer = true;
        }
        Ok(())
    }

    pub fn get_device_error(&self, device: usize) -> Option<&ConnectionError> {
        self.devices[device].error.as_ref()
    }

    /// No queue pair is created on the device from now on. The first error stays.
    pub fn record_device_error(&mut self, device: usize, cause: ConnectionError) -> ConnectionError {
        self.devices[device].error.get_or_insert(ConnectionError::Device(cause.into())).clone()
    }

    /// A queue pair in the reset state, with its receive buffers, and what the peer must know of it.
    pub fn create_qp(
        &mut self,
        slot: Slot,
        rate_mbps: u32,
    ) -> Result<(QpParts<P>, ConnParams, CqReservation), ConnectionError> {
        let config = self.config.clone();
        let (rail, limits) = (&config.rails[slot.rail], config.get_device_of(slot.rail));
        let device = rail.device;
        self.get_device_error(device).cloned().map_or(Ok(()), Err)?;
        self.allocate_send_buffers(device)?;
        let max_window = config.queues[slot.queue_index].window.min(limits.max_queue_depth);
        let max_window = max_window.clamp(Credits::MIN_WINDOW, Credits::MAX_WINDOW);
        let (mut window, send_depth) =
            (max_window.min(Credits::INITIAL_WINDOW), SEND_DEPTH.min(limits.max_queue_depth));

        let srq_index = self.get_or_create_srq(device, slot.queue_index)?;
        let receive_buffers = match srq_index {
            Some(index) => ReceiveBuffers::Shared(index),
            None => {
                let buffers =
                    self.allocate_first_buffers(device, slot.queue_index, Credits::MIN_WINDOW, window)?;
                window = buffers.len() as u32;
                ReceiveBuffers::Own(RecvRing::new(None, buffers))
            }
        };
        let count = send_depth + max_window;
        let cq_index = self.find_or_add_cq(device, count)?;
        let DeviceResources { cqs, flush_words, .. } = &mut self.devices[device];
        let (cq, srq) = (&mut cqs[cq_index], srq_index.map(|index| &self.srqs[index].srq));
        let handle = self.provider.create_qp(device, &cq.cq, srq, [send_depth, max_window])?;
        cq.reserved_count += count;
        if !std::mem::replace(&mut cq.is_polled, true) {
            self.path.lock().add_cq(cq.cq.clone(), device);
        }

        let params = ConnParams {
            credits: window as u8,
            mtu: rail.mtu,
            max_rd_atomic: limits.max_rd_atomic,
            device: device as u8,
            does_atomics: config.atomic_device == Some(device),
            rate_100_mbps: rate_mbps.div_ceil(100).try_into().unwrap_or(u16::MAX),
            flush_address: flush_words.as_ref().map_or(0, |words| words.get_sge(0, 8).addr),
            flush_rkey: flush_words.as_ref().map_or(0, Block::rkey),
        };
        let (credits, flush_target) =
            (Credits::new(window, max_window), flush_words.as_ref().map(|words| words.get_sge(8, 1)));
        let parts = QpParts { handle, receive_buffers, credits, send_depth, flush_target };
        Ok((parts, params, CqReservation { device, cq_index, count }))
    }

    /// It never carries a frame, so its device needs no buffers, no SRQ and no CQ that progress calls poll.
    pub fn create_probe_qp(&self, rail: usize) -> Result<(P::Qp, P::Cq), ConnectionError> {
        let device = self.config.rails[rail].device;
        self.get_device_error(device).cloned().map_or(Ok(()), Err)?;
        let cq = self.provider.create_cq(device, 2)?;
        Ok((self.provider.create_qp(device, &cq, None, [1, 1])?, cq))
    }

    pub fn release(&mut self, CqReservation { device, cq_index, count }: CqReservation) {
        self.devices[device].cqs[cq_index].reserved_count -= count;
    }

    /// One that cannot overflow if `count` more entries are reserved.
    fn find_or_add_cq(&mut self, device: usize, count: u32) -> Result<usize> {
        let cqs = &self.devices[device].cqs;
        match cqs.iter().position(|cq| cq.size - cq.reserved_count >= count) {
            Some(index) => Ok(index),
            None if count > self.config.devices[device].max_cq_size => {
                Err(Error { call: "ibv_create_cq", errno: libc::EINVAL })
            }
            None => self.add_cq(device, count),
        }
    }

    /// Sizes are one below a power of two, since drivers add an entry and then round up. A refused size is halved,
    /// down to `min_size`.
    fn add_cq(&mut self, device: usize, min_size: u32) -> Result<usize> {
        let (cqs, max_size) = (&mut self.devices[device].cqs, self.config.devices[device].max_cq_size);
        let size =
            cqs.last().map_or(self.config.min_cq_size, |last| last.size.saturating_mul(CQ_GROWTH_FACTOR));
        let mut size = (u32::MAX >> size.max(min_size).leading_zeros()).min(max_size);
        let cq = loop {
            match self.provider.create_cq(device, size) {
                Err(_) if size / 2 >= min_size.max(1) => size /= 2,
                result => break result?,
            }
        };
        cqs.push(CqSlot { cq, size, reserved_count: 0, is_polled: false });
        Ok(cqs.len() - 1)
    }

    /// `None` if this queue's pairs have buffers of their own.
    fn get_or_create_srq(&mut self, device: usize, queue_index: usize) -> Result<Option<usize>> {
        let (queue, max_depth) = (self.config.queues[queue_index], self.devices[device].max_srq_depth);
        let existing =
            self.srqs.iter().position(|slot| (slot.device, slot.queue_index) == (device, queue_index));
        let (None, LaneKind::Shared { depth, initial, limit }, 1..) = (existing, queue.kind, max_depth)
        else {
            return Ok(existing);
        };
        let (depth, index) = (self.config.devices[device].fit_srq_depth(depth).max(1), self.srqs.len());
        let srq = match self.provider.create_srq(device, depth) {
            Ok(srq) => srq,
            // The next connection tries again.
            Err(error) if error.is_shortage() => return Ok(None),
            Err(_) => {
                // Some devices offer SRQs and then refuse them.
                self.devices[device].max_srq_depth = 0;
                return Ok(None);
            }
        };
        let min_count = MIN_SRQ_BYTES.div_ceil(self.config.get_frame_size(queue_index)).max(2) as u32;
        let buffers = self.allocate_first_buffers(device, queue_index, min_count, initial.clamp(1, depth))?;
        let mut ring = RecvRing::new(Some(index), buffers);
        // SAFETY: the ring stays with this SRQ, which has no queue pair if the post fails.
        unsafe { ring.repost(&srq) }?;
        let sizes = SrqSizes { depth, limit, repost_batch: queue.repost_batch };
        self.path.lock().resources().srqs.push(SharedRing::new(srq.clone(), ring, sizes, device, index));
        self.srqs.push(SrqSlot { srq, device, queue_index });
        Ok(Some(index))
    }

    /// `count` receive buffers, or as few as `min_count` if locked memory is short.
    fn allocate_first_buffers(
        &self,
        device: usize,
        queue_index: usize,
        min_count: u32,
        mut count: u32,
    ) -> Result<Vec<Buffer>> {
        let min_count = min_count.min(count);
        while count > min_count {
            match self.allocate_receive_buffers(device, queue_index, count, Purpose::Growth) {
                Err(error) if error.is_shortage() => count /= 2,
                result => return result,
            }
        }
        self.allocate_receive_buffers(device, queue_index, min_count, Purpose::Required)
    }

    pub fn allocate_receive_buffers(
        &self,
        device: usize,
        queue_index: usize,
        count: u32,
        purpose: Purpose,
    ) -> Result<Vec<Buffer>> {
        let size = self.config.get_frame_size(queue_index);
        let length = count as usize * size.next_multiple_of(CACHE_LINE);
        Ok(self.provider.allocate_block(device, length, Access::LOCAL_WRITE, purpose)?.into_buffers(size))
    }

    pub fn grow_pool(&self, device: usize, class: usize, purpose: Purpose) -> Result<()> {
        let (count, size) = self.path.lock().resources().pools[device].plan_growth(class);
        // The result of an atomic, and a staged get, are written here too.
        let access = Access::for_read_target(self.config.devices[device].is_iwarp);
        let block = self.provider.allocate_block(device, count * size, access, purpose);
        let result = block.as_ref().map(|_| ()).map_err(|&error| error);
        let buffers = block.map_or_default(|block| block.into_buffers(size));
        self.path.lock().resources().pools[device].finish_growth(class, buffers);
        result
    }

    pub fn find_srq(&self, device: usize, id: usize) -> Option<usize> {
        self.srqs.iter().position(|slot| (slot.device, slot.srq.id()) == (device, id))
    }

    /// Adds buffers if it is low, and arms its limit event if it could grow further.
    pub fn grow_srq(&self, index: usize, has_limit_event: bool) {
        let SrqSlot { ref srq, device, queue_index } = self.srqs[index];
        let count = self.path.lock().resources().srqs[index].plan_growth(has_limit_event);
        let buffers = match count {
            0 => Some(Vec::new()),
            _ => self.allocate_receive_buffers(device, queue_index, count, Purpose::Growth).ok(),
        };
        let limit = self.path.lock().resources().srqs[index].add_buffers(buffers);
        // On a device without the event, it grows only when it is polled.
        let _ = limit.map(|limit| srq.arm_limit(limit));
        let mut path = self.path.lock();
        let resources = path.resources();
        resources.srqs[index].finish_growth(&mut resources.commands);
        path.progress_async();
    }
}
