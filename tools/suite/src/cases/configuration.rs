//! Settings have their effect, under our names and under openib's.

use btl_verbs_lab::Device;

use crate::case::Case;
use crate::target::{Host, Place, Target};

const TRAFFIC: &str = "messages alignments zero-copy";
const OPENIB_FILE: &str = "/usr/share/openmpi/mca-btl-openib-device-params.ini";

pub fn cases(target: &Target) -> Vec<Case> {
    match target.place {
        _ if target.is_default_fabric() => {
            [two_cards(), queues(target), names(), ports(), addresses(), paths(), queue_pair()].concat()
        }
        Place::Lab(Device::Rxe) => [queue_pair(), soft_roce()].concat(),
        Place::Lab(Device::Both) => soft_roce_beside_soft_iwarp(),
        _ => Vec::new(),
    }
}

/// `settings` holds words such as `verbs_mtu=2048`.
fn job(name: &str, checks: &str, settings: &str) -> Case {
    let pairs = settings.split_whitespace().filter_map(|pair| pair.split_once('='));
    let case = Case::checks(&format!("configuration/{name}"), checks);
    pairs.fold(case, |case, (name, value)| case.mca(&format!("btl_{name}"), value))
}

/// The queue pairs report each of `shown`.
fn showing(name: &str, settings: &str, shown: &[&str]) -> Case {
    let case = job(name, "connections all-at-once", settings).mca("btl_verbs_verbose", "1").may_warn();
    shown.iter().fold(case, |case, text| case.expect_output(text))
}

/// The component withdraws with one message, leaves nothing behind, and TCP carries the job.
fn refused(name: &str, settings: &str, message: &str) -> Case {
    job(name, "connections without-verbs", settings).mca("btl", "verbs,tcp,self").expect_message(message)
}

/// Each section takes four lines, and `line` is the last.
fn with_sections(case: Case, sections: &[(u32, u32, &str)]) -> Case {
    let section = |(vendor, part, line): &(_, _, _)| {
        format!("[card]\nvendor_id={vendor}\nvendor_part_id={part}\n{line}\n")
    };
    case.file("site.ini", &sections.iter().map(section).collect::<String>())
        .mca("btl_verbs_device_param_files", "site.ini")
}

/// Card `softN` has vendor id 1 and part id N. Each port is on a subnet of its own, 198.18.`N + port - 1`.0.
fn card(number: usize, keys: &str, ports: &[&str]) -> String {
    let port = |(subnet, keys): (usize, &&str)| {
        let address = format!("addresses = ['198.18.{subnet}.1/24']\n");
        format!(
            "[[card.port]]\nsubnet = {subnet}\n{}{keys}\n",
            if keys.starts_with("addresses") { "" } else { &address }
        )
    };
    let ports: String = (number..).zip(ports).map(port).collect();
    format!("[[card]]\nname = 'soft{number}'\nvendor_id = 1\npart_id = {number}\n{keys}\n{ports}")
}

fn on(case: Case, cards: &[&str]) -> Case {
    case.file("fabric.toml", &cards.concat()).fabric("fabric.toml")
}

fn two_cards() -> Vec<Case> {
    let (first, second, down) = (card(0, "", &[""]), card(1, "", &[""]), card(1, "", &["state = 'down'"]));
    let small = (1, 0, "receive_queues = P,4096,16");
    let large = (1, 1, "receive_queues = S,8192,32");
    let mut cases = Vec::new();
    for (order, cards) in [("", [&*first, &*second]), ("-reversed", [&*second, &*first])] {
        let name = |name| format!("{name}{order}");
        let conflict = refused(&name("conflict"), "", "conflicting receive_queues")
            .expect_output("soft0 (vendor_id 0x0001, vendor_part_id 0) has P,4096,16 from site.ini:4")
            .expect_output("soft1 (vendor_id 0x0001, vendor_part_id 1) has S,8192,32 from site.ini:8")
            .expect_output("set btl_verbs_receive_queues");
        let agreement = job(&name("agreement"), "messages alignments striping", "");
        let both = [
            with_sections(conflict, &[small, large]).quick(),
            with_sections(agreement, &[small, (1, 1, "receive_queues = P,4096,16,12,8,4")]),
            with_sections(
                showing(&name("override"), "openib_receive_queues=S,2048,64", &["queue=S,2048"]),
                &[small, large],
            ),
            with_sections(
                showing(&name("one-excluded"), "openib_if_exclude=soft0", &["queue=S,8192"]),
                &[small, large],
            ),
            with_sections(
                showing(&name("one-without-value"), "", &["queue=S,8192"]),
                &[large, (0, 0, "receive_queues = P,512,8")],
            ),
        ];
        cases.extend(both.map(|case| on(case, &cards)));
    }
    cases.push(on(
        with_sections(showing("one-down", "", &["queue=P,4096"]), &[small, large]),
        &[&first, &down],
    ));
    cases
}

