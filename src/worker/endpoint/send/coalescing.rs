//! Decides whether a small message is posted at once or waits to share a frame.
//!
//! A burst is a run of messages to one peer with no progress call and no pause between them. Its first two are posted at
//! once, and the later ones share frames. After a long burst that a progress call has followed promptly, all do.

use std::time::{Duration, Instant};

/// An exchange with a neighbour is often two messages, and then reads no clock before either.
const DIRECT_MESSAGES: u32 = 2;
/// A burst up to this length that the application leaves behind is cheaper to post singly than to time.
const MAX_UNCOALESCED_BURST: u32 = 16;
/// A frame is late if it has waited this many times as long as its messages would have taken to post singly.
const LATENESS_FACTOR: u32 = 8;
const PREDICTION_LIFETIME: Duration = Duration::from_millis(100);
/// After a burst of this length, the next is expected to be long too.
const MIN_LONG_BURST: u32 = 8;
/// The long bursts that must follow once that expectation has delayed a message. They would save about `flush_delay`.
const MISPREDICTION_PENALTY: u32 = 512;
/// Setting the timer can take several microseconds.
const MAX_HARMLESS_DELAY: Duration = Duration::from_micros(20);
/// Part of `Burst::progress_count`, so that one comparison checks both.
const EXPECTS_LONG_BURST: u64 = 1 << 63;

#[derive(Default)]
pub struct Burst {
    /// That of the progress call before it, and `EXPECTS_LONG_BURST`.
    progress_count: u64,
    /// The messages that it has posted.
    length: u32,
    /// Read only from `DIRECT_MESSAGES` on.
    last_post: Option<Instant>,
    /// The length of the last burst that was left behind, and until when the next is expected to be the same.
    prediction: Option<(u32, Instant)>,
    /// Once may be an interrupt.
    was_late: bool,
    penalty_bursts: u32,
}

impl Burst {
    /// Whether nothing has been sent since the last progress call, and the next message need not wait for others.
    #[inline(always)]
    pub fn is_idle(&self, progress_count: u64) -> bool {
        self.progress_count < progress_count
    }

    /// The caller posts the first message.
    #[inline(always)]
    pub fn start(&mut self, progress_count: u64) {
        (self.progress_count, self.length) = (progress_count, 1);
    }

    /// How many messages the next frame may wait for, and the time, if that is more than one.
    #[inline]
    pub fn plan_batch(
        &mut self,
        progress_count: u64,
        max_pause: Duration,
        max_batch: u32,
        now: impl FnOnce() -> Instant,
    ) -> Option<(u32, Instant)> {
        let tagged_count = progress_count | self.progress_count & EXPECTS_LONG_BURST;
        if std::mem::replace(&mut self.progress_count, tagged_count) != tagged_count {
            self.length = 0;
            if self.expects_long_burst() {
                return (max_batch > 1).then(|| (max_batch, now()));
            }
        }
        let now = (self.length >= DIRECT_MESSAGES).then(now)?;
        if self.last_post.is_none_or(|last_post| now - last_post >= max_pause) {
            self.length = 0;
            return None;
        }
        let batch = match self.prediction.filter(|&(length, expiry)| self.length < length && now < expiry) {
            Some((..=MAX_UNCOALESCED_BURST, _)) => 1,
            Some((length, _)) => max_batch.min(length - self.length),
            None => max_batch,
        };
        (batch > 1).then_some((batch, now))
    }

    #[inline]
    pub fn record_post(&mut self, message_count: u32, now: impl FnOnce() -> Instant) {
        self.length = self.length.saturating_add(message_count);
        self.last_post = (self.length >= DIRECT_MESSAGES).then(now);
    }

    /// A progress call has posted the burst's last frame. `times` are its opening, and the start and end of its post.
    pub fn record_progress_flush(&mut self, message_count: u32, [opened, start, end]: [Instant; 3]) {
        let is_late = start - opened > (end - start) * LATENESS_FACTOR * message_count;
        let is_long = !is_late && self.length.saturating_add(message_count) >= MIN_LONG_BURST;
        if is_late && start - opened > MAX_HARMLESS_DELAY {
            self.record_misprediction(message_count);
        }
        let expects_long_burst = is_long && self.penalty_bursts == 0;
        self.penalty_bursts = self.penalty_bursts.saturating_sub(is_long.into());
        self.progress_count =
            self.progress_count & !EXPECTS_LONG_BURST | (u64::from(expects_long_burst) * EXPECTS_LONG_BURST);
        // The application computes before it calls for progress, and the peer has had to wait.
        if std::mem::replace(&mut self.was_late, is_late) && is_late {
            self.record_left_behind(message_count, end);
        }
    }

    /// The application has left the burst's last frame behind.
    pub fn record_left_behind(&mut self, message_count: u32, now: Instant) {
        self.prediction = Some((self.length.saturating_add(message_count), now + PREDICTION_LIFETIME));
        self.record_misprediction(message_count);
        self.length = 0;
    }

    fn expects_long_burst(&self) -> bool {
        self.progress_count & EXPECTS_LONG_BURST != 0
    }

