//! The `flags` parameter.

use super::syntax::{Syntax, integer, items};

bitflags::bitflags! {
    /// The bits are Open MPI's `MCA_BTL_FLAGS_*`.
    #[derive(Debug, Clone, Copy, PartialEq, Eq)]
    pub struct Protocols: u32 {
        const SEND = 1;
        const PUT = 2;
        const GET = 4;
        const ATOMICS = 0x8000;
    }
}

const FETCHING_ATOMICS: u32 = 0x10000;

/// Open MPI's other flags describe a transport and are not the user's to choose.
const WITHOUT_EFFECT: &[&str] = &[
    "inplace",
    "signaled",
    "static",
    "failover",
    "need-ack",
    "need-csum",
    "hetero-rdma",
    "cuda-put",
    "cuda-get",
    "cuda-async-send",
    "cuda-async-recv",
];

impl Protocols {
    /// Sending cannot be turned off: old masks such as 304 leave its bit out.
    pub(super) fn syntax() -> Syntax<Self> {
        Syntax::new("a list of `send`, `put`, `get` and `atomics`, or the sum of 1, 2, 4 and 32768", |text| {
            items(&text.to_ascii_lowercase(), ',')
                .try_fold(Self::SEND, |all, item| Some(all | Self::item(item)?))
        })
    }

    fn item(item: &str) -> Option<Self> {
        Some(match item {
            "send" => Self::SEND,
            "put" => Self::PUT,
            "get" => Self::GET,
            "atomics" | "fetching-atomics" => Self::ATOMICS,
            _ if WITHOUT_EFFECT.contains(&item) => Self::empty(),
            _ => match u32::try_from(integer(item)?).ok()? {
                bits if bits & FETCHING_ATOMICS != 0 => Self::from_bits_truncate(bits) | Self::ATOMICS,
                bits => Self::from_bits_truncate(bits),
            },
        })
    }
}
