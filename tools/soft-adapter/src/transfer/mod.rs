//! The data path. The thread that posts a request does all its work, on both sides.

mod copy;
mod post;
mod queue;
mod request;
mod target;

pub use post::{post_receives, post_recv, post_recv_with_quirks, post_send, post_send_with_quirks};
pub use queue::Requester;
pub use target::Target;
