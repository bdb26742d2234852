//! Which connections open, and which transport carries what.

use crate::case::{Case, Tier};
use crate::target::Target;

pub fn cases(target: &Target) -> Vec<Case> {
    let case = |check: &str| Case::checks(&format!("connections/{check}"), &format!("connections {check}"));
    let all_at_once =
        |ranks| Case::checks(&format!("connections/{ranks}-at-once"), "connections all-at-once").ranks(ranks);
    vec![
        case("computing-peer").quick(),
        all_at_once(2).quick(),
        all_at_once(8).when(!target.is_lab()).quick(),
        all_at_once(64).when(target.is_soft()).limit(240).soak_when(target.is_secondary()),
        // On few cores a rank can exit before mpirun has seen it finalize. The soft adapter's leak check shows that it has.
        all_at_once(256)
            .mca("orte_allowed_exit_without_sync", "1")
            .when(target.is_default_fabric() && !target.is_secondary())
            .limit(1800)
            .tier(Tier::Soak),
        case("ring").ranks(if target.is_lab() { 4 } else { 6 }).quick().soak_when(target.is_lab()),
        // Open MPI 5 takes vader as another name for sm.
        case("beside-shared-memory").ranks(4).mca("btl", "verbs,vader,self"),
        case("beside-tcp")
            .ranks(4)
            .mca("btl", "verbs,tcp,self")
            .env(Some(3), "OMPI_MCA_btl", "tcp,self")
            // Under Open MPI 5 it waits 30 s for the address of rank 3.
            .soak_when(target.is_secondary()),
    ]
}
