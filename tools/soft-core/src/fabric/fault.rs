//! Faults: when each one strikes, and what it does.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use serde::Deserialize;

use super::Fabric;

/// Stands for every call in [`WORKING_CALLS`].
pub const ANY_CALL: &str = "*";

/// Calls that a program makes a repeatable number of times, and whose failure it can clean up after.
pub const WORKING_CALLS: &str = "ibv_get_device_list ibv_open_device ibv_query_device ibv_query_port \
    ibv_query_gid ibv_query_gid_ex ibv_query_gid_table ibv_query_pkey ibv_get_pkey_index ibv_alloc_pd \
    ibv_alloc_td ibv_alloc_parent_domain \
    ibv_reg_mr ibv_create_comp_channel ibv_create_cq ibv_resize_cq ibv_req_notify_cq ibv_create_srq \
    ibv_modify_srq ibv_query_srq ibv_create_qp ibv_modify_qp ibv_query_qp ibv_create_ah ibv_post_send \
    ibv_post_recv ibv_post_srq_recv rdma_get_devices rdma_create_event_channel rdma_create_id \
    rdma_set_option rdma_migrate_id rdma_getaddrinfo rdma_bind_addr rdma_listen rdma_resolve_addr \
    rdma_resolve_route rdma_create_qp rdma_init_qp_attr rdma_connect rdma_accept rdma_reject \
    rdma_establish rdma_notify rdma_disconnect";

/// Calls that poll or destroy. A fault strikes these only by name.
pub const OTHER_CALLS: &str = "ibv_poll_cq ibv_get_cq_event ibv_get_async_event rdma_get_cm_event \
    ibv_close_device ibv_dealloc_pd ibv_dereg_mr ibv_destroy_comp_channel ibv_destroy_cq ibv_destroy_srq \
    ibv_destroy_qp ibv_destroy_ah ibv_dealloc_td rdma_destroy_id";

/// The steps of a connection, as they arrive at a process.
pub const CONNECTION_STEPS: &str = "address route request reply ready disconnect";

pub fn is_among(names: &str, name: &str) -> bool {
    names.split(' ').any(|known| known == name)
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    Fail,
    PortDown,
    PortUp,
    DeviceFatal,
    Event,
    RetryExceeded,
    Reject,
    Delay,
    Lose,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Fault {
    #[serde(rename = "do")]
    pub action: Action,
    /// A call, or a step of a connection.
    pub on: String,
    /// The first occurrence that is struck, counted from 1 in each process.
    #[serde(default = "one")]
    pub nth: u64,
    /// How often it strikes; 0 is without end.
    #[serde(default = "one")]
    pub times: u64,
    /// The chance that an occurrence from `nth` on is struck.
    pub probability: Option<f64>,
    /// Only processes with these variables are struck.
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    pub errno: Option<u8>,
    pub card: Option<String>,
    pub port: Option<u8>,
    /// A value of `enum ibv_event_type`.
    pub event: Option<u32>,
    /// How long a delay, a loss or an outage lasts.
    pub ms: Option<u32>,
}

fn one() -> u64 {
    1
}

impl Fault {
    pub(super) fn check(&self, fabric: &Fabric) -> Result<()> {
        let on = self.on.as_str();
        let on_step = is_among(CONNECTION_STEPS, on);
        let on_call = on == ANY_CALL || is_among(WORKING_CALLS, on) || is_among(OTHER_CALLS, on);
        ensure!(
            on_step || on_call,
            "{on:?} is unknown; `on` takes one of: {ANY_CALL} {WORKING_CALLS} {OTHER_CALLS} {CONNECTION_STEPS}"
        );
        ensure!(self.nth > 0, "`nth` counts from 1");
        ensure!(self.errno != Some(0), "`errno` must not be 0");
        ensure!(self.probability.is_none_or(|p| (0.0..=1.0).contains(&p)), "`probability` must be 0 to 1");
        match self.action {
            Action::Fail if !on_call => bail!("`fail` needs a call in `on`"),
            Action::RetryExceeded if on != "ibv_post_send" => {
                bail!("`retry_exceeded` needs ibv_post_send in `on`")
            }
            Action::Reject | Action::Lose if !on_step => bail!("`on` must be one of: {CONNECTION_STEPS}"),
            Action::Reject if on == "disconnect" => bail!("a disconnect cannot be rejected"),
            Action::Delay if !on_step && on != "ibv_post_send" => {
                bail!("`on` must be one of: ibv_post_send {CONNECTION_STEPS}")
            }
            Action::Delay if self.ms.is_none() => bail!("`delay` needs `ms`"),
            Action::Event if self.event.is_none() => bail!("`event` needs the event's number in `event`"),
            // These would have to name a CQ, QP, SRQ or WQ.
            Action::Event if matches!(self.event, Some(0..=7 | 14..=16 | 19)) => {
                bail!("`event` raises only events of a port or a device")
            }
            _ => {}
        }
        let mut cards = fabric.cards.iter().filter(|card| self.card.as_ref().is_none_or(|n| *n == card.name));
        ensure!(
            self.card.is_none() && self.port.is_none()
                || cards.any(|c| c.port(self.port.unwrap_or(1)).is_some()),
            "the fabric has no such `card` and `port`"
        );
        Ok(())
    }
}
