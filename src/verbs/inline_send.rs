//! The work request of an inline send, which is built once and patched for each message.

use std::ptr::NonNull;

use super::sys;

/// It holds its payload too, since the device copies that during the post.
pub struct InlineSend(NonNull<Request>);

#[repr(C, align(64))]
struct Request {
    wr: sys::ibv_send_wr,
    sge: sys::ibv_sge,
    bytes: [u8; 304],
}

// SAFETY: it owns its request, whose pointers point only into itself.
unsafe impl Send for InlineSend {}

impl Default for InlineSend {
    fn default() -> Self {
        let wr = sys::ibv_send_wr { num_sge: 1, opcode: sys::IBV_WR_SEND, ..Default::default() };
        let request =
            NonNull::from(Box::leak(Box::new(Request { wr, sge: Default::default(), bytes: [0; _] })));
        let raw = request.as_ptr();
        // SAFETY: it has just been allocated, and never moves.
        unsafe {
            ((*raw).wr.sg_list, (*raw).sge.addr) = (&raw mut (*raw).sge, &raw const (*raw).bytes as u64)
        };
        Self(request)
    }
}

impl InlineSend {
    /// Returns the `length` bytes that the send will carry, of which there is at least one.
    #[inline]
    pub fn prepare(&mut self, wr_id: u64, length: usize, is_signaled: bool) -> &mut [u8] {
        let (raw, flags) =
            (self.0.as_ptr(), sys::IBV_SEND_INLINE + u32::from(is_signaled) * sys::IBV_SEND_SIGNALED);
        // SAFETY: we own it.
        unsafe {
            let bytes = &mut (&mut (*raw).bytes)[..length];
            ((*raw).wr.wr_id, (*raw).wr.send_flags, (*raw).sge.length) = (wr_id, flags, length as u32);
            bytes
        }
    }

    #[inline]
    pub fn as_mut_ptr(&mut self) -> *mut sys::ibv_send_wr {
        self.0.as_ptr().cast()
    }
}

impl Drop for InlineSend {
    fn drop(&mut self) {
        // SAFETY: it came from a box, and is freed only here.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}
