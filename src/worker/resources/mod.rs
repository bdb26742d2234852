//! What the endpoints of a worker share. All of it is under the worker's lock.

mod commands;
mod deliveries;
mod pool;
mod recv_ring;
mod scheduler;
mod send_buffer;
mod srq;

use std::{collections::VecDeque, sync::Arc};

pub use commands::{Command, CommandQueue};
pub use deliveries::{Activity, DeliveryQueue, DirectMessage, QpKey, ReceivedFrame, Upcall};
pub use pool::BufferPool;
pub use recv_ring::{CompletedReceive, RecvRing, is_receive};
pub use scheduler::{Backlog, Scheduler};
pub use send_buffer::{BufferedMessage, SendBuffer};
pub use srq::{SharedRing, SrqSizes};

use super::{config::Config, operation::Atomic, provider::Provider};
use crate::{
    cm::ConnId,
    counters::Counters,
    memory::Buffer,
    verbs::{InlineSend, WorkCompletion},
    wire::frame,
};

/// A peer's request for an atomic on this process's memory.
#[derive(Clone, Copy)]
pub struct Requester {
    pub qp: QpKey,
    /// Unlike the key, it is never reused.
    pub connection: ConnId,
    pub id: usize,
}

/// What one endpoint passes to another, so that the device does a peer's atomic through the loopback connection.
pub enum Relay {
    Request(Requester, Atomic),
    Reply(Requester, Option<u64>),
}

pub struct Resources<P: Provider> {
    pub inline_send: InlineSend,
    pub srqs: Vec<SharedRing<P>>,
    /// By device.
    pub pools: Vec<BufferPool>,
    pub send_buffer: SendBuffer,
    pub scheduler: Scheduler<P>,
    pub deliveries: DeliveryQueue,
    pub commands: CommandQueue<P>,
    pub relays: VecDeque<Relay>,
    /// A ring that is best reposted when the application is next idle.
    pub ring_to_repost: Option<QpKey>,
    pub rail_rates_mbps: Vec<u32>,
    /// The tag of messages that a peer does not need once it has closed, and whose loss is then no error.
    pub discardable_tag: Option<u8>,
    pub is_closing: bool,
    pub primary_queue: usize,
    /// The longest fragment. A frame of coalesced messages is no longer than one with a fragment.
    pub max_fragment_length: usize,
    /// Two messages below this length fit such a frame. 0 without coalescing.
    pub coalescing_limit: usize,
    pub config: Arc<Config>,
    pub counters: Arc<Counters>,
    pub provider: Arc<P>,
}

impl<P: Provider> Resources<P> {
    pub fn new(
        provider: Arc<P>,
        config: Arc<Config>,
        counters: Arc<Counters>,
        activity: Arc<Activity>,
    ) -> Self {
        let primary_queue = config.find_primary_queue();
        let max_fragment_length =
            config.max_unfragmented_length.min(config.queues[primary_queue].size as usize);
        Self {
            inline_send: InlineSend::default(),
            srqs: Vec::new(),
            pools: (0..config.devices.len()).map(|device| BufferPool::new(device, &config)).collect(),
            send_buffer: SendBuffer::new(config.send_buffer_limit),
            scheduler: Scheduler::new(provider.clone(), config.flush_delay),
            deliveries: DeliveryQueue::new(activity),
            commands: CommandQueue::new(provider.clone()),
            relays: VecDeque::new(),
            ring_to_repost: None,
            rail_rates_mbps: config.rails.iter().map(|rail| rail.rate_mbps).collect(),
            discardable_tag: None,
            is_closing: false,
            primary_queue,
            max_fragment_length,
            coalescing_limit: if config.flush_delay.is_zero() {
                0
            } else {
                max_fragment_length / 2 - frame::OVERHEAD
            },
            config,
            counters,
            provider,
        }
    }

    /// For a completion that brings no frame. If it has used an SRQ's buffer, that is recycled.
    #[inline]
    pub fn discard_receive(&mut self, wc: &WorkCompletion) {
        if CompletedReceive::is_on_srq(wc.wr_id) {
            // SAFETY: it has just completed, and no SRQ is ever removed.
            let receive = unsafe { CompletedReceive::new(wc.wr_id) };
            let buffer =
                self.srqs[recv_ring::get_srq_index(receive.buffer_id())].take(receive, &mut self.commands);
            self.recycle(buffer);
        }
    }

    /// Takes back a receive buffer, unless its own queue pair's ring does.
    #[inline(always)]
    pub fn recycle(&mut self, buffer: Buffer) {
        match self.srqs.get_mut(recv_ring::get_srq_index(buffer.id())) {
            Some(srq) => srq.recycle(buffer, &mut self.commands),
            None => self.discard(buffer),
        }
    }

    #[cold]
    fn discard(&mut self, buffer: Buffer) {
        if buffer.id() != 0 {
            self.commands.push(Command::Free(buffer));
        }
    }

    /// When a message is reported as sent, which for a buffered one is before it is posted.
    #[inline]
    pub fn record_sent(&self, length: usize) {
        self.counters.messages_sent.add(1);
        self.counters.bytes_sent.add(length);
    }
}
