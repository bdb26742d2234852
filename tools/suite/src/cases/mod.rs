//! The one list of cases. Each file is a topic, and gives its cases for a target.

mod address_space;
mod async_progress;
mod c_api;
mod cards;
mod commands;
mod configuration;
mod connections;
mod delivery;
mod drills;
mod drivers;
mod faults;
mod foreign;
mod injected;
mod instructions;
mod isolation;
mod loading;
mod memory;
mod messages;
mod offsets;
mod one_sided;
mod point_to_point;
mod processes;
mod schedule;
mod topologies;
mod ulfm;

use crate::case::Case;
use crate::target::Target;

const TOPICS: &[fn(&Target) -> Vec<Case>] = &[
    loading::cases,
    offsets::cases,
    messages::cases,
    point_to_point::cases,
    async_progress::cases,
    delivery::cases,
    connections::cases,
    one_sided::cases,
    processes::cases,
    memory::cases,
    address_space::cases,
    cards::cases,
    drivers::cases,
    topologies::cases,
    configuration::cases,
    commands::cases,
    c_api::cases,
    isolation::cases,
    instructions::cases,
    faults::cases,
    ulfm::cases,
    injected::cases,
    drills::cases,
    foreign::cases,
];

pub fn for_target(target: &Target) -> Vec<Case> {
    let all = TOPICS.iter().flat_map(|topic| topic(target));
    all.filter(|case| case.applies && target.suits(case.needs_device))
        .map(|case| case.with_target_pml(target.pml))
        .collect()
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::target::{Host, Pml};

    /// A case's name is also its directory.
    #[test]
    fn names_are_distinct() {
        for place in ["soft:ib", "soft:dual", "lab:rxe", "hosts:a,b"] {
            let mut names = HashSet::new();
            for case in for_target(&Target { place: place.parse().unwrap(), host: Host::V5, pml: Pml::Verbs })
            {
                assert!(names.insert(case.name.clone()), "{} is listed twice on {place}", case.name);
            }
        }
    }

    #[test]
    fn the_target_pml_applies_unless_a_case_chooses_its_own() {
        let cases =
            for_target(&Target { place: "soft:ib".parse().unwrap(), host: Host::V5, pml: Pml::Verbs });
        let get_pml = |name| cases.iter().find(|case| case.name == name).unwrap().mca["pml"].as_str();
        assert_eq!(
            ["messages/default", "hpcc/4-ranks", "ulfm/window"].map(get_pml),
            ["verbs", "verbs", "ob1"]
        );
    }
}
