//! The first two phases of start-up: find the ports, then resolve what they ask for into one plan.
//!
//! `survey` asks the system and `choice` and `resolve` decide, so the decisions are tested without a device.

mod choice;
mod error;
mod locality;
mod locked_memory;
mod order;
mod paths;
mod plan;
mod queues;
mod resolve;
mod rings;
mod speed;
mod survey;
#[cfg(test)]
pub(crate) mod tests;

pub use choice::{Port, Unused};
pub use error::Error;
pub use locked_memory::{locked_memory_advice, locked_memory_limit};
pub use plan::{Device, MAX_DEVICES, Plan, Rail, RailAddress};
pub use resolve::{Discovered, discover};
pub use rings::Ring;
pub use speed::SpeedClasses;
pub use survey::{DeviceFacts, PortFacts};

pub use crate::config::{Lane, LaneKind};
