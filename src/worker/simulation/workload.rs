//! The random actions of an application: sends, RMA, atomics, and the addition and removal of peers.

use std::cell::Cell;

use super::{
    application::Phase,
    callbacks::{SimCompletion, SimSendRequest, run_progress},
    checker::Message,
    clock::{Thread, block_thread},
    coverage::Reached,
    memory::PATTERN,
    scenario::{MAX_MESSAGE_LENGTH, choose},
    world::{SimCore, World, with_world},
};
use crate::{
    discovery::MAX_DEVICES,
    memory::Keys,
    worker::{Atomic, AtomicOp, EndpointId, Outcome, Overdraft, RmaKind, RmaOp},
};

/// A tag has the sender's index and three flags.
pub const SENDER_MASK: u8 = 3;
pub const USES_SINK: u8 = 4;
pub const REQUESTS_REPLY: u8 = 8;
pub const IS_ASYNC_SAFE: u8 = 16;
pub const TAG_COUNT: u8 = 32;
const MAX_RMA_LENGTH: usize = 20_000;

/// `can_lock_events` is `false` while the event thread is preempted.
pub fn run_action(worker: usize, core: &SimCore, can_lock_events: bool) {
    let (peer, action, count, poll_count) = with_world(|World { rng, applications, .. }| {
        // Loopback is the rarer case.
        let peer = [(); 2].map(|()| rng.usize(..applications.len())).into_iter().find(|&peer| peer != worker);
        (peer.unwrap_or(worker), rng.u32(0..20), choose(rng, &[1, 1, 2, 5, 20]), choose(rng, &[0, 1, 1, 3]))
    });
    for _ in 0..poll_count {
        run_progress(worker, core);
    }
    match with_world(|world| (world.scenario.async_safe_percent > 0).then(|| world.rng.u32(0..8))) {
        Some(0..2) => begin_async_transfer(worker, core),
        Some(2) => end_async_transfer(worker, core),
        _ => {}
    }
    let Some(id) = get_or_add_endpoint(worker, core, peer) else { return };
    if can_lock_events
        && with_world(|world| world.applications[peer].phase == Phase::Killed && world.rng.bool())
    {
        with_world(|world| {
            world.coverage.record(Reached::AbandonedPeer);
            world.checker.channels[worker][peer].record_abandonment();
        });
        block_thread(Thread::Event(worker), || core.abandon_peer(id));
    }
    match action {
        0..12 => {
            let max_length = with_world(|World { rng, scenario, .. }| {
                // More fragments than this for one message would only cost time.
                let limit = scenario.workers[worker].queues[0].size as usize * 20;
                choose(rng, &[24, 24, 24, 300, 3000, MAX_MESSAGE_LENGTH]).min(limit)
            });
            (0..count).for_each(|_| send_message(worker, core, (peer, id), max_length, false));
        }
        12..16 => (0..count.min(6)).for_each(|_| post_rma(worker, core, peer, id)),
        16..19 => (0..count.min(6)).for_each(|_| post_atomic(worker, core, peer, id)),
        _ => {
            with_world(|world| {
                world.trace(worker, "remove peer", peer);
                world.coverage.record(Reached::RemovedPeer);
                world.applications[worker].endpoints[peer] = None;
            });
            assert!(core.remove_peer(id).is_ok(), "worker {worker} cannot remove endpoint {id}");
        }
    }
}

fn begin_async_transfer(worker: usize, core: &SimCore) {
    with_world(|world| {
        world.trace(worker, "begin an asynchronous transfer", ());
        world.applications[worker].async_transfer_count += 1;
    });
    core.lock().begin_async_transfer();
}

/// If there is one.
pub fn end_async_transfer(worker: usize, core: &SimCore) {
    let Some(count) = with_world(|world| world.applications[worker].async_transfer_count.checked_sub(1))
    else {
        return;
    };
    core.lock().end_async_transfer();

    with_world(|world| {
        world.trace(worker, "end an asynchronous transfer", ());
        world.applications[worker].async_transfer_count = count;
    });
}

/// `None` for a peer that has been removed and may have failed: a new endpoint would start a new message stream.
fn get_or_add_endpoint(worker: usize, core: &SimCore, peer: usize) -> Option<EndpointId> {
    if let Some(id) = with_world(|world| world.applications[worker].endpoints[peer]) {
        return Some(id);
    }
    let address = with_world(|world| {
        (!world.checker.channels[worker][peer].has_error).then(|| world.scenario.create_address(peer))
    })?;
    let id = core.add_peer(&address.encode()).expect("all workers share the first rail");
    with_world(|world| world.applications[worker].endpoints[peer] = Some(id));
    Some(id)
}

fn draw_range(world: &mut World, max_length: usize) -> std::ops::Range<usize> {
    let start = world.rng.usize(..PATTERN.len() - max_length);
    start..start + world.rng.usize(..=max_length)
}

