//! What processes tell each other before they have a connection: an address, a request and a reply.

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    discovery::MAX_DEVICES,
    verbs::{CmAddress, LinkKind},
};

/// Covers these records, the frames and the registration handles. It leads each record, and is never 0.
pub const WIRE_VERSION: u8 = 6;
/// With `AF_IB` the kernel takes the first two bytes of a request for the start of its own header.
const REQUEST_PREFIX: [u8; 2] = [0; 2];
/// Keeps a reply within the private data of a rejection.
const MAX_REASON_LENGTH: usize = 120;

pub type Secret = [u8; 16];
/// Random, so that processes of different jobs can meet.
pub type ProcessId = u64;

/// Published to the other processes of the job.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Address {
    pub id: ProcessId,
    /// Admits a connection.
    pub secret: Secret,
    pub host: String,
    /// Of the receive queues that every peer must have.
    pub queue_sizes: Vec<u32>,
    pub has_large_message_queue: bool,
    pub receive_queues: String,
    /// By rail, in the order of preference.
    pub ports: Vec<Port>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Port {
    pub link: LinkKind,
    pub subnet_prefix: u64,
    /// The link's, if it is known. It decides the speed class.
    pub rate_mbps: Option<u32>,
    pub addresses: Vec<ListenAddress>,
}

/// One address of a port.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct ListenAddress {
    /// With the listener's port number.
    pub address: CmAddress,
    pub prefix_len: u8,
    /// A port number that is bound and never listens. The kernel itself rejects a request to it, which
    /// tells a process that is stopped from a host that is out of reach.
    pub probe_port: u16,
}

/// What each end of a connection tells the other.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ConnParams {
    pub credits: u8,
    /// As an `ibv_mtu`.
    pub mtu: u8,
    pub max_rd_atomic: u8,
    /// Which of a region's keys is this end's.
    pub device: u8,
    /// Whether this end's device does the atomics on its process's memory.
    pub does_atomics: bool,
    pub rate_100_mbps: u16,
    /// On iWARP, the word that a flush reads.
    #[serde(with = "postcard::fixint::le")]
    pub flush_address: u64,
    #[serde(with = "postcard::fixint::le")]
    pub flush_rkey: u32,
}

