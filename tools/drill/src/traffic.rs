//! Seeded traffic between the ranks, of which every byte is checked.
//!
//! A rank sends a peer some messages, a put, a get and some additions, and then a last message. It is done as soon as
//! it has posted its own last messages and received those of the others, so the ranks close at different times.

use std::sync::mpsc::{self, Receiver as Inbox, Sender};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use btl_verbs::memory::{Keys, Purpose, Region};
use btl_verbs::report;
use btl_verbs::verbs::Access;
use btl_verbs::wire::frame::Malformed;
use btl_verbs::worker::{
    Atomic, AtomicOp, CompletionHandler, EndpointId, Handler, Outcome, RmaKind, RmaOp, SendRequest, Slices,
    Worker,
};
use fastrand::Rng;

use crate::launcher::{Aborted, Launcher};

/// Enough to be spread over two rails.
const LONGEST_TRANSFER: usize = 300_000;
/// A window has a counter, the bytes that peers get, and a part for each peer's put.
const COUNTER: usize = size_of::<u64>();
const LAST: u8 = u8::MAX;
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

/// A stretch of one table, so that a payload costs a copy to make and a comparison to check.
fn payload(random: &mut Rng, length: usize) -> &'static [u8] {
    const STARTS: usize = 1 << 16;
    static TABLE: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut table = vec![0; STARTS + LONGEST_TRANSFER];
        Rng::with_seed(0).fill(&mut table);
        table
    });
    &TABLE[random.usize(..STARTS)..][..length]
}

/// What one rank does to another. Both work it out.
struct Script {
    messages: Vec<&'static [u8]>,
    put: &'static [u8],
    get: usize,
    additions: u64,
}

impl Script {
    /// `None` for one pair in five, but never from rank 0 to rank 1, at which faults are aimed.
    fn of(seed: u64, from: usize, to: usize, longest_message: usize) -> Option<Self> {
        let random = &mut Rng::with_seed(Rng::with_seed(seed).u64(..) ^ (from << 8 | to) as u64);
        if random.u8(..5) == 0 && (from, to) != (0, 1) {
            return None;
        }
        let length = |random: &mut Rng, most: usize| (random.usize(..=most) >> (random.u8(..4) * 3)).max(1);
        let count = random.usize(..120);
        let mut message = |_| {
            let length = length(random, longest_message.min(LONGEST_TRANSFER)) - 1;
            payload(random, length)
        };
        let messages = (0..count).map(&mut message).collect();
        let (put, get) = (length(random, LONGEST_TRANSFER), length(random, LONGEST_TRANSFER));
        // So that faults meet a pair with a connection on every rail.
        let get = if (from, to) == (0, 1) { LONGEST_TRANSFER } else { get };
        Some(Self { messages, put: payload(random, put), get, additions: random.u64(..4) })
    }
}

/// The fields are dropped in this order: the registration ends before its memory does.
struct Buffer {
    region: Arc<Region>,
    words: Vec<u64>,
}

impl Buffer {
    fn address(&self) -> u64 {
        self.words.as_ptr() as u64
    }

    /// Nobody may be writing to them.
    fn bytes(&self, start: usize, length: usize) -> &[u8] {
        assert!(start + length <= size_of_val(&self.words[..]));
        // SAFETY: they lie within the words.
        unsafe { std::slice::from_raw_parts(self.words.as_ptr().cast::<u8>().add(start), length) }
    }
}

type Finished = (Work, Outcome);

/// Work that the worker holds, and that comes back with its outcome.
struct Work {
    to: usize,
    kind: Kind,
    finished: Sender<Finished>,
}

