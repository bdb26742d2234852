//! Faults that the soft adapter injects.

use super::schedule::{FABRICS, HARMLESS_EVENTS, fail_call, on_fabric, on_rank, schedule};
use crate::case::{Case, Tier};
use crate::job::drill;
use crate::target::{Host, Target};

/// Late enough that a connection is open.
const MIDWAY: &str = "on='ibv_post_send', nth=10";

/// For jobs that would otherwise spend their time waiting for a connection that cannot come.
const SHORT_PATIENCE: &str = "2s";

fn hearing(case: Case, remarks: &[&str]) -> Case {
    remarks.iter().fold(case.mca("btl_verbs_verbose", "1").may_warn(), |case, text| case.expect_output(text))
}

pub fn cases(target: &Target) -> Vec<Case> {
    if !target.is_default_fabric() {
        return Vec::new();
    }
    let traffic = |name: &str| Case::checks(&format!("injected/{name}"), "faults traffic").limit(60);
    let fatal = |name: &str, action| {
        Case::checks(&format!("injected/{name}"), "faults until-the-end")
            .fault(&format!("do='{action}', {MIDWAY}, {}", on_rank(0)))
            .expect_failure()
            .expect_message("soft0")
            .forbid_output("FAILED")
    };
    let events = |name, revents| {
        let case = traffic(name).setting(&format!("async_revents='{revents}'"));
        // The job waits for that send, and so cannot end before the events are read.
        let case = case.fault("do='delay', on='ibv_post_send', nth=12, ms=200");
        let case = hearing(case, &["has a new LID", "has a new GID table", "reports event 99"]);
        HARMLESS_EVENTS
            .iter()
            .fold(case, |case, event| case.fault(&format!("do='event', event={event}, {MIDWAY}")))
    };
    let replies_lost = |name, milliseconds: u32| {
        failing(name, "faults traffic", "could not connect within 1s")
            .fault(&format!("do='lose', on='reply', times=0, ms={milliseconds}"))
            .mca("btl_verbs_connect_timeout", "1s")
            .may_warn()
            .soak_when(target.is_secondary())
    };
    let mut cases = vec![
        hearing(traffic("short-outage"), &["soft0:1 is down", "soft0:1 is up"])
            .fault(&format!("do='port_down', ms=500, {MIDWAY}, {}", on_rank(0))),
        fatal("lasting-outage", "port_down")
            .mca("btl_verbs_ib_timeout", "15")
            .soak_when(target.is_secondary()),
        fatal("dead-device", "device_fatal"),
        fatal("retries-exceeded", "retry_exceeded"),
        traffic("lost-request").fault("do='lose', on='request', ms=100"),
        traffic("lost-reply").fault("do='lose', on='reply', ms=100"),
        traffic("always-rejected")
            .fault("do='reject', on='request', times=0")
            .expect_failure()
            .expect_message("soft0")
            .mca("btl_verbs_connect_timeout", SHORT_PATIENCE)
            .soak_when(target.is_secondary()),
        // The peer's host answers every probe. The second fault is slow enough to pass for a stopped peer.
        replies_lost("replies-always-lost", 100),
        replies_lost("replies-always-lost-silently", 4000),
        events("events", "POLLIN"),
        events("events-with-rdnorm", "POLLIN|POLLRDNORM"),
        events("events-as-rdnorm", "POLLRDNORM"),
        traffic("schedules").rounds(12, schedule).soak_when(target.is_secondary()),
    ];
    // What follows does not depend on the Open MPI.
    if target.host == Host::V4 {
        let on_all_ranks = |ranks| {
            Case::checks(
                &format!("injected/one-message-from-{ranks}-ranks"),
                "faults brief-traffic until-the-end",
            )
            .ranks(ranks)
            .fault(&format!("do='device_fatal', on='ibv_post_send', nth=100, {}", on_rank(0)))
            .expect_failure()
            .expect_message("lost the connection")
            .most_repeats(1)
            .forbid_output("FAILED")
        };
        cases.extend([on_all_ranks(8), on_all_ranks(128).limit(240).tier(Tier::Soak)]);
        cases.extend(shortages());
        // A check of the adapter itself, on which the schedules rely.
        cases.push(
            Case::tool("injected/outage-ends-with-its-process", "sh script")
                .file("script", "STRUCK=1 ibv_devinfo | grep PORT_DOWN || exit\nuntil ibv_devinfo | grep PORT_ACTIVE; do sleep 0.1; done\n")
                .fault("do='port_down', on='ibv_open_device', ms=600000, env={STRUCK='1'}")
                .limit(20),
        );
        cases.extend(unreadable_descriptors());
        cases.push(strangers().when(target.is_native()));
        cases.push(traffic("200-schedules").rounds(200, schedule).tier(Tier::Soak));
        cases.extend(FABRICS.into_iter().flat_map(sweeps));
    }
    cases
}

