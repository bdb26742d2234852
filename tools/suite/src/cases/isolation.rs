//! What shares a process with a worker: other instances, forked children, and an application that closes descriptors.

use btl_verbs_lab::Device;

use super::c_api::linked_and_run;
use crate::case::{Case, Tier};
use crate::target::{Place, Target};

const DESCRIPTOR_LOSS: &str = "can no longer follow its connections";
const TOGGLE_ADDRESS: &str = "ip address add 10.0.9.1/32 dev eth1 || ip address del 10.0.9.1/32 dev eth1";

fn create_api_case(name: &str, source: &str, arguments: &str, expected_output: &str) -> Case {
    let case = linked_and_run(name, source, &format!("./a.out {arguments}"));
    Case { name: format!("isolation/{name}"), ..case }.expect_output(expected_output)
}

fn list_event_cases(target: &Target) -> Vec<Case> {
    let create_case = |name: &str, arguments: &str| {
        let arguments = format!("\"$lib/openmpi/mca_btl_verbs.so\" {arguments}");
        create_api_case(name, "async_events", &arguments, "every event arrived")
    };
    // The library never lists devices by this call, so only the command triggers the event.
    let create_injected_case = |name, event: u32, text: &str| {
        create_case(name, &format!("port 'ibv_devices >/dev/null' '{text}'"))
            .fault(&format!("do='event', event={event}, on='ibv_get_device_list'"))
    };
    match target.place {
        _ if target.is_default_fabric() => vec![
            create_case("srq-limit-events", "srq-limit"),
            create_case("qp-error-events", "qp-error"),
            create_injected_case("port-events", 11, "soft0:1 has a new LID"),
            create_injected_case("device-events", 99, "soft0 reports event 99"),
        ],
        Place::Lab(Device::Rxe) => vec![
            create_case("srq-limit-events", "srq-limit").tier(Tier::Soak),
            create_case("port-events", &format!("port '{TOGGLE_ADDRESS}' 'rxe1:1 has a new GID table'"))
                .around("true", "ip address del 10.0.9.1/32 dev eth1 2>/dev/null")
                .tier(Tier::Soak),
        ],
        _ => Vec::new(),
    }
}

fn list_api_cases(target: &Target) -> Vec<Case> {
    let create_descriptor_case =
        |name, scenarios| create_api_case(name, "closed_descriptors", scenarios, "every scenario passed");
    let create_atomics_case =
        |count| create_api_case("mixed-atomics", "mixed_atomics", count, "no update was lost");
    let mut cases = list_event_cases(target);
    cases.extend([
        create_atomics_case("20000").fabric("dual").when(target.is_default_fabric()),
        create_atomics_case("200").when(matches!(target.place, Place::Lab(Device::Rxe))).tier(Tier::Soak),
        create_api_case("forked-child", "forked", "", "the parent is unharmed")
            .soak_when(!target.is_default_fabric()),
        create_descriptor_case("all-descriptors-closed", if target.is_soft() { "all" } else { "few" })
            .soak_when(!target.is_default_fabric()),
        create_descriptor_case("one-descriptor-closed", "single").soak_when(!target.is_default_fabric()),
    ]);
    cases
}

fn list_mpi_cases() -> [Case; 3] {
    let create_case = |name: &str, check: &str| {
        Case::checks(&format!("isolation/{name}"), &format!("closed_descriptors {check}"))
            .limit(60)
            .expect_message(DESCRIPTOR_LOSS)
            .forbid_output("FAILED")
    };
    let require_intact_file = |case: Case| {
        case.around("true", "cat replacement").expect_output("the application's bytes are intact")
    };
    [
        require_intact_file(create_case("descriptors-closed-before-receive", "receive")).expect_failure(),
        require_intact_file(create_case("descriptors-closed-before-finalize", "finalize"))
            .expect_failure()
            .may_warn(),
        // Open MPI's abort hangs without its descriptors, so it is the peer that ends the job.
        create_case("closefrom-under-mpi", "all").expect_failure().may_warn(),
    ]
}

pub fn cases(target: &Target) -> Vec<Case> {
    // The other release's root has no pkg-config, and Open MPI plays no part in the C API.
    let api_cases = list_api_cases(target).into_iter().map(|case| case.when(target.is_native()));
    let is_slow = !target.is_default_fabric() || target.is_secondary();
    api_cases.chain(list_mpi_cases().map(|case| case.soak_when(is_slow))).collect()
}
