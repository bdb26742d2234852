/* Workloads for Callgrind to count:
 *
 *     instructions [idle] [single] [burst] [idle-connected]
 *
 * Each ends in a profile dump whose trigger is "WORKLOAD OPERATION_COUNT". The main thread is counted only inside
 * MPI calls, and other threads throughout, so that work moved to a helper thread still counts. The ranks alternate
 * and wait outside MPI, so that neither polls while there is nothing to find.
 */
#include <dlfcn.h>
#include <semaphore.h>
#include <sys/mman.h>

#include "check.h"

#if __has_include(<valgrind/callgrind.h>)
#include <valgrind/callgrind.h>
#else
#define CALLGRIND_START_INSTRUMENTATION fail("this was built without Valgrind's headers")
#define CALLGRIND_STOP_INSTRUMENTATION
#define CALLGRIND_TOGGLE_COLLECT
#define CALLGRIND_DUMP_STATS_AT(trigger) (void)(trigger)
#endif

#define COUNT_INSTRUCTIONS(call)  \
    do {                          \
        CALLGRIND_TOGGLE_COLLECT; \
        call;                     \
        CALLGRIND_TOGGLE_COLLECT; \
    } while (0)

/* Large enough to amortize periodic work, such as signaled sends, receive reposts and credit returns. */
enum { ROUND_TRIP_COUNT = 2048, IDLE_CALL_COUNT = 16384, WINDOW = 64, WINDOW_COUNT = 100 };
enum { WARM_UP_COUNT = 256, TIMEOUT_SECONDS = 40 };

/* One for each rank. The file signals of check.h take 5 ms each, which is too slow for thousands of messages. */
static sem_t *semaphores;

/* Sends no message, so that `idle` finds no connection. */
static void map_semaphores(void)
{
    size_t length = ranks * sizeof *semaphores;
    int file = open("semaphores", O_RDWR | O_CREAT, 0600);
    require(file >= 0 && ftruncate(file, length) == 0, "cannot create the semaphore file: %s", strerror(errno));
    semaphores = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    require(semaphores != MAP_FAILED && sem_init(&semaphores[rank], 1, 0) == 0, "cannot initialize the semaphore: %s",
            strerror(errno));
    close(file);
}

static void wake_rank(int peer)
{
    require(sem_post(&semaphores[peer]) == 0, "cannot wake rank %d: %s", peer, strerror(errno));
}

static void wait_for_wakeup(void)
{
    struct timespec deadline = {.tv_sec = time(NULL) + TIMEOUT_SECONDS};
    while (sem_timedwait(&semaphores[rank], &deadline) != 0)
        require(errno == EINTR, "no wakeup within %d s: %s", TIMEOUT_SECONDS, strerror(errno));
}

/* Calls `step` `step_count` times, and dumps the profile. */
static void profile_steps(void (*step)(int), int step_count, int operations_per_step)
{
    char trigger[64];
    snprintf(trigger, sizeof trigger, "%s %d", current_check, step_count * operations_per_step);
    CALLGRIND_START_INSTRUMENTATION;
    /* That enabled collection in every thread. This disables it in the calling one. */
    CALLGRIND_TOGGLE_COLLECT;
    for (int index = 0; index < step_count; index++)
        step(index);
    CALLGRIND_DUMP_STATS_AT(trigger);
    CALLGRIND_STOP_INSTRUMENTATION;
}

static void connect_pair(void)
{
    require(ranks == 2, "this needs 2 ranks, not %d", ranks);
    for (int message = 0; message < 100; message++)
        shift(MPI_COMM_WORLD, rank ^ 1, rank ^ 1, 8, message);
}

static void send_single(int index)
{
    uint64_t word = seed_of(rank, index);
    COUNT_INSTRUCTIONS(MPI_Send(&word, 8, MPI_BYTE, rank ^ 1, 0, MPI_COMM_WORLD));
    wake_rank(rank ^ 1);
}