impl ConnParams {
    pub fn is_valid(&self) -> bool {
        self.credits >= 4 && usize::from(self.device) < MAX_DEVICES && self.rate_100_mbps > 0
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Request {
    pub secret: Secret,
    #[serde(with = "postcard::fixint::le")]
    pub from: ProcessId,
    /// The sender's.
    pub rail: u8,
    /// Whether it is for a further rail of a queue that is connected already.
    pub is_stripe: bool,
    pub queue_index: u8,
    /// Tells a retry from a request that it has overtaken.
    pub attempt: u16,
    pub params: ConnParams,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Reply {
    Accepted(ConnParams),
    /// The other end has this connection already, or is making it.
    Duplicate,
    Failed(String),
}

#[derive(Debug, PartialEq)]
pub enum DecodeError {
    Version(u8),
    Damaged,
}

fn encode(record: &impl Serialize, prefix: &[u8]) -> Vec<u8> {
    postcard::to_extend(&(WIRE_VERSION, record), prefix.to_vec()).expect("a vector has room for any record")
}

/// Padding may follow the record.
fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, DecodeError> {
    match bytes {
        [WIRE_VERSION, record @ ..] => postcard::from_bytes(record).map_err(|_| DecodeError::Damaged),
        [other, ..] => Err(DecodeError::Version(*other)),
        [] => Err(DecodeError::Damaged),
    }
}

impl Address {
    pub fn encode(&self) -> Vec<u8> {
        encode(self, &[])
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, DecodeError> {
        decode(bytes)
    }
}

impl Request {
    /// A probe has no secret, and is meant to be rejected.
    pub fn is_probe(&self) -> bool {
        self.secret == Secret::default()
    }

    pub fn encode(&self) -> Vec<u8> {
        encode(self, &REQUEST_PREFIX)
    }

    /// `None` unless it is well-formed and knows the secret.
    pub fn admit(bytes: &[u8], secret: &Secret) -> Option<Self> {
        let request: Self = decode(bytes.strip_prefix(&REQUEST_PREFIX)?).ok()?;
        // One comparison of the whole, whose time says nothing of where they differ.
        let knows_secret = u128::from_ne_bytes(request.secret) == u128::from_ne_bytes(*secret);
        (knows_secret && request.params.is_valid()).then_some(request)
    }
}

impl Reply {
    pub fn failed(reason: &str) -> Self {
        Self::Failed(reason[..reason.floor_char_boundary(MAX_REASON_LENGTH)].to_owned())
    }

    pub fn encode(&self) -> Vec<u8> {
        encode(self, &[])
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        decode(bytes).ok().filter(|reply| !matches!(reply, Self::Accepted(params) if !params.is_valid()))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const SECRET: Secret = [0xA5; 16];

    fn make_longest_request() -> Request {
        let params = ConnParams { credits: u8::MAX, rate_100_mbps: u16::MAX, ..ConnParams::default() };
        Request {
            secret: SECRET,
            from: u64::MAX,
            rail: u8::MAX,
            is_stripe: true,
            queue_index: u8::MAX,
            attempt: u16::MAX,
            params,
        }
    }

    #[test]
    fn records_fit_the_private_data_of_rdma_connect_and_rdma_reject() {
        assert!(make_longest_request().encode().len() <= 56);
        assert!(Reply::failed(&"ü".repeat(200)).encode().len() <= 148);
    }

    /// A new release of postcard or serde must not change what a version means.
    #[test]
    fn records_have_the_bytes_of_their_version() {
        let mut params = ConnParams {
            credits: 200,
            mtu: 5,
            max_rd_atomic: 16,
            device: 1,
            does_atomics: true,
            ..ConnParams::default()
        };
        (params.rate_100_mbps, params.flush_address, params.flush_rkey) = (1000, 0x0102, 0x0304);
        let params_bytes = [200, 5, 16, 1, 1, 0xE8, 7, 2, 1, 0, 0, 0, 0, 0, 0, 4, 3, 0, 0];
        let request = Request {
            secret: SECRET,
            from: 9,
            rail: 1,
            is_stripe: false,
            queue_index: 2,
            attempt: 300,
            params,
        };
        let request_bytes =
            [&[0, 0, 6][..], &SECRET, &[9, 0, 0, 0, 0, 0, 0, 0, 1, 0, 2, 0xAC, 2], &params_bytes];
        assert_eq!(request.encode(), request_bytes.concat());
        assert_eq!(Reply::failed("no").encode(), b"\x06\x02\x02no");

        let listen_address = ListenAddress {
            address: CmAddress::Ip(([192, 0, 2, 1], 300).into()),
            prefix_len: 24,
            probe_port: 7,
        };
        let address = Address {
            id: 128,
            secret: SECRET,
            host: "a".into(),
            queue_sizes: vec![256],
            has_large_message_queue: false,
            receive_queues: "S".into(),
            ports: vec![Port {
                link: LinkKind::RoCE,
                subnet_prefix: 0,
                rate_mbps: Some(100),
                addresses: vec![listen_address],
            }],
        };
        let ports_bytes = [1, 1, 0, 1, 100, 1, 0, 0, 192, 0, 2, 1, 0xAC, 2, 24, 7];
        let address_bytes =
            [&[6, 0x80, 1][..], &SECRET, &[1, b'a', 1, 0x80, 2, 0, 1, b'S'], &ports_bytes].concat();
        assert_eq!(address.encode(), address_bytes);
        assert_eq!(Address::decode(&address_bytes), Ok(address));
    }

    #[test]
    fn a_request_needs_the_version_and_every_bit_of_the_secret() {
        let mut bytes = make_longest_request().encode();
        bytes.resize(56, 0);
        assert_eq!(Request::admit(&bytes, &SECRET), Some(make_longest_request()));
        for bit in 0..(REQUEST_PREFIX.len() + 1 + SECRET.len()) * 8 {
            let mut changed = bytes.clone();
            changed[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(Request::admit(&changed, &SECRET), None);
        }
    }

    #[test]
    fn padding_alone_is_no_reply() {
        assert_eq!(Reply::decode(&[0; 148]), None);
        assert_eq!(Reply::decode(&[]), None);
    }

    #[test]
    fn another_version_is_told_from_damage() {
        assert_eq!(Address::decode(&[WIRE_VERSION + 1, 0]), Err(DecodeError::Version(WIRE_VERSION + 1)));
        assert_eq!(Address::decode(&[WIRE_VERSION, 0]), Err(DecodeError::Damaged));
    }

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn random_bytes_are_not_admitted(tail in prop::collection::vec(any::<u8>(), 0..60)) {
            prop_assert_eq!(Request::admit(&[&[0, 0, WIRE_VERSION], &tail[..]].concat(), &SECRET), None);
        }
    }
}
