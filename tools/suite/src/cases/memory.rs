//! Stale registrations, `fork`, and little locked memory.

use btl_verbs_lab::Device;

use crate::case::{Case, Tier, Variation};
use crate::target::{Place, Pml, Target};

const EVERY_RELEASE: &str =
    "munmap map-fixed mremap madvise brk shmat shared-file own-calls fork taken-at-once";

/// Applies to one rank, or to all with `None`.
pub fn limit_locked_memory(case: Case, rank: Option<usize>, kib: u32) -> Case {
    let case = case.env(rank, "LOCKED_KIB", &kib.to_string());
    // The soft adapter pins nothing, so it is told the limit that the kernel would enforce.
    if rank.is_none() { case.setting(&format!("registration_limit={}", kib << 10)) } else { case }
}

/// 2 to `MAX_RANKS` ranks under 1 to 8 MiB, but at least `KIB_PER_RANK` for each. The first rounds are the extremes.
fn draw_mix<const MAX_RANKS: u32, const KIB_PER_RANK: u32>(case: Case, round: u32) -> Case {
    let random = &mut fastrand::Rng::with_seed(round.into());
    let (ranks, kib) = match round {
        1 => (4, 1 << 10),
        2 => (MAX_RANKS, 1 << 10),
        3 => (2, 8 << 10),
        _ => (random.u32(2..=MAX_RANKS), random.u32(1 << 10..=8 << 10)),
    };
    let case = case.ranks(ranks as usize).env(None, "SEED", &round.to_string());
    limit_locked_memory(case, None, kib.max(ranks * KIB_PER_RANK))
}

pub fn cases(target: &Target) -> Vec<Case> {
    let count_devices =
        |case: Case| if target.has_two_rails() { case.env(None, "TWO_DEVICES", "1") } else { case };
    let limited = |name, checks, rank, kib| {
        count_devices(limit_locked_memory(Case::checks(name, &format!("locked_memory {checks}")), rank, kib))
    };
    // Without an SRQ every connection pins buffers, and with two devices everything counts twice.
    let draw_mix: Variation = match (target.is_lab(), target.is_default_fabric()) {
        (true, _) => draw_mix::<4, 0>,
        (_, true) => draw_mix::<16, 0>,
        _ => draw_mix::<16, 160>,
    };
    let mixes =
        |name, rounds| Case::checks(name, "locked_memory seeded-mix").rounds(rounds, draw_mix).limit(240);
    let tiny = |name, rank| limited(name, "every-size", rank, 64).may_fail().expect_message("ulimit -l");
    let footprint = |ranks| {
        Case::checks(&format!("memory/footprint-{ranks}-ranks"), "locked_memory footprint").ranks(ranks)
    };
    let copies_uncached = target.is_soft() || target.place == Place::Lab(Device::Siw);
    vec![
        count_devices(Case::checks("memory/stale", &format!("registrations cached {EVERY_RELEASE}"))).quick(),
        Case::checks("memory/stale-without-userfaultfd", &format!("registrations {EVERY_RELEASE}"))
            .env(None, "DENY_USERFAULTFD", "1")
            .soak_when(target.is_secondary()),
        Case::checks("memory/copied-without-userfaultfd", "zero_copy without-monitor")
            .env(None, "DENY_USERFAULTFD", "1")
            .when(copies_uncached),
        Case::checks("memory/copied-shared-mappings", "zero_copy shared-mappings").when(copies_uncached),
        Case::checks("memory/registered-on-one-device", "zero_copy one-device")
            .when(target.has_two_rails())
            .quick(),
        limited("memory/window-beyond-limit", "beyond-limit", None, 8 << 10)
            .expect_message("locked-memory limit is 8192 KiB")
            .expect_failure()
            .when(target.is_soft()),
        limited("memory/no-room-beside-window", "no-room", None, 8 << 10).tier(if target.is_soft() {
            Tier::Quick
        } else {
            Tier::Soak
        }),
        limited("memory/staged-gets", "staged-gets", None, 8 << 10).quick(),
        mixes(
            "memory/seeded-mixes",
            if target.is_default_fabric() && !target.is_secondary() { 4 } else { 1 },
        )
        .quick(),
        mixes("memory/40-seeded-mixes", if target.is_lab() { 8 } else { 40 }).tier(Tier::Soak),
        // The two larger queues do not fit, so their messages go in parts.
        limited("memory/queues-beyond-limit", "every-size many-buffers", None, 1 << 10)
            .mca("btl_verbs_receive_queues", "S,4096,16:P,60000,16:S,200000,256")
            .mca("btl_verbs_eager_limit", "200000")
            .when(target.is_default_fabric()),
        limited("memory/8-mib-locked", "large-window every-size many-buffers 256-mib", None, 8 << 10)
            .limit(300)
            .soak_when(target.is_secondary()),
        limited("memory/8-mib-locked-on-one-rank", "every-size many-buffers", Some(1), 8 << 10)
            .soak_when(target.is_lab() || target.is_secondary()),
        tiny("memory/64-kib-locked", None).soak_when(target.is_secondary()),
        // On iWARP the rank gets as far as connecting, and its peer may report the rejection too.
        tiny("memory/64-kib-locked-on-one-rank", Some(1)).may_warn().when(target.is_lab()).tier(Tier::Soak),
        Case::checks("memory/unaddressed-peers", "costs unaddressed-peers")
            .ranks(32)
            .when(target.is_default_fabric() && target.pml == Pml::Verbs)
            .soak_when(target.is_secondary()),
        footprint(2).quick().soak_when(target.is_lab()),
        footprint(64).when(target.is_soft()).limit(240).soak_when(target.is_secondary()),
    ]
}
