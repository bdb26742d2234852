//! A switch with a host on each live port, for what ibsim lacks: wildcards, mixed lanes and MTUs, true silence.
//! It reads MADs byte by byte, sharing no layout with the code under test, and panics on any that is wrong.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;

use crate::mad::{Address, Client, Limits, Mad, Received, Wire};

pub const M_KEY: u64 = 0x1122_3344_5566_7788;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Wildcards {
    NotAdvertised,
    Honoured,
    /// As OpenSM reads them: port 0 is covered only if it is enhanced.
    SkipBasePort0,
    /// Advertised, but acknowledged without effect.
    Ignored,
}

#[derive(Debug, Clone)]
pub struct Model {
    /// The OperVLs code of each port from 0, or `None` if it is down. The local host is on port 1.
    pub lanes: Vec<Option<u8>>,
    pub enhanced_port_0: bool,
    pub wildcards: Wildcards,
    /// By output and input.
    pub tables: BTreeMap<(u8, u8), [u8; 8]>,
    /// The host on port N has the LIDs 2N and 2N + 1.
    pub forwarding: [u8; 128],
    /// The four blocks, the same on each of the switch's ports.
    pub arbitration: [[u8; 64]; 4],
    /// The MTU code of links whose MTU is not 4096.
    pub mtus: BTreeMap<u8, u8>,
    /// Two ports that are joined to each other, and have no host.
    pub cable: Option<[u8; 2]>,
    /// A MAD is lost if this says so of its route, its attribute and its number.
    pub loses: fn(&[u8], u8, usize) -> bool,
    pub received: usize,
    /// The modifier of each Set.
    pub sets: Vec<u32>,
    pending: Vec<Mad>,
}

impl Model {
    pub fn new(lanes: Vec<Option<u8>>, enhanced_port_0: bool, wildcards: Wildcards) -> Self {
        let last = lanes.len() as u8 - 1;
        let pairs = (u8::from(!enhanced_port_0)..=last)
            .flat_map(|output| (0..=last).map(move |input| (output, input)));
        Self {
            lanes,
            enhanced_port_0,
            wildcards,
            tables: pairs.map(|pair| (pair, [0; 8])).collect(),
            forwarding: std::array::from_fn(|lid| lid as u8 / 2),
            arbitration: [std::array::from_fn(|byte| if byte % 2 == 0 { byte as u8 / 2 % 15 } else { 1 }); 4],
            mtus: BTreeMap::new(),
            cable: None,
            loses: |_, _, _| false,
            received: 0,
            sets: Vec::new(),
            pending: Vec::new(),
        }
    }

    pub fn uniform(ports: usize, wildcards: Wildcards) -> Self {
        Self::new(vec![Some(4); ports + 1], false, wildcards)
    }

    /// Runs `action` with a client on the local host.
    pub fn serve<T>(&mut self, action: impl FnOnce(&mut Client) -> T) -> T {
        let shared = Rc::new(RefCell::new(self.clone()));
        let limits = Limits { timeout: Duration::from_millis(10), outstanding: 4 };
        let result = action(&mut Client::new(Box::new(shared.clone()), limits, M_KEY));
        *self = shared.borrow().clone();
        result
    }

    fn port_info(&self, port: u8, is_host: bool) -> [u8; 64] {
        let lanes = *self.lanes.get(usize::from(port)).expect("no port outside the switch is named");
        let mut data = [0; 64];
        data[17] = if is_host { 2 * port } else { 1 };
        data[19] = 2;
        data[23] = if port == 0 { 0x40 } else { 0 };
        data[31] = 2;
        data[32] = if lanes.is_some() { 4 } else { 1 };
        data[34] = is_host.into();
        data[35] = 0x40;
        data[36] = self.mtus.get(&port).unwrap_or(&5) << 4;
        data[37] = if is_host { 0x10 } else { 0x50 };
        (data[39], data[40]) = (64, 64);
        data[43] = if is_host { 0x10 } else { lanes.unwrap_or(0) << 4 };
        data
    }

