//! A worker's endpoints, by number, by process and by queue pair.

use std::ops::{Index, IndexMut};

use rustc_hash::FxHashMap;
use slab::Slab;

use super::Endpoint;
use crate::{
    wire::connection::ProcessId,
    worker::{
        config::Config,
        operation::EndpointId,
        provider::Provider,
        qp::Qp,
        resources::{Command, QpKey, Resources},
    },
};

pub struct EndpointTable<P: Provider> {
    endpoints: Slab<Endpoint<P>>,
    by_process: FxHashMap<ProcessId, EndpointId>,
    by_qp: FxHashMap<QpKey, EndpointId>,
    /// The last entry of `by_qp` that was looked up.
    cached: (QpKey, EndpointId),
    own_process: ProcessId,
}

impl<P: Provider> EndpointTable<P> {
    pub fn new(own_process: ProcessId) -> Self {
        let (by_process, by_qp) = Default::default();
        Self { endpoints: Slab::new(), by_process, by_qp, cached: (QpKey::NONE, 0), own_process }
    }

    #[inline]
    pub fn get_mut(&mut self, id: EndpointId) -> Option<&mut Endpoint<P>> {
        self.endpoints.get_mut(id)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (EndpointId, &mut Endpoint<P>)> {
        self.endpoints.iter_mut()
    }

    pub fn find_by_process(&self, process: ProcessId) -> Option<EndpointId> {
        self.by_process.get(&process).copied()
    }

    /// The active side of the loopback connection.
    pub fn find_local(&self) -> Option<EndpointId> {
        self.find_by_process(self.own_process)
    }

    #[inline(always)]
    pub fn find_by_qp(&mut self, key: QpKey) -> Option<&mut Endpoint<P>> {
        if self.cached.0 != key {
            std::hint::cold_path();
            self.cached = (key, self.look_up_qp(key)?);
        }
        self.endpoints.get_mut(self.cached.1)
    }

    #[inline(never)]
    fn look_up_qp(&self, key: QpKey) -> Option<EndpointId> {
        self.by_qp.get(&key).copied()
    }

    pub fn get_or_insert(&mut self, process: ProcessId, config: &Config) -> EndpointId {
        self.get_or_insert_with_source(process, None, config)
    }

    /// For a connection request. The passive side of the loopback connection has an endpoint of its own.
    pub fn get_or_insert_passive(&mut self, process: ProcessId, config: &Config) -> EndpointId {
        let id = self.get_or_insert(process, config);
        if process == self.own_process {
            self.get_or_insert_with_source(!process, Some(id), config)
        } else {
            id
        }
    }

    fn get_or_insert_with_source(
        &mut self,
        process: ProcessId,
        source: Option<EndpointId>,
        config: &Config,
    ) -> EndpointId {
        *self.by_process.entry(process).or_insert_with(|| {
            let id = self.endpoints.vacant_key();
            self.endpoints.insert(Endpoint::new(id, source.unwrap_or(id), process, config))
        })
    }

    /// Returns whether only a frame that is with a handler keeps it, whose end nothing may report.
    ///
    /// The loopback endpoints stay, since they serve the peers' atomics.
    pub fn remove_if_unused(&mut self, resources: &mut Resources<P>, id: EndpointId) -> bool {
        let is_loopback =
            |endpoint: &Endpoint<P>| [self.own_process, !self.own_process].contains(&endpoint.process);
        let unused = self.endpoints.get(id).filter(|endpoint| endpoint.is_unused() && !is_loopback(endpoint));
        let Some(&Endpoint { process, .. }) = unused else { return false };
        if resources.deliveries.has_frames_of(id) {
            return resources.deliveries.is_delivering();
        }
        resources.scheduler.remove_pending(id);
        resources.commands.push(Command::ForgetPeer(process));
        self.by_process.remove(&process);
        self.endpoints.remove(id);
        false
    }

    pub fn attach_qp(&mut self, id: EndpointId, qp: Qp<P>) {
        self.by_qp.insert(qp.key(), id);
        self[id].qps.insert(qp);
    }

    /// Later completions of the queue pair are dropped.
    pub fn detach_qp(&mut self, resources: &mut Resources<P>, key: QpKey) -> Option<Qp<P>> {
        self.cached.0 = QpKey::NONE;
        let id = self.by_qp.remove(&key)?;
        self[id].detach_qp(resources, key)
    }
}

impl<P: Provider> Index<EndpointId> for EndpointTable<P> {
    type Output = Endpoint<P>;

    #[inline]
    fn index(&self, id: EndpointId) -> &Endpoint<P> {
        &self.endpoints[id]
    }
}

impl<P: Provider> IndexMut<EndpointId> for EndpointTable<P> {
    #[inline(always)]
    fn index_mut(&mut self, id: EndpointId) -> &mut Endpoint<P> {
        &mut self.endpoints[id]
    }
}