/* The soft adapter completes a send within its post, so the message has arrived by the wakeup. */
static void receive_single(int index)
{
    uint64_t word = 0;
    wait_for_wakeup();
    COUNT_INSTRUCTIONS(MPI_Recv(&word, 8, MPI_BYTE, rank ^ 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE));
    require(word == seed_of(rank ^ 1, index), "message %d has a wrong payload", index);
}

static void run_round_trip(int index)
{
    if (rank == 0)
        send_single(index);
    receive_single(index);
    if (rank == 1)
        send_single(index);
}

static void profile_single(void)
{
    connect_pair();
    for (int index = 0; index < WARM_UP_COUNT; index++)
        run_round_trip(index);
    profile_steps(run_round_trip, ROUND_TRIP_COUNT, 2);
}

static bool test_requests(MPI_Request requests[static WINDOW])
{
    int done;
    COUNT_INSTRUCTIONS(MPI_Testall(WINDOW, requests, &done, MPI_STATUSES_IGNORE));
    return done;
}

static void pass_window(int index)
{
    (void)index;
    uint64_t words[WINDOW];
    MPI_Request requests[WINDOW];
    if (rank == 1)
        wait_outside_mpi(0, SLEEPING);
    for (int slot = 0; slot < WINDOW; slot++) {
        words[slot] = seed_of(rank, slot);
        if (rank == 0)
            COUNT_INSTRUCTIONS(MPI_Isend(&words[slot], 1, MPI_UINT64_T, 1, 0, MPI_COMM_WORLD, &requests[slot]));
        else
            COUNT_INSTRUCTIONS(MPI_Irecv(&words[slot], 1, MPI_UINT64_T, 0, 0, MPI_COMM_WORLD, &requests[slot]));
    }
    if (rank == 0)
        signal_to(1);
    while (!test_requests(requests))
        usleep(1000);
    for (int slot = 0; slot < WINDOW; slot++)
        require(words[slot] == seed_of(0, slot), "message %d has a wrong payload", slot);
    if (rank == 0)
        wait_outside_mpi(1, SLEEPING);
    else
        signal_to(0);
}

static void profile_burst(void)
{
    connect_pair();
    profile_steps(pass_window, WINDOW_COUNT, WINDOW);
}

/* Calls each transport's progress function once, which no MPI function promises. */
static void (*opal_progress)(void);

static void call_progress(int index)
{
    (void)index;
    COUNT_INSTRUCTIONS(opal_progress());
}

/* Rank 0 polls while the others sleep. */
static void profile_idle(void)
{
    if (rank != 0) {
        wait_for_wakeup();
        return;
    }
    opal_progress = dlsym(RTLD_DEFAULT, "opal_progress");
    require(opal_progress, "cannot find opal_progress");
    for (int index = 0; index < WARM_UP_COUNT; index++)
        opal_progress();
    profile_steps(call_progress, IDLE_CALL_COUNT, 1);
    for (int peer = 1; peer < ranks; peer++)
        wake_rank(peer);
}

/* Connects one peer at a time, because ranks that spin would starve rank 0. */
static void profile_idle_connected(void)
{
    if (rank != 0) {
        wait_for_wakeup();
        shift(MPI_COMM_WORLD, 0, 0, 8, 0);
    }
    for (int peer = 1; rank == 0 && peer < ranks; peer++) {
        wake_rank(peer);
        shift(MPI_COMM_WORLD, peer, peer, 8, 0);
    }
    profile_idle();
}

int main(int argc, char **argv)
{
    static const struct check workloads[] = {
        {"idle", profile_idle},
        {"single", profile_single},
        {"burst", profile_burst},
        {"idle-connected", profile_idle_connected},
    };
    /* Not `run_checks`: MPI_T loads every component, which takes seconds under Valgrind. */
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    map_semaphores();
    meet_outside_mpi();
    for (int argument = 1; argument < argc; argument++) {
        current_check = argv[argument];
        size_t index = 0;
        while (index < LENGTH(workloads) && strcmp(workloads[index].name, current_check))
            index++;
        require(index < LENGTH(workloads), "there is no such workload");
        workloads[index].run();
    }
    return MPI_Finalize();
}