fn queues(target: &Target) -> Vec<Case> {
    let recipe =
        "P,65536,256,192,128:S,128,256,192,128:S,2048,1024,1008,64:S,12288,1024,1008,64:S,65536,1024,1008,64";
    let gaps = "P,256,256::S,128,256,192,128:S,2048,1024,1008,64:S,12288,1024,1008,64:S,131072,1024,1008,64";
    let with = |name, queues: &str| {
        job(name, "messages boundaries flood", &format!("openib_receive_queues={queues}"))
    };
    let by_rank = |case: Case, first, second| {
        let name = "OMPI_MCA_btl_verbs_receive_queues";
        case.env(Some(0), name, first).env(Some(1), name, second)
    };
    let chelsio = card(0, "transport = 'iwarp'", &[""])
        .replace("vendor_id = 1\npart_id = 0", "vendor_id = 0x1425\npart_id = 0x5401");
    vec![
        with("roce-recipe", recipe).mca("btl_openib_cpc_include", "rdmacm").fabric("roce").quick(),
        with("empty-queue", gaps),
        with("xrc", "X,4096,1024:X,12288,512:X,65536,512"),
        job(
            "largest-queue",
            "messages 64-mib",
            "verbs_receive_queues=P,8m,4 verbs_eager_limit=8m verbs_flags=send",
        ),
        with("smallest-queue", "P,128,4"),
        with("shared-on-iwarp", "S,4096,1024:S,12288,512:S,65536,512").fabric("iwarp"),
        showing("shared-without-srq", "verbs_receive_queues=S,4096,64", &["queue=P,4096"]).fabric("roce"),
        job("small-eager-limit", "messages boundaries alignments", "openib_eager_limit=56"),
        job(
            "large-eager-limit",
            "messages boundaries flood",
            "openib_eager_limit=64k openib_rndv_eager_limit=64k",
        ),
        by_rank(job("peers-of-other-kind", "messages alignments flood", ""), "P,4096,8", "S,4096,64"),
        by_rank(job("peers-spelt-otherwise", TRAFFIC, ""), "P,65536,64", "P,65536,64,48,32,4"),
        job("peers-with-other-files", TRAFFIC, "")
            .file("one.ini", "[card]\nvendor_id=0\nvendor_part_id=0\nreceive_queues = P,4096,8\n")
            .env(Some(1), "OMPI_MCA_btl_verbs_device_param_files", "one.ini")
            .expect_failure()
            .expect_message("different sizes on two hosts")
            .expect_output("P,4096,8"),
        by_rank(job("peers-of-other-size", TRAFFIC, ""), "P,4096,8", "P,8192,8")
            .expect_failure()
            .may_warn()
            .expect_output("P,4096,8")
            .expect_output("P,8192,8"),
        refused(
            "limit-above-queue",
            "verbs_receive_queues=P,4096,64 openib_max_send_size=64k",
            "holds 4096 bytes",
        ),
        refused("too-deep", "verbs_receive_queues=P,4096,1000000", "soft0 allows 16384"),
        refused("too-many", &format!("verbs_receive_queues={}", "P,128,8:".repeat(17)), "17 queues"),
        refused("endless-file", "verbs_device_param_files=/dev/zero", "larger than 1 MiB"),
        with_sections(refused("bad-line", "", "site.ini:4: \"mtu = 1500\""), &[(1, 0, "mtu = 1500")]),
        on(
            showing("debians-file", &format!("openib_device_param_files={OPENIB_FILE}"), &["queue=P,65536"]),
            &[&chelsio],
        )
        .when(target.host == Host::V4),
    ]
}

