//! Point-to-point messages and their progress.

use std::path::Path;

use btl_verbs_lab::Device;

use crate::case::{Case, Tier};
use crate::target::{Place, Target};

const EVERY_SHAPE: &str = "messages sizes boundaries alignments strided read-only modes flood zero-copy";
const FEW_SHAPES: &str = "messages alignments strided flood zero-copy";
const CUDA_CHECKS: &str = "cuda sizes 64-mib modes persistent strided self sleeping-receiver bcast alltoall";

const QUEUES: [(&str, &str); 3] = [
    ("per-peer", "P,4096,8"),
    ("shared", "S,4096,16"),
    ("mixed", "P,128,256,192,128:S,2048,1024,1008,64:P,12288,32:S,65536,64,48,16"),
];

pub fn cases(target: &Target) -> Vec<Case> {
    let bursts = "progress before-connection lone-message then-sleep beyond-credits then-compute packing";
    let in_parts = |name, checks| {
        Case::checks(name, checks).mca("btl_verbs_eager_limit", "80k").mca("btl_verbs_max_send_size", "16376")
    };
    let mut cases = vec![
        Case::checks("messages/default", EVERY_SHAPE).smoke(),
        Case::checks("messages/64-mib", "messages 64-mib"),
        Case::checks("messages/3-ranks", FEW_SHAPES).ranks(3).when(!target.is_lab()).quick(),
        Case::checks("messages/8-ranks", FEW_SHAPES).ranks(8).when(!target.is_lab()).quick(),
        Case::checks("messages/same-host", "messages strided zero-copy").ranks(3).when(target.is_lab()),
        Case::checks("messages/self", FEW_SHAPES).ranks(1).mca("btl", "verbs").quick(),
        Case::checks("messages/striping", "messages striping").when(target.has_two_rails()).smoke(),
        Case::checks("messages/cable-shares", "messages striping cable-shares")
            .mca("btl_verbs_bandwidth", "rxe0=3000,siw0=3000,rxe1=1000,siw1=1000")
            .when(target.is_lab() && target.has_two_rails()),
        Case::checks("messages/above-4-gib", "messages above-4-gib").when(!target.is_lab()).tier(Tier::Soak),
        Case::checks("accelerator/copied", "accelerator messages from-the-host short-put")
            .when(!target.host.is_version_4())
            .quick(),
        Case::checks("accelerator/long-put", "accelerator long-put")
            .expect_message("is in accelerator memory")
            .expect_failure()
            .when(!target.host.is_version_4()),
        // Debian builds Open MPI without CUDA, and conda-forge's configuration disables it.
        Case::checks("accelerator/cuda", CUDA_CHECKS)
            .mca("opal_cuda_support", "1")
            .when(target.host.is_conda() && !target.is_lab() && Path::new("/dev/nvidiactl").exists()),
        Case::checks("messages/costs", "costs lone windows in-parts zero-copy")
            .when(target.is_default_fabric()),
        Case::checks("progress/default", bursts).bound().smoke(),
        in_parts("messages/in-parts", "messages alignments strided modes").when(target.is_lab()),
        Case::checks("messages/long-lane-on-one-rank", "messages sizes strided modes")
            .env(Some(1), "OMPI_MCA_btl_verbs_receive_queues", "S,16512,64")
            .when(target.is_lab())
            .quick(),
        // Soft-iWARP does not wake the receiver's event thread.
        in_parts("progress/sleeping-receiver", "progress sleeping-receiver parts-then-sleep")
            .when(target.is_default_fabric() || target.place == Place::Lab(Device::Rxe)),
        // Whether the shared queue empties before the event thread runs depends on the load.
        in_parts("progress/sleeping-receiver-under-load", "progress sleeping-receiver")
            .rounds(45, |case, _| case)
            .at_once(3)
            .when(target.is_default_fabric()),
        Case::checks("progress/few-credits", "progress before-connection then-sleep beyond-credits")
            .mca("btl_verbs_receive_queues", "P,4096,8")
            .quick(),
        Case::checks("threads/2-ranks", "threads messages one-sided").mca("mpi_yield_when_idle", "1").quick(),
        Case::checks("threads/4-ranks", "threads messages").ranks(4).when(!target.is_lab()),
    ];
    for (name, queues) in QUEUES {
        let case = |name: String, checks| Case::checks(&name, checks).mca("btl_verbs_receive_queues", queues);
        let tier = if target.is_lab() { Tier::Standard } else { Tier::Quick };
        cases.push(case(format!("messages/queues-{name}"), EVERY_SHAPE).tier(tier));
        cases.push(
            case(format!("messages/queues-{name}-64-mib"), "messages 64-mib")
                .soak_when(target.is_lab() || target.is_secondary()),
        );
    }
    cases
}
