//! rdmacm: the event channel and connection identifiers.

use std::{
    ffi::{CStr, c_int},
    os::fd::{AsFd, BorrowedFd},
    ptr::{self, NonNull},
    sync::Arc,
    time::Duration,
};

use super::{
    CmAddress, Context, PathRecord, QueuePair, TrackedDescriptor,
    error::{Result, available, check, created},
    set_nonblocking, sys,
};

pub struct CmChannel {
    raw: NonNull<sys::rdma_event_channel>,
    descriptor: TrackedDescriptor,
}

// SAFETY: librdmacm's calls on a channel are thread-safe.
unsafe impl Send for CmChannel {}
// SAFETY: as for `Send`.
unsafe impl Sync for CmChannel {}

/// A copy of an event. The original is already acknowledged, so its identifier can be dropped at once.
pub struct CmEvent {
    /// The `CmId::key` of the identifier concerned; for a request, of the listener.
    pub key: usize,
    pub kind: CmEventKind,
    /// Zero-padded on InfiniBand and RoCE.
    pub private_data: Vec<u8>,
}

pub enum CmEventKind {
    AddressResolved,
    RouteResolved,
    Request(CmId),
    /// The peer accepted; the queue pair is ours to bring up. Not on iWARP.
    Response,
    Established,
    Rejected,
    Disconnected,
    Failed(String),
    Other,
}

impl CmChannel {
    pub fn new() -> Result<Arc<Self>> {
        // SAFETY: it takes no argument.
        let raw = created("rdma_create_event_channel", unsafe { sys::rdma_create_event_channel() })?;
        // SAFETY: `drop` ends the tracking before it frees the channel.
        let descriptor = unsafe { TrackedDescriptor::in_field(&raw mut (*raw.as_ptr()).fd) };
        let channel = Self { raw, descriptor };
        set_nonblocking(&channel)?;
        Ok(Arc::new(channel))
    }

    /// Every call on a channel or its identifiers writes to its descriptor. After a failed check, they fail with `EBADF`.
    fn checked_ptr(&self) -> *mut sys::rdma_event_channel {
        let _ = self.descriptor.check();
        self.raw.as_ptr()
    }

    pub fn next_event(self: &Arc<Self>) -> Result<Option<CmEvent>> {
        let mut raw = ptr::null_mut();
        // SAFETY: the channel is alive and `raw` is writable.
        if !available("rdma_get_cm_event", unsafe { sys::rdma_get_cm_event(self.checked_ptr(), &mut raw) })? {
            return Ok(None);
        }
        // SAFETY: the event and its private data are valid until they are acknowledged, below. All our
        // identifiers are connected ones, whose events fill `conn`.
        let (event, private_data) = unsafe {
            let sys::rdma_conn_param { private_data, private_data_len, .. } = (*raw).param.conn;
            let bytes = NonNull::new(private_data.cast_mut().cast::<u8>())
                .map(|first| NonNull::slice_from_raw_parts(first, private_data_len.into()).as_ref().to_vec());
            (*raw, bytes.unwrap_or_default())
        };
        // SAFETY: it is acknowledged only here.
        unsafe { sys::rdma_ack_cm_event(raw) };

        let mut key = event.id as usize;
        let kind = match (event.event, NonNull::new(event.id)) {
            (sys::RDMA_CM_EVENT_CONNECT_REQUEST, Some(raw)) => {
                key = event.listen_id as usize;
                CmEventKind::Request(CmId { raw, channel: self.clone() })
            }
            (sys::RDMA_CM_EVENT_ADDR_RESOLVED, _) => CmEventKind::AddressResolved,
            (sys::RDMA_CM_EVENT_ROUTE_RESOLVED, _) => CmEventKind::RouteResolved,
            (sys::RDMA_CM_EVENT_CONNECT_RESPONSE, _) => CmEventKind::Response,
            (sys::RDMA_CM_EVENT_ESTABLISHED, _) => CmEventKind::Established,
            (sys::RDMA_CM_EVENT_REJECTED, _) => CmEventKind::Rejected,
            (sys::RDMA_CM_EVENT_DISCONNECTED, _) => CmEventKind::Disconnected,
            (
                sys::RDMA_CM_EVENT_ADDR_ERROR
                | sys::RDMA_CM_EVENT_ROUTE_ERROR
                | sys::RDMA_CM_EVENT_CONNECT_ERROR
                | sys::RDMA_CM_EVENT_UNREACHABLE
                | sys::RDMA_CM_EVENT_DEVICE_REMOVAL,
                _,
            ) => {
                // SAFETY: it returns a static string for any value.
                let name = unsafe { CStr::from_ptr(sys::rdma_event_str(event.event)) }.to_string_lossy();
                CmEventKind::Failed(format!("{name} (status {})", event.status))
            }
            _ => CmEventKind::Other,
        };
        Ok(Some(CmEvent { key, kind, private_data }))
    }
}

