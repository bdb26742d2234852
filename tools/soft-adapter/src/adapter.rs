//! One process's place on the fabric.

use std::collections::HashMap;
use std::ffi::CString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU64};
use std::sync::{Arc, OnceLock, Weak};

use anyhow::Context as _;
use btl_verbs_soft_core::fabric::{Card, Fabric, Port};
use btl_verbs_soft_core::shared::{Counter, Message, Process, ProcessKey, Segment};
use btl_verbs_soft_core::{HOST_VARIABLE, MEMORY_VARIABLE, SYSFS_VARIABLE};
use parking_lot::Mutex;

use crate::boundary::{Result, complain};
use crate::faults::Faults;
use crate::objects::Objects;
use crate::verbs::{Device, Qp};
use crate::{cm, service};

/// The fabric as this process sees it. Looking at it starts nothing.
pub struct View {
    pub segment: &'static Segment,
    pub fabric: Fabric,
    pub host: usize,
    pub sysfs: CString,
}

impl View {
    pub fn get() -> Option<&'static Self> {
        static VIEW: OnceLock<Option<View>> = OnceLock::new();
        VIEW.get_or_init(|| Self::open().map_err(|error| complain(format_args!("{error:#}"))).ok()).as_ref()
    }

    fn open() -> anyhow::Result<Self> {
        let path = |name| {
            let value = std::env::var_os(name).map(PathBuf::from);
            value.with_context(|| format!("{name} is not set; start the program with `btl-verbs soft`"))
        };
        let segment = Segment::open(&path(MEMORY_VARIABLE)?)
            .context("cannot reach the fabric; `btl-verbs soft` must still run, as the same user")?;
        let fabric = segment.fabric()?;
        let name = std::env::var(HOST_VARIABLE).unwrap_or_default();
        let host = fabric.host(&name);
        let host = host.with_context(|| format!("{HOST_VARIABLE}: the fabric has no host {name:?}"))?;
        let sysfs = CString::new(path(SYSFS_VARIABLE)?.join(host.to_string()).into_os_string().into_vec())?;
        Ok(Self { segment, fabric, host, sysfs })
    }

    pub fn cards(&self) -> impl Iterator<Item = &Card> {
        self.fabric.cards.iter().filter(|card| card.host == self.host)
    }

    pub fn ports(&self) -> impl Iterator<Item = &Port> {
        self.cards().flat_map(|card| &card.ports)
    }

    #[inline]
    pub fn is_up(&self, port: &Port) -> bool {
        self.segment.port_is_up[port.index].load(Relaxed) && !self.is_dead(port.card)
    }

    #[inline]
    pub fn is_dead(&self, card: usize) -> bool {
        self.segment.cards[card].is_dead.load(Relaxed)
    }
}

pub struct Adapter {
    pub view: &'static View,
    pub segment: &'static Segment,
    pub key: ProcessKey,
    pub process: &'static Process,
    pub devices: Vec<Device>,
    pub objects: Objects,
    pub queue_pairs: Mutex<HashMap<u32, Weak<Qp>>>,
    pub connections: Mutex<cm::Connections>,
    pub faults: Faults,
    pub timers: service::Timers,
    /// Whole pages, as the registration limit counts them.
    pub pinned_bytes: AtomicU64,
}

static CURRENT: AtomicPtr<Adapter> = AtomicPtr::new(std::ptr::null_mut());

/// The child of a fork has no service thread and owns nothing, so it joins anew if it makes a call.
extern "C" fn forget_in_child() {
    CURRENT.store(std::ptr::null_mut(), Release);
}

impl Adapter {
    pub fn if_started() -> Option<&'static Self> {
        // SAFETY: only leaked adapters are stored.
        unsafe { CURRENT.load(Acquire).as_ref() }
    }

    pub fn get() -> Result<&'static Self> {
        static STARTING: Mutex<()> = Mutex::new(());
        if let Some(adapter) = Self::if_started() {
            return Ok(adapter);
        }
        let _starting = STARTING.lock();
        if let Some(adapter) = Self::if_started() {
            return Ok(adapter);
        }
        let view = View::get().ok_or(libc::ENODEV)?;
        // SAFETY: the handler only stores to an atomic. Without Yama the `prctl` fails, and is not needed.
        unsafe {
            libc::pthread_atfork(None, None, Some(forget_in_child));
            libc::prctl(libc::PR_SET_PTRACER, libc::c_ulong::from(view.segment.launcher));
        }
        let adapter = service::start(view)?;
        CURRENT.store(std::ptr::from_ref(adapter).cast_mut(), Release);
        Ok(adapter)
    }

    /// The start of a call that is not on a device.
    pub fn enter(call: &str) -> Result<&'static Self> {
        let adapter = Self::get()?;
        adapter.admit(call, None).map(|_| adapter)
    }

    pub fn new(view: &'static View, key: ProcessKey, process: &'static Process) -> Self {
        Self {
            view,
            segment: view.segment,
            key,
            process,
            devices: view.cards().map(|card| Device::new(view, card)).collect(),
            objects: Objects::default(),
            queue_pairs: Mutex::default(),
            connections: Mutex::default(),
            faults: Faults::new(&view.fabric),
            timers: service::Timers::default(),
            pinned_bytes: AtomicU64::new(0),
        }
    }

    #[inline]
    pub fn count(&self, counter: Counter, amount: u64) -> u64 {
        self.process.counter(counter).fetch_add(amount, Relaxed).wrapping_add(amount)
    }

    /// Reports a call that real libraries would answer with a crash, a hang or silence.
    #[cold]
    pub fn misuse(&self, message: std::fmt::Arguments) {
        self.count(Counter::Misuses, 1);
        complain(message);
    }

    pub fn queue_pair(&self, number: u32) -> Option<Arc<Qp>> {
        self.queue_pairs.lock().get(&number)?.upgrade()
    }

    pub fn tell_self(&self, message: Message) {
        self.segment.send(self.key, message);
    }
}
