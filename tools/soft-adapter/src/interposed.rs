//! The calls of libc that must know of the fabric.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::net::{IpAddr, SocketAddr};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use btl_verbs_soft_core::fabric::{AsyncRevents, FULL_MEMBER, is_reserved_for_tests};
use btl_verbs_soft_core::shared::Address;
use libc::{ifaddrs, msghdr, nfds_t, pollfd, sigset_t, sockaddr, socklen_t, timespec};

use crate::adapter::{Adapter, View};
use crate::boundary::or_return;
use crate::cm::socket_address;
use crate::verbs::Context;

/// Exports a function whose body reaches libc's own through the closure that it names.
macro_rules! interpose {
    ($name:ident($($argument:ident: $type:ty),* $(,)?) -> $result:ty, |$real:ident| $body:expr) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> $result {
            type Real = unsafe extern "C" fn($($type),*) -> $result;
            static REAL: OnceLock<Real> = OnceLock::new();
            // SAFETY: libc defines the symbol with this signature, and the caller keeps to its manual.
            unsafe {
                let name = concat!(stringify!($name), "\0").as_ptr().cast();
                let find = || std::mem::transmute::<*mut c_void, Real>(libc::dlsym(libc::RTLD_NEXT, name));
                let $real = || REAL.get_or_init(find)($($argument),*);
                $body
            }
        }
    };
}

/// Nothing is pinned here, so a program is not told of a locked-memory limit unless it has set one itself.
static HAS_SET_LOCKED_LIMIT: AtomicBool = AtomicBool::new(false);

interpose!(setrlimit(resource: u32, limit: *const libc::rlimit) -> c_int, |real| {
    let status = real();
    HAS_SET_LOCKED_LIMIT.fetch_or(status == 0 && resource == libc::RLIMIT_MEMLOCK, Relaxed);
    status
});

interpose!(getrlimit(resource: u32, limit: *mut libc::rlimit) -> c_int, |real| {
    let status = real();
    if status == 0
        && resource == libc::RLIMIT_MEMLOCK
        && !limit.is_null()
        && !HAS_SET_LOCKED_LIMIT.load(Relaxed)
    {
        *limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: libc::RLIM_INFINITY };
    }
    status
});

// libc's list is one allocation, so `freeifaddrs` leaves alone what is chained to its end.
interpose!(getifaddrs(list: *mut *mut ifaddrs) -> c_int, |real| {
    let status = real();
    if status == 0 && !(*list).is_null() {
        let mut last = *list;
        while !(*last).ifa_next.is_null() {
            last = (*last).ifa_next;
        }
        (*last).ifa_next = interfaces();
    }
    status
});

/// One entry for each address of this host's ports. They are never freed.
fn interfaces() -> *mut ifaddrs {
    static FIRST: OnceLock<usize> = OnceLock::new();
    let leak =
        |address: IpAddr| Box::into_raw(Box::new(socket_address::write(Address::Ip(address), 0))).cast();
    let build = |view: &View| {
        let mut entries = Vec::new();
        for port in view.ports() {
            for (network, pkey) in port.networks() {
                let child =
                    if pkey == port.pkey | FULL_MEMBER { String::new() } else { format!(".{pkey:04x}") };
                let name = format!("{}p{}{child}", view.fabric.cards[port.card].name, port.number);
                let running = if view.is_up(port) { libc::IFF_RUNNING } else { 0 };
                entries.push((name, network, libc::IFF_UP | running));
            }
        }
        entries.into_iter().rfold(std::ptr::null_mut(), |next, (name, network, flags)| {
            Box::into_raw(Box::new(ifaddrs {
                ifa_next: next,
                ifa_name: CString::new(name).unwrap_or_default().into_raw(),
                ifa_flags: flags as _,
                ifa_addr: leak(network.addr()),
                ifa_netmask: leak(network.netmask()),
                ifa_ifu: std::ptr::null_mut(),
                ifa_data: std::ptr::null_mut(),
            }))
        }) as usize
    };
    *FIRST.get_or_init(|| View::get().map_or(0, build)) as *mut ifaddrs
}