    fn set(&mut self, modifier: u32, map: [u8; 8]) {
        self.sets.push(modifier);
        let [rest, every, input, output] = modifier.to_be_bytes();
        let (every_output, every_input) = (every & 1 != 0, every & 2 != 0);
        assert!(
            rest == 0 && every < 4 && (every == 0 || self.wildcards != Wildcards::NotAdvertised),
            "{modifier:#x}"
        );
        assert!(every_output || self.tables.contains_key(&(output, input)), "{modifier:#x} names no table");
        let reaches = |port| match self.wildcards {
            Wildcards::SkipBasePort0 => port != 0 || self.enhanced_port_0,
            wildcards => wildcards == Wildcards::Honoured,
        };
        let matches = |every, named, port| if every { reaches(port) } else { port == named };
        for (&(to, from), table) in &mut self.tables {
            if matches(every_output, output, to) && matches(every_input, input, from) {
                *table = map;
            }
        }
    }

    fn answer(&mut self, mut mad: Mad) -> Option<Mad> {
        if mad[1] == 3 {
            // The administrator is there, and has no records.
            mad[4] = if mad[17] == 1 { 0 } else { 3 };
            return Some(mad);
        }
        assert_eq!(mad[24..32], M_KEY.to_be_bytes());
        let route = &mad[129..][..mad[7].into()];
        self.received += 1;
        if (self.loses)(route, mad[17], self.received) {
            return None;
        }
        let (host, arrival) = match (route, self.cable) {
            ([], _) => (Some(1), 1),
            ([1], _) => (None, 1),
            (&[1, port], Some([a, b])) if port == a || port == b => (None, a + b - port),
            (&[1, port], _) => (Some(port), 1),
            _ => panic!("no node is at {route:?}"),
        };
        let [_, block, high, low] = [mad[20], mad[21], mad[22], mad[23]];
        let mut data = [0; 64];
        match (mad[3], mad[17], host) {
            (1, 0x10, None) => data[..1].copy_from_slice(b"S"),
            (1, 0x10, Some(port)) => data[..3].copy_from_slice(format!("h{port:02}").as_bytes()),
            (1, 0x11, None) => {
                (data[2], data[3], data[27], data[36]) = (2, self.lanes.len() as u8 - 1, 0xff, arrival)
            }
            (1, 0x11, Some(port)) => (data[2], data[3], data[27], data[29], data[36]) = (1, 1, port, 64, 1),
            (1, 0x12, None) => {
                data[7] = 127;
                data[11] = (self.wildcards != Wildcards::NotAdvertised).into();
                data[16] = u8::from(self.enhanced_port_0) << 3;
            }
            (1, 0x15, _) => data = self.port_info(host.unwrap_or(low), host.is_some()),
            (1, 0x16, Some(_)) => data[..2].fill(if low == 1 { 0xff } else { 0 }),
            (1, 0x17, None) if block == 0 => data[..8].copy_from_slice(&self.tables[&(low, high)]),
            (2, 0x17, None) => {
                self.set(u32::from_be_bytes([mad[20], block, high, low]), mad[64..72].try_into().unwrap())
            }
            (1, 0x18, None) => data = self.arbitration[usize::from(block) - 1],
            (1, 0x19, None) => data.copy_from_slice(&self.forwarding[64 * usize::from(low)..][..64]),
            other => panic!("unexpected method, attribute and host: {other:x?}"),
        }
        (mad[3], mad[4]) = (0x81, 0x80);
        mad[64..128].copy_from_slice(&data);
        Some(mad)
    }
}

impl Wire for Rc<RefCell<Model>> {
    fn send(&mut self, _: Address, mad: &Mad, _: Duration) -> Result<()> {
        self.borrow_mut().pending.push(*mad);
        Ok(())
    }

    /// The newest MAD is served first, so nothing may depend on the order of those under way.
    fn receive(&mut self, wait: Duration) -> Result<Option<Received>> {
        let model = &mut *self.borrow_mut();
        while let Some(request) = model.pending.pop() {
            if let Some(mad) = model.answer(request) {
                return Ok(Some(Received { mad, unanswered: false }));
            }
        }
        std::thread::sleep(wait);
        Ok(None)
    }
}
