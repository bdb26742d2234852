//! A rate and an MTU together.

use std::fmt::{self, Display};

use btl_verbs::config::{Ladder, Mtu, Rate};
use serde::ser::{Serialize, SerializeStruct, Serializer};

/// What a port, link, path or group can carry.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Capacity {
    pub rate: Rate,
    pub mtu: Mtu,
}

impl Capacity {
    pub fn lesser(self, other: Self) -> Self {
        Self { rate: self.rate.lesser(other.rate), mtu: self.mtu.lesser(other.mtu) }
    }

    pub fn carries(self, wanted: Self) -> bool {
        self.lesser(wanted) == wanted
    }
}

impl Display for Capacity {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.rate {
            Rate::CURRENT => write!(out, "an unknown rate, MTU {}", self.mtu.bytes()),
            rate => write!(out, "{rate}, MTU {}", self.mtu.bytes()),
        }
    }
}

impl Serialize for Capacity {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut fields = serializer.serialize_struct("Capacity", 4)?;
        fields.serialize_field("gigabits", &self.rate.gigabits())?;
        fields.serialize_field("rate_code", &self.rate.code())?;
        fields.serialize_field("mtu", &self.mtu.bytes())?;
        fields.serialize_field("mtu_code", &self.mtu.code())?;
        fields.end()
    }
}
