//! Settles on one `receive_queues` for all the ports in use, and fits the size limits to it.

use super::{Error, LaneKind, PortFacts};
use crate::{
    config::{DeviceIds, Located, ReceiveQueues, Settings},
    verbs::LinkKind,
};

/// Open MPI 5 aborts below this. Scripts for Open MPI 4 go down to 56.
const LEAST_EAGER_LIMIT: usize = 80;
const BUILT_IN: &str = "built-in";

pub(super) struct Layout {
    pub queues: ReceiveQueues,
    pub origin: String,
    pub eager_limit: usize,
    pub max_send_size: usize,
    pub longest_whole: usize,
    pub has_long_lane: bool,
}

pub(super) fn resolve(
    ports: &[&PortFacts],
    settings: &Settings,
    is_locking_limited: bool,
) -> Result<Layout, Error> {
    let eager_limit = settings.change("eager_limit").map(|_| settings.eager_limit.max(LEAST_EAGER_LIMIT));
    let users_size = settings.max_send_size.or(eager_limit);
    let tunings: Vec<_> = ports.iter().map(|port| port.resolve_tuning(settings).queues).collect();
    let wants_long_lane = users_size.is_none()
        && !is_locking_limited
        && tunings.iter().all(|tuning| tuning.large_message_queue);
    let (queues, origin) = match &settings.receive_queues {
        Some(queues) => (queues.clone(), settings.name_of("receive_queues")),
        None => match from_files(ports, settings)? {
            Some(Located { value, place }) => (value, place.to_string()),
            None => {
                let depths = ports.iter().map(|port| shared_depth(port)).filter(|&depth| depth != 0);
                let deepest = depths.min().unwrap_or(u32::MAX);
                let queues = match wants_long_lane {
                    true => ReceiveQueues::roomy(deepest),
                    false => ReceiveQueues::built_in(users_size.unwrap_or(0) as u32, deepest),
                };
                (queues, BUILT_IN.into())
            }
        },
    };
    ports.iter().try_for_each(|port| check_fit(&queues, &origin, port))?;

    let largest = queues.largest_size();
    let has_long_lane = wants_long_lane && origin == BUILT_IN;
    let in_parts = origin == BUILT_IN
        && !has_long_lane
        && match (eager_limit, settings.max_send_size) {
            (None, None) => tunings.iter().all(|tuning| tuning.eager_fragmentation),
            (eager_limit, _) => eager_limit > Some(largest),
        };
    let must_fit =
        [("eager_limit", eager_limit.filter(|_| !in_parts)), ("max_send_size", settings.max_send_size)];
    for (parameter, limit) in must_fit {
        if let Some(limit) = limit.filter(|&limit| limit > largest) {
            let name = settings.name_of(parameter);
            return Err(Error::BeyondQueues { name, limit, queues: queues.text, origin, largest });
        }
    }
    let requested_sizes =
        tunings.iter().map(|tuning| tuning.max_unfragmented_size).chain(settings.max_send_size);
    let longest_whole = requested_sizes.max().filter(|_| in_parts).map_or(largest, |size| size.min(largest));
    let max_send_size = settings.max_send_size.unwrap_or(longest_whole);
    let longest_eager = if in_parts { usize::MAX } else { max_send_size };
    let eager_limit =
        eager_limit.unwrap_or(if has_long_lane { largest } else { settings.eager_limit.min(longest_eager) });
    Ok(Layout { queues, origin, eager_limit, max_send_size, longest_whole, has_long_lane })
}

/// 0 where shared queues run as per-peer ones. iWARP ends a connection whose receiver has no buffer.
pub(super) fn shared_depth(port: &PortFacts) -> u32 {
    let limits = &port.device.limits;
    if port.link == LinkKind::IWarp || limits.max_srq <= 0 { 0 } else { count(limits.max_srq_wr) }
}

pub(super) fn count(limit: i32) -> u32 {
    limit.max(0).unsigned_abs()
}

fn from_files(ports: &[&PortFacts], settings: &Settings) -> Result<Option<Located<ReceiveQueues>>, Error> {
    let mut devices: Vec<_> =
        ports.iter().map(|port| &port.device).filter(|device| device.ids != DeviceIds::DEFAULT).collect();
    devices.sort_by_key(|device| &device.name);
    devices.dedup_by_key(|device| &device.name);
    let params = &settings.device_params;
    let own: Vec<_> = devices
        .iter()
        .filter_map(|device| Some((device, params.own_values(device.ids).receive_queues?)))
        .collect();
    let Some((_, first)) = own.first() else {
        return Ok(params.own_values(DeviceIds::DEFAULT).receive_queues);
    };
    if own.iter().all(|(_, queues)| queues.value == first.value) {
        return Ok(Some(first.clone()));
    }
    let lines = own.iter().map(|(device, Located { value, place })| {
        format!("{} ({}) has {} from {place}", device.name, device.ids, value.text)
    });
    Err(Error::Conflict(lines.collect()))
}

fn check_fit(queues: &ReceiveQueues, origin: &str, port: &PortFacts) -> Result<(), Error> {
    let demands = queues.lanes.iter().flat_map(|lane| {
        let depth = match lane.kind {
            LaneKind::PerPeer => {
                Some(("buffers for each peer", lane.window, count(port.device.limits.max_qp_wr)))
            }
            LaneKind::Shared { .. } if shared_depth(port) == 0 => None,
            LaneKind::Shared { depth, .. } => Some(("buffers in a shared queue", depth, shared_depth(port))),
        };
        depth.into_iter().chain([("bytes in a message", lane.size, port.max_message)])
    });
    demands.into_iter().find(|(_, wanted, most)| wanted > most).map_or(Ok(()), |(what, wanted, most)| {
        let (queues, origin, device) = (queues.text.clone(), origin.into(), port.device.name.clone());
        Err(Error::BeyondDevice { queues, origin, device, what, wanted, most })
    })
}
