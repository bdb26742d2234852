//! Binding, listening, and the resolution of addresses.

use std::ffi::c_int;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;
use std::time::Duration;

use btl_verbs_soft_core::fabric::{FULL_MEMBER, Gid, Port, Transport, WrongRoute, is_reserved_for_tests};
use btl_verbs_soft_core::shared::{Address, Binding, End, Step};
use libc::{EADDRINUSE, EADDRNOTAVAIL, EHOSTUNREACH, EINVAL, ENODEV, ETIMEDOUT, sockaddr};

use super::{Connection, Devices, Id, State, socket_address};
use crate::adapter::View;
use crate::boundary::*;
use crate::objects::Handle;
use crate::sys::*;

/// Linux's default `ip_local_port_range`.
const FREE_SERVICES: RangeInclusive<u16> = 32768..=60999;

fn family(address: Address) -> c_int {
    match address {
        Address::Ip(IpAddr::V4(_)) => libc::AF_INET,
        Address::Ip(IpAddr::V6(_)) => libc::AF_INET6,
        Address::Ib { .. } => libc::AF_IB,
    }
}

fn as_ip(address: Address) -> IpAddr {
    match address {
        Address::Ip(ip) => ip,
        Address::Ib { gid, .. } => Ipv6Addr::from(gid).into(),
    }
}

/// As in the kernel, a loopback address names no device.
fn is_wildcard(address: Address) -> bool {
    as_ip(address).is_unspecified() || as_ip(address).is_loopback()
}

fn is_same(one: Address, other: Address) -> bool {
    family(one) == family(other) && as_ip(one) == as_ip(other)
}

pub fn gid(port: &Port, address: Address) -> Gid {
    match address {
        Address::Ip(ip) if !is_wildcard(address) => port.gid_of(ip),
        _ => port.gids[0],
    }
}

/// The port of any host that has this address, and the address's partition.
fn owner(view: &'static View, address: Address) -> Option<(&'static Port, u16)> {
    match address {
        Address::Ip(ip) => view.fabric.port_with(ip),
        Address::Ib { gid, pkey } => {
            let mut ports = view.fabric.ports();
            Some((ports.find(|port| port.transport == Transport::Ib && port.gids[0] == gid)?, pkey))
        }
    }
}

fn conflict(new: &Binding, old: &Binding) -> Result {
    let is_apart = new.id == old.id
        || (new.host, new.space, new.service) != (old.host, old.space, old.service)
        || new.reusable && old.reusable && !old.listening && !new.listening
        || new.family_only && old.family_only && family(new.address) != family(old.address);
    if is_apart {
        return Ok(());
    }
    require(!is_wildcard(new.address) && !is_wildcard(old.address), EADDRNOTAVAIL)?;
    require(!is_same(new.address, old.address), EADDRINUSE)
}

pub fn hears(listener: &Binding, target: &End) -> bool {
    let has_family = !listener.family_only || family(listener.address) == family(target.address);
    let has_address =
        is_wildcard(listener.address) && has_family || is_same(listener.address, target.address);
    listener.listening && listener.service == target.service && has_address
}

impl Connection {
    /// Ties it to a port, and shows its addresses to the program.
    pub(super) fn attach(&mut self, devices: &mut Devices, port: &'static Port, pkey: u16) -> Result {
        let context = devices.context(self.adapter, port.card)?;
        (self.port, self.pkey) = (Some(port), pkey);
        self.id
            .public
            .update(|public| (public.verbs, public.port_num) = (context.public.pointer(), port.number));
        Ok(())
    }

    pub(super) fn show_addresses(&self) {
        let gid_of = |port: Option<&Port>, end: Option<End>| ibv_gid {
            raw: match (port, end.map(|end| end.address)) {
                (Some(port), Some(address)) => gid(port, address),
                (None, Some(Address::Ib { gid, .. })) => gid,
                _ => Gid::default(),
            },
        };
        let (sgid, dgid) = (gid_of(self.port, self.local), gid_of(self.remote_port(), self.remote));
        self.id.public.update(|public| {
            let shown = &mut public.route.addr;
            shown.addr.ibaddr = rdma_ib_addr { sgid, dgid, pkey: self.pkey.to_be() };
            let places = [(&raw mut shown.__bindgen_anon_1).cast(), (&raw mut shown.__bindgen_anon_2).cast()];
            for (place, end) in places.into_iter().zip([self.local, self.remote]) {
                // SAFETY: each union is a `sockaddr_storage`.
                end.inspect(|end| unsafe {
                    std::ptr::write(place, socket_address::write(end.address, end.service))
                });
            }
        });
    }

