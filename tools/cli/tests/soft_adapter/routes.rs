//! Which ports reach each other, and how a request fails between those that do not.

use crate::{Run, program, run_on_fabric};

const ARRIVES: &str = "ADDR_RESOLVED(0) ROUTE_RESOLVED(0) CONNECT_REQUEST(0) ";
const NEVER_ANSWERED: &str = "ADDR_RESOLVED(0) ROUTE_RESOLVED(0) UNREACHABLE(-110) \n";
const HAS_NO_PATH: &str = "ADDR_RESOLVED(0) ROUTE_ERROR(-22) \n";
const SILENT: &str = "wrong_route = 'silent'";

/// Runs `routes.c` on the devices `a` and `b`, whose ports have the keys in `ports`.
#[track_caller]
fn request(settings: &str, transport: &str, ports: [&str; 2], arguments: &[&str]) -> Run {
    let mut fabric = format!("cm_timeout_ms = 50\n{settings}\n");
    for (name, keys) in ["a", "b"].into_iter().zip(ports) {
        fabric += &format!("[[card]]\nname = '{name}'\ntransport = '{transport}'\nport = [{{ {keys} }}]\n");
    }
    run_on_fabric(&fabric, &[&[&*program("routes")], arguments].concat()).succeeds()
}

#[test]
fn a_wrong_route_is_rejected_or_times_out() {
    let ends = ["198.18.0.1", "198.18.1.1"];
    let routed = ["addresses = ['198.18.0.1/24']", "subnet = 1, addresses = ['198.18.1.1/24']"];
    request("", "roce", routed, &ends).prints("ADDR_ERROR(-113)");
    request(SILENT, "roce", routed, &ends).prints(NEVER_ANSWERED);
    request(SILENT, "roce", [routed[0], "addresses = ['198.18.1.1/24']"], &ends).prints(ARRIVES);
    let on_link = ["addresses = ['198.18.0.1/16']", "subnet = 1, addresses = ['198.18.1.1/16']"];
    for transport in ["ib", "roce", "iwarp"] {
        request(SILENT, transport, on_link, &ends).prints("ADDR_ERROR(-110)");
    }
}

#[test]
fn two_fabrics_with_one_subnet_prefix_have_no_path() {
    let ports = ["subnet = 1, subnet_prefix = 'fe80::'", "subnet = 2, subnet_prefix = 'fe80::'"];
    request("", "ib", ports, &["a/0xffff", "b/0xffff"]).prints(HAS_NO_PATH);
    let fabric = format!("[[card]]\nname = 'a'\nport = [{{ {} }}]", ports[1]);
    run_on_fabric(&fabric, &["ibv_devinfo", "-v"]).prints("fe80:0000:0000:0000:");
}

#[test]
fn two_limited_members_have_no_path() {
    let (limited, ends) = ("pkey = 0x7fff", ["a/0x7fff", "b/0x7fff"]);
    request("", "ib", [limited, limited], &ends).prints(HAS_NO_PATH);
    request("", "ib", ["", limited], &ends).prints(ARRIVES);
    let both = "pkey = 0x7fff, partitions = [{ pkey = 0xffff }]";
    request("", "ib", [limited, both], &ends).prints("pkey_index=1");
    let with_ip = [1, 2].map(|host| format!("{limited}, addresses = ['198.18.0.{host}/24']"));
    request("", "ib", [&with_ip[0], &with_ip[1]], &["198.18.0.1", "198.18.0.2"]).prints("ADDR_ERROR(-113)");
}

#[test]
fn a_path_that_is_set_needs_no_query() {
    let request_twice =
        |wrong_field| request("", "ib", ["", "mtu = 1024"], &["a/0xffff", "b/0xffff", wrong_field]);
    let run = request_twice("copy");
    assert_eq!(run.output, format!("{ARRIVES}pkey_index=0 mtu=3 \n").repeat(2));
    assert_eq!(run.total("path_queries"), 1);
    request_twice("flags").prints("\nADDR_RESOLVED(0) EINVAL");
    request_twice("sgid").prints("\nADDR_RESOLVED(0) ROUTE_RESOLVED(0) EINVAL");
    request_twice("dlid").prints(NEVER_ANSWERED);
}

#[test]
fn only_infiniband_queries_paths() {
    let ports = ["addresses = ['198.18.0.1/24']", "addresses = ['198.18.0.2/24']"];
    for (transport, query_count) in [("ib", 1), ("roce", 0)] {
        let run = request("", transport, ports, &["198.18.0.1", "198.18.0.2"]).prints(ARRIVES);
        assert_eq!(run.total("path_queries"), query_count);
    }
}

#[test]
fn a_host_may_have_sixteen_devices() {
    let fabric: String =
        (0..16).map(|index| format!("[[card]]\nname = 'd{index}'\nport = [{{}}]\n")).collect();
    run_on_fabric(&fabric, &["ibv_devinfo", "-l"]).prints("16 HCAs found");
    run_on_fabric(&fabric, &[&program("routes"), "d15/0xffff", "d8/0xffff"]).succeeds().prints(ARRIVES);
}
