//! The parts of the soft adapter that export no C symbol, so that a command can link them.

pub mod fabric;
pub mod launch;
pub mod shared;

/// Names the shared memory of the fabric that a process belongs to.
pub const MEMORY_VARIABLE: &str = "BTL_VERBS_SOFT_MEMORY";
/// Names the directory that stands in for `/sys`.
pub const SYSFS_VARIABLE: &str = "BTL_VERBS_SOFT_SYSFS";
/// Chooses the host of the fabric whose cards a process sees.
pub const HOST_VARIABLE: &str = "BTL_VERBS_SOFT_HOST";

/// What to do when the kernel refuses `process_vm_readv`.
pub const MEMORY_ACCESS_CURE: &str = "the soft adapter moves data with process_vm_readv and process_vm_writev, \
    which are denied here. Set kernel.yama.ptrace_scope to 0 or 1; in a container, allow both calls \
    (with Docker, --cap-add SYS_PTRACE)";
