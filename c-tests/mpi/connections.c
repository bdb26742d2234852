/* Which connections open, and when. Each check must be the first of its job. */
#include "check.h"

/* A send completes only once it is connected, and the receiver calls no MPI until then. */
static void computing_peer(void)
{
    uint64_t word;
    if (rank == 0) {
        wait_outside_mpi(1, SLEEPING);
        fill(&word, 8, seed_of(0, 0));
        MPI_Send(&word, 8, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
        require_count("connections", 1);
        signal_to(1);
    } else if (rank == 1) {
        signal_to(0);
        wait_outside_mpi(0, COMPUTING);
        MPI_Recv(&word, 8, MPI_BYTE, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        verify(&word, 8, seed_of(0, 0));
    }
}

/* Every pair connects from both ends at once. */
static void all_at_once(void)
{
    uint64_t *out = allocate(ranks * sizeof *out), *in = allocate(ranks * sizeof *in);
    MPI_Request *requests = allocate(ranks * sizeof *requests);
    require_count("connections", 0);
    meet_outside_mpi();
    for (int distance = 1; distance < ranks; distance++) {
        int peer = (rank + distance) % ranks;
        fill(&out[peer], 8, seed_of(rank, peer));
        MPI_Isend(&out[peer], 8, MPI_BYTE, peer, 0, MPI_COMM_WORLD, &requests[distance - 1]);
    }
    for (int distance = 1; distance < ranks; distance++) {
        int peer = (rank + distance) % ranks;
        MPI_Recv(&in[peer], 8, MPI_BYTE, peer, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        verify(&in[peer], 8, seed_of(peer, rank));
    }
    MPI_Waitall(ranks - 1, requests, MPI_STATUSES_IGNORE);
    MPI_Barrier(MPI_COMM_WORLD);
    require_count("connections", ranks - 1);
    free(requests);
    free(in);
    free(out);
}

static void ring(void)
{
    require(ranks >= 4, "this needs ranks that are not neighbours");
    for (int message = 0; message < 20; message++)
        shift(MPI_COMM_WORLD, next, previous, 100, message);
    require_count("connections", 2);
    meet_outside_mpi();
}

/* Only the first device and those of requests have buffers, however many others were probed. */
static void pinned_after_probes(void)
{
    shift(MPI_COMM_WORLD, next, previous, 100, 0);
    require(counter("pinned_bytes_peak") < MIB, "%llu bytes were pinned", counter("pinned_bytes_peak"));
}

static void exchange_with_all(int round)
{
    for (int distance = 1; distance < ranks; distance++) {
        int to = (rank + distance) % ranks, from = (rank + ranks - distance) % ranks;
        shift(MPI_COMM_WORLD, to, from, 100, 2 * round);
        shift(MPI_COMM_WORLD, to, from, MIB, 2 * round + 1);
    }
}

/* Every pair comes to use exactly $RAILS rails. The further ones connect in the background, after a large transfer. */
static void rails(void)
{
    require(getenv("RAILS"), "RAILS is not set");
    unsigned long long rail_count = atoi(getenv("RAILS")), expected = rail_count * (ranks - 1);
    double deadline = now() + 15;
    int round = 0, is_done = 0;
    while (!is_done) {
        exchange_with_all(round++);
        is_done = counter("connections") >= expected || now() > deadline;
        MPI_Allreduce(MPI_IN_PLACE, &is_done, 1, MPI_INT, MPI_LAND, MPI_COMM_WORLD);
    }
    require(now() < deadline, "%llu of %llu connections after 15 s", counter("connections"), expected);
    unsigned long long striped_before = counter("striped_bytes");
    /* Time for a rail too many to connect. */
    usleep(200000);
    exchange_with_all(round);
    require_count("connections", expected);
    if (rail_count > 1)
        require_growth("striped_bytes", striped_before, MIB / 2);
    meet_outside_mpi();
}

/* Requires that btl/verbs carries the messages to `to` exactly if `expected`. */
static void shift_over_verbs(int to, int from, bool expected)
{
    unsigned long long before = counter("messages_sent");
    shift(MPI_COMM_WORLD, to, from, 8, 0);
    shift(MPI_COMM_WORLD, to, from, MIB, 1);
    if (expected)
        require_growth("messages_sent", before, 2);
    else
        require_count("messages_sent", before);
}

/* Ranks pair off in every way that flips bits of their number, so their count is a power of two. */
static void beside_shared_memory(void)
{
    for (int bits = 1; bits < ranks; bits++)
        shift_over_verbs(rank ^ bits, rank ^ bits, !shares_host_with(rank ^ bits));
}

/* The last rank runs without btl/verbs. */
static void beside_tcp(void)
{
    reference |= rank == ranks - 1;
    for (int bits = 1; bits < ranks; bits++) {
        shift_over_verbs(rank ^ bits, rank ^ bits, (rank ^ bits) != ranks - 1);
        MPI_Barrier(MPI_COMM_WORLD);
    }
}

static void without_verbs(void)
{
    shift(MPI_COMM_WORLD, next, previous, MIB, 0);
}

int main(int argc, char **argv)
{
    static const struct check checks[] = {
        {"pinned-after-probes", pinned_after_probes},
        {"computing-peer", computing_peer},
        {"all-at-once", all_at_once},
        {"ring", ring},
        {"rails", rails},
        {"beside-shared-memory", beside_shared_memory},
        {"beside-tcp", beside_tcp},
        {"without-verbs", without_verbs},
    };
    return run_checks(argc, argv, checks, LENGTH(checks), MPI_THREAD_SINGLE);
}
