//! The life of an `rdma_cm_id`, and its options.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use btl_verbs_soft_core::fabric::DEFAULT_PKEY;
use btl_verbs_soft_core::shared::{IdKey, Kind, Offer};
use libc::EINVAL;

use super::channel::{Channel, Event};
use super::{Connection, Connections, Devices, State};
use crate::adapter::Adapter;
use crate::boundary::*;
use crate::events::Acks;
use crate::objects::{Handle, Object, address_of};
use crate::sys::*;

#[repr(C)]
pub struct Id {
    pub public: Public<rdma_cm_id>,
    pub path_record: Public<ibv_sa_path_rec>,
    pub serial: u64,
    pub acks: Arc<Acks>,
    /// Made without a channel: it has one of its own, and each call waits for its event.
    is_synchronous: bool,
}

impl Object for Id {
    const KIND: Kind = Kind::CmId;
}

impl Connections {
    pub(super) fn create(
        &mut self,
        adapter: &'static Adapter,
        channel: Option<Arc<Channel>>,
        context: *mut c_void,
    ) -> Result<(&mut Connection, &mut Devices)> {
        let is_synchronous = channel.is_none();
        let channel = channel.map_or_else(|| Channel::new(adapter), Ok)?;
        self.last_serial += 1;
        let serial = self.last_serial;
        let public = Public::new(rdma_cm_id {
            channel: channel.public.pointer(),
            context,
            ps: RDMA_PS_TCP,
            qp_type: IBV_QPT_RC,
            ..Default::default()
        });
        let id = Id {
            public,
            path_record: Public::new(Default::default()),
            serial,
            acks: Arc::default(),
            is_synchronous,
        };
        let connection = Connection {
            adapter,
            id: adapter.create(None, [address_of(&channel)], |_| Ok(id))?,
            channel,
            state: State::Idle,
            port: None,
            pkey: DEFAULT_PKEY,
            local: None,
            remote: None,
            peer: IdKey::default(),
            ours: Offer {
                psn: fastrand::Rng::with_seed(serial << 32 | u64::from(adapter.key)).u32(..1 << 24),
                ..Offer::NONE
            },
            theirs: Offer::NONE,
            is_passive: false,
            tos: None,
            ack_timeout: None,
            is_reusable: false,
            family_only: None,
        };
        Ok((self.by_serial.entry(serial).or_insert(connection), &mut self.devices))
    }

    /// Returns the channel that it had.
    pub(super) fn destroy(&mut self, id: &Arc<Id>) -> Result<Arc<Channel>> {
        Handle::<Id>::at(address_of(id)).remove()?;
        let mut connection = self.by_serial.remove(&id.serial).ok_or(EINVAL)?;
        let key = connection.key();
        if let Some(local) = connection.local.filter(|_| !connection.is_passive) {
            connection.adapter.segment.bindings.lock().remove(local.service, |bound| bound == key);
        }
        connection.abandon();
        // The program never saw the ids of the requests that it had not taken.
        for unseen in connection.channel.events.close_for(&id.acks).iter().filter(|n| n.listener.is_some()) {
            self.destroy(&unseen.id)?;
        }
        Ok(connection.channel)
    }
}

impl Handle<Id> {
    /// Runs one call of the program on its connection.
    pub(super) fn with<T>(
        self,
        call: &str,
        work: impl FnOnce(&mut Connection, &mut Devices) -> Result<T>,
    ) -> Result<T> {
        let (adapter, id) = (Adapter::get()?, self.get()?);
        let Connections { by_serial, devices, .. } = &mut *adapter.connections.lock();
        let connection = by_serial.get_mut(&id.serial).ok_or(EINVAL)?;
        adapter.admit(call, connection.card())?;
        work(connection, devices)
    }

    /// Like [`Self::with`], for a call that an event will answer.
    pub(super) fn start(
        self,
        call: &str,
        work: impl FnOnce(&mut Connection, &mut Devices) -> Result,
    ) -> c_int {
        or_minus_one(|| {
            let (id, channel) = self.with(call, |connection, devices| {
                work(connection, devices).map(|()| (connection.id.clone(), connection.channel.clone()))
            })?;
            if id.is_synchronous { id.await_event(&channel) } else { Ok(()) }
        })
    }
}

