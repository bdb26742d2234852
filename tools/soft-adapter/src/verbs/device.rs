//! Devices, their contexts and their asynchronous events.

use std::ffi::{c_char, c_int};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use btl_verbs_soft_core::fabric::{Card, Driver, ExtendedCq, Transport};
use btl_verbs_soft_core::shared::Kind;
use libc::{EINVAL, EIO};

use super::{Cq, Qp, Srq, completion, extended_cq, shared_queue, thread_domain};
use crate::adapter::{Adapter, View};
use crate::boundary::*;
use crate::events::{Acks, Events};
use crate::objects::{Handle, Object};
use crate::sys::*;
use crate::transfer;

#[repr(C)]
pub struct Device {
    public: Public<ibv_device>,
    /// Vendors' libraries look behind the structure to see whether a device is theirs.
    provider: [usize; 8],
    pub card: &'static Card,
}

impl Device {
    pub fn new(view: &View, card: &'static Card) -> Self {
        let path = |class: &str| [view.sysfs.as_bytes(), class.as_bytes(), card.name.as_bytes()].concat();
        let public = Public::new(ibv_device {
            node_type: if card.is_iwarp() { IBV_NODE_RNIC } else { IBV_NODE_CA },
            transport_type: if card.is_iwarp() { IBV_TRANSPORT_IWARP } else { IBV_TRANSPORT_IB },
            name: c_text(card.name.as_bytes()),
            dev_name: c_text(card.name.as_bytes()),
            dev_path: c_text(&path("/class/infiniband_verbs/")),
            ibdev_path: c_text(&path("/class/infiniband/")),
            ..Default::default()
        });
        Self { public, provider: [0; 8], card }
    }

    fn at(pointer: *mut ibv_device) -> Result<&'static Self> {
        Adapter::get()?.devices.iter().find(|device| device.public.pointer() == pointer).ok_or(EINVAL)
    }
}

/// The most devices that a process sees.
const LIST_ROOM: usize = btl_verbs_soft_core::fabric::MAX_PORTS;

/// Pointers, ended by a null one.
#[repr(C)]
pub struct DeviceList([usize; LIST_ROOM + 1]);

impl Object for DeviceList {
    const KIND: Kind = Kind::DeviceList;
}

