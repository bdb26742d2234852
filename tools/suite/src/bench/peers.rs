//! The transports that are measured: ours with its defaults, and each other with its best settings.

use anyhow::{Result, bail};
use btl_verbs_lab::Device;
use btl_verbs_lab::command::output_of;

use super::{openib, perftest};
use crate::case::{Case, Settings};
use crate::job::{Launch, checkout};
use crate::target::{Host, Place};

/// Keeps UCX from going round the device.
const VERBS_ONLY: &str = "rc_verbs,ud_verbs,self";

/// The part that compares ours over shared memory with ob1 over shared memory alone. No rival runs it.
pub const SHARED_MEMORY_PART: &str = "shared-memory";
/// The part that compares pml/verbs with ob1, both over TCP alone.
pub const TCP_PART: &str = "tcp";
/// The part that counts idle progress with 64 connections. It is slow to start, so only ours runs it.
pub const CONNECTIONS_PART: &str = "64-connections";
/// The part that compares large messages with and without the registration cache. No rival runs it.
pub const NO_CACHE_PART: &str = "without-cache";
const NO_CACHE_PEER: &str = "verbs, no cache";
/// Open MPI's shared-memory BTL alone.
pub const SHARED_MEMORY_PEER: &str = "shared memory";
/// Open MPI's TCP BTL alone.
pub const TCP_PEER: &str = "TCP";

pub struct Peer {
    pub name: &'static str,
    pub role: Role,
    /// The Open MPI that it needs, if not the benchmark's own.
    pub host: Option<Host>,
    /// A sentence for under the tables.
    pub note: Option<&'static str>,
    /// The one part that it runs, if not all.
    only_part: Option<&'static str>,
    /// Variables for each rank.
    settings: Settings,
    /// The one job of a peer that is not an MPI transport, which takes the place of the part with its name.
    own_job: Option<Case>,
}

#[derive(Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    /// pml/verbs, whose lead the tables give.
    Ours,
    /// ob1 over btl/verbs.
    #[serde(rename = "ours-ob1")]
    OursUnderOb1,
    /// Another RDMA transport.
    Rival,
    /// Not an RDMA transport for MPI, and there for scale.
    Scale,
}

impl Role {
    pub fn is_ours(self) -> bool {
        matches!(self, Self::Ours | Self::OursUnderOb1)
    }
}

impl Peer {
    fn new(name: &'static str, role: Role) -> Self {
        let settings = Settings::new();
        Self { name, role, host: None, note: None, only_part: None, settings, own_job: None }
            .mca("pml", "ob1")
    }

    fn env(mut self, name: &str, value: &str) -> Self {
        self.settings.insert(name.to_owned(), value.to_owned());
        self
    }

    fn mca(self, name: &str, value: &str) -> Self {
        self.env(&format!("OMPI_MCA_{name}"), value)
    }

    /// Its name for `--peers`, such as `openib-coalescing`.
    fn format_key(&self) -> String {
        self.name.to_lowercase().replace(',', "").replace(' ', "-")
    }

    /// `None` if it has no share in this part.
    pub fn adapt(&self, part: &Case) -> Option<Case> {
        let is_excluded = match part.name.as_str() {
            SHARED_MEMORY_PART => !self.role.is_ours() && self.name != SHARED_MEMORY_PEER,
            TCP_PART => self.role != Role::Ours && self.name != TCP_PEER,
            CONNECTIONS_PART => !self.role.is_ours(),
            NO_CACHE_PART => !self.role.is_ours() && self.name != NO_CACHE_PEER,
            _ => false,
        };
        if is_excluded || self.only_part.is_some_and(|name| name != part.name) {
            return None;
        }
        let case = Some(self.own_job.as_ref().unwrap_or(part)).filter(|case| case.name == part.name)?.clone();
        let case = self.settings.iter().fold(case, |case, (name, value)| case.env(None, name, value));
        Some(if self.role.is_ours() { case } else { case.not_ours() })
    }
}

/// Keeps ours and the peers that `keys` name, or all if `keys` is empty. The baselines of the parts that have no
/// rival stay for those parts.
pub fn select_peers(mut peers: Vec<Peer>, keys: &[String]) -> Result<Vec<Peer>> {
    let known_keys: Vec<_> = peers.iter().map(Peer::format_key).collect();
    if let Some(key) = keys.iter().find(|key| !known_keys.contains(key)) {
        bail!("--peers has the unknown peer {key:?}; expected some of {}", known_keys.join(","));
    }
    peers.retain_mut(|peer| {
        if keys.is_empty() || peer.role.is_ours() || keys.contains(&peer.format_key()) {
            return true;
        }
        peer.only_part = match peer.name {
            SHARED_MEMORY_PEER => Some(SHARED_MEMORY_PART),
            TCP_PEER => Some(TCP_PART),
            _ => None,
        };
        peer.only_part.is_some()
    });
    Ok(peers)
}

pub fn list_ours() -> Vec<Peer> {
    vec![Peer::new("verbs", Role::Ours).mca("pml", "verbs"), Peer::new("verbs-ob1", Role::OursUnderOb1)]
}

