//! Calls that are not modelled. The real ones would crash on our objects, so these refuse.

use std::ffi::{c_int, c_void};

use crate::boundary::{or_errno, or_minus_one, or_null};

/// In the C calling conventions of Linux, a callee may ignore its arguments.
macro_rules! refuse {
    ($convention:ident -> $result:ty: $($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> $result {
            $convention(|| Err(libc::EOPNOTSUPP))
        }
    )*};
}

refuse!(or_errno -> c_int: ibv_attach_mcast ibv_detach_mcast ibv_query_ece ibv_set_ece
    ibv_resolve_eth_l2_from_gid ibv_query_port_speed _ibv_query_comp_cntr_caps ibv_qp_attach_comp_cntr);
refuse!(or_null -> *mut c_void: ibv_qp_to_qp_ex ibv_reg_dmabuf_mr ibv_import_device ibv_import_pd
    ibv_import_mr ibv_import_dm ibv_reg_mr_ex ibv_alloc_dmah ibv_alloc_buf ibv_create_comp_cntr);
refuse!(or_minus_one -> c_int: ibv_rereg_mr rdma_create_ep rdma_get_request rdma_create_srq
    rdma_create_srq_ex rdma_join_multicast rdma_join_multicast_ex rdma_leave_multicast rdma_set_local_ece
    rdma_get_remote_ece rdma_reject_ece rdma_resolve_addrinfo rdma_query_addrinfo rdma_write_cm_event);
