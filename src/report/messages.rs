//! The texts of the worker's errors and diagnostics, each with its remedy. `docs/troubleshooting.md` lists them.

use std::fmt::{Display, Formatter, Result};

use super::host_name;
use crate::{
    cm::{AddPeerError, ConnectionAttributes, ConnectionError},
    config::Mtu,
    discovery::locked_memory_advice,
    memory::MemoryDomain,
    verbs::{self, CmAddress, PORT_IS_DOWN, Status, sys},
    worker::{ConnectionFailure, Diagnostic, Error, Path, StartError},
};

/// Follows the text of a panic.
pub const INTERNAL_ERROR: &str = "stopped by the internal error above. Please report it, with these lines.";

pub fn describe_registration_error(domain: &MemoryDomain, error: verbs::Error, length: usize) -> String {
    let remedy = match error.is_shortage() {
        true => locked_memory_advice(domain.limit_needed_for(length)),
        false if error.is_region_too_long() => get_region_length_remedy(domain),
        false => {
            "Check that it is ordinary memory of this process, and writable if it is to be filled.".to_owned()
        }
    };
    format!("cannot register a buffer on {}: {error}.\n{remedy}", host_name())
}

pub fn get_region_length_remedy(domain: &MemoryDomain) -> String {
    let max_length = domain.domains.iter().map(|pd| pd.policy.max_length).min().unwrap_or(0);
    format!(
        "A device in use registers at most {max_length} bytes at once. Use several smaller windows or regions, or leave \
         that device out with btl_verbs_if_exclude."
    )
}

impl Display for StartError {
    fn fmt(&self, out: &mut Formatter) -> Result {
        match self {
            Self::Discovery(error) => error.fmt(out),
            Self::Fork(error) => write!(
                out,
                "{error}, and btl_verbs_fork_support is `require`. Set it to `try` if the program does not fork."
            ),
            Self::DescriptorLost => out.write_str(
                "this process has closed file descriptors of btl-verbs or librdmacm, which cannot reopen its devices. \
                 Close unknown descriptors before the first use of RDMA, or call exec afterwards.",
            ),
            Self::Prepare { cause, devices, min_locked_bytes } => {
                let remedy = match cause.errno {
                    _ if cause.is_shortage() => &locked_memory_advice(*min_locked_bytes),
                    libc::EADDRINUSE => "Each rank needs two port numbers: widen btl_verbs_listen_ports.",
                    libc::EMFILE => "Raise the limit on open files with `ulimit -n`.",
                    _ => "Look in the kernel log for a fault of the device, or leave it out with btl_verbs_if_exclude.",
                };
                write!(out, "{cause} on {}.\n{remedy}", devices.join(", "))
            }
        }
    }
}

impl std::error::Error for StartError {}

impl Display for AddPeerError {
    fn fmt(&self, out: &mut Formatter) -> Result {
        let own = host_name();
        match self {
            Self::NoRoute { peer_host } => {
                write!(out, "no RDMA port of {own} shares a network with one of {peer_host}")
            }
            Self::QueueMismatch { own_queues, peer_host, peer_queues } => write!(
                out,
                "receive_queues has different sizes on two hosts.\n  {own}: {own_queues}\n  {peer_host}: {peer_queues}\n\
                 Give every rank the same sizes, for instance with --mca btl_verbs_receive_queues. Kinds and depths may \
                 differ."
            ),
            Self::Version(version) => write!(
                out,
                "a peer of {own} speaks version {version} of the protocol. Install the same btl-verbs on every host."
            ),
            Self::DamagedAddress => write!(out, "{own} was given a peer's address that is damaged"),
        }
    }
}

impl std::error::Error for AddPeerError {}

impl Display for Error {
    fn fmt(&self, out: &mut Formatter) -> Result {
        let own = host_name();
        let get_name = |host: &Option<Box<str>>| host.as_deref().unwrap_or("another host").to_owned();
        let describe_event_thread = |cause: &dyn Display| {
            format!(
                "{own} can no longer follow its connections: {cause}. Check that the program does not close descriptors \
                 that it did not open."
            )
        };
        match self {
            Self::ConnectionLost(failure) => {
                let remedy = match failure.last_port_event {
                    Some(PORT_IS_DOWN) => "Check the port, its cable and its switch.",
                    _ => &get_remedy(failure),
                };
                write!(out, "lost the connection {failure}\n{remedy}")
            }
            Self::ConnectTimedOut(failure) => {
                let remedy = match failure.cause {
                    ConnectionError::Call(_) | ConnectionError::Device(_) => &get_remedy(failure),
                    _ => {
                        "Check that the peer is running and has locked memory to spare, and that the two addresses reach \
                         each other (`rping` tries that). Leave out a port that leads elsewhere with btl_verbs_if_exclude."
                    }
                };
                write!(
                    out,
                    "could not connect within {:?} {failure}\n{remedy}",
                    failure.path.config.connect_timeout
                )
            }
            Self::PeerClosed { peer_host } => write!(
                out,
                "a rank on {own} has messages for one on {} that has already finalized.\nCheck that every send has its \
                 receive before MPI_Finalize.",
                get_name(peer_host)
            ),
            Self::CloseTimedOut { peer_host } => write!(
                out,
                "{own} closed before {} had taken all its messages.\nKeep the peer calling btl_verbs_progress, or raise \
                 btl_verbs_connect_timeout.",
                get_name(peer_host)
            ),
            Self::AddPeer(error) => error.fmt(out),
            Self::EventThread(cause) => out.write_str(&describe_event_thread(cause)),
            Self::DescriptorLost => {
                out.write_str(&describe_event_thread(&"one of its file descriptors was closed"))
            }
            Self::Panic => out.write_str(INTERNAL_ERROR),
        }
    }
}