impl AsFd for CmChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

impl Drop for CmChannel {
    fn drop(&mut self) {
        let _ = self.descriptor.untrack();
        // SAFETY: we own it, and its identifiers held an `Arc` to us.
        unsafe { sys::rdma_destroy_event_channel(self.raw.as_ptr()) };
    }
}

pub struct ConnectParams<'a> {
    pub queue_pair: &'a QueuePair,
    /// How many reads and atomics may be outstanding, in each direction.
    pub reads: u8,
    pub private_data: &'a [u8],
}

impl ConnectParams<'_> {
    fn to_c(&self) -> sys::rdma_conn_param {
        sys::rdma_conn_param {
            private_data: self.private_data.as_ptr().cast(),
            private_data_len: self.private_data.len() as u8,
            responder_resources: self.reads,
            initiator_depth: self.reads,
            flow_control: 0,
            // The counts that apply are set on the queue pair.
            retry_count: 7,
            rnr_retry_count: 7,
            srq: self.queue_pair.uses_shared_queue().into(),
            qp_num: self.queue_pair.number,
        }
    }
}

/// Dropping a connected identifier disconnects it.
pub struct CmId {
    raw: NonNull<sys::rdma_cm_id>,
    channel: Arc<CmChannel>,
}

// SAFETY: an identifier is not tied to the thread that made it.
unsafe impl Send for CmId {}
// SAFETY: a second thread only ever calls `connect`, which changes none of the fields that we read.
unsafe impl Sync for CmId {}

impl CmId {
    pub fn new(channel: &Arc<CmChannel>) -> Result<Self> {
        let mut raw = ptr::null_mut();
        // SAFETY: the channel is alive and `raw` is writable.
        let status = unsafe {
            sys::rdma_create_id(channel.checked_ptr(), &mut raw, ptr::null_mut(), sys::RDMA_PS_TCP)
        };
        check("rdma_create_id", status)?;
        Ok(Self { raw: created("rdma_create_id", raw)?, channel: channel.clone() })
    }

    /// Unique among living identifiers. No event names an identifier after it is dropped.
    pub fn key(&self) -> usize {
        self.raw.as_ptr() as usize
    }

    fn checked_ptr(&self) -> *mut sys::rdma_cm_id {
        self.channel.checked_ptr();
        self.raw.as_ptr()
    }

    fn fields(&self) -> &sys::rdma_cm_id {
        // SAFETY: we own it, and librdmacm changes it only inside calls, none of which overlaps this borrow.
        unsafe { self.raw.as_ref() }
    }

    /// The device and port, once the identifier is bound to one.
    pub fn port(&self) -> Option<(Context, u8)> {
        NonNull::new(self.fields().verbs).map(|context| (Context(context), self.fields().port_num))
    }

    pub fn local_address(&self) -> Option<CmAddress> {
        // SAFETY: every member of the union is a view of this storage.
        CmAddress::from_c(unsafe { self.fields().route.addr.__bindgen_anon_1.src_storage.as_ref() })
    }

    pub fn peer_address(&self) -> Option<CmAddress> {
        // SAFETY: every member of the union is a view of this storage.
        CmAddress::from_c(unsafe { self.fields().route.addr.__bindgen_anon_2.dst_storage.as_ref() })
    }

    /// The partition of the bound address, on InfiniBand.
    pub fn pkey(&self) -> u16 {
        // SAFETY: the union has this one member.
        u16::from_be(unsafe { self.fields().route.addr.addr.ibaddr.pkey })
    }

    /// The source and the destination, once the address is resolved.
    pub fn gids(&self) -> [[u8; 16]; 2] {
        // SAFETY: the outer union has this one member, and any bytes are a valid GID.
        unsafe {
            let sys::rdma_ib_addr { sgid, dgid, .. } = self.fields().route.addr.addr.ibaddr;
            [sgid.raw, dgid.raw]
        }
    }

    /// Once the route is resolved. `None` on iWARP.
    pub fn path(&self) -> Option<PathRecord> {
        let route = Some(&self.fields().route).filter(|route| route.num_paths > 0)?;
        // SAFETY: the identifier owns `num_paths` records there.
        unsafe { route.path_rec.as_ref() }.map(PathRecord::from_c)
    }

    /// In place of `resolve_route`, and with the same event.
    pub fn set_path(&self, path: PathRecord) -> Result<()> {
        self.set_option(sys::RDMA_OPTION_IB, sys::RDMA_OPTION_IB_PATH, path.to_c())
    }