/// openib with `P,65536,64`, and with coalescing. Open MPI 5 has none.
pub fn openibs(launch: &Launch) -> Result<Vec<Peer>> {
    if launch.target.host != Host::V4 {
        return Ok(Vec::new());
    }
    let openib = |name| {
        // Debian switches off osc/pt2pt, which is needed where the card has no atomics.
        Peer::new(name, Role::Rival)
            .mca("btl", "openib,self")
            .mca("btl_openib_allow_ib", "1")
            .mca("btl_openib_warn_no_device_params_found", "0")
            .mca("osc", "^ucx")
    };
    let coalescing = openib("openib, coalescing").mca("btl_openib_use_message_coalescing", "1");
    if !launch.target.is_lab() {
        return Ok(vec![openib("openib"), coalescing]);
    }
    let components = format!("{}:SYSTEM_DEFAULT", openib::build(&launch.installation)?.display());
    // On Soft-RoCE it crashes with more inline data than this, and under osc/rdma. Soft-iWARP offers less.
    let inline = if launch.target.place == Place::Lab(Device::Rxe) { "128" } else { "64" };
    let over_rdmacm = |peer: Peer, queues| {
        peer.mca("opal_mca_base_component_path", &components)
            .mca("btl_openib_cpc_include", "rdmacm")
            .mca("btl_openib_max_inline_data", inline)
            .mca("osc", "pt2pt")
            .mca("btl_openib_receive_queues", queues)
    };
    Ok(vec![over_rdmacm(openib("openib"), "P,65536,64"), over_rdmacm(coalescing, "P,12288,8:P,65536,64")])
}

fn c_api(launch: &Launch) -> Result<Case> {
    let (stage, mut compiler) = (launch.stage.display(), launch.installation.command(&["gcc".to_owned()]));
    compiler
        .args(["-O2", "-o"])
        .arg(launch.programs.join("api_speed"))
        .arg(checkout()?.join("c-tests/api/speed.c"));
    compiler.args([
        format!("-I{stage}/include"),
        format!("-L{stage}/lib"),
        format!("-Wl,-rpath,{stage}/lib"),
    ]);
    output_of(compiler.arg("-lbtl_verbs"))?;
    let job = Case::foreign("messages", "c-tests/api_speed latency rate two-way-rate bandwidth one-sided");
    Ok(job.env(None, "EVERY_SIZE", "1").bound().limit(300))
}

pub fn all(launch: &Launch) -> Result<Vec<Peer>> {
    let mut peers = list_ours();
    let no_cache = Peer::new(NO_CACHE_PEER, Role::Scale).mca("pml", "verbs").env("DENY_USERFAULTFD", "1");
    peers.push(Peer { only_part: Some(NO_CACHE_PART), ..no_cache });
    peers.extend(openibs(launch)?);
    let libfabric = Peer::new("libfabric", Role::Rival)
        .mca("pml", "cm")
        .mca("btl", "self")
        .mca("osc", "^ucx")
        .mca("mtl", "ofi")
        .mca("mtl_ofi_provider_include", "verbs")
        .env("FI_OFI_RXM_CM_PROGRESS_INTERVAL", "100");
    let ucx = Peer::new("UCX", Role::Rival)
        .mca("pml", "ucx")
        .mca("btl", "self")
        .mca("osc", "ucx")
        .mca("pml_ucx_tls", "any")
        .mca("pml_ucx_devices", "any");
    let over_rc_verbs = |ucx: Peer| Peer {
        note: Some("UCX runs `rc_verbs` here, not its Mellanox-only transports (`rc_mlx5`, `dc_mlx5`)."),
        ..ucx.env("UCX_TLS", VERBS_ONLY)
    };
    let scale = |name, btl| Peer::new(name, Role::Scale).mca("btl", btl).mca("osc", "^ucx");
    let tcp = scale(TCP_PEER, "tcp,self");
    match launch.target.place {
        Place::Soft(_) => {
            // An RDMA write is a system call there, so openib's ring of eager writes may be a loss.
            let without_ring = openibs(launch)?.into_iter().next().map(|openib| Peer {
                name: "openib, no eager RDMA",
                ..openib.mca("btl_openib_use_eager_rdma", "0")
            });
            peers.extend(without_ring);
            peers.push(over_rc_verbs(ucx));
            peers.push(scale(SHARED_MEMORY_PEER, "vader,self"));
            peers.push(Peer { only_part: Some(TCP_PART), ..tcp });
        }
        Place::Lab(device) => {
            // The default asks for a larger completion queue than Soft-RoCE has.
            peers.push(libfabric.env("FI_UNIVERSE_SIZE", "8"));
            if device == Device::Rxe {
                // Debian's UCX times out on Soft-RoCE, and conda-forge's is newer.
                let ucx = over_rc_verbs(ucx).env("UCX_IB_GID_INDEX", "1");
                peers.push(Peer { host: Some(Host::Conda), ..ucx });
            }
            peers.push(tcp);
        }
        Place::Hosts(_) => peers.extend([libfabric, ucx, tcp]),
    }
    let apart = |name, job| Peer { own_job: Some(job), ..Peer::new(name, Role::Scale) };
    peers.push(apart("verbs, C API", c_api(launch)?));
    peers.extend(launch.target.is_native().then(|| apart("perftest", perftest::case(&launch.target))));
    Ok(peers)
}
