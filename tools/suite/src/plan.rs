//! Which cases `make test` and `make soak` run where.

use std::process::Command;

use btl_verbs_soft_core::fabric::list_profiles;

use crate::case::Tier;
use crate::runner::Choice;
use crate::session::Run;
use crate::target::{Host, Pml};

/// Under pml/verbs and under ob1. The cases that do not depend on the PML run with the former.
type Tiers = [Option<Tier>; 2];

const NONE: Option<Tier> = None;
const SMOKE: Option<Tier> = Some(Tier::Smoke);
const QUICK: Option<Tier> = Some(Tier::Quick);
const STANDARD: Option<Tier> = Some(Tier::Standard);
const SOAK: Option<Tier> = Some(Tier::Soak);

/// The tiers of `make test` and of `make soak`.
const RUNS: [(&str, Host, Tiers, Tiers); 15] = [
    ("soft:ib", Host::V4, [STANDARD, QUICK], [SOAK, SOAK]),
    ("soft:ib", Host::V5, [STANDARD, STANDARD], [SOAK, SOAK]),
    ("soft:ib", Host::Conda, [SMOKE, SMOKE], [STANDARD, STANDARD]),
    ("soft:roce", Host::V4, [QUICK, SMOKE], [SOAK, STANDARD]),
    ("soft:iwarp", Host::V4, [QUICK, SMOKE], [SOAK, STANDARD]),
    ("soft:iwarp", Host::V5, [SMOKE, NONE], [STANDARD, QUICK]),
    ("soft:dual", Host::V4, [QUICK, SMOKE], [SOAK, STANDARD]),
    ("lab:rxe", Host::V4, [QUICK, SMOKE], [SOAK, STANDARD]),
    ("lab:rxe", Host::V5, [NONE, NONE], [STANDARD, QUICK]),
    ("lab:siw", Host::V4, [NONE, NONE], [STANDARD, QUICK]),
    ("lab:siw", Host::V5, [SMOKE, NONE], [SOAK, STANDARD]),
    ("lab:both", Host::V4, [NONE, NONE], [STANDARD, SMOKE]),
    ("lab:none", Host::V4, [SMOKE, NONE], [SOAK, SOAK]),
    ("soft:ib", Host::OldestConda4, [NONE, NONE], [QUICK, QUICK]),
    ("soft:ib", Host::OldestConda5, [NONE, NONE], [QUICK, QUICK]),
];

pub fn runs(soak: bool) -> Vec<Run> {
    let has_conda = Command::new("micromamba").arg("--version").output().is_ok();
    if !has_conda {
        eprintln!("NOT TESTED: conda-forge's Open MPI, because micromamba is not installed");
    }
    let profiles = list_profiles().map(|name| format!("soft:{name}"));
    let runs = RUNS.into_iter().filter(|(_, host, ..)| has_conda || !host.is_conda());
    let on_profiles = profiles.iter().map(|place| (place.as_str(), Host::V4, [SMOKE, NONE], [QUICK, QUICK]));
    on_profiles
        .chain(runs)
        .flat_map(|(place, host, testing, soaking)| {
            let on = place.parse().expect("the table holds only places");
            let tiers = [Pml::Verbs, Pml::Ob1].into_iter().zip(if soak { soaking } else { testing });
            let tiers = tiers.filter_map(|(pml, tier)| Some((pml, tier?)));
            Run::for_each_pml(&Choice { on, host: Some(host), stage: None }, tiers)
        })
        .collect()
}
