//! Protection domains and memory regions.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use btl_verbs_soft_core::shared::{Counter, Kind};
use libc::{EFAULT, EINVAL, ENOMEM};

use super::{Context, ThreadDomain};
use crate::boundary::*;
use crate::memlock::{PAGE, PinnedPages};
use crate::objects::{Handle, Object, address_of};
use crate::sys::*;

const REMOTE_CHANGE: u32 = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;
/// Flags that a device may ignore: the range of `IBV_ACCESS_RELAXED_ORDERING`, and a hint.
const IGNORED: u32 = 0x3ff0_0000 | IBV_ACCESS_HUGETLB;
const MODELLED: u32 = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | REMOTE_CHANGE | IBV_ACCESS_MW_BIND;

#[repr(C)]
pub struct Pd {
    pub public: Public<ibv_pd>,
    pub context: Arc<Context>,
    /// Unique on the fabric, except that a parent domain has the number of the domain that it extends.
    pub number: u32,
    pub is_parent_domain: bool,
    pub thread_domain: Option<Arc<ThreadDomain>>,
}

impl Object for Pd {
    const KIND: Kind = Kind::Pd;
}

impl Pd {
    pub fn new(context: Arc<Context>) -> Result<Arc<Self>> {
        let adapter = context.adapter;
        let number = adapter.segment.last_pd.fetch_add(1, Relaxed) + 1;
        let public = Public::new(ibv_pd { context: context.public.pointer(), handle: number });
        adapter.create(Some(context.card), [address_of(&context)], |_| {
            Ok(Self { public, context, number, is_parent_domain: false, thread_domain: None })
        })
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_alloc_pd(context: Handle<Context>) -> *mut ibv_pd {
    or_null(|| {
        let context = context.get()?;
        context.enter("ibv_alloc_pd")?;
        Ok(Pd::new(context)?.public.pointer())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_dealloc_pd(pd: Handle<Pd>) -> c_int {
    or_errno(|| {
        pd.get()?.context.admit("ibv_dealloc_pd")?;
        pd.remove().map(drop)
    })
}

#[repr(C)]
struct Mr {
    public: Public<ibv_mr>,
    context: Arc<Context>,
    key: u32,
    len: u64,
    _pinned: PinnedPages,
}

impl Object for Mr {
    const KIND: Kind = Kind::Mr;
}

/// Faults the pages in, as pinning does, which also finds holes and missing rights.
fn populate(pages: &Range<usize>, writable: bool) -> Result {
    // Raw calls, since MPI libraries hook libc's `madvise`.
    // SAFETY: neither kind of advice changes what memory holds, nor does `msync`.
    let call = |number, len: usize, how: c_int| unsafe { libc::syscall(number, pages.start, len, how) == 0 };
    let advice = if writable { libc::MADV_POPULATE_WRITE } else { libc::MADV_POPULATE_READ };
    // Before Linux 5.14 the advice is refused even for no bytes, and only holes can be found.
    let is_usable = call(libc::SYS_madvise, pages.len(), advice)
        || !call(libc::SYS_madvise, 0, advice) && call(libc::SYS_msync, pages.len(), libc::MS_ASYNC);
    require(is_usable, EFAULT)
}

fn register(pd: Arc<Pd>, address: usize, len: usize, iova: u64, access: u32) -> Result<Arc<Mr>> {
    let context = pd.context.clone();
    context.enter("ibv_reg_mr")?;
    let (adapter, card) = (context.adapter, context.card);
    require(access & (IBV_ACCESS_ON_DEMAND | IBV_ACCESS_ZERO_BASED) == 0, libc::EOPNOTSUPP)?;
    valid(access & !(MODELLED | IGNORED) == 0)?;
    valid(access & REMOTE_CHANGE == 0 || access & IBV_ACCESS_LOCAL_WRITE != 0)?;
    valid(access & IBV_ACCESS_REMOTE_ATOMIC == 0 || !card.driver.refuses_atomic_access)?;
    valid(card.driver.max_registration_bytes.is_none_or(|max_bytes| len as u64 <= max_bytes))?;
    valid(len as u64 <= card.limits.max_mr_size && (address ^ iova as usize).is_multiple_of(*PAGE))?;
    let end = address.checked_add(len).and_then(|end| end.checked_next_multiple_of(*PAGE)).ok_or(EINVAL)?;
    let pages = address - address % *PAGE..end;
    valid(!pages.is_empty())?;

    let pinned = adapter.pin_pages(pages.len() as u64)?;
    let mr = adapter.create(Some(card), [address_of(&pd)], |_| {
        populate(&pages, access & IBV_ACCESS_LOCAL_WRITE != 0)?;
        let claimed = adapter.segment.regions.claim(adapter.key, |region, _| {
            region.pd.store(pd.number, Relaxed);
            region.access.store(access, Relaxed);
            region.address.store(address as u64, Relaxed);
            region.iova.store(iova, Relaxed);
            region.len.store(len as u64, Relaxed);
        });
        let key = claimed.ok_or(ENOMEM)?.0;
        let public = Public::new(ibv_mr {
            context: context.public.pointer(),
            pd: pd.public.pointer(),
            addr: address as *mut c_void,
            length: len,
            handle: key,
            lkey: key,
            rkey: key,
        });
        Ok(Mr { public, context, key, len: len as u64, _pinned: pinned })
    })?;
    adapter.count(Counter::RelaxedRegistrations, (access & IBV_ACCESS_RELAXED_ORDERING != 0).into());
    adapter.count(Counter::Registrations, 1);
    let registered = adapter.count(Counter::RegisteredBytes, mr.len);
    adapter.process.counter(Counter::PeakRegisteredBytes).fetch_max(registered, Relaxed);
    Ok(mr)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_reg_mr_iova2(pd: Handle<Pd>, at: usize, len: usize, iova: u64, access: u32) -> *mut ibv_mr {
    or_null(|| Ok(register(pd.get()?, at, len, iova, access)?.public.pointer()))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_reg_mr_iova(pd: Handle<Pd>, at: usize, len: usize, iova: u64, access: u32) -> *mut ibv_mr {
    ibv_reg_mr_iova2(pd, at, len, iova, access)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_reg_mr(pd: Handle<Pd>, at: usize, len: usize, access: u32) -> *mut ibv_mr {
    ibv_reg_mr_iova2(pd, at, len, at as u64, access)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_dereg_mr(mr: Handle<Mr>) -> c_int {
    or_errno(|| {
        mr.get()?.context.admit("ibv_dereg_mr")?;
        let mr = mr.remove()?;
        let adapter = mr.context.adapter;
        adapter.segment.release_region(mr.key);
        adapter.process.counter(Counter::RegisteredBytes).fetch_sub(mr.len, Relaxed);
        Ok(())
    })
}
