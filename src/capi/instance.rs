//! Opening and closing.

use std::{
    ffi::{c_int, c_void},
    mem::MaybeUninit,
    ptr::{NonNull, null_mut},
    sync::{Arc, OnceLock},
};

use super::{
    error::*,
    memory::Remote,
    messages::{ReceiveCallback, Recipient, is_in_callback},
};
use crate::{
    config::Settings,
    counters::Counters,
    report::{self, Printer, report_descriptor_loss},
    verbs::Process,
    worker::Worker,
};

/// The version of the API that this header describes.
pub const BTL_VERBS_API_VERSION: u32 = 1;

/// The devices, the connections and the event thread of one user of the library.
pub struct Instance {
    pub(super) worker: Worker,
    pub(super) counters: Arc<Counters>,
    /// Why it cannot go on.
    pub(super) fatal: OnceLock<String>,
    pub(super) owner: &'static Process,
}

impl Instance {
    #[inline]
    fn require_no_fatal_error(&self) -> Result<()> {
        match self.fatal.get() {
            Some(why) => Err(fail(BTL_VERBS_FATAL, why)),
            None if self.owner.descriptors.has_loss() => {
                Err(fail(BTL_VERBS_FATAL, self.fatal.get_or_init(|| report_descriptor_loss().to_owned())))
            }
            None => Ok(()),
        }
    }
}

/// The child of a `fork` shares its parent's queues and descriptors, and has none of its threads.
#[inline]
pub(super) fn require_owner(owner: &Process, name: &str) -> Result<()> {
    owner.is_current().ok_or_else(|| {
        invalid(format_args!(
            "`{name}` was inherited through fork, and only the process that created it can use or free it"
        ))
    })
}

/// Guards a function of an instance. After a panic the queues may be half updated, so it takes no more work.
#[inline]
pub(super) fn with_instance(instance: Option<&Instance>, work: impl FnOnce(&Instance) -> Result) -> c_int {
    let status = guarded(|| {
        let instance = required(instance, "instance")?;
        require_owner(instance.owner, "instance")?;
        instance.require_no_fatal_error()?;
        // If the work has found a lost descriptor, that is the cause of its failure.
        work(instance).or_else(|status| instance.require_no_fatal_error().and(Err(status)))
    });
    if let (BTL_VERBS_FATAL, Some(instance)) = (status, instance) {
        instance.fatal.get_or_init(|| report::INTERNAL_ERROR.to_owned());
    }
    status
}

/// Opens the RDMA ports that the OMPI_MCA_btl_verbs_* variables and the device files choose.
///
/// Pass BTL_VERBS_API_VERSION as `version`. `receive` is called with `context` for each message. `*instance` is
/// yours until btl_verbs_close, and null on failure. A process may have several. No other thread may change the
/// environment during the call.
#[unsafe(no_mangle)]
pub extern "C" fn btl_verbs_open(
    version: u32,
    receive: ReceiveCallback,
    context: *mut c_void,
    instance: Option<&mut MaybeUninit<*mut Instance>>,
) -> c_int {
    guarded(|| {
        let instance = required(instance, "instance")?.write(null_mut());
        if version != BTL_VERBS_API_VERSION {
            let text = format!("this library has version {BTL_VERBS_API_VERSION} of the API, not {version}");
            return Err(fail(BTL_VERBS_WRONG_VERSION, text));
        }
        let recipient = Recipient { callback: required(receive, "receive")?, context };
        let settings = Settings::from_environment().map_err(|error| fail(BTL_VERBS_FAILED, error))?;
        let settings = Settings { max_devices: Some(Remote::KEY_COUNT), ..settings };
        let counters = Arc::<Counters>::default();
        let printer = Arc::new(Printer { is_verbose: settings.verbose });
        let mut worker = Worker::start(&settings, counters.clone(), printer).map_err(|error| {
            fail(if error.is_absence() { BTL_VERBS_NO_DEVICE } else { BTL_VERBS_FAILED }, error)
        })?;
        (0..=u8::MAX).for_each(|tag| worker.register_handler(tag, recipient));
        let (fatal, owner) = (OnceLock::new(), Process::current());
        *instance = Box::into_raw(Box::new(Instance { worker, counters, fatal, owner }));
        Ok(BTL_VERBS_OK)
    })
}

/// Sends what is left, says goodbye to the peers and frees the instance.
///
/// It waits for the peers for at most btl_verbs_connect_timeout, and runs no callback, not even those of unfinished
/// operations. If accepted messages may not have arrived it returns BTL_VERBS_UNREACHABLE, and has freed the instance
/// all the same. Regions must still be deregistered, before or after. No other call on the instance may overlap or
/// follow it. It is refused within a callback.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn btl_verbs_close(instance: *mut Instance) -> c_int {
    guarded(|| {
        let instance = required(NonNull::new(instance), "instance")?;
        // SAFETY: it came from `btl_verbs_open`, and has not been closed.
        require_owner(unsafe { instance.as_ref() }.owner, "instance")?;
        if is_in_callback() {
            return Err(invalid(
                "a callback cannot close an instance; wait until btl_verbs_progress returns",
            ));
        }
        // SAFETY: it came from `btl_verbs_open`, and the caller gives it up.
        let Instance { mut worker, .. } = *unsafe { Box::from_raw(instance.as_ptr()) };
        let lost_messages = worker.close(Some(worker.connect_timeout())).lost_messages;
        lost_messages.map_or(Ok(BTL_VERBS_OK), |error| Err(fail(BTL_VERBS_UNREACHABLE, error)))
    })
}
