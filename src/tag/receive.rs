//! The application's receives and probes.

use super::{
    delivery::deliver_stored,
    platform::{Platform, Status},
    state::{Message, State, Thread},
};
use crate::wire::tagged::{ChannelKey, Envelope};

/// `pattern` may have `ANY_SOURCE` and `ANY_TAG`.
#[inline(always)]
pub fn post_receive<P: Platform>(platform: &P, pattern: Envelope, receive: P::Receive) {
    let matched = platform.lock().matcher.post(pattern, receive);
    if let Some((receive, message)) = matched {
        receive_claimed(platform, receive, message);
    }
}

/// For a message from `claim_message`.
#[inline(never)]
pub fn receive_claimed<P: Platform>(platform: &P, receive: P::Receive, message: Message<P::Link>) {
    deliver_stored(platform, Thread::Application, receive, message);
}

/// Returns the receive, which was posted with `key`, unless it has been matched.
pub fn cancel_receive<P: Platform>(
    platform: &P,
    key: ChannelKey,
    is_target: impl Fn(&P::Receive) -> bool,
) -> Option<P::Receive> {
    platform.lock().matcher.cancel(key, is_target)
}

pub fn probe<P: Platform>(platform: &P, pattern: Envelope) -> Option<Status> {
    platform.lock().matcher.peek_unexpected(pattern).map(Message::get_status)
}

impl<P: Platform> State<P> {
    /// The common case of `post_receive`. Returns whether it has called `create`, and posted the result.
    #[inline(always)]
    pub fn try_post_receive(
        &mut self,
        pattern: Envelope,
        create: impl FnOnce() -> Option<P::Receive>,
    ) -> bool {
        self.matcher.try_post(pattern, create)
    }

    /// A matched probe: no other receive or probe gets the message.
    pub fn claim_message(&mut self, pattern: Envelope) -> Option<Message<P::Link>> {
        self.matcher.take_unexpected(pattern)
    }
}
