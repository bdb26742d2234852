/* Messages whose sends have completed arrive while their sender stays outside MPI. Needs two ranks.
 * The sender stays outside until the receiver has them all, so no check depends on timing.
 */
#include <sched.h>

#include "check.h"

static void send_burst(uint64_t *words, int count)
{
    MPI_Request *requests = allocate(count * sizeof *requests);
    unsigned long long before = counter("messages_sent");
    for (int message = 0; message < count; message++) {
        fill(&words[message], 8, seed_of(0, message));
        MPI_Isend(&words[message], 8, MPI_BYTE, 1, 0, MPI_COMM_WORLD, &requests[message]);
    }
    MPI_Waitall(count, requests, MPI_STATUSES_IGNORE);
    require_growth("messages_sent", before, count);
    free(requests);
}

static void burst(int count, enum waiting waiting)
{
    require(ranks == 2, "this needs two ranks");
    uint64_t *words = allocate(count * sizeof *words);
    double left_mpi = 0, arrived = 0;
    if (rank == 0) {
        send_burst(words, count);
        /* Unlike the requests, a blocking send may return without driving progress at all. */
        left_mpi = now();
        MPI_Send(&left_mpi, 1, MPI_DOUBLE, 1, 1, MPI_COMM_WORLD);
        wait_outside_mpi(1, waiting);
    } else {
        for (int message = 0; message < count; message++) {
            MPI_Recv(&words[message], 8, MPI_BYTE, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            verify(&words[message], 8, seed_of(0, message));
        }
        MPI_Recv(&left_mpi, 1, MPI_DOUBLE, 0, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        arrived = now();
        signal_to(0);
    }
    if (shares_host_with(next) && rank == 1)
        printf("%s: the last of %d messages took %.0f us\n", current_check, count + 1, (arrived - left_mpi) * 1e6);
    free(words);
}

static void before_connection(void)
{
    if (rank == 0)
        require_count("connections", 0);
    burst(20, SLEEPING);
}

static void lone_message(void)
{
    usleep(100000);
    unsigned long long before = counter("timer_flushes");
    burst(0, SLEEPING);
    if (rank == 0)
        require_count("timer_flushes", before);
}

static void then_sleep(void)
{
    burst(50, SLEEPING);
}

static void beyond_credits(void)
{
    burst(20000, SLEEPING);
}

static void then_compute(void)
{
    cpu_set_t cpus;
    require(sched_getaffinity(0, sizeof cpus, &cpus) == 0 && CPU_COUNT(&cpus) == 1,
            "bind each rank to one hardware thread");
    burst(50, COMPUTING);
}

static void packing(void)
{
    enum { COUNT = 5000 };
    unsigned long long before = counter("work_requests");
    burst(COUNT, SLEEPING);
    unsigned long long posted = counter("work_requests") - before;
    require(rank != 0 || posted < COUNT / 2, "%d messages took %llu work requests", COUNT, posted);
}

enum { IN_PARTS = 60000 };

/* `sleeper` stays outside MPI until the other rank is done. */
static void pass_parts(int count, int sleeper)
{
    char *buffer = allocate(IN_PARTS);
    if (rank == 1 && sleeper == 1)
        wait_outside_mpi(0, SLEEPING);
    for (int message = 0; message < count; message++) {
        if (rank == 0) {
            fill(buffer, IN_PARTS, seed_of(0, message));
            MPI_Send(buffer, IN_PARTS, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
        } else {
            MPI_Recv(buffer, IN_PARTS, MPI_BYTE, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            verify(buffer, IN_PARTS, seed_of(0, message));
        }
    }
    if (rank != sleeper)
        signal_to(sleeper);
    else if (rank == 0)
        wait_outside_mpi(1, SLEEPING);
    free(buffer);
}

static void parts_then_sleep(void)
{
    pass_parts(30, 0);
}

/* A message in parts holds one credit like any other, so that as many can be buffered. */
static void sleeping_receiver(void)
{
    pass_parts(10, 1);
}

int main(int argc, char **argv)
{
    static const struct check checks[] = {
        {"before-connection", before_connection}, {"lone-message", lone_message}, {"then-sleep", then_sleep},
        {"beyond-credits", beyond_credits},       {"then-compute", then_compute}, {"packing", packing},
        {"parts-then-sleep", parts_then_sleep},   {"sleeping-receiver", sleeping_receiver},
    };
    return run_checks(argc, argv, checks, LENGTH(checks), MPI_THREAD_SINGLE);
}
