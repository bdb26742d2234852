//! The calls of librdmacm, and the connection manager that the kernel would run for them.

mod addressing;
mod blocking;
mod channel;
mod handshake;
mod id;
mod lookup;
mod path;
mod protocol;
mod queue_pair;
pub mod socket_address;

use std::collections::HashMap;
use std::sync::Arc;

use btl_verbs_soft_core::fabric::{Card, Port, Transport};
use btl_verbs_soft_core::shared::{End, IdKey, Offer};

use crate::adapter::Adapter;
use crate::boundary::Result;
use crate::verbs::{Context, Pd};
use channel::Channel;
use id::Id;

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum State {
    Idle,
    Bound,
    Listening,
    ResolvingAddress,
    AddressResolved,
    ResolvingRoute,
    RouteResolved,
    RequestSent,
    RequestReceived,
    ReplySent,
    ReplyReceived,
    Established,
    DisconnectSent,
    DisconnectReceived,
    Closed,
}

/// What is known of one `rdma_cm_id`.
struct Connection {
    adapter: &'static Adapter,
    id: Arc<Id>,
    channel: Arc<Channel>,
    state: State,
    /// The port that it is bound to, and the partition.
    port: Option<&'static Port>,
    pkey: u16,
    local: Option<End>,
    remote: Option<End>,
    peer: IdKey,
    ours: Offer,
    theirs: Offer,
    is_passive: bool,
    tos: Option<u8>,
    ack_timeout: Option<u8>,
    is_reusable: bool,
    family_only: Option<bool>,
}

impl Connection {
    fn key(&self) -> IdKey {
        IdKey { process: self.adapter.key, serial: self.id.serial }
    }

    fn card(&self) -> Option<&'static Card> {
        self.port.map(|port| &self.adapter.view.fabric.cards[port.card])
    }

    fn is_iwarp(&self) -> bool {
        self.port.is_some_and(|port| port.transport == Transport::Iwarp)
    }

    fn remote_port(&self) -> Option<&'static Port> {
        self.adapter.view.fabric.ports().nth(self.remote?.port)
    }
}

/// The devices that librdmacm keeps open, each with a protection domain for those who bring none.
#[derive(Default)]
struct Devices(HashMap<usize, (Arc<Context>, Option<Arc<Pd>>)>);

impl Devices {
    fn entry(
        &mut self,
        adapter: &'static Adapter,
        card: usize,
    ) -> Result<&mut (Arc<Context>, Option<Arc<Pd>>)> {
        use std::collections::hash_map::Entry;
        Ok(match self.0.entry(card) {
            Entry::Occupied(open) => open.into_mut(),
            Entry::Vacant(place) => {
                let device = adapter.devices.iter().find(|d| d.card.index == card).ok_or(libc::ENODEV)?;
                place.insert((adapter.keep_for_ever(Context::open(adapter, device)?), None))
            }
        })
    }

    fn context(&mut self, adapter: &'static Adapter, card: usize) -> Result<Arc<Context>> {
        Ok(self.entry(adapter, card)?.0.clone())
    }

    fn default_pd(&mut self, adapter: &'static Adapter, card: usize) -> Result<Arc<Pd>> {
        let (context, pd) = self.entry(adapter, card)?;
        match pd {
            Some(pd) => Ok(pd.clone()),
            None => Ok(pd.insert(adapter.keep_for_ever(Pd::new(context.clone())?)).clone()),
        }
    }
}

/// All connections of the process. Its lock is taken before any other.
#[derive(Default)]
pub struct Connections {
    by_serial: HashMap<u64, Connection>,
    last_serial: u64,
    devices: Devices,
}
