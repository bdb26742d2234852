/* Figures for two ranks, each on a line "MEASURE, SIZE B: VALUE UNIT". EVERY_SIZE=1 adds more sizes,
 * and EXTRA_SIZES=1 those around the eager limits, which would take too long on emulated hosts.
 * ONLY_SIZES=8,512 leaves out the others. A job that takes turns with others gives several short samples of each.
 * Each small message carries a checked stamp, and whole payloads are checked outside the timed parts.
 * This file has the point-to-point measures, and its headers have the others.
 */
#include <pthread.h>
#include <sys/mman.h>

#include "confine.h"
#include "speed_collectives.h"
#include "speed_matching.h"
#include "speed_one_sided.h"
#include "speed_overlap.h"
#include "speed_timing.h"

enum { WINDOW = 64, MAX_WINDOW = 256, THREADS = 4, STRIDE = 128, BLOCK = 64 };

static MPI_Datatype strided_type;
/* Open MPI puts waiting threads to sleep, and on a shared core that costs more than any transport. */
static bool polling;
/* Messages for each wait, during the measures of message rate. */
static int window_length = WINDOW;
/* Messages in flight in each direction, during the two-way bandwidth measure. */
static int in_flight_count;

static void wait_for(int count, MPI_Request *requests)
{
    if (!polling)
        MPI_Waitall(count, requests, MPI_STATUSES_IGNORE);
    for (int done = !polling; !done;)
        MPI_Testall(count, requests, &done, MPI_STATUSES_IGNORE);
}

