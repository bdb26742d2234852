//! Programs that others wrote, unmodified.

use std::net::TcpListener;

use btl_verbs_lab::apt::Release;

use crate::{Run, soft};

/// Runs a server, and a client until the server has let it in. Both must end well.
#[track_caller]
fn pair(fabric: &str, server: &str, client: &str) -> Run {
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let script = format!(
        "{server} -p {port} & until sleep 0.1; {client} -p {port}; do kill -0 $! || exit; done; wait $!"
    );
    soft(&["--fabric", fabric], &["sh", "-c", &script]).succeeds()
}

#[test]
fn devinfo() {
    let describe = |fabric| soft(&["--fabric", fabric], &["ibv_devinfo", "-v"]).succeeds();
    describe("ib").prints("PORT_ACTIVE").prints("board_id:\t\t\tsoft").prints("25.0 Gbps");
    describe("roce").prints("::ffff:198.18.0.1, RoCE v2").prints("max_srq:\t\t\t0");
    describe("iwarp").prints("iWARP").prints("ATOMIC_NONE");
    describe("dual").prints("4099").prints("4115");
}

#[test]
fn pingpongs() {
    for (fabric, program) in [
        ("ib", "ibv_rc_pingpong"),
        ("roce", "ibv_rc_pingpong -g 1 -e"),
        ("dual", "ibv_srq_pingpong -d soft1"),
        ("ib", "ibv_ud_pingpong -e"),
    ] {
        let program = format!("{program} -c -n 40");
        let run = pair(fabric, &program, &format!("{program} 127.0.0.1")).prints("40 iters");
        assert!(!run.output.contains("invalid data") && run.total("misuses") == 0, "{}", run.output);
    }
}

/// As it ends, rping frees its event channel under a thread that still reads it. The adapter notices if the
/// thread runs once more, and rping then fails although its work is done.
const FORGIVE_LATE_THREAD: &str = r#"run() {
    output=$("$@" 2>&1); status=$?; echo "$output"
    case $output in *"is not a live rdma_event_channel"*) return 0 ;; *) return $status ;; esac
}"#;

#[test]
fn rping() {
    for (fabric, options) in [
        ("ib", "-a 198.18.0.1"),
        ("ib", "-a 2001:2::1 -q"),
        ("roce", "-a 2001:2::1"),
        ("roce", "-a 198.18.0.1 -q"),
        ("iwarp", "-a 198.18.0.1"),
    ] {
        let server = format!("{FORGIVE_LATE_THREAD}; run rping -s -C 9 {options}");
        let run = pair(fabric, &server, &format!("run rping -c -C 9 -V {options}"));
        assert_eq!([run.total("rdma_reads"), run.total("rdma_writes")], [9, 9]);
    }
}

#[test]
fn perftest() {
    for (fabric, program, counter) in [
        ("ib", "ib_send_lat", "sent_bytes"),
        ("roce", "ib_send_bw", "sent_bytes"),
        ("ib", "ib_write_lat", "rdma_writes"),
        ("roce", "ib_write_bw -R", "rdma_writes"),
        ("ib", "ib_read_lat", "rdma_reads"),
        ("ib", "ib_read_bw -R", "rdma_reads"),
        ("ib", "ib_atomic_lat -A CMP_AND_SWAP", "atomics"),
        ("roce", "ib_atomic_bw", "atomics"),
    ] {
        let address = if program.contains("-R") { "198.18.0.1" } else { "127.0.0.1" };
        let program = format!("{program} -F -n 20 --use_old_post_send");
        let run = pair(fabric, &program, &format!("{program} {address}")).prints("#iterations");
        assert!(run.total(counter) >= 20, "{program}");
    }
}

/// NetPIPE's integrity check, with these options of `mpirun`. Its large messages must go by RDMA.
fn netpipe(options: &str) {
    let command = format!(
        "mpirun --allow-run-as-root --oversubscribe -n 2 --mca mpi_yield_when_idle 1 {options} \
         NPopenmpi -i -n 2 -u 1000000 -o /dev/null 2>&1"
    );
    let run = soft(&[], &["sh", "-c", &command])
        .succeeds()
        .prints("786433 bytes      2 times -->  Integrity check passed");
    assert!(run.total("rdma_reads") + run.total("rdma_writes") > 0 && run.total("misuses") == 0);
}

#[test]
fn open_mpi_over_openib() {
    if Release::of_this_machine().ok() == Some(Release::Bookworm) {
        netpipe("--mca pml ob1 --mca btl openib,self --mca btl_openib_allow_ib 1");
    } else {
        // Past the test harness, which hides the output of a test that passes.
        let notice = b"NOT TESTED here: openib on the soft adapter, since only Debian 12 ships it\n";
        std::io::Write::write_all(&mut std::io::stderr(), notice).unwrap();
    }
}

#[test]
fn open_mpi_over_ucx() {
    netpipe(
        "--mca pml ucx --mca btl self --mca pml_ucx_tls any --mca pml_ucx_devices any \
         -x UCX_TLS=rc_verbs,ud_verbs,self",
    );
}