    pub fn set_type_of_service(&self, tos: u8) -> Result<()> {
        self.set_option(sys::RDMA_OPTION_ID, sys::RDMA_OPTION_ID_TOS, tos)
    }

    fn set_option<T>(&self, level: u32, name: u32, mut value: T) -> Result<()> {
        // SAFETY: the identifier is alive, and the value has the length that is passed and outlives the call.
        check("rdma_set_option", unsafe {
            sys::rdma_set_option(
                self.checked_ptr(),
                level as _,
                name as _,
                (&raw mut value).cast(),
                size_of::<T>(),
            )
        })
    }

    pub fn bind(&self, address: CmAddress) -> Result<()> {
        let mut address = address.to_c();
        // SAFETY: the identifier is alive and the address outlives the call.
        check("rdma_bind_addr", unsafe { sys::rdma_bind_addr(self.checked_ptr(), (&raw mut address).cast()) })
    }

    pub fn listen(&self, backlog: c_int) -> Result<()> {
        // SAFETY: the identifier is alive.
        check("rdma_listen", unsafe { sys::rdma_listen(self.checked_ptr(), backlog) })
    }

    pub fn resolve_address(&self, from: CmAddress, to: CmAddress, limit: Duration) -> Result<()> {
        let (mut from, mut to) = (from.to_c(), to.to_c());
        // SAFETY: the identifier is alive and the addresses outlive the call.
        check("rdma_resolve_addr", unsafe {
            sys::rdma_resolve_addr(
                self.checked_ptr(),
                (&raw mut from).cast(),
                (&raw mut to).cast(),
                limit.as_millis() as _,
            )
        })
    }

    pub fn resolve_route(&self, limit: Duration) -> Result<()> {
        // SAFETY: the identifier is alive.
        check("rdma_resolve_route", unsafe {
            sys::rdma_resolve_route(self.checked_ptr(), limit.as_millis() as _)
        })
    }

    /// The attributes, and their mask, that take a queue pair on this connection to `state`.
    pub fn attributes_for(&self, state: sys::ibv_qp_state) -> Result<(sys::ibv_qp_attr, c_int)> {
        let (mut attr, mut mask) = (sys::ibv_qp_attr { qp_state: state, ..Default::default() }, 0);
        // SAFETY: the identifier is alive and both results are writable.
        check("rdma_init_qp_attr", unsafe {
            sys::rdma_init_qp_attr(self.checked_ptr(), &mut attr, &mut mask)
        })?;
        Ok((attr, mask))
    }

    pub fn connect(&self, params: &ConnectParams) -> Result<()> {
        // SAFETY: the identifier is alive and the private data outlives the call.
        check("rdma_connect", unsafe { sys::rdma_connect(self.checked_ptr(), &mut params.to_c()) })
    }

    pub fn accept(&self, params: &ConnectParams) -> Result<()> {
        // SAFETY: the identifier is alive and the private data outlives the call.
        check("rdma_accept", unsafe { sys::rdma_accept(self.checked_ptr(), &mut params.to_c()) })
    }

    pub fn reject(&self, private_data: &[u8]) -> Result<()> {
        let (data, length) = (private_data.as_ptr().cast(), private_data.len() as u8);
        // SAFETY: the identifier is alive and the private data outlives the call.
        check("rdma_reject", unsafe { sys::rdma_reject(self.checked_ptr(), data, length) })
    }

    /// Confirms a `Response`.
    pub fn establish(&self) -> Result<()> {
        // SAFETY: the identifier is alive.
        check("rdma_establish", unsafe { sys::rdma_establish(self.checked_ptr()) })
    }

    /// Tells rdmacm that a packet has arrived, which proves a confirmation that may have been lost.
    pub fn note_first_packet(&self) -> Result<()> {
        // SAFETY: the identifier is alive.
        check("rdma_notify", unsafe { sys::rdma_notify(self.checked_ptr(), sys::IBV_EVENT_COMM_EST) })
    }

    pub fn disconnect(&self) -> Result<()> {
        // SAFETY: the identifier is alive.
        check("rdma_disconnect", unsafe { sys::rdma_disconnect(self.checked_ptr()) })
    }
}

impl Drop for CmId {
    fn drop(&mut self) {
        // With a device's last identifier, librdmacm frees a protection domain on its own context.
        let _ = self.port().map(|(context, _)| context.check_descriptor());
        // SAFETY: we own it, and its events were acknowledged as they were read, so this cannot block on one.
        unsafe { sys::rdma_destroy_id(self.checked_ptr()) };
    }
}
