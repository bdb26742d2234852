//! What a worker calls in its application: handlers, completions and the observer.

use super::{
    checker::get_failed_peer,
    coverage::Reached,
    workload::{IS_ASYNC_SAFE, REQUESTS_REPLY, SENDER_MASK, USES_SINK, send_message},
    world::{SimCore, World, get_core, run_blocking_call, with_world},
};
use crate::{
    wire::frame::Malformed,
    worker::{
        CompletionHandler, Diagnostic, EndpointId, FragmentSink, Handler, Observer, Outcome, SendRequest,
        Slices,
    },
};

/// Returns the number of callbacks.
pub fn run_progress(worker: usize, core: &SimCore) -> usize {
    if core.poll_inactive() {
        return 0;
    }
    core.progress(|_, error| {
        run_blocking_call(worker, "the error callback", |world| {
            world.checker.channels[worker][get_failed_peer(&error)].is_failure_known = true
        })
    })
}

/// As a blocking receive does. A message that it declines must reach its handler instead.
pub fn poll_for_message(worker: usize, core: &SimCore) {
    let mut is_taken = false;
    let has_taken = core.poll_for_message(|tag, data| {
        with_world(|world| {
            is_taken = world.draw_chance(70);
            world.coverage.record(if is_taken { Reached::PolledMessage } else { Reached::DeclinedMessage });
            if is_taken {
                world.check_delivery(usize::from(tag & SENDER_MASK), worker, tag, data);
            }
        });
        is_taken
    });
    assert_eq!(has_taken, is_taken);
}

/// The event thread's callback.
pub fn deliver_async(worker: usize, core: &SimCore) {
    with_world(|world| {
        let application = &mut world.applications[worker];
        assert!(application.async_transfer_count > 0, "a delivery is due without an asynchronous transfer");
        application.is_in_async_callback = true;
    });
    while core.deliver_async() {}
    with_world(|world| world.applications[worker].is_in_async_callback = false);
}

#[derive(Clone, Copy)]
pub struct SimHandler {
    pub worker: usize,
    pub tag: u8,
}

impl Handler for SimHandler {
    fn handle_message(&self, source: EndpointId, tag: u8, data: &mut [u8]) -> Result<(), Malformed> {
        let (worker, sender) = (self.worker, usize::from(tag & SENDER_MASK));
        let (endpoint, nests_progress) = run_blocking_call(worker, "a handler", |world| {
            world.check_delivery(sender, worker, tag, data);
            (
                world.applications[worker].endpoints[sender],
                !world.clock.is_on_event_thread() && world.draw_chance(5),
            )
        });
        assert!(endpoint.is_none_or(|id| id == source), "endpoint {source} is not that of worker {sender}");
        let core = get_core(worker).expect("it is in a progress call");
        if endpoint.is_some() && tag & REQUESTS_REPLY != 0 {
            with_world(|world| world.coverage.record(Reached::SendFromHandler));
            send_message(worker, &core, (sender, source), data.len(), true);
        }
        if nests_progress {
            run_progress(worker, &core);
        }
        Ok(())
    }

    fn open_sink(
        &self,
        source: EndpointId,
        tag: u8,
        length: usize,
        _: &[u8],
    ) -> Option<Box<dyn FragmentSink>> {
        (tag & USES_SINK != 0)
            .then(|| Box::new(SimSink { handler: *self, source, tag, data: vec![0; length] }) as _)
    }

    fn is_async_safe(&self) -> bool {
        self.tag & IS_ASYNC_SAFE != 0
    }
}

struct SimSink {
    handler: SimHandler,
    source: EndpointId,
    tag: u8,
    data: Vec<u8>,
}

impl FragmentSink for SimSink {
    fn write(&mut self, offset: usize, data: &[u8]) {
        let is_on_event_thread = with_world(|world| world.clock.is_on_event_thread());
        assert!(self.handler.is_async_safe() || !is_on_event_thread, "the event thread writes to a sink");
        self.data[offset..][..data.len()].copy_from_slice(data);
    }

    fn finish(mut self: Box<Self>) {
        with_world(|world| world.coverage.record(Reached::FinishedSink));
        assert_eq!(self.handler.handle_message(self.source, self.tag, &mut self.data), Ok(()));
    }
}

pub struct SimCompletion<F> {
    worker: usize,
    peer: usize,
    is_async_safe: bool,
    check: F,
}

impl<F: FnOnce(&mut World, Outcome) + Send> SimCompletion<F> {
    /// The barrier waits until `check` has been called.
    pub fn start(worker: usize, peer: usize, check: F) -> Self {
        with_world(|world| {
            let is_async_safe = world.draw_chance(world.scenario.async_safe_percent);
            let channel = &mut world.checker.channels[worker][peer];
            channel.record_work();
            channel.incomplete_count += 1;
            channel.incomplete_async_count += usize::from(is_async_safe);
            Self { worker, peer, is_async_safe, check }
        })
    }
}

impl<F: FnOnce(&mut World, Outcome) + Send> CompletionHandler for SimCompletion<F> {
    fn complete(self: Box<Self>, outcome: Outcome) {
        let Self { worker, peer, is_async_safe, check } = *self;
        with_world(|world| check(world, outcome));
        run_blocking_call(worker, "a completion", |world| {
            world.check_completion(worker, peer, outcome, is_async_safe)
        });
    }

    fn is_async_safe(&self) -> bool {
        self.is_async_safe
    }
}

pub struct SimSendRequest<C> {
    pub tag: u8,
    pub slices: Slices<'static>,
    pub is_eager: bool,
    pub completion: C,
}

impl<C: CompletionHandler> CompletionHandler for SimSendRequest<C> {
    fn complete(self: Box<Self>, outcome: Outcome) {
        Box::new(self.completion).complete(outcome);
    }

    fn is_async_safe(&self) -> bool {
        self.completion.is_async_safe()
    }
}

impl<C: CompletionHandler> SendRequest for SimSendRequest<C> {
    fn tag(&self) -> u8 {
        self.tag
    }

    fn slices(&self) -> Slices<'_> {
        self.slices
    }

    fn is_eager(&self) -> bool {
        self.is_eager
    }
}

pub struct SimObserver {
    pub worker: usize,
}

impl Observer for SimObserver {
    fn notify(&self, diagnostic: Diagnostic) {
        run_blocking_call(self.worker, "the observer", |world| match diagnostic {
            Diagnostic::Error(error) => world.check_error(self.worker, error),
            Diagnostic::AttemptFailed(failure) => {
                world.trace(self.worker, "attempt failed", failure.cause.to_string())
            }
            _ => {}
        });
    }

    fn is_verbose(&self) -> bool {
        false
    }
}
