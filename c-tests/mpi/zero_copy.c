/* Which large messages are registered, and on how many devices. Needs two ranks. */
#include <sys/mman.h>

#include "check.h"
#include "confine.h"

enum { ROUND_COUNT = 40 };

/* Rank 0 sends, and rank 1 receives. */
static void transfer(char *buffer, size_t size, int round_count)
{
    static int message;
    for (int round = 0; round < round_count; round++, message++) {
        if (rank == 0) {
            fill(buffer, size, seed_of(0, message));
            MPI_Send(buffer, size, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
        } else {
            MPI_Recv(buffer, size, MPI_BYTE, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            verify(buffer, size, seed_of(0, message));
        }
    }
}

static char *map_buffer(char *address, size_t size, int flags)
{
    char *buffer = mmap(address, size, PROT_READ | PROT_WRITE, flags | MAP_ANONYMOUS, -1, 0);
    require(buffer != MAP_FAILED, "mmap: %s", strerror(errno));
    return buffer;
}

static void require_few_registrations(char *buffer, unsigned long long max_count)
{
    unsigned long long before = counter("cache_misses");
    transfer(buffer, MIB, ROUND_COUNT);
    unsigned long long count = counter("cache_misses") - before;
    require(count <= max_count, "%d messages took %llu registrations", ROUND_COUNT, count);
}

/* For DENY_USERFAULTFD. The second use of a buffer finds that nothing can be cached. */
static void without_monitor(void)
{
    require_few_registrations(map_buffer(NULL, MIB, MAP_PRIVATE), 2);
}

/* Uses 1, 2, 4, 8, 16 and 32 look at the mapping. A private mapping that replaces it is cached again. */
static void shared_mappings(void)
{
    for (int shared_rank = 0; shared_rank < 2; shared_rank++) {
        char *buffer = map_buffer(NULL, MIB, rank == shared_rank ? MAP_SHARED : MAP_PRIVATE);
        require_few_registrations(buffer, 6);
        map_buffer(buffer, MIB, MAP_PRIVATE | MAP_FIXED);
        /* The cache remembers an unsuitable mapping for 10 ms. */
        usleep(20000);
        transfer(buffer, MIB, ROUND_COUNT);
        unsigned long long before = counter("cache_hits");
        transfer(buffer, MIB, 1);
        require_count("cache_hits", before + 1);
    }
}

/* For two rails. The length is above any eager limit, and below stripe_threshold. */
static void one_device(void)
{
    wait_until_striped();
    const size_t size = 200 * KIB;
    char *buffer = map_buffer(NULL, size, MAP_PRIVATE);
    long long before = counter("pinned_bytes");
    transfer(buffer, size, 4);
    long long added = counter("pinned_bytes") - before;
    require(added >= (long long)size && added < 2 * (long long)size, "%zu bytes pinned %lld", size, added);
}

int main(int argc, char **argv)
{
    static const struct check checks[] = {
        {"without-monitor", without_monitor}, {"shared-mappings", shared_mappings}, {"one-device", one_device},
    };
    confine();
    return run_checks(argc, argv, checks, LENGTH(checks), MPI_THREAD_SINGLE);
}
