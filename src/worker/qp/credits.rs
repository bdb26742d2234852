//! Flow control for one queue pair: a frame is sent only if the peer has promised a buffer for it.
//!
//! Credits return in the header of any frame, or in a frame of their own once half the window is due.

/// How many credits a frame must leave unused. So an application that leaves messages unread can stop neither the
/// return of credits nor the atomics that the event thread serves.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Priority {
    Message = 2,
    Atomic = 1,
    /// Returned credits, or the `Fin`.
    Essential = 0,
}

pub struct Credits {
    /// Frames that we may send.
    available: u32,
    /// Buffers that are ready again, of which the peer has not heard.
    to_return: u32,
    /// Half the window.
    return_threshold: u32,
    /// How many of our buffers the peer may fill.
    window: u32,
    max_window: u32,
}

impl Credits {
    pub const MIN_WINDOW: u32 = 4;
    pub const INITIAL_WINDOW: u32 = 8;
    /// What the header's field holds.
    pub const MAX_WINDOW: u32 = u8::MAX as u32;

    pub fn new(window: u32, max_window: u32) -> Self {
        Self { available: 0, to_return: 0, return_threshold: window / 2, window, max_window }
    }

    #[inline]
    pub fn window(&self) -> u32 {
        self.window
    }

    /// Whether `count` frames may be sent.
    #[inline]
    pub fn allow(&self, count: u32, priority: Priority) -> bool {
        self.available >= count + priority as u32
    }

    #[inline]
    pub fn spend(&mut self) {
        self.available -= 1;
    }

    /// Does nothing, and returns `false`, if that would make more than any window holds.
    #[inline]
    pub fn receive(&mut self, count: u8) -> bool {
        let total = self.available + u32::from(count);
        if total <= Self::MAX_WINDOW {
            self.available = total;
        }
        total <= Self::MAX_WINDOW
    }

    /// Receives `count` and adds one to return, unless the first fails or the second would make them due.
    #[inline(always)]
    pub fn try_exchange(&mut self, count: u8) -> bool {
        if self.to_return + 1 >= self.return_threshold || !self.receive(count) {
            return false;
        }
        self.to_return += 1;
        true
    }

    /// Takes all that messages could use.
    pub fn withhold(&mut self) -> u8 {
        let count = self.available.saturating_sub(Priority::Message as u32);
        self.available -= count;
        count as u8
    }

    #[inline]
    pub fn add_to_return(&mut self, count: u32) {
        self.to_return += count;
    }

    #[inline]
    pub fn take_to_return(&mut self) -> u8 {
        std::mem::take(&mut self.to_return) as u8
    }

    pub fn has_any_to_return(&self) -> bool {
        self.to_return > 0
    }

    /// Whether those to return are worth a frame of their own.
    #[inline]
    pub fn are_due(&self) -> bool {
        self.to_return >= self.return_threshold
    }

    /// By how much the window should grow for a starved peer.
    pub fn get_growth(&self) -> u32 {
        self.window.min(self.max_window - self.window)
    }

    /// By 0 if the buffers were refused, after which it keeps its size.
    pub fn grow_window(&mut self, count: u32) {
        self.window += count;
        self.return_threshold = self.window / 2;
        if count == 0 {
            self.max_window = self.window;
        }
    }
}
