//! Counts the states that the schedules reach, so that a change cannot make the checks vacuous unnoticed.

use std::collections::BTreeMap;

macro_rules! states {
    ($($name:ident,)*) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Reached {
            $($name,)*
        }

        const ALL_STATES: &[Reached] = &[$(Reached::$name,)*];
    };
}

states! {
    CrossedRequest, LostRequest, LostReply, LostConfirmation, FirstPacketEvent, HostProbe, CachedPath,
    ReorderedFrame, WindowGrowth, ReceiverNotReady, SrqLimitEvent, FullSendQueue, AdditionalCq,
    DeliveredMessage, CoalescedFrame, Fragment, FinishedSink, SendFromHandler, BufferedMessage, TimerFlush,
    CompletedPut, CompletedGet, StagedRma, StripedRma, DeviceAtomic, CpuAtomic, RelayedAtomic,
    DeliveryWhileAway, RemovedPeer, AbandonedPeer, EarlyClose, Preemption,
    AsyncMessage, AsyncCompletion, AsyncDeliveryWhileAway, PolledMessage, DeclinedMessage, SendInParts,
    RefusedBlock, RefusedCq, RefusedSrq, RefusedQp, RefusedPost,
    QpError, DeviceFailure, KilledProcess, StoppedProcess, Partition,
    ConnectionLost, ConnectTimedOut, KeepaliveTimedOut, PeerClosed, FailedCompletion,
}

#[derive(Debug, Default)]
pub struct Coverage(BTreeMap<Reached, u64>);

impl Coverage {
    pub fn record(&mut self, state: Reached) {
        *self.0.entry(state).or_default() += 1;
    }

    /// Returns `condition`.
    pub fn record_if(&mut self, condition: bool, state: Reached) -> bool {
        if condition {
            self.record(state);
        }
        condition
    }

    pub fn merge(&mut self, other: &Self) {
        other.0.iter().for_each(|(&state, count)| *self.0.entry(state).or_default() += count);
    }

    pub fn list_unreached(&self) -> Vec<Reached> {
        ALL_STATES.iter().copied().filter(|state| !self.0.contains_key(state)).collect()
    }
}