    /// A frame has waited long. If it holds a long burst, an interrupt or the rule for late frames is the cause.
    fn record_misprediction(&mut self, message_count: u32) {
        if self.expects_long_burst() && self.length == 0 && message_count < MIN_LONG_BURST {
            self.penalty_bursts = MISPREDICTION_PENALTY;
        }
        self.progress_count &= !EXPECTS_LONG_BURST;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MAX_PAUSE: Duration = Duration::from_micros(100);

    /// The sizes of the frames that `length` messages fill, and how many are left in an open one.
    fn send(burst: &mut Burst, mut length: u32, progress_count: u64, now: Instant) -> (Vec<u32>, u32) {
        let mut frames = Vec::new();
        while let batch =
            burst.plan_batch(progress_count, MAX_PAUSE, 16, || now).map_or(1, |(batch, _)| batch)
            && batch <= length
        {
            burst.record_post(batch, || now);
            frames.push(batch);
            length -= batch;
        }
        (frames, length)
    }

    #[test]
    fn a_progress_call_or_a_pause_ends_a_burst() {
        let (mut burst, start) = (Burst::default(), Instant::now());
        assert_eq!(send(&mut burst, 40, 1, start), (vec![1, 1, 16, 16], 6));
        assert_eq!(send(&mut burst, 3, 1, start + MAX_PAUSE / 2), (vec![], 3));
        assert_eq!(send(&mut burst, 3, 2, start + MAX_PAUSE / 2), (vec![1, 1], 1));
        assert_eq!(send(&mut burst, 3, 2, start + MAX_PAUSE * 2), (vec![1, 1], 1));
    }

    #[test]
    fn after_a_timer_flush_like_bursts_leave_nothing_behind() {
        let (mut burst, start) = (Burst::default(), Instant::now());
        let (_, open_count) = send(&mut burst, 4, 1, start);
        burst.record_left_behind(open_count, start);
        assert_eq!(send(&mut burst, 4, 2, start), (vec![1; 4], 0));

        let later = start + PREDICTION_LIFETIME;
        assert_eq!(send(&mut burst, 21, 3, later), (vec![1, 1, 16], 3));
        burst.record_left_behind(3, later);
        assert_eq!(send(&mut burst, 21, 4, later), (vec![1, 1, 16, 3], 0));
    }

    #[test]
    fn two_late_progress_calls_count_as_leaving_behind() {
        let (mut burst, start) = (Burst::default(), Instant::now());
        for (progress_count, wait_ns) in (1..).zip([20_000, 200, 20_000, 20_000]) {
            assert_eq!(send(&mut burst, 4, progress_count, start), (vec![1, 1], 2));
            burst.record_progress_flush(
                2,
                [0, wait_ns, wait_ns + 100].map(|ns| start + Duration::from_nanos(ns)),
            );
        }
        assert_eq!(send(&mut burst, 4, 9, start), (vec![1; 4], 0));
    }

    /// Sends `length` messages, and makes a progress call `wait_ns` after the last frame was opened.
    fn run_burst(
        burst: &mut Burst,
        length: u32,
        progress_count: u64,
        start: Instant,
        wait_ns: u64,
    ) -> (Vec<u32>, u32) {
        let (frames, open_count) = send(burst, length, progress_count, start);
        if open_count > 0 {
            let times = [0, wait_ns, wait_ns + 100].map(|ns| start + Duration::from_nanos(ns));
            burst.record_progress_flush(open_count, times);
        }
        (frames, open_count)
    }

    #[test]
    fn a_long_burst_makes_the_next_share_its_first_frame() {
        let (mut burst, start) = (Burst::default(), Instant::now());
        assert_eq!(run_burst(&mut burst, 10, 1, start, 200), (vec![1, 1], 8));
        assert!(!burst.is_idle(2));
        assert_eq!(run_burst(&mut burst, 20, 2, start, 200), (vec![16], 4));
        assert_eq!(run_burst(&mut burst, 1, 3, start, 200), (vec![], 1));
        assert!(burst.is_idle(4));
        assert_eq!(run_burst(&mut burst, 10, 4, start, 200), (vec![1, 1], 8));
        assert!(!burst.is_idle(5));
    }

    #[test]
    fn a_delayed_single_message_suspends_that_expectation() {
        let (mut burst, start) = (Burst::default(), Instant::now());
        run_burst(&mut burst, 10, 1, start, 200);
        assert_eq!(run_burst(&mut burst, 1, 2, start, 100_000), (vec![], 1));
        for progress_count in 3..=u64::from(MISPREDICTION_PENALTY) + 3 {
            assert_eq!(run_burst(&mut burst, 10, progress_count, start, 200), (vec![1, 1], 8));
        }
        assert_eq!(run_burst(&mut burst, 10, 1000, start, 200), (vec![], 10));
    }

    #[test]
    fn a_single_message_reads_no_clock() {
        let mut burst = Burst::default();
        burst.start(1);
        assert!(!burst.is_idle(1) && burst.is_idle(2));
        assert_eq!(burst.plan_batch(2, MAX_PAUSE, 16, || unreachable!()), None);
        burst.record_post(1, || unreachable!());
    }
}
