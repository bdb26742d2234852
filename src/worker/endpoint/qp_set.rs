//! The queue pairs of one endpoint, and which further ones its work needs.

use crate::{
    cm::Demand,
    worker::{
        operation::EndpointId,
        provider::Provider,
        qp::Qp,
        resources::{Command, QpKey, Resources},
    },
};

pub struct QpSet<P: Provider> {
    /// The one that carries the primary queue's messages is first.
    qps: Vec<Qp<P>>,
    demand: Demand,
    endpoint: EndpointId,
}

impl<P: Provider> QpSet<P> {
    pub fn new(endpoint: EndpointId) -> Self {
        Self { qps: Vec::new(), demand: Demand::default(), endpoint }
    }

    #[inline]
    pub fn endpoint(&self) -> EndpointId {
        self.endpoint
    }

    pub fn demand(&self) -> Demand {
        self.demand
    }

    #[inline]
    pub fn as_slice(&self) -> &[Qp<P>] {
        &self.qps
    }

    #[inline]
    pub fn as_mut_slice(&mut self) -> &mut [Qp<P>] {
        &mut self.qps
    }

    #[inline(always)]
    pub fn find(&mut self, key: QpKey) -> Option<&mut Qp<P>> {
        match self.qps.as_mut_slice() {
            [first, ..] if first.key() == key => self.qps.first_mut(),
            _ => self.qps.iter_mut().find(|qp| qp.key() == key),
        }
    }

    /// One that is ready for this receive queue. If there is none, it asks for one.
    #[inline]
    pub fn find_or_connect(
        &mut self,
        resources: &mut Resources<P>,
        queue_index: usize,
    ) -> Option<&mut Qp<P>> {
        let index = self.qps.iter().position(|qp| qp.carries(queue_index));
        if index.is_none() {
            self.set_demand(
                resources,
                Demand { queues: self.demand.queues | 1 << queue_index, ..self.demand },
            );
        }
        self.qps.get_mut(index?)
    }

    pub fn request_all_rails(&mut self, resources: &mut Resources<P>) {
        self.set_demand(resources, Demand { all_rails: true, ..self.demand });
    }

    /// Withdraws the demand for this receive queue and the larger ones.
    pub fn disable_queues_from(&mut self, queue_index: usize) {
        self.demand.queues &= (1 << queue_index) - 1;
    }

    fn set_demand(&mut self, resources: &mut Resources<P>, demand: Demand) {
        if std::mem::replace(&mut self.demand, demand) != demand {
            resources.commands.push(Command::CheckEndpoint(self.endpoint));
        }
    }

    pub fn insert(&mut self, qp: Qp<P>) {
        self.qps.reserve_exact(1);
        self.qps.push(qp);
    }

    pub fn remove(&mut self, key: QpKey) -> Option<Qp<P>> {
        Some(self.qps.remove(self.qps.iter().position(|qp| qp.key() == key)?))
    }

    /// To be called when a queue pair has become ready.
    pub fn choose_primary(&mut self, resources: &Resources<P>) {
        if let Some(index) = self.qps.iter().position(|qp| qp.carries(resources.primary_queue)) {
            self.qps[..=index].rotate_right(1);
            self.qps[0].enable_fast_paths(resources);
        }
    }
}