static void acknowledge(int tag)
{
    MPI_Request request;
    if (rank == 1) {
        MPI_Send(NULL, 0, MPI_BYTE, 0, tag, MPI_COMM_WORLD);
    } else if (polling) {
        MPI_Irecv(NULL, 0, MPI_BYTE, 1, tag, MPI_COMM_WORLD, &request);
        wait_for(1, &request);
    } else {
        MPI_Recv(NULL, 0, MPI_BYTE, 1, tag, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    }
}

static void measure_latency(void)
{
    time_steps("latency", round_trip, 2, "us");
    verify_first_message();
}

static void latency(void)
{
    FOR_SIZES(1, measure_latency, 8, 0, 100, 1000, 4096, 8192);
    FOR_EXTRA_SIZES(1, measure_latency, 3 * KIB, 12 * KIB, 16 * KIB, 24 * KIB, 32 * KIB, 48 * KIB, 64 * KIB);
}

static void pass_window(uint64_t step, int lane, bool sends, bool receives)
{
    MPI_Request requests[2 * MAX_WINDOW];
    const int length = window_length;
    char *from = out + lane * length * size, *into = in + lane * length * size;
    int count = 0;
    for (int slot = 0; receives && slot < length; slot++)
        MPI_Irecv(into + slot * size, size, MPI_BYTE, next, lane, MPI_COMM_WORLD, &requests[count++]);
    for (int slot = 0; sends && slot < length; slot++) {
        stamp(from + slot * size, step + slot);
        MPI_Isend(from + slot * size, size, MPI_BYTE, next, lane, MPI_COMM_WORLD, &requests[count++]);
    }
    wait_for(count, requests);
    if (sends != receives)
        acknowledge(lane);
    for (int slot = 0; receives && slot < length; slot++)
        verify_stamp(into + slot * size, step + slot);
}

static void one_way_window(uint64_t step)
{
    pass_window(step, 0, rank == 0, rank == 1);
}

static void two_way_window(uint64_t step)
{
    pass_window(step, 0, true, true);
}

static void time_windows(const char *measure, void (*step)(uint64_t), int direction_count)
{
    char name[64];
    snprintf(name, sizeof name, "%s in windows of %d", measure, window_length);
    time_steps(window_length == WINDOW ? measure : name, step, direction_count * window_length, "messages/s");
    if (rank == 1 || direction_count == 2)
        verify_first_message();
}

static void measure_rate(void)
{
    time_windows("message rate", one_way_window, 1);
}

static void measure_two_way_rate(void)
{
    time_windows("two-way message rate", two_way_window, 2);
}

static void run_windows(void (*measure)(void), int length)
{
    window_length = length;
    FOR_SIZES(length, measure, 8, 1, 64, 200, 512);
    window_length = WINDOW;
}

static void run_rate_16(void) { run_windows(measure_rate, 16); }
static void run_rate_64(void) { run_windows(measure_rate, WINDOW); }
static void run_rate_256(void) { run_windows(measure_rate, MAX_WINDOW); }
static void run_two_way_rate_16(void) { run_windows(measure_two_way_rate, 16); }
static void run_two_way_rate_64(void) { run_windows(measure_two_way_rate, WINDOW); }
static void run_two_way_rate_256(void) { run_windows(measure_two_way_rate, MAX_WINDOW); }

enum { BLOCKING_RUN = 23 };

static void blocking_run(uint64_t step)
{
    for (int message = 0; message < BLOCKING_RUN; message++) {
        if (rank == 0) {
            stamp(out, step + message);
            MPI_Send(out, size, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
        } else {
            MPI_Recv(in, size, MPI_BYTE, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            verify_stamp(in, step + message);
        }
    }
    acknowledge(1);
}

static void measure_blocking_rate(void)
{
    time_steps("rate of blocking sends", blocking_run, BLOCKING_RUN, "messages/s");
}

static void blocking_rate(void)
{
    FOR_SIZES(1, measure_blocking_rate, 40);
}

static void pass_one(char *from, char *into, int count, MPI_Datatype type)
{
    if (rank == 0)
        MPI_Send(from, count, type, 1, 0, MPI_COMM_WORLD);
    else
        MPI_Recv(into, count, type, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    acknowledge(1);
}

static void reused_buffer(uint64_t step)
{
    (void)step;
    pass_one(out, in, size, MPI_BYTE);
}

static const char *bandwidth_name = "bandwidth";

static void measure_bandwidth(void)
{
    time_steps(bandwidth_name, reused_buffer, size / 1e6, "MB/s");
    if (rank == 1)
        verify(in, size, seed_of(0, 0));
}

#define BANDWIDTH_SIZES MIB, 16 * KIB, 24 * KIB, 64 * KIB, 96 * KIB, 256 * KIB, 8 * MIB, 64 * MIB
#define EXTRA_BANDWIDTH_SIZES 3 * KIB, 4 * KIB, 8 * KIB, 12 * KIB, 32 * KIB, 48 * KIB

static void bandwidth(void)
{
    FOR_SIZES(1, measure_bandwidth, BANDWIDTH_SIZES);
    FOR_EXTRA_SIZES(1, measure_bandwidth, EXTRA_BANDWIDTH_SIZES);
}

static int stream_length(void)
{
    return size <= 64 * KIB ? WINDOW : size <= MIB ? 8 : 2;
}

/* Like perftest, it reads one buffer and overwrites one, again and again. */
static void stream(uint64_t step)
{
    (void)step;
    MPI_Request requests[WINDOW];
    for (int slot = 0; slot < stream_length(); slot++) {
        if (rank == 0)
            MPI_Isend(out, size, MPI_BYTE, 1, 0, MPI_COMM_WORLD, &requests[slot]);
        else
            MPI_Irecv(in, size, MPI_BYTE, 0, 0, MPI_COMM_WORLD, &requests[slot]);
    }
    MPI_Waitall(stream_length(), requests, MPI_STATUSES_IGNORE);
    acknowledge(1);
}

static void measure_streaming(void)
{
    time_steps("streaming bandwidth", stream, stream_length() * size / 1e6, "MB/s");
    if (rank == 1)
        verify(in, size, seed_of(0, 0));
}

static void run_large_bandwidth(void)
{
    /* Its samples must not mix with those of the check `bandwidth`. */
    bandwidth_name = "bandwidth of large messages";
    FOR_SIZES(1, measure_bandwidth, MIB, 16 * MIB);
}

static void streaming(void)
{
    FOR_SIZES(1, measure_streaming, BANDWIDTH_SIZES);
    FOR_EXTRA_SIZES(1, measure_streaming, EXTRA_BANDWIDTH_SIZES);
}

enum { MAX_IN_FLIGHT = 640 };

/* Reuses its buffers as `stream` does. With one for each message, cache misses would dominate. */
static void exchange_messages(uint64_t step)
{
    stamp(out, step);
    MPI_Request requests[2 * MAX_IN_FLIGHT], *request = requests;
    for (int slot = 0; slot < in_flight_count; slot++)
        MPI_Irecv(in, size, MPI_BYTE, next, 0, MPI_COMM_WORLD, request++);
    for (int slot = 0; slot < in_flight_count; slot++)
        MPI_Isend(out, size, MPI_BYTE, next, 0, MPI_COMM_WORLD, request++);
    MPI_Waitall(2 * in_flight_count, requests, MPI_STATUSES_IGNORE);
    verify_stamp(in, step);
}

static void measure_two_way_bandwidth(void)
{
    char name[64];
    snprintf(name, sizeof name, "two-way bandwidth with %d in flight", in_flight_count);
    time_steps(name, exchange_messages, 2 * in_flight_count * size / 1e6, "MB/s");
    verify_first_message();
}

static void run_two_way_bandwidth(void)
{
    static const int in_flight_counts[] = {48, 160, MAX_IN_FLIGHT};
    reduced_sample_count = 3;
    for (size_t index = 0; index < LENGTH(in_flight_counts); index++) {
        in_flight_count = in_flight_counts[index];
        FOR_SIZES(1, measure_two_way_bandwidth, 32 * KIB, 3 * KIB, 4 * KIB, 8 * KIB, 12 * KIB, 16 * KIB, 24 * KIB,
                  48 * KIB, 64 * KIB, 96 * KIB);
    }
    reduced_sample_count = 0;
}

static void fresh_buffer(uint64_t step)
{
    char *buffer = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    require(buffer != MAP_FAILED, "cannot map %zu bytes", size);
    stamp(buffer, step + rank);
    pass_one(buffer, buffer, size, MPI_BYTE);
    verify_stamp(buffer, step);
    munmap(buffer, size);
}

static void measure_fresh_buffers(void)
{
    time_steps("bandwidth with fresh buffers", fresh_buffer, size / 1e6, "MB/s");
}

static void fresh_buffers(void)
{
    FOR_SIZES(1, measure_fresh_buffers, MIB, 64 * KIB);
}

static void strided_buffer(uint64_t step)
{
    (void)step;
    pass_one(out, in, 1, strided_type);
}

static void measure_strided(void)
{
    MPI_Type_vector(size / BLOCK, BLOCK, STRIDE, MPI_BYTE, &strided_type);
    MPI_Type_commit(&strided_type);
    time_steps("strided bandwidth", strided_buffer, size / 1e6, "MB/s");
    for (size_t block = 0; rank == 1 && block < size / BLOCK; block++)
        verify(in + block * STRIDE, BLOCK, seed_of(0, 0) + block * STRIDE);
    MPI_Type_free(&strided_type);
}

static void strided(void)
{
    FOR_SIZES(STRIDE / BLOCK, measure_strided, MIB, 64 * KIB);
}

/* Measures the PML where another BTL carries its messages. */
static void run_over_other_btl(const char *name)
{
    other_btl = name;
    FOR_SIZES(1, measure_latency, 8, 1000, 4096, 16 * KIB);
    FOR_SIZES(WINDOW, measure_rate, 8, 512);
    FOR_SIZES(1, measure_bandwidth, MIB, 32 * KIB, 96 * KIB, 8 * MIB);
    FOR_SIZES(1, measure_streaming, MIB, 4 * KIB, 32 * KIB);
    strided();
    other_btl = NULL;
}

static void run_shared_memory(void)
{
    run_over_other_btl("shared-memory");
}

static void run_tcp(void)
{
    run_over_other_btl("TCP");
}

enum { WINDOWS_EACH = 8 };

static void *pass_windows(void *lane)
{
    for (int step = 0; step < WINDOWS_EACH; step++)
        pass_window(step, (intptr_t)lane, rank == 0, rank == 1);
    return NULL;
}

static void windows_in_threads(uint64_t step)
{
    (void)step;
    pthread_t threads[THREADS];
    for (intptr_t lane = 0; lane < THREADS; lane++)
        require(pthread_create(&threads[lane], NULL, pass_windows, (void *)lane) == 0, "cannot start a thread");
    for (int lane = 0; lane < THREADS; lane++)
        pthread_join(threads[lane], NULL);
}

static void measure_threads(void)
{
    const char *name = polling ? "message rate of 4 threads that poll" : "message rate of 4 threads that wait";
    time_steps(name, windows_in_threads, THREADS * WINDOWS_EACH * WINDOW, "messages/s");
}

static void threads(void)
{
    FOR_SIZES(THREADS * WINDOW, measure_threads, 8);
    polling = true;
    FOR_SIZES(THREADS * WINDOW, measure_threads, 8);
}

int main(int argc, char **argv)
{
    static const struct check checks[] = {
        {"latency", latency},
        {"rate", run_rate_64},
        {"rate-16", run_rate_16},
        {"rate-256", run_rate_256},
        {"two-way-rate", run_two_way_rate_64},
        {"two-way-rate-16", run_two_way_rate_16},
        {"two-way-rate-256", run_two_way_rate_256},
        {"blocking-rate", blocking_rate},
        {"bandwidth", bandwidth},
        {"streaming", streaming},
        {"strided", strided},
        {"fresh-buffers", fresh_buffers},
        {"allreduce", run_allreduce},
        {"alltoall", run_alltoall},
        {"bcast", run_bcast},
        {"computing", computing},
        {"computing-receiver", run_computing_receiver},
        {"halo", run_halo},
        {"matching", run_matching},
        {"one-sided", one_sided},
        {"threads", threads},
        {"tcp", run_tcp},
        {"two-way-bandwidth", run_two_way_bandwidth},
        {"streaming-put-get", run_streaming_put_get},
        {"shared-memory", run_shared_memory},
        {"without-cache", run_large_bandwidth},
    };
    confine();
    join_turns();
    bool threaded = !strcmp(argv[argc - 1], "threads");
    return run_checks(argc, argv, checks, LENGTH(checks), threaded ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE);
}
