//! Management datagrams: their common header, and exchanging many of them in bounded time.

pub mod sa;
pub mod smp;
pub mod umad;

use std::collections::HashSet;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use self::smp::{Data, Route, Smp};

pub type Mad = [u8; 256];

const TRIES: u32 = 3;
/// The fabric is given up when this many full windows in a row have used all their tries.
const PATIENCE: usize = 10;
const BUSY: u16 = 1;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Address {
    /// The route is in the MAD.
    Directed,
    Administrator {
        lid: u16,
        sl: u8,
    },
}

pub struct Received {
    pub mad: Mad,
    /// It is our own request, which the kernel gave up.
    pub unanswered: bool,
}

pub trait Wire {
    fn send(&mut self, to: Address, mad: &Mad, timeout: Duration) -> Result<()>;
    fn receive(&mut self, wait: Duration) -> Result<Option<Received>>;
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum Failure {
    #[error("no answer")]
    Silent,
    #[error("refused with status {0:#06x}")]
    Refused(u16),
}

#[derive(Clone, Copy)]
pub struct Limits {
    pub timeout: Duration,
    /// Switches drop subnet management packets that they have no room for, so this is small.
    pub outstanding: usize,
}

pub struct Client {
    wire: Box<dyn Wire>,
    limits: Limits,
    m_key: u64,
    /// With repeats. The count is also the last transaction's id.
    sent: u32,
}

struct Request<'a> {
    to: Address,
    /// Of an SMP.
    route: Option<&'a Route>,
    mad: Mad,
}

struct Flight<'a> {
    index: usize,
    request: Request<'a>,
    id: u32,
    tries: u32,
    deadline: Instant,
}

impl Client {
    pub fn new(wire: Box<dyn Wire>, limits: Limits, m_key: u64) -> Self {
        Self { wire, limits, m_key, sent: 0 }
    }

    pub fn sent(&self) -> u32 {
        self.sent
    }

    /// The answers, in the order of the requests. A terminal shows `activity` meanwhile.
    pub(crate) fn smps(
        &mut self,
        activity: &'static str,
        smps: &[Smp],
    ) -> Result<Vec<Result<Data, Failure>>> {
        let style = ProgressStyle::with_template("{msg} {wide_bar} {pos}/{len}")?;
        let progress = ProgressBar::new(smps.len() as u64).with_style(style).with_message(activity);
        let progress = progress.with_finish(ProgressFinish::AndClear);
        let m_key = self.m_key;
        let requests = smps.iter().map(|smp| Request {
            to: Address::Directed,
            route: Some(smp.route),
            mad: smp.encode(m_key),
        });
        let mut answers = vec![Err(Failure::Silent); smps.len()];
        self.exchange(requests, |index, answer| {
            answers[index] = answer.map(smp::data);
            progress.inc(1);
        })?;
        Ok(answers)
    }

    fn one(&mut self, to: Address, mad: Mad) -> Result<Result<Mad, Failure>> {
        let mut result = Err(Failure::Silent);
        self.exchange([Request { to, route: None, mad }].into_iter(), |_, answer| result = answer.copied())?;
        Ok(result)
    }

    fn exchange<'a>(
        &mut self,
        requests: impl Iterator<Item = Request<'a>>,
        mut done: impl FnMut(usize, Result<&Mad, Failure>),
    ) -> Result<()> {
        let mut requests = requests.enumerate();
        let mut flights: Vec<Flight> = Vec::new();
        // A silent node costs its tries once, and not once for each of its tables.
        let mut silent = HashSet::new();
        let mut unanswered_in_a_row = 0;
        loop {
            while flights.len() < self.limits.outstanding
                && let Some((index, request)) = requests.next()
            {
                if silent.contains(&request.route) {
                    done(index, Err(Failure::Silent));
                } else {
                    flights.push(self.launch(index, request, 1)?);
                }
            }
            if flights.is_empty() {
                return Ok(());
            }
            let Some((flight, answer)) = self.land(&mut flights)? else { continue };
            let status = answer.as_ref().map(status);
            if answer.is_some() {
                unanswered_in_a_row = 0;
            }
            match (&answer, status) {
                (_, None | Some(BUSY)) if flight.tries < TRIES => {
                    flights.push(self.launch(flight.index, flight.request, flight.tries + 1)?);
                }
                (Some(mad), Some(0)) => done(flight.index, Ok(mad)),
                (_, Some(status)) => done(flight.index, Err(Failure::Refused(status))),
                (_, None) => {
                    unanswered_in_a_row += 1;
                    ensure!(
                        unanswered_in_a_row < PATIENCE * self.limits.outstanding,
                        "{unanswered_in_a_row} MADs in a row got no answer; look at the local port and its \
                         switch, or raise --timeout"
                    );
                    silent.insert(flight.request.route);
                    done(flight.index, Err(Failure::Silent));
                }
            }
        }
    }

    fn launch<'a>(&mut self, index: usize, mut request: Request<'a>, tries: u32) -> Result<Flight<'a>> {
        self.sent += 1;
        // The kernel keeps the upper half of the transaction id for itself.
        put(&mut request.mad, 12, self.sent.to_be_bytes());
        self.wire.send(request.to, &request.mad, self.limits.timeout)?;
        Ok(Flight { index, request, id: self.sent, tries, deadline: Instant::now() + self.limits.timeout })
    }

    /// Takes out a flight that has been answered or has run out of time. The oldest flight is the first.
    fn land<'a>(&mut self, flights: &mut Vec<Flight<'a>>) -> Result<Option<(Flight<'a>, Option<Mad>)>> {
        let deadline = flights[0].deadline;
        Ok(match self.wire.receive(deadline.saturating_duration_since(Instant::now()))? {
            Some(Received { mad, unanswered }) => {
                let position =
                    flights.iter().position(|flight| flight.id == u32::from_be_bytes(field(&mad, 12)));
                position.map(|position| (flights.remove(position), (!unanswered).then_some(mad)))
            }
            None => (Instant::now() >= deadline).then(|| (flights.remove(0), None)),
        })
    }
}

#[derive(Clone, Copy)]
enum Method {
    Get = 0x01,
    Set = 0x02,
    Delete = 0x15,
}

fn header([class, version]: [u8; 2], method: Method, attribute: u16, modifier: u32) -> Mad {
    let mut mad = [0; _];
    put(&mut mad, 0, [1, class, version, method as u8]);
    put(&mut mad, 16, attribute.to_be_bytes());
    put(&mut mad, 20, modifier.to_be_bytes());
    mad
}

fn status(mad: &Mad) -> u16 {
    // On a directed route the top bit is the direction.
    u16::from_be_bytes(field(mad, 4)) & 0x7fff
}

pub(crate) fn field<const N: usize>(bytes: &[u8], offset: usize) -> [u8; N] {
    std::array::from_fn(|index| bytes[offset + index])
}

pub(crate) fn put<const N: usize>(bytes: &mut [u8], offset: usize, value: [u8; N]) {
    bytes[offset..][..N].copy_from_slice(&value);
}
