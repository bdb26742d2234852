/* A buffer that is released and mapped anew at the same address carries its new bytes, in both directions.
 * Each way of releasing is tried through libc and by a raw system call, which Open MPI's hooks do not see.
 * Needs two ranks, and a device that pins pages: on any other, a stale registration does no harm.
 */
#include <errno.h>
#include <malloc.h>
#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include "check.h"
#include "confine.h"

#define SIZE (256 * KIB)
#define PAGE (4 * KIB)
#define READ_WRITE (PROT_READ | PROT_WRITE)
#define ANONYMOUS (MAP_PRIVATE | MAP_ANONYMOUS)

/* Far from where the kernel puts other threads' mappings, so the address is ours to take again. */
static char *const home = (char *)0x200000000000;
static bool raw;
/* Set by the check `cached`, for the checks that follow it. */
static bool expect_caching;

#define CALL(name, ...) succeeded(#name, raw ? syscall(SYS_##name, __VA_ARGS__) : (long)name(__VA_ARGS__))

static long succeeded(const char *call, long result)
{
    require(result != -1, "%s%s: %s", raw ? "raw " : "", call, strerror(errno));
    return result;
}

static void map(char *address, size_t size)
{
    CALL(mmap, address, size, READ_WRITE, ANONYMOUS | MAP_FIXED_NOREPLACE, -1, (off_t)0);
}

/* Each rank in turn sends from its buffer into the other's. */
static void transfer(char *buffer)
{
    static int message;
    require(ranks == 2, "this needs two ranks");
    for (int sender = 0; sender < 2; sender++, message++) {
        if (rank == sender) {
            fill(buffer, SIZE, seed_of(sender, message));
            MPI_Send(buffer, SIZE, MPI_BYTE, next, 0, MPI_COMM_WORLD);
        } else {
            MPI_Recv(buffer, SIZE, MPI_BYTE, sender, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            verify(buffer, SIZE, seed_of(sender, message));
        }
    }
}

/* A buffer is cached only once it is reused, and later still at an address that has missed often. */
static void transfer_until_cached(char *buffer, int max_transfers)
{
    for (int transfer_count = 1;; transfer_count++) {
        unsigned long long hits = counter("cache_hits"), misses = counter("cache_misses");
        transfer(buffer);
        int is_cached = counter("cache_hits") >= hits + 2 && counter("cache_misses") == misses;
        MPI_Allreduce(MPI_IN_PLACE, &is_cached, 1, MPI_INT, MPI_LAND, MPI_COMM_WORLD);
        if (is_cached || !expect_caching)
            return;
        require(transfer_count < max_transfers, "the buffer is not cached after %d transfers", transfer_count);
    }
}

static void warm_cache(char *buffer)
{
    transfer_until_cached(buffer, 200);
}

static void survive(char *buffer, void (*renew)(char *))
{
    unsigned long long before = counter("messages_sent");
    transfer(buffer);
    for (int round = 0; round < 2; round++) {
        warm_cache(buffer);
        raw = round;
        renew(buffer);
        raw = false;
        transfer(buffer);
    }
    require_growth("messages_sent", before, 5);
}

static void survive_at_home(void (*renew)(char *))
{
    map(home, SIZE);
    survive(home, renew);
    CALL(munmap, home, SIZE);
}

/* Without this, the other checks would also pass where nothing is cached. */
static void cached(void)
{
    /* A registration is made anew when a rail is added. */
    if (getenv("TWO_DEVICES"))
        wait_until_striped();
    map(home, SIZE);
    expect_caching = !reference;
    transfer_until_cached(home, 4);
    CALL(munmap, home, SIZE);
}

static void unmap_all(char *buffer)
{
    CALL(munmap, buffer, SIZE);
    map(buffer, SIZE);
}

static void unmap_one_page(char *buffer)
{
    CALL(munmap, buffer + SIZE / 2, PAGE);
    map(buffer + SIZE / 2, PAGE);
}

static void unmapped(void)
{
    survive_at_home(unmap_all);
    survive_at_home(unmap_one_page);
}

static void map_over_all(char *buffer)
{
    CALL(mmap, buffer, SIZE, READ_WRITE, ANONYMOUS | MAP_FIXED, -1, (off_t)0);
}

static void map_over_last_page(char *buffer)
{
    CALL(mmap, buffer + SIZE - PAGE, PAGE, READ_WRITE, ANONYMOUS | MAP_FIXED, -1, (off_t)0);
}

static void mapped_over(void)
{
    survive_at_home(map_over_all);
    survive_at_home(map_over_last_page);
}

static void move_away(char *buffer)
{
    CALL(mremap, buffer, SIZE, SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, buffer + 4 * SIZE);
    map(buffer, SIZE);
    transfer(buffer);
    CALL(munmap, buffer + 4 * SIZE, SIZE);
}

static void move_onto(char *buffer)
{
    map(buffer + 4 * SIZE, SIZE);
    CALL(mremap, buffer + 4 * SIZE, SIZE, SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, buffer);
}

static void shrink_and_grow(char *buffer)
{
    CALL(mremap, buffer, SIZE, SIZE / 2, 0);
    CALL(mremap, buffer, SIZE / 2, SIZE, 0);
}

static void remapped(void)
{
    survive_at_home(move_away);
    survive_at_home(move_onto);
    survive_at_home(shrink_and_grow);
}

static void discard_all(char *buffer)
{
    CALL(madvise, buffer, SIZE, MADV_DONTNEED);
}

static void discard_first_page(char *buffer)
{
    CALL(madvise, buffer, PAGE, MADV_DONTNEED);
}

static void discarded(void)
{
    survive_at_home(discard_all);
    survive_at_home(discard_first_page);
}

static void lower_and_raise_break(char *buffer)
{
    require(sbrk(0) == buffer + SIZE, "malloc has moved the break");
    CALL(brk, buffer);
    CALL(brk, buffer + SIZE);
}

static void program_break(void)
{
    /* malloc gets room below the buffer, and keeps it. */
    mallopt(M_TRIM_THRESHOLD, 1 << 30);
    mallopt(M_MMAP_THRESHOLD, 32 * MIB);
    void *volatile room = malloc(16 * MIB);
    free(room);
    char *buffer = (char *)(((uintptr_t)sbrk(0) + PAGE - 1) & ~(PAGE - 1));
    CALL(brk, buffer + SIZE);
    survive(buffer, lower_and_raise_break);
}

static void attach_segment(char *buffer)
{
    int segment = CALL(shmget, IPC_PRIVATE, SIZE, 0600);
    CALL(shmat, segment, buffer, SHM_REMAP);
    CALL(shmctl, segment, IPC_RMID, NULL);
}

/* Private memory comes back afterwards, so that the next round again starts from a cached range. */
static void attach_and_detach(char *buffer)
{
    attach_segment(buffer);
    transfer(buffer);
    attach_segment(buffer);
    transfer(buffer);
    CALL(shmdt, buffer);
    map(buffer, SIZE);
}

static void segments(void)
{
    survive_at_home(attach_and_detach);
}

static int file;

static void punch_hole(char *buffer)
{
    (void)buffer;
    CALL(fallocate, file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)PAGE, (off_t)SIZE / 2);
}