    fn bind(&mut self, devices: &mut Devices, address: Address, service: u16, remote_service: u16) -> Result {
        valid(self.state == State::Idle)?;
        let view = self.adapter.view;
        let own = owner(view, address).filter(|(port, _)| view.fabric.cards[port.card].host == view.host);
        if own.is_none() && !is_wildcard(address) {
            // Any other address is taken for one of an interface without RDMA.
            return Err(if is_reserved_for_tests(as_ip(address)) { EADDRNOTAVAIL } else { ENODEV });
        }
        own.map(|(port, _)| devices.context(self.adapter, port.card)).transpose()?;
        let service = self.reserve(address, service, remote_service)?;
        own.map(|(port, pkey)| self.attach(devices, port, pkey)).transpose()?;
        self.local = Some(End { address, service, port: own.map_or(0, |(port, _)| port.index) });
        self.state = State::Bound;
        self.show_addresses();
        Ok(())
    }

    /// Takes the service port, or a free one for 0.
    fn reserve(&self, address: Address, service: u16, remote_service: u16) -> Result<u16> {
        let mut binding = Binding {
            id: self.key(),
            host: self.adapter.view.host,
            space: RDMA_PS_TCP,
            address,
            service,
            remote_service,
            reusable: self.is_reusable,
            family_only: self.family_only.unwrap_or(family(address) == libc::AF_INET),
            listening: false,
        };
        let mut bindings = self.adapter.segment.bindings.lock();
        if service == 0 {
            let start = bindings.last_service.clamp(*FREE_SERVICES.start() - 1, *FREE_SERVICES.end());
            let mut candidates = (start + 1..=*FREE_SERVICES.end()).chain(FREE_SERVICES);
            // As in the kernel, connections to different service ports may share a local one.
            let can_share =
                |old: &Binding| remote_service != 0 && ![0, remote_service].contains(&old.remote_service);
            let free = candidates.find(|&free| bindings.iter_service(free).all(can_share));
            binding.service = free.ok_or(EADDRNOTAVAIL)?;
            bindings.last_service = binding.service;
        } else {
            bindings.iter_service(service).try_for_each(|old| conflict(&binding, old))?;
        }
        require(bindings.add(binding), libc::ENOMEM).map(|()| binding.service)
    }

    fn listen(&mut self, devices: &mut Devices) -> Result {
        if self.state == State::Idle {
            self.bind(devices, Address::Ip(Ipv4Addr::UNSPECIFIED.into()), 0, 0)?;
        }
        valid(self.state == State::Bound)?;
        let mut bindings = self.adapter.segment.bindings.lock();
        let (key, service) = (self.key(), self.local.ok_or(EINVAL)?.service);
        let own = bindings.iter_service(service).find(|binding| binding.id == key).ok_or(EINVAL)?;
        let listener = Binding { listening: true, ..*own };
        bindings.iter_service(service).try_for_each(|old| conflict(&listener, old))?;
        bindings.remove(service, |id| id == key);
        require(bindings.add(listener), libc::ENOMEM)?;
        self.state = State::Listening;
        Ok(())
    }

    /// The local port, address and partition from which packets for `to` leave.
    fn find_source(&self, bound: Address, to: Address) -> Option<(&'static Port, Address, u16)> {
        let view = self.adapter.view;
        if let Some(port) = self.port {
            return Some((port, bound, self.pkey));
        }
        if is_wildcard(to) {
            return view
                .ports()
                .find(|port| view.is_up(port))
                .map(|port| (port, to, port.pkey | FULL_MEMBER));
        }
        let target = owner(view, to).map(|(port, _)| port);
        let own_target = target.filter(|target| view.ports().any(|port| port.index == target.index));
        // As in the kernel, the addresses decide, and not the cables.
        own_target.into_iter().chain(view.ports()).find_map(|port| match to {
            Address::Ib { gid, pkey } => {
                let has_prefix = port.transport == Transport::Ib && port.gids[0][..8] == gid[..8];
                let from = Address::Ib { gid: port.gids[0], pkey };
                (has_prefix && port.find_pkey(pkey).is_some()).then_some((port, from, pkey))
            }
            Address::Ip(ip) => {
                let (network, pkey) = port.networks().find(|(network, _)| network.contains(&ip))?;
                Some((port, Address::Ip(network.addr()), pkey))
            }
        })
    }