impl Id {
    fn release_event(&self) -> Result {
        let mut held = std::ptr::null_mut();
        self.public.update(|public| std::mem::swap(&mut public.event, &mut held));
        if held.is_null() { Ok(()) } else { Event::acknowledge(Handle::of(held)) }
    }

    fn await_event(&self, channel: &Channel) -> Result {
        self.release_event()?;
        let event = channel.take(Adapter::get()?)?;
        self.public.update(|public| public.event = event.public.pointer());
        require(event.notice.kind != RDMA_CM_EVENT_REJECTED, libc::ECONNREFUSED)?;
        require(event.notice.status == 0, event.notice.status.abs())
    }
}

#[unsafe(no_mangle)]
extern "C" fn rdma_create_id(
    channel: Handle<Channel>,
    id: Out<*mut rdma_cm_id>,
    context: *mut c_void,
    space: rdma_port_space,
) -> c_int {
    or_minus_one(|| {
        let (adapter, channel) = (Adapter::enter("rdma_create_id")?, channel.get_unless_null()?);
        require(space == RDMA_PS_TCP, libc::EOPNOTSUPP)?;
        id.write(adapter.connections.lock().create(adapter, channel, context)?.0.id.public.pointer());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_destroy_id(id: Handle<Id>) -> c_int {
    id.wait_for_connect();
    or_minus_one(|| {
        let (adapter, id) =
            id.with("rdma_destroy_id", |connection, _| Ok((connection.adapter, connection.id.clone())))?;
        let channel = adapter.connections.lock().destroy(&id)?;
        id.release_event()?;
        id.acks.wait(adapter, "rdma_destroy_id");
        if id.is_synchronous {
            Handle::<Channel>::at(address_of(&channel)).remove()?;
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_migrate_id(id: Handle<Id>, channel: Handle<Channel>) -> c_int {
    or_minus_one(|| {
        let channel = channel.get_unless_null()?.ok_or(libc::EOPNOTSUPP)?;
        id.with("rdma_migrate_id", |connection, _| {
            require(!connection.id.is_synchronous && connection.state != State::Listening, libc::EOPNOTSUPP)?;
            let waiting = connection.channel.events.withdraw(&connection.id.acks);
            waiting.into_iter().for_each(|notice| channel.push(notice));
            connection.adapter.replace_parent(address_of(&connection.id), address_of(&channel));
            connection.id.public.update(|public| public.channel = channel.public.pointer());
            connection.channel = channel;
            Ok(())
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_set_option(
    id: Handle<Id>,
    level: u32,
    name: u32,
    value: *const u8,
    len: usize,
) -> c_int {
    // SAFETY: the caller gave `len` bytes.
    let byte = || valid(len == 1).map(|()| unsafe { *value });
    // SAFETY: the caller gave `len` bytes.
    let flag =
        || valid(len == size_of::<c_int>()).map(|()| unsafe { value.cast::<c_int>().read_unaligned() != 0 });
    let paths = || {
        valid(len.is_multiple_of(size_of::<ibv_path_data>()))?;
        // SAFETY: the caller gave `len` bytes, and any bytes are a valid record.
        let read_path = move |index| unsafe { value.cast::<ibv_path_data>().add(index).read_unaligned() };
        Result::Ok((0..len / size_of::<ibv_path_data>()).map(read_path))
    };
    or_minus_one(|| {
        id.with("rdma_set_option", |connection, _| {
            match (level, name) {
                (RDMA_OPTION_ID, RDMA_OPTION_ID_TOS) => connection.tos = Some(byte()?),
                (RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT) => connection.ack_timeout = Some(byte()?),
                (RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR) => connection.is_reusable = flag()?,
                (RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY) => connection.family_only = Some(flag()?),
                (RDMA_OPTION_IB, RDMA_OPTION_IB_PATH) => connection.set_path(paths()?)?,
                _ => return Err(libc::ENOSYS),
            }
            Ok(())
        })
    })
}
