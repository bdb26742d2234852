/* What a message may cost once the pools have grown, in counts and never in time. Needs two ranks,
 * but for `unaddressed-peers`.
 */
#include <dlfcn.h>

#include "check.h"

enum { ROUNDS = 200, WINDOW = 64 };

static __thread bool counting;
static unsigned long long allocations, allocated_bytes;

static void record_allocation(void *caller, size_t size)
{
    Dl_info library;
    /* The library has the name of whichever component was loaded first. */
    if (counting && dladdr(caller, &library) &&
        (strstr(library.dli_fname, "mca_btl_verbs") || strstr(library.dli_fname, "mca_pml_verbs"))) {
        allocations++;
        allocated_bytes += size;
    }
}

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);

void *malloc(size_t size)
{
    record_allocation(__builtin_return_address(0), size);
    return __libc_malloc(size);
}

void *calloc(size_t count, size_t size)
{
    record_allocation(__builtin_return_address(0), count * size);
    return __libc_calloc(count, size);
}

void *realloc(void *old, size_t size)
{
    record_allocation(__builtin_return_address(0), size);
    return __libc_realloc(old, size);
}

/* Each rank in turn sends `count` messages. */
static void pass_back_and_forth(char *buffer, size_t size, int count)
{
    MPI_Request requests[WINDOW];
    for (int turn = 0; turn < 2 * ROUNDS; turn++) {
        for (int slot = 0; slot < count; slot++) {
            if (turn % 2 == rank)
                MPI_Isend(buffer + slot * size, size, MPI_BYTE, next, 0, MPI_COMM_WORLD, &requests[slot]);
            else
                MPI_Irecv(buffer + slot * size, size, MPI_BYTE, next, 0, MPI_COMM_WORLD, &requests[slot]);
        }
        MPI_Waitall(count, requests, MPI_STATUSES_IGNORE);
    }
}

/* The limits are for each message that a rank sends and receives. */
static void require_costs(size_t size, int count, double most_requests, double most_allocations)
{
    char *buffer = allocate(count * size);
    fill(buffer, count * size, seed_of(rank, 0));
    pass_back_and_forth(buffer, size, count);
    unsigned long long before = counter("work_requests");
    allocations = 0;
    counting = true;
    pass_back_and_forth(buffer, size, count);
    counting = false;
    double messages = ROUNDS * count, requests = (counter("work_requests") - before) / messages;
    verify(buffer, count * size, seed_of(0, 0));
    free(buffer);
    require(requests > 0 && requests <= most_requests, "%zu bytes took %.2f work requests", size, requests);
    require(allocations / messages <= most_allocations, "%zu bytes took %.2f allocations", size, allocations / messages);
}

static void lone(void)
{
    require_costs(8, 1, 1.05, 0.05);
    require_costs(8000, 1, 1.05, 0.05);
}

static void windows(void)
{
    require_costs(8, WINDOW, 0.2, 0.01);
}

static void in_parts(void)
{
    unsigned long long before = counter("cache_misses");
    require_costs(40000, 1, 3.5, 0.1);
    require_count("cache_misses", before);
}

/* A request, a read and a notice. */
static void zero_copy(void)
{
    require_costs(256 * KIB, 1, 3.5, 2.1);
    require(allocations > 0, "the plugin's allocations are not being counted");
}

/* The bytes that the library allocates for one more copy of `comm`, on which a rank exchanges a message with one peer. */
static double measure_communicator_bytes(MPI_Comm comm)
{
    enum { COPY_COUNT = 32 };
    MPI_Comm copies[COPY_COUNT];
    int self;
    MPI_Comm_rank(comm, &self);
    allocated_bytes = 0;
    counting = true;
    for (int index = 0; index < COPY_COUNT; index++) {
        MPI_Comm_dup(comm, &copies[index]);
        shift(copies[index], self ^ 1, self ^ 1, 8, index);
    }
    counting = false;
    for (int index = 0; index < COPY_COUNT; index++)
        MPI_Comm_free(&copies[index]);
    return (double)allocated_bytes / COPY_COUNT;
}

/* For pml/verbs and many ranks. The first measurement opens the connections that MPI_Comm_dup needs. */
static void unaddressed_peers(void)
{
    MPI_Comm pair;
    MPI_Comm_split(MPI_COMM_WORLD, rank / 2, rank, &pair);
    require(measure_communicator_bytes(MPI_COMM_WORLD) > 0, "the library's allocations are not being counted");
    double pair_bytes = measure_communicator_bytes(pair), world_bytes = measure_communicator_bytes(MPI_COMM_WORLD);
    /* The median, since a pool of any one rank may grow meanwhile. An index for each rank would take 4 bytes. */
    int exceeding_count = world_bytes - pair_bytes > 2 * ranks;
    MPI_Allreduce(MPI_IN_PLACE, &exceeding_count, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    require(exceeding_count < ranks / 2, "a communicator takes %.0f bytes with %d ranks, and %.0f with 2", world_bytes, ranks,
            pair_bytes);
    MPI_Comm_free(&pair);
}

int main(int argc, char **argv)
{
    static const struct check checks[] = {
        {"lone", lone}, {"windows", windows}, {"in-parts", in_parts}, {"zero-copy", zero_copy},
        {"unaddressed-peers", unaddressed_peers},
    };
    return run_checks(argc, argv, checks, LENGTH(checks), MPI_THREAD_SINGLE);
}
