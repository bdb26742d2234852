//! Sends complete without their receiver, and what was reported as sent is delivered or its loss is reported.

use super::faults::{LOSE, MEND};
use crate::case::{Case, Tier};
use crate::target::{Place, Target};

const FINALIZED: &str = "has already finalized";

pub fn cases(target: &Target) -> Vec<Case> {
    let finalizing = |name: &str, check: &str| {
        Case::checks(&format!("delivery/{name}"), &format!("finalize {check}")).mca("async_mpi_finalize", "1")
    };
    let broken_link = |name, check| {
        let case = finalizing(name, check).limit(60).expect_failure().expect_message("lost the connection");
        let case = case.forbid_output("FAILED");
        match &target.place {
            Place::Lab(_) => case
                .mca("btl_verbs_ipaddr_include", "10.0.1.0/24")
                .env(None, "FAULT", &format!("{LOSE} 100%"))
                .around("true", &format!("rsh h2 {MEND}"))
                .tier(Tier::Soak),
            _ => case
                .mca("btl_verbs_ib_timeout", "12")
                .env(None, "FAULT", "STRUCK=1 ibv_devinfo >/dev/null")
                .fault("do='port_down', on='ibv_open_device', env={STRUCK='1'}")
                .when(target.is_default_fabric()),
        }
    };
    vec![
        Case::checks("delivery/absent-receiver", "send_buffer before-connection every-mode beyond-limit")
            .mca("btl_verbs_send_buffer_limit", "8m")
            .smoke(),
        Case::checks("delivery/default-send-buffer-limit", "send_buffer beyond-limit")
            .when(target.is_default_fabric()),
        finalizing("finalize-before-receiver-wakes", "sleeping-receiver")
            .mca("btl_verbs_connect_timeout", if target.is_lab() { "3s" } else { "1s" })
            .env(None, "SLEEP_SECONDS", if target.is_lab() { "6" } else { "2" })
            .expect_output("all messages arrived")
            .soak_when(!target.is_default_fabric()),
        broken_link("link-breaks-while-closing", "broken-link"),
        broken_link("lost-before-async-finalize", "lost-messages").soak_when(target.is_secondary()),
        // Open MPI 5 ignores a transport's error in MPI_Finalize.
        broken_link("lost-before-finalize", "lost-messages")
            .mca("async_mpi_finalize", "0")
            .soak_when(target.host.is_version_4()),
        finalizing("receiver-finalizes-first", "finalized-receiver")
            .expect_message(FINALIZED)
            .soak_when(!target.is_default_fabric()),
        finalizing("send-to-finalized-rank", "late-send")
            .expect_failure()
            .expect_message(FINALIZED)
            .forbid_output("FAILED")
            .soak_when(!target.is_default_fabric() || target.is_secondary()),
    ]
}
