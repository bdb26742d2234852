//! What happens while the program is outside MPI: the poller thread and its timers. Also the memlock budget.

mod alarm;
mod descriptor;
pub mod memlock;
mod poller;
mod thread;
mod timer_queue;

pub use alarm::Alarm;
pub use descriptor::{CheckedDescriptor, DESCRIPTOR_CHECK_INTERVAL};
pub use poller::{Poller, Readiness, Remote};
pub use thread::spawn;
pub use timer_queue::TimerQueue;

pub fn get_host_name() -> String {
    nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned()
}
