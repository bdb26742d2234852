//! Questions to the subnet administrator. Each has one record for an answer, so none needs RMPP.

use std::net::Ipv6Addr;

use anyhow::{Result, bail};
use btl_verbs::config::{Mtu, Rate};
use serde::Serialize;

use super::{Address, Client, Failure, Method, field, header, put};
use crate::capacity::Capacity;

/// With its version.
pub(super) const CLASS: [u8; 2] = [0x03, 2];

const CLASS_PORT_INFO: u16 = 0x01;
const PATH_RECORD: u16 = 0x35;
const MEMBER_RECORD: u16 = 0x38;

const NO_RECORDS: u16 = 0x0300;
const TOO_MANY_RECORDS: u16 = 0x0400;

type Record = [u8; 64];

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct Refusal {
    pub status: u16,
}

impl std::fmt::Display for Refusal {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let meaning = match self.status {
            0x0100 => "out of resources",
            0x0200 => "invalid request",
            NO_RECORDS => "no such record",
            0x0500 => "invalid GID",
            0x0600 => "too few components",
            0x0700 => "request denied",
            _ => "refused",
        };
        write!(out, "{meaning} (status {:#06x})", self.status)
    }
}

#[derive(Debug, Clone, Copy, Serialize)]
pub struct PathRecord {
    pub sl: u8,
    pub pkey: u16,
    #[serde(flatten)]
    pub capacity: Capacity,
}

#[derive(Debug, Clone, Copy, Serialize)]
pub struct Group {
    pub mlid: u16,
    pub sl: u8,
    pub pkey: u16,
    #[serde(flatten)]
    pub capacity: Capacity,
}

/// A rate or an MTU in a request. OpenSM misreads a selector or a code alone, so `mcast` gives both or neither.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Term {
    pub selector: u8,
    pub code: u8,
    /// Whether the component mask says that each is given.
    pub selector_bit: bool,
    pub value_bit: bool,
}

impl Term {
    fn byte(self) -> u8 {
        self.selector << 6 | self.code
    }

    fn mask(self) -> u64 {
        u64::from(self.selector_bit) | u64::from(self.value_bit) << 1
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Membership {
    pub mgid: Ipv6Addr,
    pub port_gid: Ipv6Addr,
}

impl Membership {
    /// MGID, PortGID and JoinState.
    const MASK: u64 = 0x1_0003;

    fn record(self) -> Record {
        const FULL_MEMBER: u8 = 1;
        let mut record = [0; _];
        put(&mut record, 0, self.mgid.octets());
        put(&mut record, 16, self.port_gid.octets());
        record[48] = scope(self.mgid) << 4 | FULL_MEMBER;
        record
    }
}

pub(crate) fn scope(mgid: Ipv6Addr) -> u8 {
    mgid.octets()[1] & 0xf
}

#[derive(Debug, Clone, Copy)]
pub struct NewGroup {
    pub q_key: u32,
    pub pkey: u16,
    pub sl: u8,
    pub rate: Term,
    pub mtu: Term,
}

#[derive(Debug, Clone, Copy)]
pub struct Administrator {
    pub lid: u16,
    pub sl: u8,
}

impl Administrator {
    /// Fails unless it answers.
    pub fn greet(self, client: &mut Client) -> Result<()> {
        self.ask(client, Method::Get, CLASS_PORT_INFO, 0, [0; _]).map(drop)
    }

    pub fn path(self, client: &mut Client, from: u16, to: u16) -> Result<Result<PathRecord, Refusal>> {
        const LIDS_AND_COUNT: u64 = 0x1030;
        let mut record = [0; _];
        put(&mut record, 40, to.to_be_bytes());
        put(&mut record, 42, from.to_be_bytes());
        record[49] = 1;
        Ok(self.ask(client, Method::Get, PATH_RECORD, LIDS_AND_COUNT, record)?.map(|record| PathRecord {
            sl: record[53] & 0xf,
            pkey: u16::from_be_bytes(field(&record, 50)),
            capacity: capacity(record[55], record[54]),
        }))
    }

    pub fn has_group(self, client: &mut Client, mgid: Ipv6Addr) -> Result<bool> {
        let mut record = [0; _];
        put(&mut record, 0, mgid.octets());
        match self.ask(client, Method::Get, MEMBER_RECORD, 1, record)? {
            Ok(_) | Err(Refusal { status: TOO_MANY_RECORDS }) => Ok(true),
            Err(Refusal { status: NO_RECORDS }) => Ok(false),
            Err(refusal) => bail!("the subnet administrator does not say whether {mgid} exists: {refusal}"),
        }
    }

    /// With `new`, it creates the group if there is none.
    pub fn join(
        self,
        client: &mut Client,
        member: Membership,
        new: Option<NewGroup>,
    ) -> Result<Result<Group, Refusal>> {
        /// Q_Key, TClass, P_Key, SL and FlowLabel.
        const CREATION: u64 = 0x30c4;
        let (mut record, mut mask) = (member.record(), Membership::MASK);
        if let Some(new) = new {
            put(&mut record, 32, new.q_key.to_be_bytes());
            put(&mut record, 40, new.pkey.to_be_bytes());
            (record[38], record[42], record[44]) = (new.mtu.byte(), new.rate.byte(), new.sl << 4);
            mask |= CREATION | new.mtu.mask() << 4 | new.rate.mask() << 8;
        }
        Ok(self.ask(client, Method::Set, MEMBER_RECORD, mask, record)?.map(|record| Group {
            mlid: u16::from_be_bytes(field(&record, 36)),
            sl: record[44] >> 4,
            pkey: u16::from_be_bytes(field(&record, 40)),
            capacity: capacity(record[42], record[38]),
        }))
    }

    pub fn leave(self, client: &mut Client, member: Membership) -> Result<Result<(), Refusal>> {
        Ok(self.ask(client, Method::Delete, MEMBER_RECORD, Membership::MASK, member.record())?.map(drop))
    }

    fn ask(
        self,
        client: &mut Client,
        method: Method,
        attribute: u16,
        mask: u64,
        record: Record,
    ) -> Result<Result<Record, Refusal>> {
        let Self { lid, sl } = self;
        let mut mad = header(CLASS, method, attribute, 0);
        put(&mut mad, 48, mask.to_be_bytes());
        put(&mut mad, 56, record);
        match client.one(Address::Administrator { lid, sl }, mad)? {
            Ok(mad) => Ok(Ok(field(&mad, 56))),
            Err(Failure::Refused(status)) => Ok(Err(Refusal { status })),
            Err(Failure::Silent) => {
                bail!(
                    "the subnet manager at LID {lid} does not answer; start one, such as opensm, or raise --timeout"
                )
            }
        }
    }
}

/// The top two bits of each byte are a selector.
fn capacity(rate: u8, mtu: u8) -> Capacity {
    Capacity {
        rate: Rate::from_code(rate & 0x3f).unwrap_or(Rate::CURRENT),
        mtu: Mtu::from_code((mtu & 0x3f).into()).unwrap_or(Mtu::SAFE),
    }
}
