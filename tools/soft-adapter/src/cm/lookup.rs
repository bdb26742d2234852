//! `rdma_getaddrinfo`, for IP addresses.

use std::ffi::{c_char, c_int};
use std::ptr::{null, null_mut};

use btl_verbs_soft_core::shared::Address;
use libc::sockaddr_storage;

use super::socket_address;
use crate::adapter::Adapter;
use crate::boundary::*;
use crate::sys::*;

/// One allocation, so that one `free` ends it.
#[repr(C)]
struct Answer {
    public: rdma_addrinfo,
    addresses: [sockaddr_storage; 2],
}

/// Fails with an error of `getaddrinfo`.
///
/// # Safety
/// `node` and `service` are null or C strings.
unsafe fn resolve(
    node: *const c_char,
    service: *const c_char,
    hints: &rdma_addrinfo,
) -> Result<(Address, u16)> {
    let flag = |ours: u32, theirs| if hints.ai_flags as u32 & ours == 0 { 0 } else { theirs };
    // SAFETY: all zeroes are valid hints, and the list is freed after its first address is copied.
    unsafe {
        let mut wanted: libc::addrinfo = std::mem::zeroed();
        wanted.ai_flags = flag(RAI_PASSIVE, libc::AI_PASSIVE) | flag(RAI_NUMERICHOST, libc::AI_NUMERICHOST);
        (wanted.ai_family, wanted.ai_socktype) = (hints.ai_family, libc::SOCK_STREAM);
        let mut list = null_mut();
        let status = libc::getaddrinfo(node, service, &wanted, &mut list);
        require(status == 0, status)?;
        let first = socket_address::read((*list).ai_addr);
        libc::freeaddrinfo(list);
        first.map_err(|_| libc::EAI_FAMILY)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_getaddrinfo(
    node: *const c_char,
    service: *const c_char,
    hints: Option<&rdma_addrinfo>,
    out: Out<*mut rdma_addrinfo>,
) -> c_int {
    let is_named = (node, service) != (null(), null());
    if or_minus_one(|| Adapter::enter("rdma_getaddrinfo").and(valid(is_named || hints.is_some()))) != 0 {
        return -1;
    }
    let hints = hints.copied().unwrap_or_default();
    let given = [(hints.ai_src_addr, hints.ai_src_len), (hints.ai_dst_addr, hints.ai_dst_len)];
    // SAFETY: the caller keeps to the manual.
    let mut ends =
        given.map(|(at, len)| (len > 0).then(|| unsafe { socket_address::read(at.cast()) }.ok())?);
    if is_named {
        // SAFETY: the caller keeps to the manual.
        match unsafe { resolve(node, service, &hints) } {
            Ok(found) => ends[usize::from(hints.ai_flags as u32 & RAI_PASSIVE == 0)] = Some(found),
            Err(status) => return status,
        }
    }
    let or = |hint: c_int, default: u32| if hint == 0 { default as c_int } else { hint };
    let public = rdma_addrinfo {
        ai_flags: hints.ai_flags,
        ai_qp_type: or(hints.ai_qp_type, IBV_QPT_RC),
        ai_port_space: or(hints.ai_port_space, RDMA_PS_TCP),
        ..Default::default()
    };
    let unused = (Address::Ip([0; 4].into()), 0);
    let addresses =
        ends.map(|end| end.unwrap_or(unused)).map(|(at, service)| socket_address::write(at, service));
    let Answer { public, addresses } = Box::leak(Box::new(Answer { public, addresses }));
    let places = [
        (&mut public.ai_src_addr, &mut public.ai_src_len),
        (&mut public.ai_dst_addr, &mut public.ai_dst_len),
    ];
    for (((pointer, len), address), _) in
        places.into_iter().zip(addresses).zip(ends).filter(|(_, end)| end.is_some())
    {
        public.ai_family = address.ss_family.into();
        *len = match public.ai_family {
            libc::AF_INET => size_of::<libc::sockaddr_in>(),
            libc::AF_INET6 => size_of::<libc::sockaddr_in6>(),
            _ => size_of::<sockaddr_ib>(),
        } as _;
        *pointer = std::ptr::from_mut(address).cast();
    }
    out.write(public);
    0
}

#[unsafe(no_mangle)]
extern "C" fn rdma_freeaddrinfo(_answer: Option<Box<Answer>>) {}
