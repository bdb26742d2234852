//! What the random schedules do not do: malformed messages, an unreachable source, and the limits.

use super::{
    application::Caller,
    network::{self, LinkKind},
    platform::SimPlatform,
    requests::Outcome,
    run_in_world, scheduler,
    world::{World, choose, get_platform, with_world},
};
use crate::{
    tag::{self, ANY_SOURCE, ANY_TAG, Link, Platform},
    wire::{
        frame::Malformed,
        tagged::{Announcement, ChannelKey, Envelope, FragmentHeader, Kind, Protocol, Reply, encode_record},
    },
};

const ENVELOPE: Envelope = Envelope { key: ChannelKey::new(0, 1), tag: 0 };
const RENDEZVOUS_LENGTH: usize = 300;

/// No other thread runs, and no link calls back.
fn isolate_process(world: &mut World) {
    world.scheduler.preemption_percent = 0;
    let kinds = world.network.link_kinds.as_flattened_mut().iter_mut();
    kinds.filter(|kind| **kind == LinkKind::Inline).for_each(|kind| *kind = LinkKind::Reordering);
}

/// Runs `test` on process 0, which has context 0.
fn run_isolated(test: impl FnOnce(&SimPlatform, Caller)) {
    run_in_world(0, false, || {
        with_world(isolate_process);
        let platform = get_platform(0);
        test(&platform, Caller::create_communicator(&platform, 0));
    });
}

fn encode_announcement(envelope: Envelope, sequence: Option<u32>, protocol: Protocol) -> Vec<u8> {
    encode_record(&Announcement { envelope, global_id: None, sequence, protocol }).to_vec()
}

fn encode_fragment(index: u32, length: usize) -> Vec<u8> {
    [&FragmentHeader { receive_token: 0, index }.encode()[..], &vec![0; length]].concat()
}

/// Each message but the last must be accepted, by a process that has one rendezvous under way in each direction.
fn check_last_is_malformed(messages: &[(Kind, &[u8])]) {
    run_isolated(|platform, caller| {
        caller.send_message(1, 0, RENDEZVOUS_LENGTH, false);
        caller.post_receive(caller.get_selector(1, 0), RENDEZVOUS_LENGTH, None);
        let rendezvous =
            encode_announcement(ENVELOPE, None, Protocol::Rendezvous { token: 0, length: RENDEZVOUS_LENGTH });
        assert_eq!(tag::handle_message(platform, None, Kind::Announcement, &rendezvous), Ok(()));
        for (index, &(kind, bytes)) in messages.iter().enumerate() {
            let expected = (index + 1 < messages.len()).ok_or(Malformed);
            assert_eq!(tag::handle_message(platform, None, kind, bytes), expected, "{kind:?} {bytes:?}");
        }
    });
}

#[test]
fn a_short_header_is_malformed() {
    let accept = Reply::Accept { token: 0, receive_token: 0, length: RENDEZVOUS_LENGTH };
    for (kind, header) in [
        (Kind::Eager, ENVELOPE.encode().to_vec()),
        (Kind::SequencedEager, [&ENVELOPE.encode()[..], &[0; 4]].concat()),
        (Kind::Announcement, encode_announcement(ENVELOPE, Some(0), Protocol::Synchronous { token: 0 })),
        (Kind::Reply, encode_record(&accept).to_vec()),
        (Kind::Fragment, encode_fragment(0, 1)),
    ] {
        (0..header.len()).for_each(|length| check_last_is_malformed(&[(kind, &header[..length])]));
        check_last_is_malformed(&[(kind, &header), (kind, &[])]);
    }
}

#[test]
fn a_reply_must_fit_its_send() {
    let done = encode_record(&Reply::Done { token: 0 });
    check_last_is_malformed(&[(Kind::Reply, &done), (Kind::Reply, &done)]);
    for (token, length) in [(1, 1), (0, 0), (0, RENDEZVOUS_LENGTH + 1)] {
        check_last_is_malformed(&[(
            Kind::Reply,
            &encode_record(&Reply::Accept { token, receive_token: 0, length }),
        )]);
    }
}

#[test]
fn a_fragment_must_fit_its_stream() {
    // Too long; too long in total, in order and out of order; a duplicate; after the end.
    let cases: [&[(u32, usize)]; _] = [
        &[(0, RENDEZVOUS_LENGTH + 1)],
        &[(0, 1), (1, RENDEZVOUS_LENGTH)],
        &[(1, 1), (0, RENDEZVOUS_LENGTH)],
        &[(1, 1), (1, 1)],
        &[(0, RENDEZVOUS_LENGTH), (1, 1)],
    ];
    for case in cases {
        let fragments: Vec<_> = case.iter().map(|&(index, length)| encode_fragment(index, length)).collect();
        check_last_is_malformed(
            &fragments.iter().map(|bytes| (Kind::Fragment, &bytes[..])).collect::<Vec<_>>(),
        );
    }
}

#[test]
fn a_duplicate_of_a_waiting_message_is_malformed() {
    let message = encode_announcement(ENVELOPE, Some(5), Protocol::Eager);
    check_last_is_malformed(&[(Kind::Announcement, &message), (Kind::Announcement, &message)]);
}

