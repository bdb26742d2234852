//! Thread domains, and the parent domains that attach one to a protection domain.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use btl_verbs_soft_core::shared::{Counter, Kind};

use super::{Context, Pd};
use crate::boundary::*;
use crate::objects::{Handle, Object, address_of};
use crate::sys::*;

#[repr(C)]
pub struct ThreadDomain {
    public: Public<ibv_td>,
    context: Arc<Context>,
    active_post_count: AtomicU32,
}

impl Object for ThreadDomain {
    const KIND: Kind = Kind::Td;
}

impl Pd {
    /// Runs a post on a queue of this domain. In a thread domain, where a provider takes no lock, no two may overlap.
    pub fn run_post<T>(&self, post: impl FnOnce() -> T) -> T {
        let Some(domain) = &self.thread_domain else { return post() };
        if domain.active_post_count.fetch_add(1, Relaxed) > 0 {
            self.context.adapter.misuse(format_args!("two threads post at once to queues of one ibv_td"));
        }
        let result = post();
        domain.active_post_count.fetch_sub(1, Relaxed);
        result
    }
}

pub unsafe extern "C" fn alloc_td(context: *mut ibv_context, init: *mut ibv_td_init_attr) -> *mut ibv_td {
    // SAFETY: the caller keeps to the manual.
    let init = unsafe { &*init };
    or_null(|| {
        let context = Handle::<Context>::of(context).get()?;
        context.enter("ibv_alloc_td")?;
        valid(init.comp_mask == 0)?;
        let (adapter, public) = (context.adapter, Public::new(ibv_td { context: context.public.pointer() }));
        let domain = adapter.create(None, [address_of(&context)], |_| {
            Ok(ThreadDomain { public, context, active_post_count: AtomicU32::new(0) })
        })?;
        adapter.count(Counter::ThreadDomains, 1);
        Ok(domain.public.pointer())
    })
}

pub extern "C" fn dealloc_td(domain: *mut ibv_td) -> c_int {
    let domain = Handle::<ThreadDomain>::of(domain);
    or_errno(|| {
        domain.get()?.context.admit("ibv_dealloc_td")?;
        domain.remove().map(drop)
    })
}

pub unsafe extern "C" fn alloc_parent_domain(
    context: *mut ibv_context,
    init: *mut ibv_parent_domain_init_attr,
) -> *mut ibv_pd {
    // SAFETY: the caller keeps to the manual.
    let init = unsafe { &*init };
    or_null(|| {
        let context = Handle::<Context>::of(context).get()?;
        context.enter("ibv_alloc_parent_domain")?;
        // Custom allocators are not modelled.
        require(init.comp_mask & !IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT == 0, libc::EOPNOTSUPP)?;
        let base = Handle::<Pd>::of(init.pd).get_unless_null()?.ok_or(libc::EINVAL)?;
        let thread_domain = Handle::<ThreadDomain>::of(init.td).get_unless_null()?;
        valid(Arc::ptr_eq(&base.context, &context))?;
        valid(thread_domain.as_ref().is_none_or(|domain| Arc::ptr_eq(&domain.context, &context)))?;
        let (adapter, public) = (context.adapter, Public::new(base.public.get()));
        let domain = Pd { public, context, number: base.number, is_parent_domain: true, thread_domain };
        Ok(adapter.create(None, [address_of(&base), init.td as usize], |_| Ok(domain))?.public.pointer())
    })
}