/// The peer's host, the port, and the two addresses. A peer that was never added is known by its address alone.
fn get_names(Path { config, rail, peer_host, addresses }: &Path) -> [String; 4] {
    let [from, to] = addresses
        .map(|address: Option<CmAddress>| address.map_or("?".to_owned(), |address| address.to_string()));
    let port = format!("{}:{}", config.get_device_of(*rail).name, config.rails[*rail].port);
    [peer_host.as_deref().unwrap_or(&to).to_owned(), port, from, to]
}

impl Display for ConnectionFailure {
    fn fmt(&self, out: &mut Formatter) -> Result {
        let [peer, port, from, to] = get_names(&self.path);
        write!(out, "from {} to {peer} on {port} ({from} to {to}): {}.", host_name(), self.cause)?;
        self.last_port_event.map_or(Ok(()), |event| write!(out, " The port last reported that it {event}."))
    }
}

fn get_remedy(ConnectionFailure { path, cause, pinned_bytes, .. }: &ConnectionFailure) -> String {
    match cause {
        ConnectionError::Call(error) if error.is_shortage() => {
            let remedy = locked_memory_advice(pinned_bytes + path.config.estimate_min_locked_bytes());
            let device = path.config.get_device_of(path.rail);
            return match error.call {
                "ibv_create_qp" => format!(
                    "The ranks of a node share the {} queue pairs of {}, and each takes one for each peer and receive \
                     queue. {remedy}",
                    device.max_qp_count, device.name
                ),
                _ => remedy,
            };
        }
        ConnectionError::Completion(Status::RETRY_EXCEEDED) => {
            "The peer has died, or the link between the hosts is down or drops packets. Check both ports and the \
             switches. On a congested fabric, raise btl_verbs_ib_timeout."
        }
        ConnectionError::TimedOut(_) => {
            "The link between the hosts is down, or the peer's host is. Check both ports and the switches."
        }
        ConnectionError::Completion(Status::RECEIVER_NOT_READY) => {
            "The peer had no buffer for too long. Leave btl_verbs_ib_rnr_retry at 7, or use P queues."
        }
        _ if cause.is_disconnect() => {
            "The peer has probably crashed or been killed: look for its own error, and in its host's kernel log."
        }
        ConnectionError::Completion(Status::REMOTE_ACCESS) => {
            "The memory is not open to this rank. Check that the program frees no buffer or window that is still \
             in use, and stays within its bounds."
        }
        ConnectionError::MalformedFrame => {
            "Check that every host has the same btl-verbs, and that the program does not corrupt memory."
        }
        _ => {
            "Look in the kernel log of both hosts for a fault of the device or its driver, and check that the peer \
             is running."
        }
    }
    .to_owned()
}

impl Display for Diagnostic<'_> {
    fn fmt(&self, out: &mut Formatter) -> Result {
        match self {
            Self::Notice(notice) => out.write_str(&notice.text),
            Self::Error(error) => error.fmt(out),
            Self::DeviceDropped(error) => write!(out, "{} runs without a device: {error}", host_name()),
            Self::Connected { path, queue_index, attributes } => {
                let ([peer, port, from, to], size) = (get_names(path), path.config.queues[*queue_index].size);
                let ConnectionAttributes { listen_port, path: attr, max_inline, uses_srq } = attributes;
                write!(out, "connected to {peer} on {port} from {from} port={listen_port} to {to} ")?;
                match attr {
                    Some(Ok(attr)) => write_path_attributes(out, attr)?,
                    Some(Err(error)) => write!(out, "{error} ")?,
                    None => {}
                }
                write!(out, "inline={max_inline} queue={},{size}", if *uses_srq { 'S' } else { 'P' })
            }
            Self::AttemptFailed(failure) => write!(out, "an attempt to connect failed {failure}"),
            Self::PortEvent { device, port, event } => write!(out, "{device}:{port} {event}"),
            Self::UnknownEvent { device, code } => write!(out, "{device} reports event {code}"),
            Self::CacheDisabled(error) => write!(out, "registrations are not cached: {error}"),
        }
    }
}

fn write_path_attributes(out: &mut Formatter, attr: &sys::ibv_qp_attr) -> Result {
    write!(
        out,
        "mtu={} sl={} static_rate={} traffic_class={} pkey_index={} timeout={} retry_count={} rnr_retry={} \
         min_rnr_timer={} ",
        Mtu::from_code(attr.path_mtu).map_or(0, Mtu::bytes),
        attr.ah_attr.sl,
        attr.ah_attr.static_rate,
        attr.ah_attr.grh.traffic_class,
        attr.pkey_index,
        attr.timeout,
        attr.retry_cnt,
        attr.rnr_retry,
        attr.min_rnr_timer,
    )
}
