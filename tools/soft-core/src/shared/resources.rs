//! What a sender must know of its target's queue pairs and memory regions.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use super::{Block, Entry, Lock, OwnLine, ProcessKey, Segment};
use crate::fabric::Card;

/// The receiving half of a queue pair. While `number` is set and the lock held, its queues exist.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Responder {
    pub number: u32,
    pub owner: ProcessKey,
    pub pd: u32,
    pub is_datagram: bool,
    pub uses_srq: bool,
    pub receives: Block,
    pub completions: Block,
    /// The index of the port in the fabric.
    pub port: usize,
    pub pkey: u16,
    pub qkey: u32,
    pub access: u32,
    pub peer: u32,
    /// The index of the port that its answers go to, or `usize::MAX`.
    pub peer_port: usize,
    pub psn: u32,
    pub mtu: u32,
    pub min_rnr_timer: u8,
    pub max_reads: u8,
    /// What it holds of the pool of the card with the index `pool_card`.
    pub pooled_reads: u8,
    pub pool_card: u16,
}

#[repr(C)]
pub struct QueuePair {
    /// A value of `enum ibv_qp_state`. It changes only under the responder's lock.
    pub state: AtomicU32,
    pub has_received: AtomicBool,
    pub responder: Lock<Responder>,
    /// How many send requests have left the queue, which they do when a completion is polled.
    pub retired: OwnLine<AtomicU32>,
}

impl Entry for QueuePair {
    fn prepare(&self) {
        self.responder.prepare();
    }
}

#[repr(C)]
pub struct Region {
    pub pd: AtomicU32,
    pub access: AtomicU32,
    pub address: AtomicU64,
    /// The address by which work requests name the first byte.
    pub iova: AtomicU64,
    pub len: AtomicU64,
    /// Held during a remote access, so that none outlasts the registration.
    pub in_use: Lock<()>,
}

impl Entry for Region {
    fn prepare(&self) {
        self.in_use.prepare();
    }
}

impl Region {
    /// The owner's address of a range, if the region holds it and grants `access` to `pd`.
    #[inline]
    pub fn translate(&self, pd: u32, access: u32, iova: u64, len: u64) -> Option<u64> {
        let offset = iova.checked_sub(self.iova.load(Relaxed))?;
        let is_granted = self.pd.load(Relaxed) == pd && self.access.load(Relaxed) & access == access;
        (is_granted && offset.checked_add(len)? <= self.len.load(Relaxed))
            .then(|| self.address.load(Relaxed) + offset)
    }
}

impl Segment {
    /// Makes `count` the responder's part of the card's pool. Returns false if the pool has too little left.
    pub fn reserve_pooled_reads(&self, responder: &mut Responder, card: &Card, count: u8) -> bool {
        self.release_pooled_reads(responder);
        let pool_size = card.limits.max_res_rd_atom();
        let add_count = |used: u32| used.checked_add(count.into()).filter(|&sum| sum <= pool_size);
        let is_reserved = self.cards[card.index].pooled_reads.try_update(Relaxed, Relaxed, add_count).is_ok();
        if is_reserved {
            (responder.pooled_reads, responder.pool_card) = (count, card.index as u16);
        }
        is_reserved
    }

    fn release_pooled_reads(&self, responder: &mut Responder) {
        let count = std::mem::take(&mut responder.pooled_reads);
        self.cards[usize::from(responder.pool_card)].pooled_reads.fetch_sub(count.into(), Relaxed);
    }

    /// On return no sender is using the queue pair, and none will.
    pub fn release_queue_pair(&self, number: u32) {
        if let Some(queue_pair) = self.queue_pairs.get(number) {
            let mut responder = queue_pair.responder.lock();
            responder.number = 0;
            self.release_pooled_reads(&mut responder);
            drop(responder);
            self.queue_pairs.release(number);
        }
    }

    /// On return no remote access to the region is under way.
    pub fn release_region(&self, key: u32) {
        if let Some(region) = self.regions.get(key) {
            let _idle = region.in_use.lock();
            self.regions.release(key);
        }
    }
}
