//! The listeners, one on each address of each port.

use std::{
    net::SocketAddr,
    ops::RangeInclusive,
    os::fd::{AsRawFd, OwnedFd},
    sync::Arc,
};

use nix::sys::socket::{AddressFamily, SockFlag, SockType, SockaddrStorage, bind, socket};

use crate::wire::connection::{ListenAddress, Port};
use crate::{
    discovery::{Rail, RailAddress},
    runtime::CheckedDescriptor,
    verbs::{CmAddress, CmChannel, CmId, Error, LinkKind, Result},
};

/// The kernel lowers it to its own limit.
const BACKLOG: i32 = 4096;

pub struct Listener {
    pub id: CmId,
    pub rail: usize,
    _probe_port: (CmId, Option<CheckedDescriptor<OwnedFd>>),
}

/// An address that cannot be listened on is left out, unless that leaves none at all.
pub fn create_listeners(
    channel: &Arc<CmChannel>,
    rails: &[Rail],
    numbers: Option<&RangeInclusive<u16>>,
) -> Result<(Vec<Listener>, Vec<Port>)> {
    let (mut listeners, mut ports, mut failure) = (Vec::new(), Vec::new(), None);
    for (index, rail) in rails.iter().enumerate() {
        let mut addresses = Vec::new();
        for &address in &rail.addresses {
            match listen(channel, (index, rail.link), address, numbers) {
                Ok((listener, published)) => {
                    listeners.push(listener);
                    addresses.push(published);
                }
                Err(error) => failure = Some(error),
            }
        }
        let (link, subnet_prefix, rate_mbps) = (rail.link, rail.subnet_prefix, rail.rate.megabits());
        ports.push(Port { link, subnet_prefix, rate_mbps, addresses });
    }
    match failure {
        Some(error) if listeners.is_empty() => Err(error),
        _ => Ok((listeners, ports)),
    }
}

fn listen(
    channel: &Arc<CmChannel>,
    (rail, link): (usize, LinkKind),
    RailAddress { address, prefix_len }: RailAddress,
    numbers: Option<&RangeInclusive<u16>>,
) -> Result<(Listener, ListenAddress)> {
    let ((id, ()), number) = claim(channel, address, numbers, |id| id.listen(BACKLOG))?;
    let (_probe_port, probe_port) = claim(channel, address, numbers, |id| match id.local_address() {
        Some(CmAddress::Ip(bound)) if link == LinkKind::IWarp => reserve_tcp_port(bound),
        _ => Ok(None),
    })?;
    Ok((
        Listener { id, rail, _probe_port },
        ListenAddress { address: address.with_port(number), prefix_len, probe_port },
    ))
}

/// rdmacm reserves a TCP port only for a listener, and another program's would take the probes. It fails only if the
/// port is in use.
fn reserve_tcp_port(address: SocketAddr) -> Result<Option<CheckedDescriptor<OwnedFd>>> {
    let family = if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 };
    let bound = socket(family, SockType::Stream, SockFlag::SOCK_CLOEXEC, None)
        .and_then(|socket| bind(socket.as_raw_fd(), &SockaddrStorage::from(address)).map(|()| socket));
    match bound {
        Err(nix::Error::EADDRINUSE) => Err(Error { call: "bind", errno: libc::EADDRINUSE }),
        bound => Ok(bound.ok().map(CheckedDescriptor::new)),
    }
}

/// Binds to the first of `numbers` that is free, or to one that the kernel picks.
fn claim<T>(
    channel: &Arc<CmChannel>,
    address: CmAddress,
    numbers: Option<&RangeInclusive<u16>>,
    then: impl Fn(&CmId) -> Result<T>,
) -> Result<((CmId, T), u16)> {
    // On iWARP the number is also a TCP port, which another program may hold; then the kernel picks again.
    let candidates: Vec<u16> = numbers.map_or(vec![0; 16], |numbers| numbers.clone().collect());
    for number in candidates {
        let id = CmId::new(channel)?;
        match id.bind(address.with_port(number)).and_then(|()| then(&id)) {
            Ok(value) => {
                let number = id.local_address().map_or(number, |bound| bound.port());
                return Ok(((id, value), number));
            }
            Err(Error { errno: libc::EADDRINUSE, .. }) => {}
            // What rdmacm says of a port number that is held for the wildcard address.
            Err(Error { errno: libc::EADDRNOTAVAIL, .. }) if number != 0 => {}
            Err(error) => return Err(error),
        }
    }
    Err(Error { call: "rdma_bind_addr", errno: libc::EADDRINUSE })
}

#[test]
fn a_reserved_tcp_port_is_refused_to_listeners_and_the_reverse() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    assert!(reserve_tcp_port(address).is_err());
    drop(listener);
    let _reservation = reserve_tcp_port(address).unwrap().unwrap();
    assert!(std::net::TcpListener::bind(address).is_err());
}
