//! The two phases themselves.

use super::{
    Device, Error, Plan, Port, PortFacts, Unused,
    choice::{choose, unknown_names},
    locality::read_node_rank,
    paths,
    queues::{self, count, shared_depth},
    rings::{get_max_cq_size, get_max_srq_depth},
    survey::{Survey, survey},
};
use crate::{
    config::{Notice, Settings},
    verbs::{self, Context, LinkKind, sys},
};

/// Fewer outstanding reads would leave a link idle.
const MIN_READ_DEPTH: u32 = 4;

/// Every port of the host. Nothing has been created on any of them.
#[derive(Clone)]
pub struct Discovered {
    /// Best first, used or not.
    pub ports: Vec<Port>,
    /// The devices and ports that could not be examined, and why.
    pub failures: Vec<String>,
    contexts: Vec<Context>,
    notices: Vec<Notice>,
}

pub fn discover(settings: &Settings) -> Result<Discovered, Error> {
    let Survey { contexts, ports, failures } = survey(settings)?;
    let mut notices = Vec::new();
    Ok(Discovered {
        ports: choose(ports, read_node_rank(), settings, &mut notices),
        failures,
        contexts,
        notices,
    })
}

impl Discovered {
    /// Chooses again without the device, so that another can take its place within `max_btls`.
    pub fn exclude_device(&mut self, name: &str, cause: verbs::Error, settings: &Settings) {
        let (mut candidates, mut excluded) = (Vec::new(), Vec::new());
        for port in self.ports.drain(..) {
            match port.usage {
                Err(Unused::DeviceFailed(_)) => excluded.push(port),
                _ if port.facts.device.name == name => {
                    excluded.push(Port { usage: Err(Unused::DeviceFailed(cause)), ..port })
                }
                _ => candidates.push(port.facts),
            }
        }
        self.notices.clear();
        self.ports = choose(candidates, read_node_rank(), settings, &mut self.notices);
        self.ports.extend(excluded);
    }

    pub fn resolve(self, settings: &Settings) -> Result<Plan, Error> {
        let Self { ports, failures, contexts, mut notices } = self;
        let unknown = unknown_names(&ports, settings);
        let unused = ports.iter().filter_map(|port| Some((port.facts.name(), port.usage.as_ref().err()?)));
        let mut reasons: Vec<_> =
            unused.map(|(name, why)| format!("{name}: {why}")).chain(failures).collect();
        let used: Vec<_> =
            ports.iter().filter_map(|port| Some((&port.facts, port.usage.as_ref().ok()?))).collect();
        if used.is_empty() {
            let misnamed = !unknown.is_empty();
            reasons.extend(unknown);
            return Err(Error::NoPort { reasons, misnamed });
        }
        notices.extend(unknown.into_iter().map(Notice::warning));
        notices.extend(reasons.iter().map(|reason| Notice::remark(format!("not using {reason}."))));

        let layout = queues::resolve(
            &used.iter().map(|&(facts, _)| facts).collect::<Vec<_>>(),
            settings,
            super::locked_memory_limit().is_some(),
        )?;
        let (mut devices, mut rails) = (Vec::<Device>::new(), Vec::new());
        for (port, addresses) in used {
            let index =
                devices.iter().position(|known| known.name == port.device.name).unwrap_or(devices.len());
            if index == devices.len() {
                let context = contexts.iter().find(|context| context.name() == port.device.name);
                devices.push(device(*context.ok_or(Error::NoDevice(None))?, port, settings));
            }
            rails.push(paths::rail(port, index, addresses.clone(), settings, &mut notices)?);
        }
        Ok(Plan {
            devices,
            rails,
            lanes: layout.queues.lanes,
            has_long_lane: layout.has_long_lane,
            receive_queues: layout.queues.text,
            receive_queues_source: layout.origin,
            eager_limit: layout.eager_limit,
            rndv_eager_limit: settings.rndv_eager_limit.min(layout.eager_limit),
            max_send_size: layout.max_send_size,
            longest_whole: layout.longest_whole,
            notices,
        })
    }
}

fn device(context: Context, port: &PortFacts, settings: &Settings) -> Device {
    let limits = &port.device.limits;
    let iwarp = port.link == LinkKind::IWarp;
    // An explicit `auto` overrides the files too.
    let max_inline = match settings.change("max_inline_data") {
        Some(_) => settings.max_inline_data,
        None => {
            settings.device_params.values(port.device.ids).max_inline_data.and_then(|inline| inline.value)
        }
    };
    let tuning = port.resolve_tuning(settings).device;
    let memlock_limit = super::locked_memory_limit().filter(|_| tuning.pinned_rings);
    // Some drivers report 0.
    let max_mr_size =
        usize::try_from(limits.max_mr_size).ok().filter(|&size| size != 0).unwrap_or(usize::MAX);
    Device {
        context,
        name: port.device.name.clone(),
        iwarp,
        tuning,
        atomics: !iwarp && matches!(limits.atomic_cap, sys::IBV_ATOMIC_HCA | sys::IBV_ATOMIC_GLOB),
        max_inline,
        max_queue_depth: count(limits.max_qp_wr),
        max_shared_depth: shared_depth(port).min(memlock_limit.map_or(u32::MAX, get_max_srq_depth)),
        max_completions: count(limits.max_cqe).min(memlock_limit.map_or(u32::MAX, get_max_cq_size)),
        max_queue_pairs: count(limits.max_qp),
        max_region_length: max_mr_size.min(tuning.max_registration_size),
        max_reads: choose_read_depth(limits, tuning.pooled_read_resources),
    }
}

/// All processes share a device's pool of responder resources, so each queue pair takes an equal part.
fn choose_read_depth(limits: &sys::ibv_device_attr, is_pooled: bool) -> u8 {
    let share = match count(limits.max_res_rd_atom) {
        pool @ 1.. if is_pooled => (pool / count(limits.max_qp).max(1)).max(MIN_READ_DEPTH),
        // Some drivers report no pool.
        _ => u32::MAX,
    };
    count(limits.max_qp_rd_atom.min(limits.max_qp_init_rd_atom)).min(share).try_into().unwrap_or(u8::MAX)
}