/// Ends the job with one kind of message.
fn failing(name: &str, checks: &str, message: &str) -> Case {
    let case = Case::checks(&format!("injected/{name}"), checks).limit(60);
    case.expect_failure().expect_message(message).forbid_output("FAILED")
}

fn shortages() -> [Case; 5] {
    [
        Case::checks("injected/low-shared-queue", "faults low-shared-queue")
            .ranks(5)
            .mca("btl_verbs_receive_queues", "S,16512,256,252,24,16,4"),
        hearing(Case::checks("injected/shared-queue-refused", "faults traffic"), &["queue=P,"])
            .fault("do='fail', on='ibv_create_srq', times=0"),
        failing("out-of-queue-pairs", "connections all-at-once", "share the 32768 queue pairs of soft0")
            .ranks(3)
            .fault(&format!("do='fail', on='ibv_create_qp', nth=3, times=0, {}", on_rank(0)))
            .mca("btl_verbs_connect_timeout", SHORT_PATIENCE)
            .may_warn(),
        // As when the card's tables are full: no limit of the process announces it.
        Case::checks("injected/out-of-registrations", "locked_memory every-size many-buffers")
            .setting("registration_limit=4194304"),
        failing("atomics-refused", "one_sided fetch-and-op", "ibv_post_send failed: Invalid argument")
            .fault(&format!("do='fail', on='ibv_post_send', errno=22, nth=100, times=0, {}", on_rank(1)))
            .may_warn()
            .tier(Tier::Soak),
    ]
}

fn unreadable_descriptors() -> [Case; 2] {
    let unreadable = |name, call, message| {
        failing(name, "faults until-the-end", message)
            .fault(&format!("do='fail', on='{call}', errno=9, times=0, {}", on_rank(0)))
            .may_warn()
    };
    [
        unreadable("unreadable-connection-events", "rdma_get_cm_event", "can no longer follow"),
        unreadable("unreadable-device-events", "ibv_get_async_event", "ibv_get_async_event failed")
            .fault(&format!("do='event', event=99, {MIDWAY}")),
    ]
}

/// Rank 0 starts them, and waits outside MPI until all have been rejected.
fn strangers() -> Case {
    let drill = shlex::try_quote(&drill()).expect("a path holds no NUL").into_owned();
    Case::checks("injected/strangers", "faults damage-link traffic")
        .with_drill()
        .env(Some(0), "OMPI_MCA_btl_verbs_listen_ports", "41000-41001")
        .env(Some(0), "FAULT", &format!("{drill} stranger 198.18.0.1:41000 600"))
        // It strikes only if the requests reach that rank.
        .fault(&format!("do='delay', on='request', nth=600, ms=1, {}", on_rank(0)))
}

/// Fails each call of one rank in turn, from start-up to finalize.
fn sweeps(fabric: &str) -> [Case; 2] {
    let case = |rank| {
        // With TCP to fall back on, a failure at start-up ends in MPI_Finalize, where leaks show.
        // The plugin then has no counters to read.
        let name = format!("injected/each-call-{fabric}-rank-{rank}");
        on_fabric(Case::checks(&name, "faults --reference brief-traffic"), fabric)
            .mca("btl", "verbs,tcp,self")
            .mca("btl_verbs_connect_timeout", SHORT_PATIENCE)
            .limit(60)
            .may_fail()
            .tier(Tier::Soak)
    };
    [case(0).sweep(fail_call::<0>), case(1).sweep(fail_call::<1>)]
}