impl Adapter {
    pub fn device_list<T>(&self, entries: &[*mut T], count: Option<Out<c_int>>) -> Result<*mut *mut T> {
        let list = DeviceList(std::array::from_fn(|at| entries.get(at).map_or(0, |&entry| entry as usize)));
        let list = self.create(None, [], |_| Ok(list))?;
        count.map(|count| count.write(entries.len() as c_int));
        Ok(Arc::as_ptr(&list).cast_mut().cast())
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_list(mut count: Option<Out<c_int>>) -> *mut *mut ibv_device {
    count.as_mut().map(|count| count.write(0));
    or_null(|| {
        let adapter = Adapter::enter("ibv_get_device_list")?;
        adapter.device_list(&Vec::from_iter(adapter.devices.iter().map(|d| d.public.pointer())), count)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_free_device_list(list: Handle<DeviceList>) {
    or_errno(|| list.remove().map(drop));
}

#[unsafe(no_mangle)]
extern "C" fn rdma_free_devices(list: Handle<DeviceList>) {
    ibv_free_device_list(list);
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_guid(device: *mut ibv_device) -> u64 {
    Device::at(device).map_or(0, |device| device.card.guid().to_be())
}

/// The kernel does not know the device, so it has no index there.
#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_index(_device: *mut ibv_device) -> c_int {
    -1
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_sysfs_path() -> *const c_char {
    View::get().map_or(c"/sys".as_ptr(), |view| view.sysfs.as_ptr())
}

/// No page is pinned, so a fork can do no harm.
#[unsafe(no_mangle)]
extern "C" fn ibv_is_fork_initialized() -> ibv_fork_status {
    IBV_FORK_UNNEEDED
}

#[unsafe(no_mangle)]
extern "C" fn ibv_fork_init() -> c_int {
    0
}

/// The part of `verbs_context` that lies before its `ibv_context`.
#[repr(C)]
struct ExtensionTable([usize; std::mem::offset_of!(verbs_context, context) / size_of::<usize>()]);

impl ExtensionTable {
    fn new(driver: &Driver) -> Self {
        let mut table = verbs_context { sz: size_of::<verbs_context>(), ..Default::default() };
        if driver.thread_domains {
            table.alloc_td = Some(thread_domain::alloc_td);
            table.dealloc_td = Some(thread_domain::dealloc_td);
        }
        if driver.parent_domains {
            table.alloc_parent_domain = Some(thread_domain::alloc_parent_domain);
        }
        if driver.extended_cq != ExtendedCq::Unsupported {
            table.create_cq_ex = Some(extended_cq::create_cq_ex);
        }
        // SAFETY: it is a prefix of the structure, whose fields all have the size of a pointer.
        unsafe { std::mem::transmute_copy(&table) }
    }
}

fn select_ops(driver: &Driver) -> ibv_context_ops {
    let mut ops = ibv_context_ops {
        poll_cq: Some(completion::poll_cq),
        req_notify_cq: Some(completion::req_notify_cq),
        post_srq_recv: Some(shared_queue::post_srq_recv),
        post_send: Some(transfer::post_send::<false>),
        post_recv: Some(transfer::post_recv),
        ..Default::default()
    };
    if driver.has_post_quirks() {
        ops.post_srq_recv = Some(shared_queue::post_srq_recv_with_quirks);
        ops.post_send = Some(transfer::post_send_with_quirks);
        ops.post_recv = Some(transfer::post_recv_with_quirks);
    }
    ops
}

#[repr(C)]
pub struct Context {
    /// Vendors' libraries crash without one.
    extension: ExtensionTable,
    pub public: Public<ibv_context>,
    pub adapter: &'static Adapter,
    pub card: &'static Card,
    pub events: Events<Public<ibv_async_event>>,
}

impl Object for Context {
    const KIND: Kind = Kind::Context;
    const HIDDEN_BYTES: usize = size_of::<ExtensionTable>();
}

impl Context {
    pub fn open(adapter: &'static Adapter, device: &Device) -> Result<Arc<Self>> {
        let events = Events::new()?;
        let public = Public::new(ibv_context {
            device: device.public.pointer(),
            ops: select_ops(&device.card.driver),
            cmd_fd: -1,
            async_fd: events.descriptor(),
            num_comp_vectors: 1,
            abi_compat: usize::MAX as *mut _,
            ..Default::default()
        });
        let extension = ExtensionTable::new(&device.card.driver);
        let context = Self { extension, public, adapter, card: device.card, events };
        adapter.create(None, [], |_| Ok(context))
    }

    /// The start of a call that needs a working device.
    pub fn enter(&self, call: &str) -> Result {
        self.adapter.admit(call, Some(self.card))?;
        require(!self.adapter.view.is_dead(self.card.index), EIO)
    }

    /// The start of a call that works on a dead device too.
    #[inline]
    pub fn admit(&self, call: &str) -> Result {
        self.adapter.admit(call, Some(self.card)).map(drop)
    }

    pub fn raise(&self, event_type: u32, element: ibv_async_event__bindgen_ty_1, owner: Option<&Arc<Acks>>) {
        self.events.push(Public::new(ibv_async_event { element, event_type }), owner);
    }

    /// Ends the events of an object that `call` destroys.
    pub fn retire(&self, owner: &Arc<Acks>, call: &str) {
        self.events.close_for(owner);
        owner.wait(self.adapter, call);
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_open_device(device: *mut ibv_device) -> *mut ibv_context {
    or_null(|| {
        let (adapter, device) = (Adapter::get()?, Device::at(device)?);
        adapter.admit("ibv_open_device", Some(device.card))?;
        require(!adapter.view.is_dead(device.card.index), EIO)?;
        Ok(Context::open(adapter, device)?.public.pointer())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_close_device(context: Handle<Context>) -> c_int {
    or_minus_one(|| {
        context.get()?.admit("ibv_close_device")?;
        // The real call succeeds then too, and programs rely on it. The misuse has been reported.
        let removed = context.remove().map(|context| context.events.close(context.public.get().async_fd));
        removed.or_else(|errno| require(errno == libc::EBUSY, errno))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_device(context: Handle<Context>, attr: Out<ibv_device_attr>) -> c_int {
    or_errno(|| {
        let context = context.get()?;
        context.enter("ibv_query_device")?;
        attr.write(attributes(context.card));
        Ok(())
    })
}

fn attributes(card: &Card) -> ibv_device_attr {
    let limits = &card.limits;
    let int = |limit: u32| c_int::try_from(limit).unwrap_or(c_int::MAX);
    let if_srq = |limit| if card.srq { int(limit) } else { 0 };
    let rnr_nak = if card.transport == Transport::Iwarp { 0 } else { IBV_DEVICE_RC_RNR_NAK_GEN };
    ibv_device_attr {
        fw_ver: c_text(env!("CARGO_PKG_VERSION").as_bytes()),
        node_guid: card.guid().to_be(),
        sys_image_guid: card.guid().to_be(),
        max_mr_size: limits.max_mr_size,
        page_size_cap: !0xfff,
        vendor_id: card.vendor_id,
        vendor_part_id: card.part_id,
        max_qp: int(limits.max_qp),
        max_qp_wr: int(limits.max_qp_wr),
        device_cap_flags: IBV_DEVICE_PORT_ACTIVE_EVENT | IBV_DEVICE_SYS_IMAGE_GUID | rnr_nak,
        max_sge: int(limits.max_sge),
        max_sge_rd: if card.is_iwarp() { 1 } else { int(limits.max_sge) },
        max_cq: int(limits.max_cq),
        max_cqe: int(limits.max_cqe),
        max_mr: int(limits.max_mr),
        max_pd: int(limits.max_pd),
        max_qp_rd_atom: limits.max_qp_rd_atom.into(),
        max_res_rd_atom: int(limits.max_res_rd_atom()),
        max_qp_init_rd_atom: limits.max_qp_init_rd_atom().into(),
        atomic_cap: if card.atomics { IBV_ATOMIC_HCA } else { IBV_ATOMIC_NONE },
        max_ah: if card.ud { c_int::MAX } else { 0 },
        max_srq: if_srq(limits.max_srq),
        max_srq_wr: if_srq(limits.max_srq_wr),
        max_srq_sge: if_srq(limits.max_sge),
        max_pkeys: card.ports.iter().map(|port| port.pkeys().count() as u16).max().unwrap_or(1),
        local_ca_ack_delay: 15,
        phys_port_cnt: card.ports.len() as u8,
        ..Default::default()
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_async_event(context: Handle<Context>, event: Out<ibv_async_event>) -> c_int {
    or_minus_one(|| {
        let context = context.get()?;
        context.admit("ibv_get_async_event")?;
        event.write(context.events.take(context.public.get().async_fd)?.get());
        context.adapter.process.live[Kind::AsyncEvent as usize].fetch_add(1, Relaxed);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_ack_async_event(event: &ibv_async_event) {
    let Some(adapter) = Adapter::if_started() else { return };
    let taken = &adapter.process.live[Kind::AsyncEvent as usize];
    if taken.try_update(Relaxed, Relaxed, |taken| taken.checked_sub(1)).is_err() {
        return adapter.misuse(format_args!("an async event was acknowledged twice"));
    }
    // SAFETY: the type says which member is set, and the object's destroy waits for this call.
    let acks = unsafe {
        match event.event_type {
            IBV_EVENT_CQ_ERR => &(*event.element.cq.cast::<Cq>()).acks,
            IBV_EVENT_SRQ_LIMIT_REACHED => &(*event.element.srq.cast::<Srq>()).acks,
            IBV_EVENT_QP_FATAL..=IBV_EVENT_COMM_EST | IBV_EVENT_QP_LAST_WQE_REACHED => {
                &(*event.element.qp.cast::<Qp>()).acks
            }
            _ => return,
        }
    };
    // The object may be freed as soon as the count falls.
    acks.clone().acknowledge(adapter, 1);
}
