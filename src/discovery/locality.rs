//! Where this process is on its node: its rank there, and the distance from its CPUs to each device.

use std::{fs, path::Path};

use nix::{sched::sched_getaffinity, unistd::Pid};

/// The index of this process among those that the launcher has started on this node, or 0 without a launcher.
pub(super) fn read_node_rank() -> usize {
    let variables = ["OMPI_COMM_WORLD_NODE_RANK", "SLURM_LOCALID"];
    variables.into_iter().find_map(|name| std::env::var(name).ok()?.parse().ok()).unwrap_or(0)
}

/// `None` where the system does not say.
pub(super) fn distance_to(device: &Path) -> Option<u32> {
    let allowed = sched_getaffinity(Pid::this()).ok()?;
    distance(Path::new("/sys/devices/system/node"), device, |cpu| allowed.is_set(cpu).unwrap_or(false))
}

/// The least distance from the device's NUMA node to one with an allowed CPU.
fn distance(nodes: &Path, device: &Path, allowed: impl Fn(usize) -> bool) -> Option<u32> {
    let read = |path| fs::read_to_string(path).ok();
    let home: usize = read(device.join("device/numa_node"))?.trim().parse().ok()?;
    let distances = read(nodes.join(format!("node{home}/distance")))?;
    let has_allowed_cpu = |node: &usize| {
        read(nodes.join(format!("node{node}/cpulist"))).is_some_and(|cpus| members(&cpus).any(&allowed))
    };
    members(&read(nodes.join("online"))?)
        .zip(distances.split_whitespace())
        .filter(|(node, _)| has_allowed_cpu(node))
        .filter_map(|(_, distance)| distance.parse().ok())
        .min()
}

/// The numbers in a kernel list such as `0-3,8`.
fn members(list: &str) -> impl Iterator<Item = usize> {
    let range = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        Some(first.parse::<usize>().ok()?..=last.parse().ok()?)
    };
    list.trim().split(',').filter_map(range).flatten()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn distance_follows_the_binding() {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in [
            ("online", "0,2\n"),
            ("node0/cpulist", "0-3,8\n"),
            ("node2/cpulist", "4-7\n"),
            ("node2/distance", "21 10\n"),
            ("card/device/numa_node", "2\n"),
            ("virtual/device/numa_node", "-1\n"),
        ] {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let from = |device, cpus: &[usize]| {
            distance(root.path(), &root.path().join(device), |cpu| cpus.contains(&cpu))
        };
        assert_eq!(from("card", &[8]), Some(21));
        assert_eq!(from("card", &[7]), Some(10));
        assert_eq!(from("card", &[0, 4]), Some(10));
        assert_eq!(from("virtual", &[0]), None);
    }
}
