/* What the registration cache costs rank 0, which sends to rank 1: mappings, and reads of /proc/self/maps.
 * BUFFER_COUNT=N sets how many buffers the `sent-*` checks allocate.
 */
#include <malloc.h>
#include <sys/mman.h>
#include <sys/prctl.h>

#include "check.h"

#define SIZE (136 * KIB)
#define PAGE (4 * KIB)
#define READ_WRITE (PROT_READ | PROT_WRITE)
/* Only this much of a buffer is written, so that many buffers need little memory. */
#define PAYLOAD_SIZE 256

/* Far from the process's other mappings. No address is returned twice, so each buffer is new to the cache. */
static char *reserve_addresses(size_t size)
{
    static char *next_address = (char *)0x200000000000;
    char *address = next_address;
    next_address += size + 16 * MIB;
    return address;
}

static char *map_and_touch(char *address, size_t size)
{
    void *result = mmap(address, size, READ_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0);
    require(result == address, "mmap: %s", strerror(errno));
    *address = 1;
    return address;
}

static void unmap_range(char *address, size_t size)
{
    require(munmap(address, size) == 0, "munmap: %s", strerror(errno));
}

/* Rank 1 ignores `buffer`. */
static void send_buffer(char *buffer, int send_count)
{
    static char *target;
    static int message;
    target = target ? target : allocate(SIZE);
    for (int index = 0; index < send_count; index++, message++) {
        if (rank == 0) {
            fill(buffer, PAYLOAD_SIZE, seed_of(0, message));
            MPI_Send(buffer, SIZE, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
        } else {
            MPI_Recv(target, SIZE, MPI_BYTE, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            verify(target, PAYLOAD_SIZE, seed_of(0, message));
        }
    }
}

static void require_cached(char *buffer)
{
    unsigned long long hits = counter("cache_hits");
    send_buffer(buffer, 1);
    require_growth("cache_hits", hits, rank == 0);
}

static long count_lines(const char *path, const char *text)
{
    char line[1024];
    long line_count = 0;
    FILE *file = fopen(path, "r");
    require(file, "cannot open %s: %s", path, strerror(errno));
    while (fgets(line, sizeof line, file))
        line_count += strstr(line, text) != NULL;
    fclose(file);
    return line_count;
}

static long count_mappings(void)
{
    return count_lines("/proc/self/maps", "\n");
}

static long count_monitored_mappings(void)
{
    return count_lines("/proc/self/smaps", " uw ");
}

static long get_bytes_read(void)
{
    long byte_count;
    FILE *file = fopen("/proc/thread-self/io", "r");
    require(file && fscanf(file, "rchar: %ld", &byte_count) == 1, "cannot read /proc/thread-self/io");
    fclose(file);
    return byte_count;
}

static void require_at_most(const char *name, long value, long max_value)
{
    require(rank != 0 || value <= max_value, "%s: %ld, expected at most %ld", name, value, max_value);
}

/* Allocates buffers, sends each `send_count` times and keeps them all. */
static void send_kept_buffers(int send_count, long max_added_mappings, long max_bytes_read_per_buffer)
{
    int buffer_count = getenv("BUFFER_COUNT") ? atoi(getenv("BUFFER_COUNT")) : 1500;
    char **buffers = allocate(buffer_count * sizeof *buffers);
    /* malloc uses mmap, which grows downwards, and then brk, which grows upwards. */
    for (int use_brk = 0; use_brk < 2; use_brk++) {
        mallopt(M_MMAP_THRESHOLD, use_brk ? MIB : 128 * KIB);
        long initial_mappings = count_mappings(), initial_bytes = get_bytes_read();
        clock_t start = clock();
        for (int index = 0; index < buffer_count; index++) {
            require(rank != 0 || (buffers[index] = malloc(SIZE)), "malloc failed at buffer %d", index);
            send_buffer(buffers[index], send_count);
        }
        double microseconds = (clock() - start) * 1e6 / CLOCKS_PER_SEC / buffer_count;
        long bytes_read = (get_bytes_read() - initial_bytes) / buffer_count;
        long added_mappings = count_mappings() - initial_mappings;
        if (rank == 0)
            printf("%d buffers from %s, each sent %d times: %ld mappings added; per buffer %ld bytes read, %.0f us of CPU\n",
                   buffer_count, use_brk ? "brk" : "mmap", send_count, added_mappings, bytes_read, microseconds);
        require_at_most("added mappings", added_mappings, max_added_mappings);
        require_at_most("bytes read per buffer", bytes_read, max_bytes_read_per_buffer);
        for (int index = buffer_count - 1; index >= 0; index--)
            free(buffers[index]);
    }
    free(buffers);
}

static void check_sent_once(void)
{
    unsigned long long misses = counter("cache_misses");
    long initial_monitored = count_monitored_mappings();
    send_kept_buffers(1, 20, 64);
    require_at_most("monitored mappings", count_monitored_mappings(), initial_monitored);
    require_growth("cache_misses", misses, rank == 0 ? 1000 : 0);
}

static void check_sent_twice(void)
{
    send_kept_buffers(2, 150, 16 * KIB);
}

static void check_sent_five_times(void)
{
    send_kept_buffers(5, 350, 32 * KIB);
}

/* Thousands of other buffers are sent between two uses of each. */
static void check_rotating_buffers(void)
{
    enum { BUFFER_COUNT = 3000 };
    char *base = reserve_addresses(BUFFER_COUNT * SIZE);
    long initial_mappings = count_mappings();
    for (int index = 0; index < BUFFER_COUNT; index++)
        send_buffer(map_and_touch(base + index * SIZE, SIZE), 1);
    for (int index = 0; index < BUFFER_COUNT; index++)
        send_buffer(base + index * SIZE, 1);
    for (int index = 0; index < BUFFER_COUNT; index++)
        require_cached(base + index * SIZE);
    require_at_most("added mappings", count_mappings() - initial_mappings, 20);
    unmap_range(base, BUFFER_COUNT * SIZE);
}

/* Each buffer is sent once, at the address of the one before. */
static void check_same_address(void)
{
    char *buffer = reserve_addresses(SIZE);
    long monitored_rounds = 0;
    for (int round = 0; round < 100; round++) {
        long initial_monitored = rank == 0 ? count_monitored_mappings() : 0;
        send_buffer(map_and_touch(buffer, SIZE), 1);
        monitored_rounds += rank == 0 && count_monitored_mappings() > initial_monitored;
        unmap_range(buffer, SIZE);
    }
    require_at_most("rounds with a monitored buffer", monitored_rounds, 6);
}

/* The list of mappings is long, and each buffer asks for a search of it. */
static void check_many_mappings(void)
{
    enum { BUFFER_COUNT = 4000, STRIDE = SIZE + PAGE };
    char *base = reserve_addresses(BUFFER_COUNT * STRIDE);
    for (int index = 0; index < BUFFER_COUNT; index++)
        map_and_touch(base + index * STRIDE, SIZE);
    long initial_bytes = get_bytes_read();
    for (int index = BUFFER_COUNT - 1; index >= BUFFER_COUNT - 1000; index--)
        send_buffer(base + index * STRIDE, 2);
    require_at_most("bytes read per buffer", (get_bytes_read() - initial_bytes) / 1000, 16 * KIB);
    /* A buffer that stays in use is still cached in the end. */
    send_buffer(base, 400);
    require_cached(base);
    unmap_range(base, BUFFER_COUNT * STRIDE);
}

/* mremap refuses a range that the kernel has not merged into one mapping. */
static void grow_and_unmap(char *base)
{
    char *moved = mremap(base, 2 * SIZE, 4 * SIZE, MREMAP_MAYMOVE);
    require(moved != MAP_FAILED, "mremap: %s", strerror(errno));
    send_buffer(moved, 1);
    unmap_range(moved, 4 * SIZE);
}

static void check_adjacent_areas(void)
{
    for (int first = 0; first < 2; first++) {
        /* One area is sent once before the other exists. */
        char *base = reserve_addresses(2 * SIZE);
        send_buffer(map_and_touch(base + first * SIZE, SIZE), 1);
        send_buffer(map_and_touch(base + !first * SIZE, SIZE), 1);
        grow_and_unmap(base);

        /* It is reused once both exist. */
        base = reserve_addresses(2 * SIZE);
        send_buffer(map_and_touch(base + first * SIZE, SIZE), 1);
        map_and_touch(base + !first * SIZE, SIZE);
        send_buffer(base + first * SIZE, 1);
        require_cached(base + first * SIZE);
        grow_and_unmap(base);
    }
}

/* Unmaps every second page behind a cached buffer, from the far end, while the buffer stays in use. */
static void punch_holes(bool refill)
{
    enum { HOLE_COUNT = 4000, MAPPING_SIZE = SIZE + 2 * HOLE_COUNT * PAGE };
    char *buffer = map_and_touch(reserve_addresses(MAPPING_SIZE), MAPPING_SIZE);
    send_buffer(buffer, 2);
    require_cached(buffer);
    long initial_mappings = count_mappings();
    for (int index = HOLE_COUNT - 1; index >= 0; index--) {
        char *hole = buffer + SIZE + 2 * index * PAGE;
        if (rank == 0)
            unmap_range(hole, PAGE);
        if (rank == 0 && refill)
            map_and_touch(hole, PAGE);
        if (index % 50 == 0)
            refill ? send_buffer(buffer, 1) : require_cached(buffer);
    }
    require_at_most("monitored mappings", count_monitored_mappings(), 1200);
    if (refill)
        require_at_most("added mappings", count_mappings() - initial_mappings, 2400);
    unmap_range(buffer, MAPPING_SIZE);
}

static void check_holes(void)
{
    punch_holes(false);
}

static void check_refilled_holes(void)
{
    punch_holes(true);
}

int main(int argc, char **argv)
{
    static const struct check checks[] = {
        {"sent-once", check_sent_once},
        {"sent-twice", check_sent_twice},
        {"sent-five-times", check_sent_five_times},
        {"rotating-buffers", check_rotating_buffers},
        {"same-address", check_same_address},
        {"many-mappings", check_many_mappings},
        {"adjacent-areas", check_adjacent_areas},
        {"holes", check_holes},
        {"refilled-holes", check_refilled_holes},
    };
    /* Huge pages would back the unwritten parts of the buffers. */
    prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0);
    return run_checks(argc, argv, checks, LENGTH(checks), MPI_THREAD_SINGLE);
}
