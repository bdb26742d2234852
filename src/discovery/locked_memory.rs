//! The locked-memory limit, against which the kernel counts every registration.

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};

/// `None` if nothing limits this process.
pub fn locked_memory_limit() -> Option<u64> {
    let (limit, _) = getrlimit(Resource::RLIMIT_MEMLOCK).ok().filter(|&(limit, _)| limit != RLIM_INFINITY)?;
    let read = |path| std::fs::read_to_string(path).unwrap_or_default();
    (!is_exempt(&read("/proc/self/status"), &read("/proc/self/uid_map"))).then_some(limit)
}

/// The root of a rootless container has the right only in its own user namespace, where it does not count.
fn is_exempt(status: &str, uid_map: &str) -> bool {
    const CAP_IPC_LOCK: u64 = 1 << 14;
    let rights =
        status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:\t")?, 16).ok());
    let in_first_namespace = uid_map.is_empty() || uid_map.split_whitespace().eq(["0", "0", "4294967295"]);
    in_first_namespace && rights.unwrap_or(0) & CAP_IPC_LOCK != 0
}

/// What to tell a user whose device refused memory, when `need` bytes are wanted in all.
pub fn locked_memory_advice(need: u64) -> String {
    let need = need.div_ceil(1024);
    match locked_memory_limit() {
        Some(limit) => format!(
            "The locked-memory limit is {} KiB, and this rank needs at least {need} KiB. Raise it with \
             `ulimit -l unlimited`, in /etc/security/limits.conf, and for the batch system's daemon \
             (LimitMEMLOCK=infinity).",
            limit / 1024
        ),
        None => format!(
            "This rank needs at least {need} KiB of locked memory, on which it has no limit, so the node or \
             the device has run out of memory or queues. Run fewer ranks on it, or shrink \
             btl_verbs_receive_queues."
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_hosts_own_root_is_exempt() {
        let (all, none) = ("Name:\tx\nCapEff:\t000001ffffffffff\n", "CapEff:\t0000000000000000\n");
        let (host, container) = ("         0          0 4294967295\n", "         0       1000          1\n");
        assert!(is_exempt(all, host) && is_exempt(all, ""));
        assert!(!is_exempt(none, host) && !is_exempt(all, container));
    }
}
