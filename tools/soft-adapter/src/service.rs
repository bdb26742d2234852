//! The thread that does what a card and its driver do unasked: events, retries and connection steps.

use std::collections::BTreeMap;
use std::mem::MaybeUninit;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use btl_verbs_soft_core::shared::Message;
use parking_lot::Mutex;

use crate::adapter::{Adapter, View};
use crate::boundary::{Result, complain};
use crate::objects::Handle;
use crate::sys::*;
use crate::verbs::{Context, Cq, Qp, Srq};

type Task = Box<dyn FnOnce() + Send>;

#[derive(Default)]
pub struct Timers {
    due: Mutex<BTreeMap<(Instant, u64), Task>>,
    /// Keeps apart tasks that are due at the same instant.
    serial: AtomicU64,
}

/// Joins the fabric from a new thread, whose end tells the others that the process is dead.
pub fn start(view: &'static View) -> Result<&'static Adapter> {
    let (sender, receiver) = std::sync::mpsc::channel();
    let serve = move || {
        let name = std::fs::read_to_string("/proc/self/comm").unwrap_or_default();
        let Some((key, process)) = view.segment.join(name.trim_end()) else {
            return complain(format_args!("the fabric has no room for another process"));
        };
        let adapter: &'static Adapter = Box::leak(Box::new(Adapter::new(view, key, process)));
        if sender.send(adapter).is_ok() {
            adapter.serve();
        }
    };
    let spawned = without_signals(|| std::thread::Builder::new().name("soft-adapter".into()).spawn(serve));
    spawned.map_err(|_| libc::EAGAIN)?;
    receiver.recv().map_err(|_| libc::ENOMEM)
}

/// A thread started meanwhile never takes one of the program's signals.
fn without_signals<T>(work: impl FnOnce() -> T) -> T {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: both sets are filled before they are read.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
        let result = work();
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut());
        result
    }
}

impl Adapter {
    pub fn later(&self, delay: Duration, task: impl FnOnce() + Send + 'static) {
        let key = (Instant::now() + delay, self.timers.serial.fetch_add(1, Relaxed));
        self.timers.due.lock().insert(key, Box::new(task));
        self.process.ring();
    }

    fn serve(&'static self) -> ! {
        loop {
            let rings = self.process.rings();
            for message in self.segment.collect_mail(self.process) {
                self.handle(message);
            }
            let mut due = self.timers.due.lock();
            let wait = due.keys().next().map(|(at, _)| at.saturating_duration_since(Instant::now()));
            let task = if wait == Some(Duration::ZERO) { due.pop_first() } else { None };
            drop(due);
            match task {
                Some((_, task)) => task(),
                None => self.process.sleep(rings, wait),
            }
        }
    }

    /// Gives `None` if the message's object has been destroyed meanwhile.
    fn handle(&'static self, message: Message) -> Option<()> {
        match message {
            Message::Completion { cq } => Handle::<Cq>::at(cq).find()?.notify(),
            Message::CqOverrun { cq } => Handle::<Cq>::at(cq).find()?.report_overrun(),
            Message::SrqLimit { srq } => Handle::<Srq>::at(srq).find()?.report_limit(),
            Message::QpEvent { qp, event } => self.queue_pair(qp)?.raise(event),
            Message::QpFailed { qp } => {
                self.queue_pair(qp).inspect(|queue_pair| queue_pair.flush());
                self.connections.lock().lose_queue_pair(qp);
            }
            Message::CardEvent { card, port, event } => {
                for context in self.all::<Context>().iter().filter(|context| context.card.index == card) {
                    context.raise(event, ibv_async_event__bindgen_ty_1 { port_num: port.into() }, None);
                }
                if event == IBV_EVENT_DEVICE_FATAL && self.view.is_dead(card) {
                    self.all::<Qp>().iter().filter(|qp| qp.card.index == card).for_each(|qp| qp.halt());
                }
            }
            Message::Connection(packet) => self.receive_packet(packet),
            Message::Died(process) => self.connections.lock().lose_process(process),
        }
        Some(())
    }
}
