//! The MTU, rate and priority of one port's connections.

use std::fmt::Display;

use super::{Error, PortFacts, Rail, RailAddress};
use crate::{
    config::{Ladder, Notice, Selector, Settings},
    verbs::LinkKind,
};

pub(super) fn rail(
    port: &PortFacts,
    device: usize,
    addresses: Vec<RailAddress>,
    settings: &Settings,
    notices: &mut Vec<Notice>,
) -> Result<Rail, Error> {
    let file = settings.device_params.values(port.device.ids);
    let mut rail = Rail {
        device,
        port: port.number,
        link: port.link,
        addresses,
        subnet_prefix: port.subnet_prefix(),
        mtu: port.mtu.code(),
        service_level: None,
        static_rate: None,
        type_of_service: settings.tos.or(file.tos.map(|tos| tos.value)),
        megabits: 0,
        max_message: port.max_message,
        rate: port.rate,
        wanted_rate: None,
        wanted_megabits: settings.bandwidth.of(&port.device.name, port.number),
    };
    let from_parameter = settings.mtu.map(|mtu| (mtu, settings.name_of("mtu")));
    let mtu = from_parameter.or(file.mtu.map(|mtu| (mtu.value, format!("mtu at {}", mtu.place))));
    if port.link == LinkKind::IWarp {
        let asked = [
            // openib's own file gives every card an MTU, which is no cause for a warning.
            mtu.map(|(_, origin)| (origin, settings.mtu.is_none())),
            settings.static_rate.map(|_| (settings.name_of("static_rate"), false)),
            settings.ib_service_level.map(|_| (settings.name_of("ib_service_level"), false)),
        ];
        notices.extend(asked.into_iter().flatten().map(|(origin, only_when_verbose)| Notice {
            text: format!("{origin} has no effect on {}: iWARP leaves the path to TCP.", port.name()),
            only_when_verbose,
        }));
    } else {
        if let Some((mtu, origin)) = mtu {
            rail.mtu = realize(mtu, port.mtu, origin, port)?.code();
        }
        if let Some(rate) = settings.static_rate {
            realize(rate, port.rate, settings.name_of("static_rate"), port)?;
        }
        (rail.wanted_rate, rail.service_level) = (settings.static_rate, settings.ib_service_level);
    }
    rail.set_rate(port.rate);
    Ok(rail)
}

fn realize<T: Ladder + Display>(
    wanted: Selector<T>,
    most: T,
    origin: String,
    port: &PortFacts,
) -> Result<T, Error> {
    wanted.choose(most).ok_or_else(|| Error::Unrealizable {
        origin,
        wanted: wanted.to_string(),
        port: port.name(),
        least: T::steps().next().unwrap_or(most).to_string(),
        most: most.to_string(),
    })
}