fn names() -> Vec<Case> {
    let old_script = "openib_allow_ib=1 openib_if_include=soft0:1 openib_warn_no_device_params_found=0 \
        openib_cpc_include=udcm openib_want_fork_support=1 openib_use_eager_rdma=1 openib_max_btls=1 \
        openib_cq_size=8192 openib_mtu=4k openib_gid_index=0 openib_rd_num=128 openib_free_list_max=2048";
    let from_file = |case: Case, text| {
        case.file("site.conf", text).env(None, "OMPI_MCA_mca_base_param_files", "site.conf")
    };
    vec![
        job("old-script", TRAFFIC, old_script).quick(),
        from_file(
            showing("old-file", "", &[" timeout=11 ", " mtu=512 ", "btl_openib_cpc_include has no effect"]),
            "btl_openib_ib_timeout = 11\nbtl_verbs_ib_mtu = 2\nbtl_openib_cpc_include = udcm\n",
        ),
        from_file(
            showing("new-name-wins", "openib_ib_timeout=11", &[" timeout=12 "]),
            "btl_verbs_ib_timeout = 12\n",
        ),
        job("mistyped", TRAFFIC, "verbs_eager_limt=8k").expect_message("nearest is btl_verbs_eager_limit"),
        job("gpu-direct", TRAFFIC, "openib_want_cuda_gdr=1").expect_message("GPUDirect").most_repeats(1),
        job("no-rdma", "messages sizes", "openib_flags=1")
            .with_statistics()
            .expect_output(" puts=0 put_bytes=0 gets=0 "),
    ]
}

fn ports() -> Vec<Case> {
    let mixed = [
        card(0, "", &["speed = 4", "speed = 2"]),
        card(2, "transport = 'roce'", &[""]),
        card(3, "transport = 'iwarp'", &["speed = 1"]),
    ];
    let only = |name, settings, port| {
        let case = showing(name, settings, &[&format!(" on {port} from ")]);
        let others = ["soft0:1", "soft0:2", "soft2:1", "soft3:1"].into_iter().filter(|&other| other != port);
        on(
            others.fold(case, |case, other| case.expect_output(&format!("not using {other}"))),
            &[&mixed.concat()],
        )
    };
    vec![
        only("last-port", "openib_if_include=soft0:2", "soft0:2"),
        only("device-type", "openib_device_type=iwarp", "soft3:1"),
        only("fastest", "openib_max_btls=1", "soft2:1"),
        only("no-infiniband", "openib_allow_ib=0 openib_device_type=ib", "soft2:1"),
        only("by-address", "openib_ipaddr_exclude=198.18.1.0/24,198.18.2.0/23", "soft0:1"),
        on(
            showing("nearest", "openib_max_btls=1", &[" on soft1:1 from "]),
            &[&card(0, "", &[""]), &card(1, "numa_node = 0", &["speed = 16"])],
        ),
        job("unknown-name", TRAFFIC, "openib_if_include=soft0,mlx9_9").expect_message("names mlx9_9"),
        job("unknown-name-silenced", TRAFFIC, "openib_if_include=soft0,mlx9_9 openib_warn_nonexistent_if=0"),
        on(
            job("unknown-speed", "messages striping", ""),
            &[&card(0, "", &["speed = 0", "width = 77", "speed = 128"])],
        ),
        on(refused("no-address", "", "no RDMA port"), &[&card(0, "transport = 'roce'", &["addresses = []"])])
            .expect_output("soft0:1: it has no IP address"),
    ]
}

fn addresses() -> Vec<Case> {
    let partitions =
        card(0, "", &["partitions = [{ pkey = 0x8001, addresses = ['198.18.9.1/24'] }, { pkey = 0x8002 }]"]);
    let vlans = card(0, "transport = 'roce'", &["addresses = ['198.18.0.1/24', '198.18.7.1/24']"]);
    vec![
        showing("ipv6", "verbs_ipaddr_include=2001:2::/64", &["from 2001:2::1 "]),
        on(showing("no-ip", "", &["from GID fe80::"]), &[&card(0, "", &["addresses = []"])]).quick(),
        on(showing("pkey", "openib_pkey=0x8001", &["from 198.18.9.1 ", " pkey_index=1 "]), &[&partitions]),
        on(showing("pkey-without-ip", "openib_pkey=2", &["from GID ", " pkey_index=2 "]), &[&partitions]),
        on(showing("gid-index", "openib_gid_index=2", &["from 198.18.7.1 "]), &[&vlans]),
    ]
}

