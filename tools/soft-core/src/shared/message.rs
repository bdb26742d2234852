//! What processes tell each other through their mailboxes.

use std::net::IpAddr;

use super::ProcessKey;
use crate::fabric::Gid;

/// CQs and SRQs are named by their address in the process that owns them, and QPs by their number.
#[derive(Clone, Copy)]
#[repr(C)]
#[expect(clippy::large_enum_variant, reason = "a message lies in shared memory, so it cannot be boxed")]
pub enum Message {
    Completion { cq: usize },
    CqOverrun { cq: usize },
    SrqLimit { srq: usize },
    QpEvent { qp: u32, event: u32 },
    QpFailed { qp: u32 },
    CardEvent { card: usize, port: u8, event: u32 },
    Connection(Packet),
    Died(ProcessKey),
}

/// An `rdma_cm_id` anywhere on the fabric.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
#[repr(C)]
pub struct IdKey {
    pub process: ProcessKey,
    /// 0 addresses whichever id has the sender as its peer.
    pub serial: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub enum Address {
    Ip(IpAddr),
    Ib { gid: Gid, pkey: u16 },
}

/// One end of a connection.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct End {
    pub address: Address,
    pub service: u16,
    /// The index of the card's port in the fabric, or `usize::MAX` if no port has the address.
    pub port: usize,
}

/// What one side of a connection tells the other of itself.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Offer {
    pub qp: u32,
    pub psn: u32,
    pub responder_resources: u8,
    pub initiator_depth: u8,
    pub flow_control: u8,
    pub retry_count: u8,
    pub rnr_retry_count: u8,
    pub srq: u8,
    pub private_len: u8,
    pub private_data: [u8; 255],
}

impl Offer {
    pub const NONE: Self = Self {
        qp: 0,
        psn: 0,
        responder_resources: 0,
        initiator_depth: 0,
        flow_control: 0,
        retry_count: 0,
        rnr_retry_count: 0,
        srq: 0,
        private_len: 0,
        private_data: [0; 255],
    };
}

#[derive(Clone, Copy)]
#[repr(C)]
pub enum Step {
    /// From an id to itself, with 0 or an errno.
    Address {
        error: i32,
    },
    Route {
        error: i32,
    },
    Request {
        source: End,
        target: End,
        tos: u8,
        ack_timeout: u8,
        /// Of the path record: the value of `enum ibv_mtu`, and the service level.
        mtu: u8,
        sl: u8,
    },
    Reply,
    Ready,
    Reject {
        reason: i32,
    },
    /// The other side never answered.
    Timeout,
    Disconnect,
    /// From an id to itself, when its queue pair's number may be used again.
    TimewaitExit,
    /// The other side was destroyed, or its process died.
    Gone,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Packet {
    pub from: IdKey,
    pub to: IdKey,
    pub step: Step,
    pub offer: Offer,
}
