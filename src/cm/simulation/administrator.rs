//! A subnet administrator that answers 10,000 queries a second, and drops the rest.

use std::time::{Duration, Instant};

const SERVICE_TIME: Duration = Duration::from_micros(100);
const QUEUE_LENGTH: u32 = 64;

#[derive(Debug, Default)]
pub struct Administrator {
    pub answer_count: usize,
    pub drop_count: usize,
    pub is_down: bool,
    busy_until: Option<Instant>,
}

impl Administrator {
    /// Returns the time of the answer, or `None` if the query is dropped.
    pub fn receive_query(&mut self, now: Instant) -> Option<Instant> {
        let start = self.busy_until.map_or(now, |time| time.max(now));
        if self.is_down || start - now >= SERVICE_TIME * QUEUE_LENGTH {
            self.drop_count += 1;
            return None;
        }
        self.answer_count += 1;
        Some(*self.busy_until.insert(start + SERVICE_TIME))
    }
}
