//! openib's parameters, where they differ from ours.

use super::{PARAMETERS, syntax::truth};

/// Accepted without effect. Each group has its reason.
pub(super) const WITHOUT_EFFECT: &[(&str, &[&str])] = &[
    (
        "connections are always made by rdmacm, which retries until `connect_timeout`",
        &[
            "cpc_include",
            "cpc_exclude",
            "connect_rdmacm_priority",
            "connect_rdmacm_retry_count",
            "connect_rdmacm_reject_causes_connect_error",
            "connect_udcm_priority",
            "connect_udcm_recv_count",
            "connect_udcm_timeout",
            "connect_udcm_max_retry",
        ],
    ),
    (
        "there is no eager RDMA ring",
        &[
            "use_eager_rdma",
            "max_eager_rdma",
            "eager_rdma_threshold",
            "eager_rdma_num",
            "eager_rdma_poll_ratio",
        ],
    ),
    (
        "that warning is never given",
        &["warn_no_device_params_found", "warn_no_hca_params_found", "warn_default_gid_prefix"],
    ),
    (
        "GPUDirect is not offered",
        &[
            GPU_DIRECT,
            "cuda_rdma_limit",
            "cuda_eager_limit",
            "cuda_async_send",
            "cuda_async_recv",
            "have_cuda_gdr",
            "have_driver_gdr",
        ],
    ),
    (
        "a connection uses the one path that rdmacm finds",
        &[
            "enable_apm_over_lmc",
            "enable_apm_over_ports",
            "max_lmc",
            "btls_per_lid",
            "ib_path_record_service_level",
        ],
    ),
    (
        "buffers grow with the traffic, and `cache_limit` bounds the registration cache",
        &[
            "free_list_num",
            "free_list_inc",
            "enable_srq_resize",
            "buffer_alignment",
            "mpool_hints",
            "rcache",
            "reg_mru_len",
            "abort_not_enough_reg_mem",
            "allow_max_memory_registration",
        ],
    ),
    ("as many reads may be outstanding as both devices allow", &["ib_qp_ous_rd_atom", "ib_max_rdma_dst_ops"]),
    (
        "it tuned the inner workings of openib",
        &[
            "use_message_coalescing",
            "use_async_event_thread",
            "cq_poll_ratio",
            "hp_cq_poll_per_progress",
            "poll_cq_batch",
            "memory_registration_verbose",
            "psn",
            "ib_psn",
            "max_hw_msg_size",
            "have_fork_support",
        ],
    ),
    (
        "openib 4.1 ignores it too",
        &[
            "rd_num",
            "rd_low",
            "rd_win",
            "use_srq",
            "srq_rd_max",
            "srq_rd_per_peer",
            "srq_sd_max",
            "ib_sg_list_size",
            "ib_pkey_ix",
            "ib_static_rate",
            "min_send_size",
            "min_rdma_size",
            "max_rdma_size",
            "mpool",
            "memalign",
            "memalign_threshold",
            "port_error_failover",
            "verbose_failover",
        ],
    ),
];

pub(super) const GPU_DIRECT: &str = "want_cuda_gdr";

/// Every name that is understood after `btl_openib_`. Each is understood after `btl_verbs_` as well.
pub fn old_names() -> impl Iterator<Item = &'static str> {
    let applied = PARAMETERS.iter().flat_map(|parameter| parameter.old_names);
    applied.chain(WITHOUT_EFFECT.iter().flat_map(|(_, names)| *names)).copied()
}

/// Rewrites the value of one of openib's parameters as one of ours. Empty text stands for our default.
pub(super) fn translate(old_name: &str, text: &str) -> String {
    let is_number = text.starts_with(|first: char| first.is_ascii_digit());
    match old_name {
        // openib lowered the MTU to the port's.
        "mtu" | "ib_mtu" if is_number => format!("<={text}"),
        "connect_rdmacm_resolve_timeout" if is_number => format!("{text}ms"),
        "connect_rdmacm_port" | "free_list_max" | "rdma_pipeline_frag_size" if text == "0" => String::new(),
        // Turning this off did not forbid other subnets.
        "rroce_enable" if truth(text) == Some(false) => String::new(),
        _ => text.into(),
    }
}
