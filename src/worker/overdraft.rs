//! Sends from a callback, which must not wait for ever.
//!
//! No message is delivered while a handler runs, so two that wait for each other's credits would deadlock.

use std::time::{Duration, Instant};

use super::{data_path::DataPath, operation::EndpointId, provider::Provider, resources::SendBuffer};

/// A handler whose sends are refused for this long may be waiting for a peer whose handler waits for it.
const DEADLOCK_TIMEOUT: Duration = Duration::from_millis(50);
/// What it may then queue beyond the send buffer's limit, before it waits as long again.
const MAX_OVERDRAFT_BYTES: usize = 1 << 20;

/// The caller keeps one for each thread, and resets it when that thread's outermost progress call returns.
#[derive(Clone, Copy)]
pub struct Overdraft {
    stall_start: Option<Instant>,
    bytes: usize,
}

impl Overdraft {
    pub const NONE: Self = Self { stall_start: None, bytes: 0 };

    /// For a message that `try_send` has refused. Outside a callback it is copied only if it must be fragmented.
    #[cold]
    pub fn try_queue<P: Provider>(
        &mut self,
        path: &mut DataPath<P>,
        id: EndpointId,
        (tag, data): (u8, &[u8]),
        is_in_callback: bool,
    ) -> bool {
        let (fill, (endpoints, resources)) = (|target: &mut [u8]| target.copy_from_slice(data), path.split());
        if !endpoints[id].must_fragment_now(resources, data.len()) {
            if !is_in_callback || !endpoints[id].is_connected() {
                return false;
            }
            if resources.send_buffer.has_capacity_for(data.len()) {
                *self = Self::NONE;
            } else if !self.admit(path, data.len()) {
                return false;
            }
        }
        path.buffer_beyond_budget(id, tag, data.len(), fill);
        true
    }

    fn admit<P: Provider>(&mut self, path: &mut DataPath<P>, length: usize) -> bool {
        let (now, deliveries) = (path.resources().provider.now(), &path.resources().deliveries);
        if now - *self.stall_start.get_or_insert(now) < DEADLOCK_TIMEOUT || !deliveries.is_delivering() {
            return false;
        }
        // Only a peer whose frames wait for this handler can be waiting for it.
        if !deliveries.has_frames() {
            path.update_all_qps(|qp, _| qp.request_credit_return());
            *self = Self::NONE;
            return false;
        }
        self.bytes += length + SendBuffer::OVERHEAD_PER_COPY;
        if self.bytes >= MAX_OVERDRAFT_BYTES {
            *self = Self::NONE;
        }
        true
    }
}