/// A random message, or one that is in flight to `process` with a few bytes changed.
fn draw_corrupt_message(world: &mut World, process: usize) -> (Kind, Vec<u8>) {
    let World { rng, network, .. } = world;
    let packets: Vec<_> = network.incoming[process].packets.iter().flatten().collect();
    let (kind, mut bytes) = match rng.choice(packets).filter(|_| rng.u32(0..4) != 0) {
        Some(packet) => (packet.kind, packet.bytes.clone()),
        None => (choose(rng, &Kind::ALL), vec![choose(rng, &[0, 1, 0xff]); rng.usize(1..40)]),
    };
    for _ in 0..rng.usize(0..3) {
        let (index, random_byte) = (rng.usize(..bytes.len().min(24)), rng.u8(..));
        bytes[index] = choose(rng, &[0, 1, 2, 0xff, random_byte]);
    }
    (kind, bytes)
}

/// The platform's checks still apply, so no buffer may be accessed out of order or out of bounds either.
#[test]
fn a_corrupt_message_causes_no_panic() {
    // Of the rejected and the accepted messages.
    let mut counts = [0; 2];
    let seeds = crate::read_simulation_variable("SIMULATION_SEED").map_or(0..1000, |seed| seed..seed + 1);
    for seed in seeds {
        run_in_world(seed, false, || {
            with_world(isolate_process);
            let step_count = with_world(|world| world.rng.usize(..200));
            (0..step_count).for_each(|_| _ = scheduler::run_next_step());
            let link = with_world(|world| {
                // A forged `Reply::Accept` makes a short synchronous send read its buffer again, as the front end can.
                world
                    .sends
                    .iter_mut()
                    .filter(|send| !send.is_rendezvous)
                    .for_each(|send| send.read_length = 0);
                world.network.get_link(0, 1)
            });
            for _ in 0..20 {
                let (kind, bytes) = with_world(|world| draw_corrupt_message(world, 0));
                let origin = link.is_native().then_some(link);
                counts[usize::from(tag::handle_message(&*get_platform(0), origin, kind, &bytes).is_ok())] +=
                    1;
            }
        });
    }
    assert!(counts.iter().all(|&count| count > 0), "(rejected, accepted) is {counts:?}");
}

#[test]
fn no_key_hits_a_vacant_cache_entry() {
    for key in [ChannelKey::new(0, 0), ChannelKey::new(u32::MAX, -1)] {
        run_isolated(|platform, _| {
            let message = Envelope { key, tag: 0 }.encode();
            assert_eq!(tag::handle_message(platform, None, Kind::Eager, &message), Ok(()));
        });
    }
}

#[test]
fn a_rendezvous_from_an_unreachable_source_fails_its_receive() {
    run_isolated(|platform, caller| {
        caller.post_receive(caller.get_selector(ANY_SOURCE, ANY_TAG), RENDEZVOUS_LENGTH, None);
        let envelope = Envelope { key: ChannelKey::new(0, 99), tag: 0 };
        let message = encode_announcement(envelope, None, Protocol::Rendezvous { token: 0, length: 1 });
        assert_eq!(tag::handle_message(platform, None, Kind::Announcement, &message), Ok(()));
        assert!(matches!(with_world(|world| world.receives[0].end), Some((_, Outcome::Unreachable))));
    });
}

#[test]
fn the_event_thread_stops_buffering_until_the_next_progress_call() {
    const MAX_MEGABYTES: usize = 100;
    run_isolated(|platform, _| {
        let message = [&ENVELOPE.encode()[..], &[0; 1 << 20]].concat();
        let count_buffered_messages = || {
            let mut count = 0;
            platform.lock().set_event_thread_active(true);
            tag::progress_on_event_thread(platform, || {
                count += 1;
                count < MAX_MEGABYTES && tag::handle_message(platform, None, Kind::Eager, &message).is_ok()
            });
            platform.lock().set_event_thread_active(false);
            count
        };
        let count = count_buffered_messages();
        assert!((1..MAX_MEGABYTES).contains(&count), "it has buffered {count} MiB");
        assert!(with_world(|world| world.scheduler.is_progress_requested[0]));
        assert_eq!(count_buffered_messages(), 0);
        assert_eq!(tag::progress(platform), Ok(0));
        assert_eq!(count_buffered_messages(), count);
    });
}

/// Otherwise one direction would never get the short header and the fast path.
#[test]
fn one_round_trip_ends_the_use_of_a_global_id() {
    run_in_world(0, false, || {
        with_world(|world| {
            isolate_process(world);
            world.communicators[0].global_id = Some(1);
        });
        let platforms = [0, 1].map(get_platform);
        let callers = platforms.each_ref().map(|platform| Caller::create_communicator(platform, 0));
        // The second round trip caches the routes.
        for (sender, receiver) in [(0, 1), (1, 0), (0, 1), (1, 0)] {
            with_world(|world| world.scheduler.current.0 = sender);
            callers[sender].send_message(receiver, 0, 0, false);
            while network::deliver_next(&platforms[receiver]) {}
        }
        for (process, peer) in [(0, 1), (1, 0)] {
            let key = ChannelKey::new(callers[process].identity.context, callers[peer].identity.own_rank);
            let address = platforms[process].lock().take_address(key, 0);
            let kind = address.map(|address| address.with_eager_header(|kind, _| kind));
            assert!(
                matches!(kind, Some(Kind::Eager | Kind::SequencedEager)),
                "process {process} sends {kind:?}"
            );
        }
    });
}
