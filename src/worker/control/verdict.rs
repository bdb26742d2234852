//! Whether the end of a peer's connections is an error, and how long to wait before saying so.

use std::time::Duration;

use crate::{
    cm::ConnectionError,
    worker::{
        endpoint::EndpointStatus,
        error::{ConnectionFailure, Error},
    },
};

/// When a job is aborted its ranks die a moment apart. Waiting for that keeps the survivors from burying the real error
/// under their own.
const GRACE_PERIOD: Duration = Duration::from_secs(4);
/// The side that knows more than that the connection is gone must report before the other ends the job.
const HEAD_START: Duration = Duration::from_millis(500);

pub enum Suspicion {
    ConnectionLost(ConnectionFailure),
    ConnectTimedOut(ConnectionFailure),
    /// There may be work for a peer that has closed.
    PeerClosed,
}

pub struct Verdict {
    pub error: Error,
    /// Whether a progress call reports it. During a close, only if the peer may not notice, and so may wait for ever.
    pub is_fatal: bool,
}

impl EndpointStatus {
    /// Whether something may still have to come from the peer.
    pub fn is_awaited(&self) -> bool {
        self.is_active || self.lacks_frames
    }
}

impl Suspicion {
    pub fn get_grace_period(&self) -> Duration {
        match self {
            Self::ConnectionLost(failure) => match &failure.cause {
                ConnectionError::Device(_)
                | ConnectionError::MalformedFrame
                | ConnectionError::TimedOut(_) => Duration::ZERO,
                cause if cause.is_disconnect() => GRACE_PERIOD,
                _ => GRACE_PERIOD - HEAD_START,
            },
            Self::ConnectTimedOut(_) => Duration::ZERO,
            Self::PeerClosed => GRACE_PERIOD,
        }
    }

    /// `status` is from after the peer's connections have been closed.
    pub fn decide(
        self,
        status: EndpointStatus,
        is_closing: bool,
        peer_host: Option<Box<str>>,
    ) -> Option<Verdict> {
        let (error, is_fatal) = match self {
            Self::ConnectTimedOut(failure) => (Error::ConnectTimedOut(failure), true),
            Self::ConnectionLost(failure) if is_closing && status.is_active => {
                // On iWARP the peer's disconnection shows as all kinds of error, and any error closes its stream.
                let is_iwarp = failure.path.config.get_device_of(failure.path.rail).is_iwarp;
                let is_seen_by_peer = failure.cause.is_disconnect()
                    || (is_iwarp && !matches!(failure.cause, ConnectionError::TimedOut(_)));
                // A peer that has our `Fin` may disconnect before we have its acknowledgement. One that lacks it
                // reports that itself.
                let is_expected = is_seen_by_peer && status.has_posted_fin;
                let has_loss =
                    status.has_unsent_messages || (status.has_unconfirmed_messages && !is_expected);
                (has_loss.then_some(Error::ConnectionLost(failure))?, !is_seen_by_peer)
            }
            _ if is_closing => {
                (status.has_unsent_messages.then_some(Error::PeerClosed { peer_host })?, false)
            }
            Self::ConnectionLost(mut failure) if status.is_awaited() => {
                if status.lacks_frames {
                    failure.cause = ConnectionError::MissingFrames;
                }
                (Error::ConnectionLost(failure), true)
            }
            _ => ((!status.is_idle).then_some(Error::PeerClosed { peer_host })?, true),
        };
        Some(Verdict { error, is_fatal })
    }
}

#[cfg(test)]
mod tests {
    use super::{Suspicion::*, *};
    use crate::{
        cm::ConnectionError::{Completion, Disconnected, MalformedFrame, MissingFrames, TimedOut},
        verbs::Status,
        worker::{error::Path, simulation::create_config},
    };

    const RETRY_EXCEEDED: ConnectionError = Completion(Status::RETRY_EXCEEDED);
    const CLOSED: EndpointStatus = EndpointStatus {
        is_active: false,
        lacks_frames: false,
        is_idle: true,
        has_unsent_messages: false,
        has_unconfirmed_messages: false,
        has_posted_fin: false,
    };
    const ACTIVE: EndpointStatus = EndpointStatus { is_active: true, ..CLOSED };

    fn create_loss(cause: ConnectionError, is_iwarp: bool) -> Suspicion {
        let path =
            Path { config: create_config(is_iwarp).into(), rail: 0, peer_host: None, addresses: [None; 2] };
        ConnectionLost(ConnectionFailure { path, cause, last_port_event: None, pinned_bytes: 0 })
    }

    #[test]
    fn the_side_that_knows_the_cause_reports_first() {
        let periods = [MalformedFrame, RETRY_EXCEEDED, Disconnected]
            .map(|cause| create_loss(cause, false).get_grace_period());
        assert_eq!(periods, [Duration::ZERO, GRACE_PERIOD - HEAD_START, GRACE_PERIOD]);
    }

    #[test]
    fn a_disconnect_after_the_fin_is_an_error_only_if_frames_or_work_remain() {
        let decide = |status| {
            create_loss(Disconnected, false).decide(status, false, None).map(|verdict| verdict.error)
        };
        assert!(matches!(
            decide(ACTIVE),
            Some(Error::ConnectionLost(ConnectionFailure { cause: Disconnected, .. }))
        ));
        assert!(decide(CLOSED).is_none());
        assert!(matches!(
            decide(EndpointStatus { is_idle: false, ..CLOSED }),
            Some(Error::PeerClosed { .. })
        ));
        let error = decide(EndpointStatus { lacks_frames: true, ..CLOSED });
        assert!(matches!(error, Some(Error::ConnectionLost(ConnectionFailure { cause: MissingFrames, .. }))));
    }

    #[test]
    fn a_loss_during_the_close_is_fatal_only_if_the_peer_may_not_notice() {
        let unconfirmed = EndpointStatus { has_unconfirmed_messages: true, ..ACTIVE };
        let after_fin = EndpointStatus { has_posted_fin: true, ..unconfirmed };
        let cases = [
            (RETRY_EXCEEDED, false, ACTIVE, None),
            (Disconnected, false, unconfirmed, Some(false)),
            (Disconnected, false, after_fin, None),
            (Disconnected, false, EndpointStatus { has_unsent_messages: true, ..ACTIVE }, Some(false)),
            (RETRY_EXCEEDED, false, after_fin, Some(true)),
            (RETRY_EXCEEDED, true, after_fin, None),
            (TimedOut(Duration::ZERO), true, after_fin, Some(true)),
        ];
        for (index, (cause, is_iwarp, status, expected)) in cases.into_iter().enumerate() {
            let verdict = create_loss(cause, is_iwarp).decide(status, true, None);
            assert_eq!(verdict.map(|verdict| verdict.is_fatal), expected, "case {index}");
        }
    }
}
