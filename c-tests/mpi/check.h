/* What the MPI test programs share. Each is a table of checks:
 *
 *     PROGRAM [--volume=N] [--reference] CHECK...
 *
 * --volume scales the work: 1 suits emulated hosts, 10 is the default, 100 is a soak.
 * --reference is for a run over another transport, and so asks nothing of btl/verbs's counters.
 * All ranks must start in one writable directory.
 */
#ifndef CHECK_H
#define CHECK_H

#include <errno.h>
#include <fcntl.h>
#include <mpi.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define LENGTH(array) (sizeof(array) / sizeof((array)[0]))

struct check {
    const char *name;
    void (*run)(void);
};

static int rank, ranks, next, previous;
static int volume = 10;
static bool reference;
static const char *current_check = "start-up";

static inline __attribute__((format(printf, 1, 2), noreturn)) void fail(const char *format, ...)
{
    char text[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    fprintf(stderr, "FAILED %s on rank %d: %s\n", current_check, rank, text);
    exit(1);
}

#define require(condition, ...) ((condition) ? (void)0 : fail(__VA_ARGS__))

static inline void *allocate(size_t size)
{
    void *memory = calloc(1, size ? size : 1);
    require(memory, "cannot allocate %zu bytes", size);
    return memory;
}

static inline double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

/* Payloads: every word depends on its position and on the seed, so that stale or misplaced bytes show. */

static inline uint64_t seed_of(int sender, uint64_t message)
{
    return (message * 4096 + sender + 1) * 0xd1342543de82ef95;
}

static inline uint64_t payload_word(uint64_t seed, size_t offset)
{
    uint64_t word = (seed + offset) * 0x9e3779b97f4a7c15;
    return word ^ word >> 32;
}

static inline void fill(void *buffer, size_t size, uint64_t seed)
{
    size_t whole = size & ~(size_t)7;
    for (size_t offset = 0; offset < whole; offset += 8) {
        uint64_t word = payload_word(seed, offset);
        memcpy((char *)buffer + offset, &word, 8);
    }
    uint64_t last = payload_word(seed, whole);
    memcpy((char *)buffer + whole, &last, size - whole);
}

static inline void verify(const void *buffer, size_t size, uint64_t seed)
{
    size_t whole = size & ~(size_t)7;
    for (size_t offset = 0; offset < whole; offset += 8) {
        uint64_t word = payload_word(seed, offset);
        require(!memcmp((const char *)buffer + offset, &word, 8), "wrong word at %zu of %zu bytes", offset, size);
    }
    uint64_t last = payload_word(seed, whole);
    require(!memcmp((const char *)buffer + whole, &last, size - whole), "wrong end of %zu bytes", size);
}

/* Sends `size` bytes to `to` while it receives as many from `from`. `message` must agree on both sides. */
static inline void shift(MPI_Comm comm, int to, int from, size_t size, int message)
{
    int self;
    MPI_Comm_rank(comm, &self);
    char *out = allocate(size), *in = allocate(size);
    fill(out, size, seed_of(self, message));
    MPI_Sendrecv(out, size, MPI_BYTE, to, message, in, size, MPI_BYTE, from, message, comm, MPI_STATUS_IGNORE);
    verify(in, size, seed_of(from, message));
    free(out);
    free(in);
}

/* Sends `size` bytes, a multiple of 8, from rank 0 to rank 1. */
static inline void send_one_way(size_t size)
{
    void *buffer = allocate(size);
    if (rank == 0) {
        fill(buffer, size, seed_of(0, 0));
        MPI_Send(buffer, size / 8, MPI_UINT64_T, 1, 0, MPI_COMM_WORLD);
    } else if (rank == 1) {
        MPI_Recv(buffer, size / 8, MPI_UINT64_T, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        verify(buffer, size, seed_of(0, 0));
    }
    free(buffer);
}

/* Whether the job was started with `--mca pml verbs`. */
static inline bool is_pml_verbs(void)
{
    const char *selection = getenv("OMPI_MCA_pml");
    return selection && !strcmp(selection, "verbs");
}

/* btl/verbs's counters and parameters, through MPI_T. */

/* A counter reads as its growth since its handle was made, so all handles are made at the start. */
static MPI_T_pvar_session counter_session;
static struct {
    char name[64];
    MPI_T_pvar_handle handle;
} counters[64];

static inline void open_counters(void)
{
    int total, found = 0;
    require(MPI_T_pvar_session_create(&counter_session) == MPI_SUCCESS && MPI_T_pvar_get_num(&total) == MPI_SUCCESS,
            "cannot list the performance variables");
    for (int index = 0; index < total; index++) {
        int length = sizeof counters[found].name, count;
        if (MPI_T_pvar_get_info(index, counters[found].name, &length, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL,
                                NULL, NULL) == MPI_SUCCESS &&
            !strncmp(counters[found].name, "btl_verbs_", strlen("btl_verbs_")) &&
            MPI_T_pvar_handle_alloc(counter_session, index, NULL, &counters[found].handle, &count) == MPI_SUCCESS)
            found++;
    }
    counters[found].name[0] = 0;
}

static inline unsigned long long counter(const char *name)
{
    if (reference)
        return 0;
    size_t found = 0;
    while (counters[found].name[0] && strcmp(counters[found].name + strlen("btl_verbs_"), name))
        found++;
    unsigned long long value;
    require(counters[found].name[0] && MPI_T_pvar_read(counter_session, counters[found].handle, &value) == MPI_SUCCESS,
            "cannot read the counter %s", name);
    return value;
}

static inline void require_growth(const char *name, unsigned long long before, unsigned long long least)
{
    unsigned long long growth = counter(name) - before;
    require(reference || growth >= least, "%s grew by %llu, and not by at least %llu", name, growth, least);
}

static inline void require_count(const char *name, unsigned long long expected)
{
    unsigned long long value = counter(name);
    require(reference || value == expected, "%s is %llu, and not %llu", name, value, expected);
}

/* Further rails connect in the background, at the first large transfer. */
static inline void wait_until_striped(void)
{
    /* Never released, so that pinned_bytes does not fall later. */
    static char buffers[2][512 * KIB];
    for (int is_striped = 0, round = 0; !is_striped; round++) {
        require(round < 200, "no transfer was striped");
        MPI_Sendrecv(buffers[0], sizeof buffers[0], MPI_BYTE, next, 0, buffers[1], sizeof buffers[1], MPI_BYTE, previous, 0,
                     MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        is_striped = reference || counter("striped_bytes") > 0;
        MPI_Allreduce(MPI_IN_PLACE, &is_striped, 1, MPI_INT, MPI_LAND, MPI_COMM_WORLD);
        usleep(10000);
    }
}

/* The value of a size parameter, or 0 if it is left for the library to choose. */
static inline size_t size_parameter(const char *name)
{
    if (reference)
        return 0;
    int index, length;
    MPI_T_cvar_handle handle;
    require(MPI_T_cvar_get_index(name, &index) == MPI_SUCCESS &&
                MPI_T_cvar_handle_alloc(index, NULL, &handle, &length) == MPI_SUCCESS,
            "there is no parameter %s", name);
    char *text = allocate(length + sizeof(size_t)), *unit;
    require(MPI_T_cvar_read(handle, text) == MPI_SUCCESS, "cannot read %s", name);
    size_t size = strtoull(text, &unit, 0);
    size *= (*unit | 0x20) == 'k' ? KIB : (*unit | 0x20) == 'm' ? MIB : 1;
    free(text);
    MPI_T_cvar_handle_free(&handle);
    return size;
}

/* Signals pass through files, so that a rank can wait for one without calling MPI. */

enum waiting { SLEEPING, COMPUTING };

static inline void signal_path(char path[static 512], int from, int to)
{
    snprintf(path, 512, "signal.%s.%s.%d.%d", getenv("PMIX_NAMESPACE"), current_check, from, to);
}

static inline void signal_to(int peer)
{
    char path[512];
    signal_path(path, rank, peer);
    int file = creat(path, 0600);
    /* Over 9p, the call fails with ENOENT if the peer takes the signal before it has returned. */
    require(file >= 0 ? close(file) == 0 : errno == ENOENT, "cannot create %s: %s", path, strerror(errno));
}

static inline void wait_outside_mpi(int peer, enum waiting waiting)
{
    const double limit = 40;
    char path[512];
    signal_path(path, peer, rank);
    for (double start = now(); unlink(path) != 0;) {
        require(now() - start < limit, "rank %d got nowhere in %.0f s while this one was outside MPI", peer, limit);
        if (waiting == SLEEPING)
            usleep(5000);
        else
            for (volatile long step = 0; step < 5000000; step++) {}
    }
}

/* A barrier that sends no message, and so opens no connection. */
static inline void meet_outside_mpi(void)
{
    if (rank != 0) {
        signal_to(0);
        wait_outside_mpi(0, SLEEPING);
        return;
    }
    for (int peer = 1; peer < ranks; peer++)
        wait_outside_mpi(peer, SLEEPING);
    for (int peer = 1; peer < ranks; peer++)
        signal_to(peer);
}

static inline bool shares_host_with(int peer)
{
    char own[MPI_MAX_PROCESSOR_NAME] = "", (*all)[MPI_MAX_PROCESSOR_NAME] = allocate(ranks * sizeof *all);
    int length;
    MPI_Get_processor_name(own, &length);
    MPI_Allgather(own, sizeof own, MPI_CHAR, all, sizeof own, MPI_CHAR, MPI_COMM_WORLD);
    bool shares = !strcmp(own, all[peer]);
    free(all);
    return shares;
}

/* Returns the index of the first argument that is not an option. */
static inline int parse_options(int argc, char **argv)
{
    int index = 1;
    for (; index < argc && argv[index][0] == '-'; index++) {
        if (!strcmp(argv[index], "--reference"))
            reference = true;
        else
            require(sscanf(argv[index], "--volume=%d", &volume) == 1 && volume > 0, "bad option %s", argv[index]);
    }
    return index;
}

static inline void start_mpi(int thread_level)
{
    int provided;
    MPI_Init_thread(NULL, NULL, thread_level, &provided);
    require(provided >= thread_level, "thread level %d is not offered", thread_level);
    MPI_T_init_thread(thread_level, &provided);
    open_counters();
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    next = (rank + 1) % ranks;
    previous = (rank + ranks - 1) % ranks;
}

static inline int finish_mpi(void)
{
    MPI_T_pvar_session_free(&counter_session);
    MPI_T_finalize();
    return MPI_Finalize();
}

/* Nothing is sent before the first check, so that it finds no connection open. */
static inline int run_checks(int argc, char **argv, const struct check *checks, size_t count, int thread_level)
{
    int first = parse_options(argc, argv);
    require(first < argc, "name at least one check, such as %s", checks[0].name);
    start_mpi(thread_level);
    for (int index = first; index < argc; index++) {
        current_check = argv[index];
        size_t found = 0;
        while (found < count && strcmp(checks[found].name, current_check))
            found++;
        require(found < count, "there is no such check");
        double start = now();
        checks[found].run();
        MPI_Barrier(MPI_COMM_WORLD);
        if (rank == 0) {
            printf("ok %s (%.1f s)\n", current_check, now() - start);
            fflush(stdout);
        }
    }
    return finish_mpi();
}

#endif
