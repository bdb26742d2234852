//! The transport as a front end sees it. `docs/architecture.md` follows a message through these modules.
//!
//! A `Worker` owns `Endpoint`s, which own `Qp`s. They know nothing of the runtime above, and print nothing.

mod config;
mod control;
mod core;
mod data_path;
mod endpoint;
mod error;
mod event_thread;
mod handlers;
mod lock;
mod open_device;
mod operation;
mod overdraft;
mod provider;
mod qp;
mod resources;
#[cfg(test)]
mod simulation;
mod verbs_provider;

use std::{
    ops::{Deref, DerefMut, Range},
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use parking_lot::{RwLock, RwLockReadGuard};

pub use self::{
    config::Config,
    control::CloseOutcome,
    error::{ConnectionFailure, Diagnostic, Error, Observer, Path, StartError, Unavailable},
    handlers::{FragmentSink, Handler},
    lock::RawWorkerLock,
    operation::{
        Atomic, AtomicOp, CompletionHandler, EndpointId, Outcome, RmaKind, RmaOp, SendRequest, Slices,
    },
    overdraft::Overdraft,
    verbs_provider::apply_with_cpu,
};
use self::{
    core::Core,
    event_thread::{EventThread, Source, stop_after_descriptor_loss},
    open_device::OpenDevice,
    qp::KEEPALIVE_INTERVAL,
    verbs_provider::VerbsProvider,
};
use crate::{
    cm::Rdmacm,
    config::{ForkSupport, Settings},
    counters::Counters,
    discovery::{self, Plan},
    memory::{DeviceSet, MemoryDomain, Purpose, Region},
    runtime::{Alarm, Poller},
    verbs::{self, Access, CmChannel, Process},
    wire::connection::{Address, Port, Secret},
};

/// The sizes and the rate that start-up has resolved.
#[derive(Clone, Copy)]
pub struct Limits {
    pub eager_limit: usize,
    pub rndv_eager_limit: usize,
    pub max_send_size: usize,
    /// The size of the largest receive queue that every peer has.
    pub max_common_queue_size: usize,
    /// Slices and send requests are fragmented above the first of these, up to the second.
    pub max_unfragmented_length: usize,
    pub max_message_length: usize,
    pub rate_mbps: u32,
}

/// A `Core` on real devices, with its event thread. Dropping it closes it, within `connect_timeout`.
pub struct Worker {
    event_thread: Option<Poller<Source>>,
    core: Core<VerbsProvider>,
    async_callback: Arc<OnceLock<fn()>>,
    domain: Arc<MemoryDomain>,
    plan: Arc<RwLock<Plan>>,
    address: Vec<u8>,
    limits: Limits,
    connect_timeout: Duration,
}

/// Why a plan could not be prepared.
enum PrepareError {
    /// Each with its index in the plan. The worker may start without them.
    Devices(Vec<(usize, verbs::Error)>),
    Other(verbs::Error),
}

impl From<verbs::Error> for PrepareError {
    fn from(error: verbs::Error) -> Self {
        Self::Other(error)
    }
}

impl Worker {
    /// Start-up, in its three phases: discover, resolve, prepare. The last two are repeated without a device that fails.
    pub fn start(
        settings: &Settings,
        counters: Arc<Counters>,
        observer: Arc<dyn Observer>,
    ) -> Result<Self, StartError> {
        settings.notices.iter().for_each(|notice| observer.notify(Diagnostic::Notice(notice)));
        let discovered = discovery::discover(settings);
        // After discovery, which checks librdmacm's descriptors and would report a lost one as a missing device.
        Process::current().descriptors.check_all().map_err(|_| StartError::DescriptorLost)?;
        let mut discovered = discovered.map_err(StartError::Discovery)?;
        let mut plan = discovered.clone().resolve(settings).map_err(StartError::Discovery)?;
        match (settings.fork_support != ForkSupport::No).then(verbs::protect_from_fork) {
            Some(Err(error)) if settings.fork_support == ForkSupport::Require => {
                return Err(StartError::Fork(error));
            }
            _ => {}
        }
        let mut device_errors = Vec::new();
        loop {
            plan.notices.iter().for_each(|notice| observer.notify(Diagnostic::Notice(notice)));
            let config = Config::new(&plan, settings);
            let names: Vec<_> = plan.devices.iter().map(|device| device.name.clone()).collect();
            let min_locked_bytes = config.estimate_min_locked_bytes();
            let create_error = |cause, devices| StartError::Prepare { cause, devices, min_locked_bytes };
            match Self::prepare(plan, config, settings, counters.clone(), observer.clone()) {
                Ok(worker) => {
                    device_errors.iter().for_each(|error| observer.notify(Diagnostic::DeviceDropped(error)));
                    return Ok(worker);
                }
                Err(PrepareError::Other(cause)) => return Err(create_error(cause, names)),
                Err(PrepareError::Devices(failures)) => {
                    for (index, cause) in failures {
                        discovered.exclude_device(&names[index], cause, settings);
                        device_errors.push(create_error(cause, vec![names[index].clone()]));
                    }
                }
            }
            // With no device left, the first one's error tells the most.
            plan = discovered.clone().resolve(settings).map_err(|_| device_errors.remove(0))?;
        }
    }

    fn prepare(
        plan: Plan,
        config: Config,
        settings: &Settings,
        counters: Arc<Counters>,
        observer: Arc<dyn Observer>,
    ) -> Result<Self, PrepareError> {
        let limits = Limits {
            eager_limit: plan.eager_limit,
            rndv_eager_limit: plan.rndv_eager_limit,
            max_send_size: plan.max_send_size,
            max_common_queue_size: plan.largest_common_queue(),
            max_unfragmented_length: config.max_unfragmented_length,
            max_message_length: config.max_message_length,
            rate_mbps: plan.rails.iter().fold(0, |sum, rail| sum.saturating_add(rail.megabits)),
        };
        let cache_observer = observer.clone();
        let on_cache_disabled =
            Box::new(move |error| cache_observer.notify(Diagnostic::CacheDisabled(error)));
        let devices = open_devices(&plan)?;
        let domains = devices.iter().map(|device| device.domain.clone()).collect();
        let domain = MemoryDomain::new(&plan, domains, settings, counters.clone(), on_cache_disabled)?;
        let provider =
            Arc::new(VerbsProvider::new(devices, domain.clone(), config.estimate_min_locked_bytes())?);
        let (plan, channel, connect_alarm) = (Arc::new(RwLock::new(plan)), CmChannel::new()?, Alarm::new()?);
        let (driver, ports) = Rdmacm::new(channel.clone(), connect_alarm.clone(), plan.clone(), settings)?;
        let address = create_address(&plan.read(), ports)?;
        let encoded_address = address.encode();
        let core = Core::new(provider.clone(), driver, config, address, counters, observer)
            .map_err(|cause| PrepareError::Devices(vec![(0, cause)]))?;
        let (events, async_callback) = (core.events().clone(), Arc::<OnceLock<_>>::default());
        let event_thread =
            Some(EventThread::start(events, provider, (channel, connect_alarm), async_callback.clone())?);
        Ok(Self {
            event_thread,
            core,
            async_callback,
            domain,
            plan,
            address: encoded_address,
            limits,
            connect_timeout: settings.connect_timeout,
        })
    }

    /// For peers to pass to `add_peer`. It holds the secret that admits them.
    pub fn address(&self) -> &[u8] {
        &self.address
    }

    #[inline]
    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    #[inline]
    pub fn domain(&self) -> &Arc<MemoryDomain> {
        &self.domain
    }

    pub fn read_plan(&self) -> RwLockReadGuard<'_, Plan> {
        self.plan.read()
    }

    pub fn connect_timeout(&self) -> Duration {
        self.connect_timeout
    }

    /// The event thread calls it, with no lock held, after each event during an asynchronous transfer for which the
    /// application is away. It should call `deliver_async`. The first one stays.
    pub fn set_async_callback(&self, callback: fn()) {
        self.async_callback.get_or_init(|| callback);
    }

    /// Those that a transfer of `length` bytes with `peer` would use, or all if it is not known.
    pub fn get_transfer_devices(&self, peer: Option<EndpointId>, length: usize) -> DeviceSet {
        let peer = peer.filter(|_| self.domain.domains.len() > 1);
        peer.map_or(DeviceSet::ALL, |peer| self.core.lock().get_rma_devices(peer, length))
    }

    /// With a `peer`, only on the devices that a transfer of the whole range with that peer would use.
    ///
    /// # Safety
    /// Devices and peers may use `range` as `access` allows, until the region is dropped.
    pub unsafe fn register(
        &self,
        range: Range<usize>,
        access: Access,
        purpose: Purpose,
        peer: Option<EndpointId>,
    ) -> verbs::Result<Arc<Region>> {
        let devices = self.get_transfer_devices(peer, range.len());
        // SAFETY: the caller's promise.
        let region = unsafe { self.domain.register(range, access, purpose, devices) }?;
        if access.contains(Access::REMOTE_ATOMIC) {
            self.core.lock().expect_atomic_requests();
        }
        Ok(region)
    }

    /// Sends what is left, and disconnects. Without a `timeout` it waits for as long as a peer is alive.
    ///
    /// Only `drop` may follow.
    pub fn close(&mut self, timeout: Option<Duration>) -> CloseOutcome {
        if self.event_thread.is_none() {
            return CloseOutcome::default();
        }
        // These posts have none of the event thread's checks before them.
        let are_descriptors_intact = || Process::current().descriptors.check_all().is_ok();
        let (start, mut next_keepalive) = (Instant::now(), KEEPALIVE_INTERVAL / 4);
        while are_descriptors_intact() {
            let sends_keepalives = start.elapsed() >= next_keepalive;
            if self.core.advance_close(sends_keepalives)
                || timeout.is_some_and(|timeout| start.elapsed() >= timeout)
            {
                break;
            }
            if sends_keepalives {
                next_keepalive = start.elapsed() + KEEPALIVE_INTERVAL;
            }
            std::thread::sleep(
                (start.elapsed() / 4).clamp(Duration::from_micros(20), Duration::from_millis(5)),
            );
        }
        self.event_thread = None;
        if !are_descriptors_intact() {
            stop_after_descriptor_loss(&mut self.core.events().lock());
            return CloseOutcome { lost_messages: Some(Error::DescriptorLost), has_fatal_error: true };
        }
        self.core.finish_close()
    }
}