    /// Sets both ends of the connection. The error is that of the `ADDR_ERROR` event.
    fn resolve_ends(&mut self, devices: &mut Devices, local: End, to: (Address, u16)) -> Result {
        let view = self.adapter.view;
        let source = self.find_source(local.address, to.0).filter(|(port, ..)| view.is_up(port));
        let (port, address, pkey) = source.ok_or(EHOSTUNREACH)?;
        let target = if is_wildcard(to.0) { Some(port) } else { owner(view, to.0).map(|(port, _)| port) };
        let is_silent = view.fabric.wrong_route == WrongRoute::Silent;
        require(is_silent || target.is_none_or(|target| view.is_up(target)), EHOSTUNREACH)?;
        // A GID needs no resolution, so only the path query finds out that it cannot be reached.
        if let Address::Ip(ip) = to.0
            && !target.is_some_and(|target| view.is_up(target) && port.can_reach(target, pkey))
        {
            require(is_silent, EHOSTUNREACH)?;
            // A gateway answers the neighbour request for a routed address, and drops what follows.
            let is_on_link = port.networks().any(|(network, _)| network.contains(&ip));
            require(port.transport != Transport::Ib && !is_on_link, ETIMEDOUT)?;
        }
        self.attach(devices, port, pkey)?;
        self.local = Some(End { address, port: port.index, ..local });
        self.remote =
            Some(End { address: to.0, service: to.1, port: target.map_or(usize::MAX, |port| port.index) });
        self.show_addresses();
        Ok(())
    }

    fn resolve_address(
        &mut self,
        devices: &mut Devices,
        from: Option<(Address, u16)>,
        to: (Address, u16),
        timeout: Duration,
    ) -> Result {
        if self.state == State::Idle {
            let any = match to.0 {
                Address::Ip(IpAddr::V4(_)) => Address::Ip(Ipv4Addr::UNSPECIFIED.into()),
                Address::Ip(IpAddr::V6(_)) => Address::Ip(Ipv6Addr::UNSPECIFIED.into()),
                Address::Ib { pkey, .. } => Address::Ib { gid: Gid::default(), pkey },
            };
            let (address, service) = from.unwrap_or((any, 0));
            self.bind(devices, address, service, to.1)?;
        }
        let local = self.local.filter(|local| family(local.address) == family(to.0)).ok_or(EINVAL)?;
        valid(self.state == State::Bound)?;
        let error = self.resolve_ends(devices, local, to).err().unwrap_or(0);
        self.state = State::ResolvingAddress;
        match error {
            ETIMEDOUT => self.tell_self_later(timeout, Step::Address { error }),
            _ => self.tell_self(Step::Address { error }),
        }
        Ok(())
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_bind_addr(id: Handle<Id>, address: *const sockaddr) -> c_int {
    or_minus_one(|| {
        // SAFETY: the caller keeps to the manual.
        let (address, service) = unsafe { socket_address::read(address) }?;
        id.with("rdma_bind_addr", |connection, devices| connection.bind(devices, address, service, 0))
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_listen(id: Handle<Id>, _backlog: c_int) -> c_int {
    or_minus_one(|| id.with("rdma_listen", Connection::listen))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_resolve_addr(
    id: Handle<Id>,
    from: *const sockaddr,
    to: *const sockaddr,
    timeout_ms: u32,
) -> c_int {
    // SAFETY: the caller keeps to the manual.
    let (from, to) = unsafe { (socket_address::read(from), socket_address::read(to)) };
    let timeout = Duration::from_millis(timeout_ms.into());
    id.start("rdma_resolve_addr", |connection, devices| {
        connection.resolve_address(devices, from.ok(), to?, timeout)
    })
}