static void truncate_and_extend(char *buffer)
{
    (void)buffer;
    CALL(ftruncate, file, (off_t)0);
    CALL(ftruncate, file, (off_t)SIZE);
}

static void shared_file(void)
{
    file = CALL(memfd_create, "buffer", 0);
    truncate_and_extend(NULL);
    CALL(mmap, home, SIZE, READ_WRITE, MAP_SHARED | MAP_FIXED_NOREPLACE, file, (off_t)0);
    bool expected_caching = expect_caching;
    expect_caching = false;
    /* Enough uses for the cache to consider the buffer. */
    for (int round = 0; round < 2; round++)
        transfer(home);
    survive(home, punch_hole);
    survive(home, truncate_and_extend);
    expect_caching = expected_caching;
    CALL(munmap, home, SIZE);
    close(file);
}

static void *unmap_home(void *unused)
{
    succeeded("munmap", syscall(SYS_munmap, home, SIZE));
    return unused;
}

/* The address is free again before anyone is told that it was unmapped. */
static void taken_at_once(void)
{
    map(home, SIZE);
    for (int round = 0; round < 10 * volume; round++) {
        pthread_t thread;
        warm_cache(home);
        require(pthread_create(&thread, NULL, unmap_home, NULL) == 0, "cannot start a thread");
        while (syscall(SYS_mmap, home, SIZE, READ_WRITE, ANONYMOUS | MAP_FIXED_NOREPLACE, -1, (off_t)0) == -1)
            sched_yield();
        transfer(home);
        pthread_join(thread, NULL);
    }
    CALL(munmap, home, SIZE);
}

/* mremap refuses a range that has been split into several mappings. */
static void own_calls(void)
{
    map(home, 3 * SIZE);
    warm_cache(home + SIZE);
    CALL(mremap, home, 3 * SIZE, 6 * SIZE, 0);
    warm_cache(home + 4 * SIZE);
    CALL(mprotect, home, 6 * SIZE, PROT_READ);
    CALL(mprotect, home, 6 * SIZE, READ_WRITE);
    CALL(madvise, home, 6 * SIZE, MADV_DONTNEED);
    require(!home[SIZE + 1] && !home[4 * SIZE + 1], "discarded pages are not empty");
    transfer(home + SIZE);
    CALL(munmap, home, 6 * SIZE);
}

/* While the child lives, a write makes the kernel copy the page, which may part it from its registration. */
static void forked(void)
{
    int alive[2], status;
    char line[16] = "";
    map(home, SIZE);
    warm_cache(home);
    fill(home, SIZE, 1);
    CALL(pipe2, alive, 0);
    pid_t child = succeeded("fork", fork());
    if (child == 0) {
        close(alive[1]);
        require(read(alive[0], line, 1) == 0, "the pipe did not close");
        verify(home, SIZE, 1);
        CALL(munmap, home, SIZE);
        _exit(0);
    }
    transfer(home);
    close(alive[0]);
    close(alive[1]);
    require(waitpid(child, &status, 0) == child && status == 0, "the child ended with status %#x", status);
    transfer(home);

    require(WEXITSTATUS(system("exit 7")) == 7, "system() lost the status");
    FILE *output = popen("echo hello", "r");
    transfer(home);
    require(output && fgets(line, sizeof line, output) && !strcmp(line, "hello\n") && pclose(output) == 0,
            "popen() lost the output");
    CALL(munmap, home, SIZE);
}

int main(int argc, char **argv)
{
    static const struct check checks[] = {
        {"cached", cached},           {"munmap", unmapped},           {"map-fixed", mapped_over},
        {"mremap", remapped},         {"madvise", discarded},         {"brk", program_break},
        {"shmat", segments},          {"shared-file", shared_file},   {"own-calls", own_calls},
        {"fork", forked},             {"taken-at-once", taken_at_once},
    };
    confine();
    return run_checks(argc, argv, checks, LENGTH(checks), MPI_THREAD_FUNNELED);
}
