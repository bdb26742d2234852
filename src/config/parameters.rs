//! The one table of parameters. `Settings`, MCA registration and `docs/parameters.md` all come from it.

use std::{ops::RangeInclusive, time::Duration};

use ipnet::IpNet;

use super::{
    Bandwidths, Change, DeviceParams, DeviceType, Mtu, Notice, PortName, Protocols, Rate, ReceiveQueues,
    Selector,
    ports::{networks, port_range},
    queues::LARGEST_SIZE,
    syntax::{Problem, Syntax, bytes, choice, clamped, flag, number, time},
};

pub struct Parameter {
    /// Without the `btl_verbs_` prefix.
    pub name: &'static str,
    pub default: &'static str,
    /// The MPI_T verbosity level, from 1 to 9.
    pub level: u8,
    /// What openib called it, preferred first.
    pub old_names: &'static [&'static str],
    help: &'static str,
    allowed: fn() -> String,
    pub(super) set: fn(&mut Settings, &str) -> Result<(), Problem>,
}

impl Parameter {
    /// In Markdown, like `allowed`.
    pub fn purpose(&self) -> &'static str {
        self.help.trim()
    }

    pub fn allowed(&self) -> String {
        (self.allowed)()
    }

    pub fn help_text(&self) -> String {
        format!("{} Takes {}.", self.purpose(), self.allowed()).replace('`', "")
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ForkSupport {
    Try,
    No,
    Require,
}

macro_rules! parameters {
    ($(
        $(#[doc = $help:literal])+
        $name:ident: $type:ty = $default:literal, level $level:literal, $syntax:expr $(, was $($old:ident)|+)?;
    )+) => {
        /// Read once, and not changed afterwards.
        #[derive(Debug, Clone)]
        pub struct Settings {
            $($(#[doc = $help])+ pub $name: $type,)+
            /// The contents of `device_param_files`.
            pub device_params: DeviceParams,
            /// For a front end whose handles hold fewer keys than the library's.
            pub max_devices: Option<usize>,
            /// What the user set, in the table's order.
            pub changes: Vec<Change>,
            pub notices: Vec<Notice>,
        }

        impl Default for Settings {
            fn default() -> Self {
                Self {
                    $($name: $syntax.read($default).expect("a test reads every default"),)+
                    device_params: DeviceParams::default(),
                    max_devices: None,
                    changes: Vec::new(),
                    notices: Vec::new(),
                }
            }
        }

        pub static PARAMETERS: &[Parameter] = &[$(Parameter {
            name: stringify!($name),
            default: $default,
            level: $level,
            old_names: &[$($(stringify!($old)),+)?],
            help: concat!($($help),+),
            allowed: || $syntax.allowed,
            set: |settings, text| ($syntax.parse)(text).map(|value| settings.$name = value),
        }),+];
    };
}

const ANY: usize = usize::MAX;

pub(super) fn inline_size() -> Syntax<Option<u32>> {
    number(0..=65536).or_auto()
}

parameters! {
    /// Print the ports that are used, why others are not, and each connection's attributes.
    verbose: bool = "false", level 1, flag(), was verbose;
    /// Print a summary of the traffic in `MPI_Finalize`.
    stats: bool = "false", level 1, flag();

    /// Use only these devices and ports.
    if_include: Vec<PortName> = "", level 1, PortName::list(), was if_include;
    /// Do not use these devices and ports.
    if_exclude: Vec<PortName> = "", level 1, PortName::list(), was if_exclude;
    /// Warn if `if_include` or `if_exclude` names a device or port that the host lacks.
    warn_nonexistent_if: bool = "true", level 3, flag(), was warn_nonexistent_if;
    /// Use only local addresses in these networks, and only ports that have one.
    ipaddr_include: Vec<IpNet> = "", level 1, networks(), was ipaddr_include;
    /// Do not use local addresses in these networks, nor ports that have no other.
    ipaddr_exclude: Vec<IpNet> = "", level 1, networks(), was ipaddr_exclude;
    /// Use only this kind of device. `ib` includes RoCE.
    device_type: DeviceType = "all", level 2, choice(&[
        (DeviceType::All, &["all"]),
        (DeviceType::Ib, &["ib", "infiniband"]),
        (DeviceType::RoCE, &["roce"]),
        (DeviceType::IWarp, &["iwarp", "iw"]),
    ]), was device_type;
    /// Use InfiniBand ports.
    allow_ib: bool = "true", level 3, flag(), was allow_ib;
    /// The most ports that a process uses. 1 turns multi-rail off.
    max_btls: Option<usize> = "auto", level 2, number(0..=65535).or_auto(), was max_btls;
    /// Do not put the ports on the nearest NUMA node first.
    ignore_locality: bool = "false", level 5, flag(), was ignore_locality;
    /// Use only ports and addresses in this InfiniBand partition. The membership bit is ignored.
    pkey: Option<u16> = "auto", level 3, number(0..=u16::MAX).or_auto(), was pkey | ib_pkey_val;
    /// Use only the address that belongs to this entry of each port's GID table.
    gid_index: Option<u16> = "auto", level 3, number(0..=u16::MAX).or_auto(), was gid_index;
    /// Try a peer's port even if it is on another subnet, as on routed RoCE.
    allow_different_subnets: bool = "true", level 3, flag(), was allow_different_subnets | rroce_enable;
    /// The rdmacm ports to listen on. Each rank needs two on each address.
    listen_ports: Option<RangeInclusive<u16>> = "auto", level 3, port_range().or_auto(), was connect_rdmacm_port;
    /// How long to try to connect to a peer.
    connect_timeout: Duration = "20s", level 5,
        time("s", Duration::from_millis(1)..=Duration::from_secs(86400)), was connect_rdmacm_resolve_timeout;

    /// The receive queues. It overrides the device files. With no value anywhere, it is
    /// `S,16512,1024,1020,24,16,4`. The device-file key `large_message_queue` adds a second queue to that.
    receive_queues: Option<ReceiveQueues> = "auto", level 4, ReceiveQueues::syntax().or_auto(), was receive_queues;
    /// Device files to read after the built-in one. A later file overrides an earlier one key by key.
    device_param_files: Vec<String> = "", level 4,
        Syntax::new("paths", |path| Some(path.to_owned())).list(':'), was device_param_files | hca_param_files;
    /// The longest message, with Open MPI's header, that is sent without a rendezvous. If `receive_queues`
    /// or `max_send_size` is set, or a device has `eager_fragmentation = no`, the default shrinks to fit. With the
    /// queue that `large_message_queue` adds, it is 131200. Less than 80 counts as 80.
    eager_limit: usize = "65664", level 4, bytes(56..=LARGEST_SIZE), was eager_limit;
    /// How much of a longer message goes with its rendezvous request.
    rndv_eager_limit: usize = "0", level 4, bytes(0..=LARGEST_SIZE), was rndv_eager_limit;
    /// The longest fragment that is sent. `auto` is the size of the largest receive queue, or the device-file key
    /// `max_unfragmented_size` where eager messages are fragmented.
    max_send_size: Option<usize> = "auto", level 4, bytes(128..=LARGEST_SIZE).or_auto(), was max_send_size;
    /// The most bytes to put in a work request itself. `auto` asks the device files, then tries the device.
    max_inline_data: Option<u32> = "auto", level 5, inline_size(), was max_inline_data | ib_max_inline_data;
    /// How long a message in a burst may wait for others to share its work request. 0 turns coalescing off.
    flush_delay: Duration = "400us", level 5, time("us", Duration::ZERO..=Duration::from_secs(1));
    /// The most unpinned memory for messages below the eager limit whose receivers have no room for them yet. Beyond it
    /// a send waits for its receiver.
    send_buffer_limit: usize = "64m", level 4, bytes(0..=ANY);
    /// The most send buffers of one size. `auto` is no limit.
    free_list_max: Option<u32> = "auto", level 5, number(1..=u32::MAX).or_auto(), was free_list_max;
    /// The least number of entries in a completion queue. It is rounded up to one below a power of two.
    cq_size: u32 = "1023", level 5, number(1..=u32::MAX), was cq_size | ib_cq_size;

    /// The operations to offer. `send` alone turns RDMA off.
    flags: Protocols = "send,put,get,atomics", level 5, Protocols::syntax(), was flags;
    /// The most memory to keep registered between transfers. 0 turns the registration cache off.
    cache_limit: usize = "1g", level 4, bytes(0..=ANY);
    /// The shortest transfer that is spread over several ports.
    stripe_threshold: usize = "256k", level 5, bytes(0..=ANY);
    /// How much of a message Open MPI's pipeline protocol sends by copying.
    rdma_pipeline_send_length: usize = "1m", level 6, bytes(0..=ANY), was rdma_pipeline_send_length;
    /// The size of the RDMA fragments of Open MPI's pipeline protocol.
    rdma_pipeline_frag_size: usize = "1m", level 6, bytes(1..=ANY), was rdma_pipeline_frag_size;
    /// The shortest message for which Open MPI's pipeline protocol uses RDMA.
    min_rdma_pipeline_size: Option<usize> = "auto", level 6, bytes(0..=ANY).or_auto(), was min_rdma_pipeline_size;
    /// Whether to protect registered memory from `fork`. With `require`, the transport does not run without.
    fork_support: ForkSupport = "try", level 3, choice(&[
        (ForkSupport::Try, &["try", "-1"]),
        (ForkSupport::No, &["no", "0", "false"]),
        (ForkSupport::Require, &["require", "1", "yes", "true"]),
    ]), was want_fork_support;

    /// The path MTU. `auto` asks the device files, then takes the port's. Not on iWARP.
    mtu: Option<Selector<Mtu>> = "auto", level 5, Mtu::syntax(Selector::Exactly).or_auto(), was mtu | ib_mtu;
    /// The rate at which a connection sends. `auto` is the route's. Not on iWARP.
    static_rate: Option<Selector<Rate>> = "auto", level 5, Rate::syntax().or_auto();
    /// The service level. `auto` is the route's. Not on iWARP.
    ib_service_level: Option<u8> = "auto", level 3, number(0..=15).or_auto(), was ib_service_level;
    /// The IP type of service (4 times the DSCP, plus the ECN bits), which picks the priority on RoCE.
    /// `auto` asks the device files, then takes the system's.
    tos: Option<u8> = "auto", level 3, number(0..=u8::MAX).or_auto();
    /// How long to wait for an acknowledgement: 4.096 us times 2 to this power. 0 is for ever.
    ib_timeout: u8 = "18", level 5, clamped(31), was ib_timeout;
    /// How often to send a packet again before the connection fails. Soft-RoCE takes 7 as for ever.
    ib_retry_count: u8 = "6", level 5, clamped(7), was ib_retry_count;
    /// How often to send again to a receiver that has no buffer. 7 is for ever.
    ib_rnr_retry: u8 = "7", level 6, clamped(7), was ib_rnr_retry;
    /// How long a sender waits for a receiver that has no buffer, as an InfiniBand timer code.
    ib_min_rnr_timer: u8 = "8", level 6, clamped(31), was ib_min_rnr_timer;

    /// The weight of each port when a transfer is spread. Without one, or with 0, it is the port's rate.
    bandwidth: Bandwidths = "", level 5, Bandwidths::syntax(), was bandwidth;
    /// The latency in microseconds by which Open MPI ranks this transport among others.
    latency: u32 = "2", level 5, number(0..=u32::MAX), was latency;
    /// Open MPI uses only the transports of the highest exclusivity that reach a peer.
    exclusivity: u32 = "2048", level 7, number(0..=u32::MAX), was exclusivity;
}
