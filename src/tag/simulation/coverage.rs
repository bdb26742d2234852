//! Counts the states that the schedules reach, so that a change cannot make the checks vacuous unnoticed.

macro_rules! states {
    ($($name:ident,)*) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub enum Reached {
            $($name,)*
        }

        const ALL_STATES: &[Reached] = &[$(Reached::$name,)*];
    };
}

states! {
    Eager, SequencedEager, SynchronousEager, Rendezvous, CachedRoute, FastPost, FastMatch, DirectReceive,
    AssembledMessage, AssemblyOnEventThread, ReorderedMessage, ReorderedFragment, InlineDelivery,
    SuccessfulRead, FailedRead, InlineRead, ReadOnEventThread, ReadNotOffered,
    RefusedFragment, FragmentFromEventThread, WriteOnEventThread, NonPlainRendezvous,
    TruncatedEager, TruncatedRendezvous, EmptyMessage, EmptyRendezvousReceive,
    WildcardSource, WildcardTag, NegativeTag, ProbedRendezvous, ClaimedRendezvous,
    CancelledReceive, CancelAfterRendezvousMatch, RendezvousAfterCancel,
    CancelDuringEventThread, ProbeDuringEventThread, ClaimDuringEventThread, HandlerDuringEventThread,
    EventThreadDuringApplication, ConcurrentApplicationThreads, ProgressInCompletion,
    EarlyMessage, DifferentContexts, TranslatedContext, ReusedContext,
    SendFinishedWhileReceiverAway, ReceiveFinishedWhileSenderAway,
}

pub struct Coverage([u64; ALL_STATES.len()]);

impl Default for Coverage {
    fn default() -> Self {
        Self([0; _])
    }
}

impl Coverage {
    /// Returns `condition`.
    pub fn record_if(&mut self, condition: bool, state: Reached) -> bool {
        self.0[state as usize] += u64::from(condition);
        condition
    }

    pub fn record(&mut self, state: Reached) {
        self.record_if(true, state);
    }

    pub fn merge(self, other: Self) -> Self {
        Self(std::array::from_fn(|index| self.0[index] + other.0[index]))
    }

    pub fn list_counts(&self) -> Vec<String> {
        ALL_STATES.iter().zip(self.0).map(|(state, count)| format!("{state:?}: {count}")).collect()
    }

    pub fn list_unreached(&self) -> Vec<Reached> {
        ALL_STATES.iter().copied().filter(|&state| self.0[state as usize] == 0).collect()
    }
}
