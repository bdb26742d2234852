//! The addresses that rdmacm takes, and their C forms.

use std::{
    fmt,
    net::{Ipv6Addr, SocketAddr},
};

use nix::sys::socket::{SockaddrLike, SockaddrStorage};
use serde::{Deserialize, Serialize};

use super::sys;

/// The bits of a P_Key that name its partition.
pub const PKEY_PARTITION: u16 = 0x7fff;
/// Of two ports that communicate, at least one has this bit in its P_Key.
pub const PKEY_FULL_MEMBER: u16 = 0x8000;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum CmAddress {
    Ip(SocketAddr),
    /// `AF_IB`, for which an InfiniBand port needs no IP address.
    Ib {
        gid: [u8; 16],
        pkey: u16,
        port: u16,
    },
}

impl CmAddress {
    /// Whether the port with these addresses can connect to itself. Two limited members of a partition cannot.
    pub fn can_loop_back(addresses: impl Iterator<Item = Self>) -> bool {
        let get_pkey = |address| if let Self::Ib { pkey, .. } = address { Some(pkey) } else { None };
        addresses.filter_map(get_pkey).max().is_none_or(|pkey| pkey & PKEY_FULL_MEMBER != 0)
    }

    pub fn port(&self) -> u16 {
        match self {
            Self::Ip(address) => address.port(),
            Self::Ib { port, .. } => *port,
        }
    }

    pub fn with_port(mut self, new: u16) -> Self {
        match &mut self {
            Self::Ip(address) => address.set_port(new),
            Self::Ib { port, .. } => *port = new,
        }
        self
    }

    pub(super) fn to_c(self) -> libc::sockaddr_storage {
        // SAFETY: all zeroes is a valid `sockaddr_storage`, which is large enough and aligned for any family.
        unsafe {
            let mut storage: libc::sockaddr_storage = std::mem::zeroed();
            let place = &raw mut storage;
            match self {
                Self::Ip(address) => {
                    let address = SockaddrStorage::from(address);
                    place.cast::<u8>().copy_from(address.as_ptr().cast(), address.len() as usize);
                }
                Self::Ib { gid, pkey, port } => place.cast::<sys::sockaddr_ib>().write(sys::sockaddr_ib {
                    sib_family: libc::AF_IB as _,
                    sib_pkey: pkey.to_be(),
                    sib_addr: sys::ib_addr { ib_u: sys::ib_addr__bindgen_ty_1 { uib_addr8: gid } },
                    sib_sid: (u64::from(sys::RDMA_IB_IP_PS_TCP) | u64::from(port)).to_be(),
                    sib_sid_mask: u64::MAX,
                    ..Default::default()
                }),
            }
            storage
        }
    }

    pub(super) fn from_c(storage: &libc::sockaddr_storage) -> Option<Self> {
        let place = std::ptr::from_ref(storage);
        if i32::from(storage.ss_family) == libc::AF_IB {
            // SAFETY: the family says that it holds a `sockaddr_ib`, and any bytes are a valid GID.
            let (address, gid) = unsafe {
                let address = place.cast::<sys::sockaddr_ib>().read();
                (address, address.sib_addr.ib_u.uib_addr8)
            };
            return Some(Self::Ib {
                gid,
                pkey: u16::from_be(address.sib_pkey),
                port: u64::from_be(address.sib_sid) as u16,
            });
        }
        // SAFETY: the storage is initialised and as long as its family needs.
        let address = unsafe { SockaddrStorage::from_raw(place.cast(), None) }?;
        let v4 = address.as_sockaddr_in().map(|&v4| SocketAddr::from(v4));
        v4.or_else(|| address.as_sockaddr_in6().map(|&v6| v6.into())).map(Self::Ip)
    }
}

/// Without the port number, which means nothing to a reader.
impl fmt::Display for CmAddress {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip(address) => address.ip().fmt(out),
            Self::Ib { gid, .. } => write!(out, "GID {}", Ipv6Addr::from(*gid)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_family_survives_its_c_form() {
        let ib = CmAddress::Ib { gid: std::array::from_fn(|index| index as u8), pkey: 0x8001, port: 4242 };
        let ip = |text: &str| CmAddress::Ip(text.parse().unwrap());
        for address in [ip("192.0.2.7:80"), ip("[2001:db8::1]:65535"), ib] {
            assert_eq!(CmAddress::from_c(&address.to_c()), Some(address));
        }
    }
}
