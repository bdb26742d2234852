//! Keeps the event thread out of rdmacm's blocking calls, on devices with the `connect_blocks` quirk.
//!
//! On iWARP `rdma_connect` waits for the peer's port mapper, or for a TCP connection, so it runs on a thread of its
//! own. `rdma_destroy_id` waits until a connect or an accept has its outcome, which over a dead link takes minutes. So
//! the identifier and its queue pair are kept here until that event, even if their connection has been closed.

use std::{
    sync::{Arc, Weak, mpsc},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use rustc_hash::FxHashMap;

use crate::{
    runtime::{self, Alarm},
    verbs::{CmId, ConnectParams, Error, QueuePair, Result},
};

/// How long `drop` waits for the threads. One that takes longer frees what it holds when its call returns.
const JOIN_TIMEOUT: Duration = Duration::from_secs(1);

type Failure = (Weak<CmId>, Error);
/// In the order of destruction: a driver destroys a queue pair only once its identifier has released it.
type Connection = (Arc<CmId>, QueuePair);

pub struct ConnectThreads {
    /// Those that await their outcome, by the identifier's key.
    pending: FxHashMap<usize, Connection>,
    failure_alarm: Arc<Alarm>,
    failures: (mpsc::Sender<Failure>, mpsc::Receiver<Failure>),
    threads: Vec<JoinHandle<()>>,
}

impl ConnectThreads {
    /// `failure_alarm` rings until `next_failure` has returned every failure.
    pub fn new(failure_alarm: Arc<Alarm>) -> Self {
        Self { pending: FxHashMap::default(), failure_alarm, failures: mpsc::channel(), threads: Vec::new() }
    }

    pub fn connect(
        &mut self,
        id: &Arc<CmId>,
        qp: &QueuePair,
        reads: u8,
        private_data: Vec<u8>,
    ) -> Result<()> {
        let (failures, alarm) = (self.failures.0.clone(), self.failure_alarm.clone());
        let connection: Connection = (id.clone(), qp.clone());
        self.spawn_thread(move || {
            let (id, queue_pair) = &connection;
            let result = id.connect(&ConnectParams { queue_pair, reads, private_data: &private_data });
            let caller = Arc::downgrade(id);
            drop(connection);
            if result.is_err_and(|error| failures.send((caller, error)).is_ok()) {
                alarm.ring_in(Duration::ZERO);
            }
        })?;
        self.hold_until_outcome(id, qp);
        Ok(())
    }

    pub fn hold_until_outcome(&mut self, id: &Arc<CmId>, qp: &QueuePair) {
        self.pending.insert(id.key(), (id.clone(), qp.clone()));
    }

    /// To be called for each event that ends a connect or an accept. It destroys a connection that has been closed.
    pub fn record_outcome(&mut self, key: usize) {
        self.pending.remove(&key);
    }

    /// The key of an identifier, and the error of its call.
    pub fn next_failure(&mut self) -> Option<(usize, Error)> {
        let (key, error) =
            self.failures.1.try_iter().find_map(|(id, error)| Some((id.upgrade()?.key(), error)))?;
        self.record_outcome(key);
        self.failure_alarm.ring_in(Duration::ZERO);
        Some((key, error))
    }

    fn spawn_thread(&mut self, work: impl FnOnce() + Send + 'static) -> Result<()> {
        self.threads.retain(|thread| !thread.is_finished());
        runtime::spawn("btl-verbs-cm", work).map(|thread| self.threads.push(thread))
    }
}

impl Drop for ConnectThreads {
    fn drop(&mut self) {
        let pending = std::mem::take(&mut self.pending);
        if !pending.is_empty() {
            // Without a thread they are destroyed here.
            let _ = self.spawn_thread(move || drop(pending));
        }
        let start = Instant::now();
        while !self.threads.iter().all(JoinHandle::is_finished) && start.elapsed() < JOIN_TIMEOUT {
            thread::sleep(Duration::from_millis(1));
        }
    }
}
