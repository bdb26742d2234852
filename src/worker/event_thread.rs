//! Reads the descriptors that wake the event thread, and passes their events on.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, OnceLock},
    time::Duration,
};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::{
    control::EventHandler, error::Error, open_device::OpenDevice, provider::Timer,
    verbs_provider::VerbsProvider,
};
use crate::{
    runtime::{Alarm, Poller, Readiness, Remote},
    verbs::{self, CmChannel, Result},
};

/// A descriptor whose reads keep failing is given up, so that the thread cannot spin on it.
const MAX_FAILED_READS: u32 = 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Source {
    CmChannel,
    ConnectThreads,
    Timer(Timer),
    ReleasedMemory,
    AsyncEvents(usize),
    Completions(usize),
}

pub struct EventThread {
    events: Arc<Mutex<EventHandler<VerbsProvider>>>,
    provider: Arc<VerbsProvider>,
    connect_alarm: Arc<Alarm>,
    async_callback: Arc<OnceLock<fn()>>,
    failed_read_counts: FxHashMap<Source, u32>,
}

impl EventThread {
    /// It runs until the result is dropped.
    pub fn start(
        events: Arc<Mutex<EventHandler<VerbsProvider>>>,
        provider: Arc<VerbsProvider>,
        (channel, connect_alarm): (Arc<CmChannel>, Arc<Alarm>),
        async_callback: Arc<OnceLock<fn()>>,
    ) -> Result<Poller<Source>> {
        let mut thread = Self {
            events: events.clone(),
            provider: provider.clone(),
            connect_alarm: connect_alarm.clone(),
            async_callback,
            failed_read_counts: FxHashMap::default(),
        };
        let poller = Poller::start(
            move |source, readiness, remote| thread.handle_readiness(source, readiness, remote),
            move || stop_after_descriptor_loss(&mut events.lock()),
        )?;
        for (device, OpenDevice { channel, .. }) in provider.devices().iter().enumerate() {
            poller.remote.add(Source::AsyncEvents(device), channel.context.clone());
            poller.remote.add(Source::Completions(device), channel.clone());
        }
        poller.remote.add(Source::CmChannel, channel);
        poller.remote.add(Source::ConnectThreads, connect_alarm);
        for timer in [Timer::Flush, Timer::Commands, Timer::Deadline] {
            poller.remote.add(Source::Timer(timer), provider.get_alarm(timer).clone());
        }
        poller.remote.add(Source::ReleasedMemory, provider.domain().releases.sweep.clone());
        Ok(poller)
    }

    fn handle_readiness(&mut self, source: Source, readiness: Readiness, remote: &Remote<Source>) {
        let result = match readiness {
            Readiness::Readable => catch_unwind(AssertUnwindSafe(|| self.read(source))),
            Readiness::Broken => {
                return self.give_up(source, verbs::Error { call: "poll", errno: libc::EIO });
            }
        };
        let failed_read_count = self.failed_read_counts.entry(source).or_default();
        match result {
            Ok(Ok(())) => *failed_read_count = 0,
            Ok(Err(_)) if *failed_read_count < MAX_FAILED_READS => {
                *failed_read_count += 1;
                std::thread::sleep(Duration::from_millis(1));
            }
            Ok(Err(error)) => {
                remote.remove(source);
                self.give_up(source, error);
            }
            Err(_) => {
                remote.remove(source);
                self.events.lock().raise_error(Error::Panic);
            }
        }
    }

    fn read(&self, source: Source) -> Result<()> {
        let devices = self.provider.devices();
        match source {
            Source::CmChannel => self.events.lock().handle_cm_event()?,
            Source::ConnectThreads if self.connect_alarm.acknowledge() => {
                self.events.lock().handle_cm_event()?
            }
            Source::Timer(timer) if self.provider.get_alarm(timer).acknowledge() => {
                self.events.lock().handle_timer(timer)
            }
            Source::ReleasedMemory => self.provider.domain().sweep(),
            Source::AsyncEvents(device)
                if let Some(event) = devices[device].channel.context.next_event()? =>
            {
                self.events.lock().handle_async_event(device, event)
            }
            Source::Completions(device) if devices[device].channel.take_notification()? => {
                self.events.lock().handle_cq_notification(device)
            }
            _ => {}
        }
        if let Some(callback) = self.async_callback.get() {
            if self.events.lock().is_async_delivery_due() {
                callback();
            }
            if self.events.lock().arm_for_async_delivery() {
                callback();
            }
        }
        Ok(())
    }

    fn give_up(&self, source: Source, error: verbs::Error) {
        match source {
            Source::AsyncEvents(device) | Source::Completions(device) => {
                self.events.lock().handle_device_error(device, error.into())
            }
            _ => self.events.lock().raise_error(Error::EventThread(error)),
        }
    }
}

/// It disconnects because a runtime may be unable to abort once its own descriptors are closed too, while a peer can.
pub fn stop_after_descriptor_loss(events: &mut EventHandler<VerbsProvider>) {
    events.raise_error(Error::DescriptorLost);
    events.abandon_all_peers();
}