fn paths() -> Vec<Case> {
    let slow = card(0, "", &["speed = 4\nmtu = 2048"]);
    let roce = card(0, "transport = 'roce'", &[""]);
    vec![
        showing(
            "selectors",
            "verbs_mtu=<2048 verbs_static_rate=<10 openib_ib_service_level=5",
            &[" mtu=1024 sl=5 static_rate=5 "],
        ),
        on(
            showing("largest", "verbs_mtu=max verbs_static_rate=>10", &[" mtu=2048 ", " static_rate=7 "]),
            &[&slow],
        ),
        on(refused("mtu-beyond-port", "verbs_mtu=4096", "soft0:1 can do 256 bytes to 2048 bytes"), &[&slow]),
        on(
            refused("rate-beyond-port", "verbs_static_rate=>40", "soft0:1 can do 2.5 Gb/s to 40 Gb/s"),
            &[&slow],
        ),
        on(
            with_sections(
                showing("device-file", "", &[" mtu=512 ", " traffic_class=104 ", " inline=64 "]),
                &[(1, 0, "mtu = 512"), (1, 0, "max_inline_data = 64"), (0, 0, "tos = 104")],
            ),
            &[&roce],
        ),
        with_sections(job("smallest-fragments", TRAFFIC, ""), &[(0, 0, "max_unfragmented_size = 1k")]),
        job("level-on-iwarp", TRAFFIC, "verbs_ib_service_level=3")
            .fabric("iwarp")
            .expect_message("no effect on soft0:1"),
    ]
}

/// What a real kernel can show too.
fn queue_pair() -> Vec<Case> {
    let timers = "openib_ib_timeout=21 openib_ib_retry_count=5 openib_ib_rnr_retry=6 openib_ib_min_rnr_timer=12 openib_mtu=2";
    vec![
        showing("timers", timers, &[" mtu=512 ", " timeout=21 retry_count=5 rnr_retry=6 min_rnr_timer=12 "])
            .quick(),
        showing("listen-ports", "verbs_listen_ports=41000-41009", &[" port=4100"]),
    ]
}

fn soft_roce() -> Vec<Case> {
    let on_each_host = |command: &str| format!("for n in 1 2; do rsh h$n ip {command}; done");
    vec![
        showing("vlan", "openib_ipaddr_include=10.7.0.0/24", &["on rxe0:1 from 10.7.0."]).around(
            &["link add link eth0 name v7 up type vlan id 7", "address add 10.7.0.$n/24 dev v7"]
                .map(on_each_host)
                .join("; "),
            &on_each_host("link del v7"),
        ),
        showing("tos", "verbs_tos=104", &[" traffic_class=104 "]).forbid_output(" traffic_class=0 "),
        showing(
            "second-cable",
            "openib_ipaddr_include=10.0.1.0/24",
            &["on rxe1:1 from 10.0.1.", "not using rxe0:1"],
        ),
        showing("ipv6", "verbs_ipaddr_include=fd00::/64", &["from fd00::"]).around(
            &on_each_host("address add fd00::$n/64 dev eth0"),
            &on_each_host("address del fd00::$n/64 dev eth0"),
        ),
    ]
}

fn soft_roce_beside_soft_iwarp() -> Vec<Case> {
    let sections =
        [(0xffffff, 0, "receive_queues = S,4096,64"), (0x626d74, 1, "receive_queues = P,65536,64")];
    let conflict = refused("conflict", "", "conflicting receive_queues")
        .expect_output("has S,4096,64 from site.ini:4")
        .expect_output("has P,65536,64 from site.ini:8");
    let settled = showing("one-excluded", "verbs_device_type=iwarp", &["queue=P,65536"]);
    [conflict, settled].map(|case| with_sections(case, &sections).quick()).into()
}