fn open_devices(plan: &Plan) -> Result<Vec<OpenDevice>, PrepareError> {
    let (mut devices, mut failures) = (Vec::new(), Vec::new());
    for (index, device) in plan.devices.iter().enumerate() {
        match OpenDevice::new(device) {
            Ok(device) => devices.push(device),
            Err(cause) => failures.push((index, cause)),
        }
    }
    if failures.is_empty() { Ok(devices) } else { Err(PrepareError::Devices(failures)) }
}

fn create_address(plan: &Plan, ports: Vec<Port>) -> verbs::Result<Address> {
    let convert = |error: getrandom::Error| verbs::Error {
        call: "getrandom",
        errno: error.raw_os_error().unwrap_or(0),
    };
    let mut secret = Secret::default();
    getrandom::fill(&mut secret).map_err(convert)?;
    Ok(Address {
        id: getrandom::u64().map_err(convert)?,
        secret,
        host: crate::runtime::get_host_name(),
        queue_sizes: plan.common_lanes().iter().map(|queue| queue.size).collect(),
        has_large_message_queue: plan.has_long_lane,
        receive_queues: plan.receive_queues.clone(),
        ports,
    })
}

impl Deref for Worker {
    type Target = Core<VerbsProvider>;

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        &self.core
    }
}

impl DerefMut for Worker {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.core
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.close(Some(self.connect_timeout));
    }
}
