//! A real transfer from this process to itself, through the library's own worker.

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use btl_verbs::config::Settings;
use btl_verbs::counters::Counters;
use btl_verbs::memory::Purpose;
use btl_verbs::report::Printer;
use btl_verbs::verbs::Access;
use btl_verbs::wire::frame::Malformed;
use btl_verbs::worker::{
    CompletionHandler, EndpointId, Handler, Outcome, RmaKind, RmaOp, SendRequest, Slices, Worker,
};

const GREETING: &[u8] = b"is anybody there?";
/// Several packets at any MTU, and still little locked memory.
const LENGTH: usize = 32 << 10;
pub const PATIENCE: Duration = Duration::from_secs(5);

enum Event {
    Completed(Outcome),
    Arrived(Vec<u8>),
    Failed(String),
}

/// Stands in every role in which the worker calls back.
#[derive(Clone)]
struct Caller(mpsc::Sender<Event>);

impl CompletionHandler for Caller {
    fn complete(self: Box<Self>, outcome: Outcome) {
        let _ = self.0.send(Event::Completed(outcome));
    }
}

impl SendRequest for Caller {
    fn tag(&self) -> u8 {
        1
    }

    fn slices(&self) -> Slices<'_> {
        [GREETING, &[]]
    }
}

impl Handler for Caller {
    fn handle_message(&self, _: EndpointId, _: u8, data: &mut [u8]) -> Result<(), Malformed> {
        let _ = self.0.send(Event::Arrived(data.to_vec()));
        Ok(())
    }
}

/// Sends a message, then writes and reads by RDMA. Returns whether a registration came from the cache.
pub fn run(settings: &Settings) -> Result<bool> {
    // Declared first, so that it outlives the worker and whatever the device is still doing.
    let mut memory: Vec<u8> =
        (0..3 * LENGTH).map(|index| if index < LENGTH { (index % 251) as u8 } else { 0 }).collect();
    let counters = Arc::<Counters>::default();
    let mut worker =
        Worker::start(settings, counters.clone(), Arc::new(Printer { is_verbose: settings.verbose }))?;
    let peer = worker.add_peer(worker.address())?;
    let (sender, events) = mpsc::channel();
    let caller = Caller(sender);
    worker.register_handler(caller.tag(), caller.clone());
    let wait_for = |count| -> Result<()> {
        let deadline = Instant::now() + 2 * PATIENCE;
        let mut seen = 0;
        while seen < count {
            ensure!(Instant::now() < deadline, "nothing came back; look in the kernel log");
            worker.progress(|_, error| _ = caller.0.send(Event::Failed(error.to_string())));
            match events.recv_timeout(Duration::from_micros(200)) {
                Ok(Event::Failed(text)) => bail!(text),
                Ok(Event::Arrived(data)) if data != GREETING => bail!("a message arrived damaged"),
                // The fault that explains it follows.
                Ok(Event::Completed(Outcome::Failed)) | Err(_) => {}
                Ok(_) => seen += 1,
            }
        }
        Ok(())
    };
    worker.lock().send(peer, Box::new(caller.clone()));
    wait_for(2)?;

    let start = memory.as_mut_ptr() as usize;
    let access = Access::LOCAL_WRITE | Access::REMOTE_READ | Access::REMOTE_WRITE;
    let part = |index| (start + index * LENGTH) as u64;
    // A buffer is cached at its second registration, so the third can hit.
    for (direction, local) in [(RmaKind::Put, part(0)), (RmaKind::Get, part(2)), (RmaKind::Get, part(2))] {
        // SAFETY: `memory` outlives the worker, and is not touched until the transfers are over.
        let region = unsafe { worker.register(start..start + 3 * LENGTH, access, Purpose::Region, None) };
        let region = region.context("cannot register memory; raise `ulimit -l`")?;
        let (local_keys, remote_keys) = (region.local_keys, region.remote_keys);
        let transfer = RmaOp {
            kind: direction,
            local,
            local_keys: Some(local_keys),
            remote: part(1),
            remote_keys,
            length: LENGTH,
        };
        // SAFETY: `region` covers both ends, and is held until the completion or the failure.
        unsafe { worker.lock().post_rma(peer, transfer, Box::new(caller.clone())) };
        wait_for(1)?;
    }
    ensure!(memory[..LENGTH] == memory[2 * LENGTH..], "RDMA moved the wrong bytes; leave this port out");
    Ok(counters.cache_hits.get() > 0)
}
