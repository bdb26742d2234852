//! Event channels, and the events on them.

use std::ffi::c_int;
use std::sync::Arc;

use btl_verbs_soft_core::shared::{Kind, Offer};

use super::{Connection, Id};
use crate::adapter::Adapter;
use crate::boundary::*;
use crate::events::Events;
use crate::objects::{Handle, Object};
use crate::sys::*;

/// An event that has not been taken yet.
pub struct Notice {
    pub id: Arc<Id>,
    /// Set for a request, whose acknowledgement the listener waits for.
    pub listener: Option<Arc<Id>>,
    pub kind: rdma_cm_event_type,
    pub status: c_int,
    pub offer: Offer,
}

#[repr(C)]
pub struct Channel {
    pub public: Public<rdma_event_channel>,
    pub events: Events<Notice>,
}

impl Object for Channel {
    const KIND: Kind = Kind::CmChannel;
}

impl Channel {
    pub fn new(adapter: &Adapter) -> Result<Arc<Self>> {
        require(!adapter.devices.is_empty(), libc::ENODEV)?;
        let events = Events::new()?;
        let public = Public::new(rdma_event_channel { fd: events.descriptor() });
        adapter.create(None, [], |_| Ok(Self { public, events }))
    }

    pub fn push(&self, notice: Notice) {
        let acks = notice.listener.as_ref().unwrap_or(&notice.id).acks.clone();
        self.events.push(notice, Some(&acks));
    }

    pub fn take(&self, adapter: &'static Adapter) -> Result<Arc<Event>> {
        let mut notice = self.events.take(self.public.get().fd)?;
        adapter.connections.lock().prepare_for_program(&mut notice);
        let offer = &notice.offer;
        let conn = rdma_conn_param {
            private_data: std::ptr::null(),
            private_data_len: offer.private_len,
            // As the receiver sees them: it must answer as many as the other side starts.
            responder_resources: offer.initiator_depth,
            initiator_depth: offer.responder_resources,
            flow_control: offer.flow_control,
            retry_count: offer.retry_count,
            rnr_retry_count: offer.rnr_retry_count,
            srq: offer.srq,
            qp_num: offer.qp,
        };
        let public = Public::new(rdma_cm_event {
            id: notice.id.public.pointer(),
            listen_id: notice.listener.as_ref().map_or(std::ptr::null_mut(), |id| id.public.pointer()),
            event: notice.kind,
            status: notice.status,
            param: rdma_cm_event__bindgen_ty_1 { conn },
        });
        let event = adapter.create(None, [], |_| Ok(Event { public, notice }))?;
        if conn.private_data_len > 0 {
            let private_data = event.notice.offer.private_data.as_ptr().cast();
            event.public.update(|public| public.param.conn = rdma_conn_param { private_data, ..conn });
        }
        Ok(event)
    }
}

#[repr(C)]
pub struct Event {
    pub public: Public<rdma_cm_event>,
    pub notice: Notice,
}

impl Object for Event {
    const KIND: Kind = Kind::CmEvent;
}

impl Event {
    pub fn acknowledge(handle: Handle<Self>) -> Result {
        let notice = &handle.remove()?.notice;
        notice.listener.as_ref().unwrap_or(&notice.id).acks.acknowledge(Adapter::get()?, 1);
        Ok(())
    }
}

impl Connection {
    pub fn report(&self, kind: rdma_cm_event_type, status: c_int, offer: Offer) {
        self.channel.push(Notice { id: self.id.clone(), listener: None, kind, status, offer });
    }
}

#[unsafe(no_mangle)]
extern "C" fn rdma_create_event_channel() -> *mut rdma_event_channel {
    or_null(|| Ok(Channel::new(Adapter::enter("rdma_create_event_channel")?)?.public.pointer()))
}

#[unsafe(no_mangle)]
extern "C" fn rdma_destroy_event_channel(channel: Handle<Channel>) {
    or_errno(|| channel.remove().map(|channel| channel.events.close(channel.public.get().fd)));
}

#[unsafe(no_mangle)]
extern "C" fn rdma_get_cm_event(channel: Handle<Channel>, event: Out<*mut rdma_cm_event>) -> c_int {
    or_minus_one(|| {
        event.write(channel.get()?.take(Adapter::enter("rdma_get_cm_event")?)?.public.pointer());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_ack_cm_event(event: Handle<Event>) -> c_int {
    or_minus_one(|| Event::acknowledge(event))
}

#[unsafe(no_mangle)]
extern "C" fn rdma_get_devices(mut count: Option<Out<c_int>>) -> *mut *mut ibv_context {
    count.as_mut().map(|count| count.write(0));
    or_null(|| {
        let adapter = Adapter::enter("rdma_get_devices")?;
        require(!adapter.devices.is_empty(), libc::ENODEV)?;
        let devices = &mut adapter.connections.lock().devices;
        let open =
            adapter.view.cards().map(|card| Ok(devices.context(adapter, card.index)?.public.pointer()));
        adapter.device_list(&open.collect::<Result<Vec<_>>>()?, count)
    })
}
