//! The C forms of addresses.

use std::net::{IpAddr, SocketAddr};

use btl_verbs_soft_core::shared::Address;
use libc::{AF_IB, AF_INET, AF_INET6, sockaddr, sockaddr_in, sockaddr_in6, sockaddr_storage};

use crate::boundary::Result;
use crate::sys::{RDMA_IB_IP_PS_TCP, ib_addr, ib_addr__bindgen_ty_1, sockaddr_ib};

/// # Safety
/// `address` is null, or has `len` bytes or as many as its family needs.
pub unsafe fn read_ip(address: *const sockaddr, len: usize) -> Option<SocketAddr> {
    if address.is_null() || len < size_of::<sockaddr_in>() {
        return None;
    }
    // SAFETY: by the function's contract.
    unsafe {
        match address.cast::<libc::sa_family_t>().read_unaligned().into() {
            AF_INET => {
                let v4 = address.cast::<sockaddr_in>().read_unaligned();
                Some((v4.sin_addr.s_addr.to_ne_bytes(), u16::from_be(v4.sin_port)).into())
            }
            AF_INET6 if len >= size_of::<sockaddr_in6>() => {
                let v6 = address.cast::<sockaddr_in6>().read_unaligned();
                Some((v6.sin6_addr.s6_addr, u16::from_be(v6.sin6_port)).into())
            }
            _ => None,
        }
    }
}

/// The address and its service port.
///
/// # Safety
/// `address` is null, or has as many bytes as its family needs.
pub unsafe fn read(address: *const sockaddr) -> Result<(Address, u16)> {
    // SAFETY: by the function's contract; any bytes are a valid GID.
    unsafe {
        if !address.is_null() && i32::from((*address).sa_family) == AF_IB {
            let ib = address.cast::<sockaddr_ib>().read_unaligned();
            let (gid, pkey) = (ib.sib_addr.ib_u.uib_addr8, u16::from_be(ib.sib_pkey));
            return Ok((Address::Ib { gid, pkey }, u64::from_be(ib.sib_sid & ib.sib_sid_mask) as u16));
        }
        let ip = read_ip(address, usize::MAX).ok_or(libc::EINVAL)?;
        Ok((Address::Ip(ip.ip()), ip.port()))
    }
}

pub fn write(address: Address, service: u16) -> sockaddr_storage {
    // SAFETY: all zeroes are valid for the storage, which is large enough and aligned for each family.
    unsafe {
        let mut storage: sockaddr_storage = std::mem::zeroed();
        let place = &raw mut storage;
        match address {
            Address::Ip(IpAddr::V4(ip)) => {
                let v4 = &mut *place.cast::<sockaddr_in>();
                (v4.sin_family, v4.sin_port) = (AF_INET as _, service.to_be());
                v4.sin_addr.s_addr = ip.to_bits().to_be();
            }
            Address::Ip(IpAddr::V6(ip)) => {
                let v6 = &mut *place.cast::<sockaddr_in6>();
                (v6.sin6_family, v6.sin6_port) = (AF_INET6 as _, service.to_be());
                v6.sin6_addr.s6_addr = ip.octets();
            }
            Address::Ib { gid, pkey } => place.cast::<sockaddr_ib>().write(sockaddr_ib {
                sib_family: AF_IB as _,
                sib_pkey: pkey.to_be(),
                sib_addr: ib_addr { ib_u: ib_addr__bindgen_ty_1 { uib_addr8: gid } },
                sib_sid: (u64::from(RDMA_IB_IP_PS_TCP) | u64::from(service)).to_be(),
                sib_sid_mask: u64::MAX,
                ..Default::default()
            }),
        }
        storage
    }
}
