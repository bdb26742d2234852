//! Connection requests that a listener must reject.

use std::time::{Duration, Instant};
use std::{sync::Arc, thread};

use anyhow::{Context, Result, bail, ensure};
use btl_verbs::verbs::{
    CmAddress, CmChannel, CmEvent, CmEventKind, CmId, CompletionChannel, CompletionQueue, ConnectParams,
    ProtectionDomain, QueuePair, QueuePairShape, RegionPolicy,
};
use btl_verbs::wire::connection::{ConnParams, Reply, Request, Secret};
use fastrand::Rng;

const PATIENCE: Duration = Duration::from_secs(30);
/// What rdmacm carries on InfiniBand.
const LONGEST_REQUEST: usize = 56;
const VERSION_BYTE: usize = 2;

fn good_request(secret: Secret) -> Request {
    let params =
        ConnParams { credits: 8, mtu: 3, max_rd_atomic: 1, rate_100_mbps: 100, ..ConnParams::default() };
    Request { secret, from: 1, rail: 0, is_stripe: false, queue_index: 0, attempt: 1, params }
}

/// With the listener's `secret`, most of them are wrong in only one way.
fn bad_request(secret: Option<Secret>, number: usize) -> Vec<u8> {
    const KINDS: usize = 6;
    let (mut random, turn) = (Rng::with_seed(number as u64), number / KINDS);
    let mut request = good_request(secret.unwrap_or_else(|| random.u128(..).to_ne_bytes()));
    request.from = random.u64(..);
    let mut bytes = request.encode();
    match number % KINDS {
        0 => {
            request.secret[turn / 8 % size_of::<Secret>()] ^= 1 << (turn % 8);
            return request.encode();
        }
        1 => return Request { queue_index: random.u8(16..), ..request }.encode(),
        2 => {
            return Request { params: ConnParams { credits: random.u8(..4), ..request.params }, ..request }
                .encode();
        }
        3 => bytes[VERSION_BYTE] ^= (turn % 255 + 1) as u8,
        4 => bytes.truncate(random.usize(..VERSION_BYTE + size_of::<Secret>())),
        _ => {
            bytes.resize(random.usize(..=LONGEST_REQUEST), 0);
            random.fill(&mut bytes);
        }
    }
    bytes
}

pub fn be_rejected(listener: CmAddress, secret: Option<Secret>, requests: usize) -> Result<()> {
    for number in 0..requests {
        let request = bad_request(secret, number);
        let CmEvent { kind, private_data, .. } = ask(listener, &request)?;
        ensure!(matches!(kind, CmEventKind::Rejected), "{request:02x?} was not rejected");
        ensure!(private_data.iter().all(|&byte| byte == 0), "a stranger was told {private_data:02x?}");
    }
    Ok(())
}

/// Shows that the bad requests reach the listener, and fail for no other reason than their own.
pub fn be_accepted(listener: CmAddress, secret: Secret) -> Result<()> {
    let answer = Reply::decode(&ask(listener, &good_request(secret).encode())?.private_data);
    ensure!(matches!(answer, Some(Reply::Accepted(_))), "a good request got {answer:?}");
    Ok(())
}

fn ask(listener: CmAddress, private_data: &[u8]) -> Result<CmEvent> {
    let channel = CmChannel::new()?;
    let id = CmId::new(&channel)?;
    id.resolve_address(listener.with_port(0), listener, PATIENCE)?;
    next_event(&channel)?;
    id.resolve_route(PATIENCE)?;
    next_event(&channel)?;
    let (context, _) = id.port().context("the listener's address is on no device")?;
    let domain = ProtectionDomain::new(context, RegionPolicy { max_length: 0, allows_relaxed: false })?;
    let completions = &CompletionQueue::new(&CompletionChannel::new(&domain.context, true)?, 2, None)?;
    let shape = QueuePairShape { completions, shared: None, send_depth: 1, receive_depth: 1, inline: 0 };
    let queue_pair = &QueuePair::new(&domain, shape, None)?;
    id.connect(&ConnectParams { queue_pair, reads: 1, private_data })?;
    next_event(&channel)
}

fn next_event(channel: &Arc<CmChannel>) -> Result<CmEvent> {
    let start = Instant::now();
    while start.elapsed() < PATIENCE {
        match channel.next_event()? {
            Some(event) => return Ok(event),
            None => thread::sleep(start.elapsed() / 4),
        }
    }
    bail!("a stranger got no answer")
}
