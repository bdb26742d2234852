//! How a device's driver departs from the plainest reading of the verbs manual. The defaults depart in nothing.

use serde::Deserialize;

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Driver {
    /// In ascending order. A QP gets the first size that holds its `max_inline_data`, or else the last.
    pub wqe_sizes: Vec<WqeSize>,
    /// A QP is granted the `inline` of its WQE size instead of the size that it requested.
    pub rounds_inline: bool,
    /// An inline request's key is checked, and its buffer is read after the post has returned.
    pub ignores_inline: bool,
    pub send_queue: Ring,
    pub receive_queue: Ring,
    pub srq: Ring,
    pub cq: Ring,
    /// The responder resources of all processes' QPs come from one pool of `max_res_rd_atom`.
    pub pools_reads: bool,
    pub refuses_solicited_arming: bool,
    pub refuses_posts_in_error: bool,
    pub refuses_atomic_access: bool,
    /// An SRQ raises limit events only if it was created with a nonzero `srq_limit`.
    pub srq_limit_needs_initial: bool,
    /// A limit that the driver enforces, but does not report in `max_mr_size`.
    pub max_registration_bytes: Option<u64>,
    pub connect_blocks_ms: u32,
    pub destroy_id_waits_for_connect: bool,
    pub destroy_qp_waits_for_id: bool,
    pub thread_domains: bool,
    pub parent_domains: bool,
    pub extended_cq: ExtendedCq,
}

/// What `ibv_create_cq_ex` accepts.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "snake_case")]
pub enum ExtendedCq {
    #[default]
    Unsupported,
    WithoutParentDomain,
    WithParentDomain,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct WqeSize {
    pub inline: u32,
    /// Replaces the send queue's `entry_bytes`.
    pub bytes: Option<u16>,
}

/// The size of a queue's buffer, which counts against the memlock limit.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Ring {
    pub entry_bytes: u16,
    /// Entries that the program cannot use.
    pub extra_entries: u16,
    pub extra_bytes: u32,
    pub entry_multiple: u16,
    pub power_of_two: bool,
    /// A larger ring is refused.
    pub max_bytes: Option<u64>,
}

impl Ring {
    fn round(&self, size: u64) -> u64 {
        if self.power_of_two && size > 0 { size.next_power_of_two() } else { size }
    }

    fn count_entries(&self, depth: u32) -> u64 {
        (u64::from(depth) + u64::from(self.extra_entries)).next_multiple_of(self.entry_multiple.max(1).into())
    }

    /// The depth that a CQ gets for a request of `depth`.
    pub fn round_depth(&self, depth: u32) -> u32 {
        (self.round(self.count_entries(depth)) - u64::from(self.extra_entries)) as u32
    }

    /// `None` if the ring would exceed `max_bytes`.
    pub fn compute_bytes(&self, depth: u32) -> Option<u64> {
        let entry_bytes = self.count_entries(depth) * u64::from(self.entry_bytes);
        let bytes = if depth == 0 { 0 } else { self.round(entry_bytes + u64::from(self.extra_bytes)) };
        self.max_bytes.is_none_or(|max_bytes| bytes <= max_bytes).then_some(bytes)
    }
}

impl Driver {
    /// The `max_inline_data` and the send queue of a QP that requests `inline` bytes.
    pub fn size_send_queue(&self, inline: u32) -> (u32, Ring) {
        let size = self.wqe_sizes.iter().find(|size| size.inline >= inline).or(self.wqe_sizes.last());
        let granted_inline = size.filter(|_| self.rounds_inline).map_or(inline, |size| size.inline);
        let entry_bytes = size.and_then(|size| size.bytes).unwrap_or(self.send_queue.entry_bytes);
        (granted_inline, Ring { entry_bytes, ..self.send_queue })
    }

    /// Whether posts need checks that other devices are spared.
    pub fn has_post_quirks(&self) -> bool {
        self.ignores_inline || self.refuses_posts_in_error || self.thread_domains
    }
}
