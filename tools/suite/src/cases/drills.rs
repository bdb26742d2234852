//! Jobs without MPI, which cost so little that there can be thousands, and which must leave nothing even after a fault.

use super::schedule::{FABRICS, fail_call, lose_send, on_fabric, schedule};
use crate::case::{Case, Tier};
use crate::target::Target;

/// Most of a job that fails is spent asleep, in a time limit.
const AT_ONCE: usize = 32;
/// It also bounds how long a rank that closes waits for its peers.
const PATIENCE: &str = "OMPI_MCA_btl_verbs_connect_timeout";

fn swept(case: Case) -> Case {
    case.may_fail().at_once(AT_ONCE).env(None, PATIENCE, "2s")
}

pub fn cases(target: &Target) -> Vec<Case> {
    if !target.is_default_fabric() || !target.is_native() {
        return Vec::new();
    }
    let drill = |name: &str, options: &str| Case::drill(&format!("drills/{name}"), options).limit(60);
    let schedules = |count| drill(&format!("{count}-schedules"), "").rounds(count, schedule).at_once(AT_ONCE);
    let each_send = |rank| swept(drill(&format!("each-send-rank-{rank}"), "").fabric("dual"));
    let mut cases = vec![
        drill("40-cycles", "--cycles 40").ranks(3),
        schedules(10_000).tier(Tier::Soak),
        schedules(100).env(None, PATIENCE, "8s"),
        // The last send's failure is hidden from its sender, which closes and says goodbye on the other rail.
        each_send(0).sweep(lose_send::<0>).tier(Tier::Soak),
        each_send(1).sweep(lose_send::<1>),
    ];
    for fabric in FABRICS {
        let on = |name: &str, options| on_fabric(drill(&format!("{name}-{fabric}"), options), fabric);
        let each_call = |rank| {
            let case = swept(on(&format!("each-call-rank-{rank}"), ""));
            case.soak_when(rank == 1 || fabric != "dual")
        };
        cases.extend([
            on("1000-cycles", "--cycles 1000").ranks(3).tier(Tier::Soak),
            on("strangers", "--strangers 1600").when(["ib", "iwarp"].contains(&fabric)),
            each_call(0).sweep(fail_call::<0>),
            each_call(1).sweep(fail_call::<1>),
        ]);
    }
    cases
}