enum Kind {
    Message(u8, &'static [u8]),
    RmaOp(Buffer, &'static [u8]),
    Addition,
}

impl CompletionHandler for Work {
    fn complete(self: Box<Self>, outcome: Outcome) {
        let _ = self.finished.clone().send((*self, outcome));
    }
}

impl Work {
    fn message(&self) -> (u8, &'static [u8]) {
        let Kind::Message(tag, data) = self.kind else { unreachable!("only messages are sent") };
        (tag, data)
    }
}

impl SendRequest for Work {
    fn tag(&self) -> u8 {
        self.message().0
    }

    fn slices(&self) -> Slices<'_> {
        [self.message().1, &[]]
    }
}

type Message = (EndpointId, u8, Vec<u8>);

struct Collector(Sender<Message>);

impl Handler for Collector {
    fn handle_message(&self, source: EndpointId, tag: u8, data: &mut [u8]) -> Result<(), Malformed> {
        let _ = self.0.send((source, tag, data.to_vec()));
        Ok(())
    }
}

struct Peer {
    id: EndpointId,
    window: (u64, Keys),
    /// What it has yet to do to us, and how many of those messages have come.
    expected: Option<Script>,
    received: usize,
    /// Our work for it that has not completed, and whether our last message is still to follow that.
    pending: usize,
    owes_last: bool,
}

pub struct Traffic<'a> {
    /// First, so that it has closed before the window goes.
    worker: Worker,
    window: Buffer,
    launcher: &'a Launcher,
    rank: usize,
    seed: u64,
    peers: Vec<Peer>,
    finished: (Sender<Finished>, Inbox<Finished>),
    messages: Inbox<Message>,
}

fn register(worker: &Worker, launcher: &Launcher, bytes: &[u8], access: Access) -> Result<Buffer, Aborted> {
    let mut words = vec![0u64; bytes.len().div_ceil(8)];
    let start = words.as_mut_ptr().cast::<u8>();
    // SAFETY: the words have room for the bytes, and outlive the region.
    let region = unsafe {
        start.copy_from(bytes.as_ptr(), bytes.len());
        let range = start as usize..start as usize + bytes.len();
        // Each injected fault strikes once.
        let register = || worker.register(range.clone(), access, Purpose::Region, None);
        register().or_else(|_| register())
    };
    let region = region.map_err(|error| {
        report::say_once_per_node(
            "register",
            &report::describe_registration_error(worker.domain(), error, bytes.len()),
        );
        launcher.abort()
    })?;
    Ok(Buffer { region, words })
}

fn offered_by(rank: usize) -> &'static [u8] {
    payload(&mut Rng::with_seed(rank as u64), LONGEST_TRANSFER)
}

fn part_for_put_of(rank: usize) -> usize {
    COUNTER + (1 + rank) * LONGEST_TRANSFER
}

impl<'a> Traffic<'a> {
    pub fn new(
        mut worker: Worker,
        launcher: &'a Launcher,
        rank: usize,
        seed: u64,
        addresses: &[Vec<u8>],
    ) -> Result<Self> {
        let (sender, messages) = mpsc::channel();
        (0..=u8::MAX).for_each(|tag| worker.register_handler(tag, Collector(sender.clone())));
        let mut bytes = vec![0; part_for_put_of(addresses.len())];
        bytes[COUNTER..][..LONGEST_TRANSFER].copy_from_slice(offered_by(rank));
        let rights = Access::LOCAL_WRITE | Access::REMOTE_READ | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC;
        let window = register(&worker, launcher, &bytes, rights)?;
        let windows = launcher.gather(&(window.address(), window.region.remote_keys))?;
        let mut peers = Vec::new();
        for (other, (address, window)) in addresses.iter().zip(windows).enumerate() {
            // A port whose start-up failed may have been the only one that the two had in common.
            let id = worker.add_peer(address).map_err(|refusal| {
                eprintln!("btl_verbs: {refusal}");
                launcher.abort()
            })?;
            let expected = Script::of(seed, other, rank, worker.limits().max_message_length);
            peers.push(Peer { id, window, expected, received: 0, pending: 0, owes_last: false });
        }
        Ok(Self { worker, window, launcher, rank, seed, peers, finished: mpsc::channel(), messages })
    }

    pub fn run(&mut self) -> Result<()> {
        let additions: u64 = self.peers.iter().flat_map(|peer| &peer.expected).map(|it| it.additions).sum();
        for to in 0..self.peers.len() {
            if let Some(script) =
                Script::of(self.seed, self.rank, to, self.worker.limits().max_message_length)
            {
                self.perform(to, script)?;
            }
        }
        let mut last_news = Instant::now();
        while self.peers.iter().any(|peer| peer.pending > 0 || peer.expected.is_some()) {
            if self.progress()? {
                last_news = Instant::now();
            } else {
                self.launcher.pause((last_news.elapsed() / 2).clamp(LONGEST_PAUSE / 500, LONGEST_PAUSE))?;
            }
        }
        let total = self.window.bytes(0, COUNTER);
        ensure!(total == additions.to_ne_bytes(), "{additions} additions came to {total:?}");
        Ok(())
    }

