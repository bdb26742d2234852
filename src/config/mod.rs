//! What the user can set: parameters, `receive_queues` and the device files. Nothing here touches a device.

mod device_params;
mod ini;
mod message;
mod openib;
mod parameters;
mod path;
mod ports;
mod protocols;
mod queues;
mod settings;
mod syntax;
#[cfg(test)]
pub(crate) mod tests;
mod tuning;

pub use device_params::{DeviceIds, DeviceParams, DeviceValues, Located, Place};
pub use message::{Error, Notice, Printable, Quoted};
pub use openib::old_names;
pub use parameters::{ForkSupport, PARAMETERS, Parameter, Settings};
pub use path::{Ladder, Mtu, Rate, Selector};
pub use ports::{Bandwidths, DeviceType, PortName};
pub use protocols::Protocols;
pub use queues::{Lane, LaneKind, ReceiveQueues};
pub use settings::{Change, Given};
pub use tuning::{DeviceTuning, QueueTuning, ResolvedTuning, TuningEntry};
