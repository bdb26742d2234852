//! Virtual lanes, and the tables that map service levels to them.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// The lane of management traffic. Data that is mapped to it is dropped.
pub const DROP: u8 = 15;

/// The data lanes in operation on a link, by PortInfo's code.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Lanes(u8);

impl Lanes {
    /// Every link has lane 0, whatever it reports.
    pub fn from_code(code: u8) -> Self {
        Self(if (1..=5).contains(&code) { code } else { 1 })
    }

    pub fn count(self) -> u8 {
        (1 << (self.0 - 1)).min(15)
    }

    fn mask(self) -> u8 {
        (1 << (self.0 - 1)) - 1
    }
}

/// An SL-to-VL table as it travels: a nibble for each service level, the even one high.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct SlMap(pub [u8; 8]);

impl SlMap {
    pub fn lane(self, sl: u8) -> u8 {
        (self.0[usize::from(sl / 2)] >> (4 - 4 * (sl % 2))) & 0xf
    }

    fn from_fn(lane: impl Fn(u8) -> u8) -> Self {
        Self(std::array::from_fn(|byte| lane(2 * byte as u8) << 4 | lane(2 * byte as u8 + 1)))
    }

    /// As OpenSM fits a table to a port: by a mask, not a minimum, and a dropped level stays dropped.
    pub fn fitted(self, lanes: Lanes) -> Self {
        Self::from_fn(|sl| match self.lane(sl) {
            DROP => DROP,
            lane => lane & lanes.mask(),
        })
    }
}

impl FromStr for SlMap {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let lanes = text.split(',').map(|lane| lane.trim().parse().ok().filter(|&lane| lane <= DROP));
        match lanes.collect::<Option<Vec<u8>>>() {
            Some(lanes) if lanes.len() == 16 => Ok(Self::from_fn(|sl| lanes[usize::from(sl)])),
            _ => Err("a map must be 16 lanes from 0 to 15, one for each service level, separated by commas"),
        }
    }
}

impl fmt::Display for SlMap {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        (0..16).try_for_each(|sl| write!(out, "{}{}", if sl == 0 { "" } else { "," }, self.lane(sl)))
    }
}

impl TryFrom<String> for SlMap {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<SlMap> for String {
    fn from(map: SlMap) -> Self {
        map.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_map_is_masked_and_keeps_its_drops() {
        let map: SlMap = "0,1,2,3,4,15,6,7,8,9,10,11,12,13,14,7".parse().unwrap();
        assert_eq!(map.0, [0x01, 0x23, 0x4f, 0x67, 0x89, 0xab, 0xcd, 0xe7]);
        let fitted = |code| map.fitted(Lanes::from_code(code)).to_string();
        assert_eq!(fitted(1), "0,0,0,0,0,15,0,0,0,0,0,0,0,0,0,0");
        assert_eq!(fitted(3), "0,1,2,3,0,15,2,3,0,1,2,3,0,1,2,3");
        assert_eq!(fitted(5), map.to_string());
        assert_eq!([0, 1, 2, 3, 4, 5, 9].map(|code| Lanes::from_code(code).count()), [1, 1, 2, 4, 8, 15, 1]);
    }

    #[test]
    fn a_map_names_all_sixteen_levels() {
        for text in ["", "0,1", "0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,16", "0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0"]
        {
            assert!(text.parse::<SlMap>().is_err(), "{text}");
        }
    }
}
