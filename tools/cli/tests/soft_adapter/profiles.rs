//! The device profiles, against figures worked out from their drivers' source.

use btl_verbs_soft_core::fabric::list_profiles;

use crate::{Run, program, soft};

#[track_caller]
fn run_scenario(profile: &str, scenario: &str) -> Run {
    soft(&["--strict", "--fabric", profile], &[&program("drivers"), scenario]).succeeds()
}

#[test]
fn each_profile_has_its_ids_sizes_and_domains() {
    let e810 = "0x8086:0x1592 reads 127/255/0 cq 1000 inline EINVAL EINVAL 96 40 srq EOPNOTSUPP";
    let expected = [
        ("0x2c9:0x101b reads 16/16/2097152 cq 1023 inline EINVAL 252 124 60 srq ok", "td parent cq"),
        ("0x2c9:0x1003 reads 16/128/2096000 cq 1023 inline EINVAL 448 208 88 srq ok", "cq"),
        (e810, "cq"),
        (e810, "cq"),
        ("0x8086:0x37d0 reads 63/127/0 cq 1000 inline EINVAL EINVAL EINVAL 40 srq EOPNOTSUPP", ""),
        ("0x1425:0x540d reads 21/21/129024 cq 1006 inline EINVAL 280 280 280 srq EOPNOTSUPP", ""),
        ("0x14e4:0x1750 reads 126/126/0 cq 1023 inline EINVAL EINVAL 96 40 srq ok", ""),
        ("0x1077:0x8070 reads 32/128/0 cq 1000 inline EINVAL 220 96 40 srq ok", ""),
        ("0x1175:0x24f0 reads 16/255/0 cq 1000 inline 0 0 0 0 srq ok", ""),
        ("0x1ded:0x107f reads 128/128/16777088 cq 1024 inline EINVAL EINVAL 96 40 srq EOPNOTSUPP", ""),
        ("0:0 reads 16/16/65536 cq 1024 inline 1024 220 96 40 srq EOPNOTSUPP", "parent "),
    ];
    assert_eq!(list_profiles().len(), expected.len());
    for (profile, (sizes, domains)) in list_profiles().into_iter().zip(expected) {
        assert_eq!(run_scenario(profile, "sizes").output.trim_end(), sizes, "{profile}");
        assert_eq!(run_scenario(profile, "domains").output.lines().next(), Some(domains), "{profile}");
        run_scenario(profile, "registration").prints("relaxed: ok");
    }
}

#[test]
fn only_rings_in_user_memory_are_pinned() {
    let get_pinned_bytes = |profile| run_scenario(profile, "sizes").total("peak_pinned_bytes");
    assert_eq!(["cxgb4", "hfi1"].map(get_pinned_bytes), [0, 0]);
    // The CQ, the send queue, the SRQ, and a page for the receive queue.
    assert!(get_pinned_bytes("mlx5") >= (64 + 16 + 32 + 4) << 10);
}

#[test]
fn sysfs_has_the_pci_vendor() {
    let script = "cat $BTL_VERBS_SOFT_SYSFS/0/class/infiniband/mana_0/device/vendor; ibv_devinfo -v";
    soft(&["--fabric", "mana"], &["sh", "-c", script]).prints("0x1414\n").prints("max_msg_sz:\t\t0x0\n");
}