// A program that learnt an address above must not send a real packet to it.
interpose!(connect(socket: c_int, to: *const sockaddr, len: socklen_t) -> c_int, |real| {
    if is_made_up(to, len) { unreachable_network() as c_int } else { real() }
});

interpose!(
    sendto(
        socket: c_int,
        data: *const c_void,
        size: usize,
        flags: c_int,
        to: *const sockaddr,
        len: socklen_t,
    ) -> isize,
    |real| if is_made_up(to, len) { unreachable_network() } else { real() }
);

interpose!(sendmsg(socket: c_int, message: *const msghdr, flags: c_int) -> isize, |real| {
    let is_refused = !message.is_null() && is_made_up((*message).msg_name.cast(), (*message).msg_namelen);
    if is_refused { unreachable_network() } else { real() }
});

fn unreachable_network() -> isize {
    or_return(-1, || Err(libc::ENETUNREACH))
}

/// # Safety
/// `address` is null, or has `len` bytes.
unsafe fn is_made_up(address: *const sockaddr, len: socklen_t) -> bool {
    // SAFETY: by the function's contract.
    let address = unsafe { socket_address::read_ip(address, len as usize) };
    address.as_ref().map(SocketAddr::ip).map(|ip| ip.to_canonical()).is_some_and(|ip| {
        is_reserved_for_tests(ip) && View::get().is_some_and(|view| view.fabric.port_with(ip).is_some())
    })
}

/// UCX passes over a card that has no device node, though it never opens one. `/dev/null` stands in.
///
/// # Safety
/// `path` is null or a C string.
unsafe fn with_device_nodes(path: *const c_char) -> *const c_char {
    // SAFETY: by the function's contract.
    let text = (!path.is_null()).then(|| unsafe { CStr::from_ptr(path) }.to_bytes());
    let name = text.and_then(|text| text.strip_prefix(b"/dev/infiniband/"));
    let is_ours =
        |name| View::get().is_some_and(|view| view.cards().any(|card| card.name.as_bytes() == name));
    if name.is_some_and(is_ours) { c"/dev/null".as_ptr() } else { path }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn access(path: *const c_char, mode: c_int) -> c_int {
    // SAFETY: the caller keeps to the manual.
    unsafe { libc::faccessat(libc::AT_FDCWD, with_device_nodes(path), mode, 0) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn stat(path: *const c_char, out: *mut libc::stat) -> c_int {
    // SAFETY: the caller keeps to the manual.
    unsafe { libc::fstatat(libc::AT_FDCWD, with_device_nodes(path), out, 0) }
}

/// What `stat` is in programs built for glibc before 2.33. On 64-bit machines it has one version.
#[unsafe(no_mangle)]
unsafe extern "C" fn __xstat(_version: c_int, path: *const c_char, out: *mut libc::stat) -> c_int {
    // SAFETY: the caller keeps to the manual.
    unsafe { stat(path, out) }
}

interpose!(poll(set: *mut pollfd, len: nfds_t, limit: c_int) -> c_int, |real| alter_revents(
    real(),
    set,
    len
));

interpose!(
    ppoll(set: *mut pollfd, len: nfds_t, limit: *const timespec, mask: *const sigset_t) -> c_int,
    |real| alter_revents(real(), set, len)
);

/// Answers for async descriptors as the fabric says, whatever was asked for.
///
/// # Safety
/// `ready` is the result of polling these `len` entries.
unsafe fn alter_revents(ready: c_int, set: *mut pollfd, len: nfds_t) -> c_int {
    let Some(adapter) = Adapter::if_started().filter(|_| ready > 0) else { return ready };
    let readable = match adapter.view.fabric.async_revents {
        AsyncRevents::In => return ready,
        AsyncRevents::InAndRdnorm => libc::POLLIN | libc::POLLRDNORM,
        AsyncRevents::Rdnorm => libc::POLLRDNORM,
    };
    let contexts = adapter.all::<Context>();
    // SAFETY: by the function's contract.
    for entry in unsafe { std::slice::from_raw_parts_mut(set, len as usize) } {
        if entry.revents & libc::POLLIN != 0 && contexts.iter().any(|c| c.events.descriptor() == entry.fd) {
            entry.revents = entry.revents & !libc::POLLIN | readable;
        }
    }
    ready
}