    fn work(&mut self, to: usize, kind: Kind) -> Box<Work> {
        self.peers[to].pending += 1;
        Box::new(Work { to, kind, finished: self.finished.0.clone() })
    }

    fn send(&mut self, to: usize, tag: u8, data: &'static [u8]) {
        let id = self.peers[to].id;
        if !self.worker.lock().try_send_slices(id, tag, [data, &[]]) {
            let parcel = self.work(to, Kind::Message(tag, data));
            self.worker.lock().send(id, parcel);
        }
    }

    fn perform(&mut self, to: usize, script: Script) -> Result<()> {
        for (number, data) in script.messages.into_iter().enumerate() {
            self.send(to, number as u8, data);
        }
        self.transfer(to, RmaKind::Put, part_for_put_of(self.rank), script.put)?;
        self.transfer(to, RmaKind::Get, COUNTER, &offered_by(to)[..script.get])?;
        let Peer { id, window: (remote, remote_keys), .. } = self.peers[to];
        for _ in 0..script.additions {
            let work = self.work(to, Kind::Addition);
            self.worker.lock().post_atomic(id, Atomic { op: AtomicOp::Add(1), remote, remote_keys }, work);
        }
        self.peers[to].owes_last = true;
        Ok(())
    }

    fn transfer(&mut self, to: usize, direction: RmaKind, offset: usize, data: &'static [u8]) -> Result<()> {
        let buffer = match direction {
            RmaKind::Put => register(&self.worker, self.launcher, data, Access::empty()),
            RmaKind::Get => register(&self.worker, self.launcher, &vec![0; data.len()], Access::LOCAL_WRITE),
        }?;
        let Peer { id, window: (start, remote_keys), .. } = self.peers[to];
        let (local, local_keys, remote) =
            (buffer.address(), Some(buffer.region.local_keys), start + offset as u64);
        let transfer = RmaOp { kind: direction, local, local_keys, remote, remote_keys, length: data.len() };
        let work = self.work(to, Kind::RmaOp(buffer, data));
        // SAFETY: the work holds the buffer until it completes.
        unsafe { self.worker.lock().post_rma(id, transfer, work) };
        Ok(())
    }

    /// Returns whether anything happened.
    fn progress(&mut self) -> Result<bool> {
        let mut has_error = false;
        let callbacks = self.worker.progress(|_, _| has_error = true);
        while let Ok((source, tag, data)) = self.messages.try_recv() {
            let from = self.peers.iter().position(|peer| peer.id == source).context("an unknown sender")?;
            self.check_message(from, tag, &data).with_context(|| format!("from rank {from}"))?;
        }
        if has_error {
            return Err(self.launcher.abort().into());
        }
        while let Ok((Work { to, kind, .. }, outcome)) = self.finished.1.try_recv() {
            ensure!(outcome != Outcome::Failed, "work for rank {to} failed before any fault was reported");
            if let Kind::RmaOp(buffer, data) = kind {
                ensure!(buffer.bytes(0, data.len()) == data, "a transfer with rank {to} left wrong bytes");
            }
            let peer = &mut self.peers[to];
            peer.pending -= 1;
            if peer.pending == 0 && std::mem::take(&mut peer.owes_last) {
                self.send(to, LAST, &[]);
            }
        }
        Ok(callbacks > 0)
    }

    fn check_message(&mut self, from: usize, tag: u8, data: &[u8]) -> Result<()> {
        let Peer { expected, received, .. } = &mut self.peers[from];
        let script = expected.as_ref().ok_or_else(|| anyhow!("a message that was never sent"))?;
        if let Some(&message) = script.messages.get(*received) {
            ensure!((tag, data) == (*received as u8, message), "message {received} is wrong");
            *received += 1;
        } else {
            ensure!(tag == LAST, "message {tag} came twice");
            ensure!(self.window.bytes(part_for_put_of(from), script.put.len()) == script.put, "a wrong put");
            *expected = None;
        }
        Ok(())
    }
}