/// Tries one of the ways to send, and then one of the fallbacks that a front end has.
pub fn send_message(
    worker: usize,
    core: &SimCore,
    (peer, id): (usize, EndpointId),
    max_length: usize,
    is_reply: bool,
) {
    let (message, number, header_length, [method, fallback]) = with_world(|world| {
        let flags = choose(
            &mut world.rng,
            &[0, 0, 0, USES_SINK, USES_SINK, if is_reply { 0 } else { REQUESTS_REPLY }],
        );
        let flags =
            flags | if world.draw_chance(world.scenario.async_safe_percent) { IS_ASYNC_SAFE } else { 0 };
        let message = Message { tag: worker as u8 | flags, range: draw_range(world, max_length) };
        let header_length = world.rng.usize(..=message.range.len().min(40));
        let channel = &mut world.checker.channels[worker][peer];
        channel.record_work();
        (message, channel.next_message_number(), header_length, [world.rng.u32(0..8), world.rng.u32(0..3)])
    });
    let (tag, data) = (message.tag, &PATTERN[message.range.clone()]);
    let (fill, slices) =
        (|target: &mut [u8]| target.copy_from_slice(data), data.split_at(header_length).into());
    let (mut path, mut overdraft) = (core.lock(), Overdraft::NONE);
    let is_sent = match method {
        0..4 => path.try_send(id, tag, data.len(), fill),
        4..6 => path.try_send_slices(id, tag, slices),
        6 => {
            let filled_length = Cell::new(0);
            path.try_send_parts(id, tag, data.len(), |offset, target| {
                assert_eq!(filled_length.replace(offset + target.len()), offset, "a part is out of order");
                with_world(|world| world.coverage.record_if(offset > 0, Reached::SendInParts));
                target.copy_from_slice(&data[offset..][..target.len()]);
            })
        }
        _ => false,
    } || match fallback {
        0 => path.try_buffer(id, tag, data.len(), fill),
        1 => overdraft.try_queue(&mut path, id, (tag, data), is_reply),
        _ => false,
    };
    with_world(|world| {
        world.trace(worker, "send (peer, length, is sent)", (peer, data.len(), is_sent));
        let channel = &mut world.checker.channels[worker][peer];
        channel.record_message(message);
        channel.record_sent(if is_sent { number } else { 0 });
    });
    if !is_sent {
        let completion = SimCompletion::start(worker, peer, move |world, outcome| {
            world.checker.channels[worker][peer].record_sent(if outcome == Outcome::Done {
                number
            } else {
                0
            })
        });
        path.send(id, Box::new(SimSendRequest { tag, slices, is_eager: number % 8 != 0, completion }));
    }
}

fn post_rma(worker: usize, core: &SimCore, peer: usize, id: EndpointId) {
    let (op, data, source, target) = with_world(|world| {
        let max_length = choose(&mut world.rng, &[16, 1500, MAX_RMA_LENGTH]);
        let (data, kind) =
            (&PATTERN[draw_range(world, max_length)], choose(&mut world.rng, &[RmaKind::Put, RmaKind::Get]));
        let [(local, local_keys), (remote, remote_keys)] = [worker, peer].map(|owner| {
            let address = world.memory.allocate_buffer(data.len());
            (address, world.memory.register_on_all_devices(owner, address, data.len()))
        });
        // Registered on every device, on one, or on none.
        let (device, mut one_key) = (world.rng.usize(..2), Keys::default());
        one_key.insert(device, local_keys.get(device).unwrap());
        let local_keys = choose(&mut world.rng, &[Some(local_keys), Some(one_key), None]);
        world.trace(worker, "RMA (peer, length, is put)", (peer, data.len(), kind == RmaKind::Put));
        let (source, target) = if kind == RmaKind::Put { (local, remote) } else { (remote, local) };
        (RmaOp { kind, local, local_keys, remote, remote_keys, length: data.len() }, data, source, target)
    });
    // SAFETY: the buffer has just been allocated with that length.
    unsafe { (source as *mut u8).copy_from(data.as_ptr(), data.len()) };
    let completion = SimCompletion::start(worker, peer, move |world, outcome| {
        let keys = (0..MAX_DEVICES).filter_map(|device| op.local_keys?.get(device));
        keys.for_each(|key| world.memory.deregister(key));
        if outcome != Outcome::Failed {
            world.coverage.record(if op.kind == RmaKind::Put {
                Reached::CompletedPut
            } else {
                Reached::CompletedGet
            });
            // SAFETY: the buffer lives until the end of the schedule.
            let bytes = unsafe { std::slice::from_raw_parts(target as *const u8, data.len()) };
            assert!(
                bytes == data,
                "a {:?} of worker {worker} completes before its bytes have arrived",
                op.kind
            );
        }
    });
    // SAFETY: the buffer lives until the end of the schedule, and is registered until the completion.
    unsafe { core.lock().post_rma(id, op, Box::new(completion)) };
}

/// Every atomic that succeeds increments the peer's counter, so each must find another value.
fn post_atomic(worker: usize, core: &SimCore, peer: usize, id: EndpointId) {
    let atomic = with_world(|world| {
        world.trace(worker, "atomic on", peer);
        world.checker.record_atomic(worker, peer);
        let (remote, remote_keys) = world.applications[peer].counter;
        // SAFETY: the counter is an aligned word that lives until the end of the schedule.
        let expected = unsafe { *(remote as *const u64) };
        let op = choose(
            &mut world.rng,
            &[AtomicOp::Add(1), AtomicOp::CompareSwap { expected, new: expected + 1 }],
        );
        Atomic { op, remote, remote_keys }
    });
    let completion = SimCompletion::start(worker, peer, move |world, outcome| {
        world.checker.channels[worker][peer].incomplete_atomic_count -= 1;
        match (outcome, atomic.op) {
            (Outcome::Fetched(value), AtomicOp::CompareSwap { expected, .. }) if value > expected => {}
            (Outcome::Fetched(value), _) => world.checker.check_increment(peer, value),
            _ => assert_eq!(outcome, Outcome::Failed),
        }
    });
    core.lock().post_atomic(id, atomic, Box::new(completion));
}
