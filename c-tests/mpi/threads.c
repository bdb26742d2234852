/* MPI_THREAD_MULTIPLE. As a job's first check, `messages` has the threads race to make first contact. */
#include <pthread.h>

#include "check.h"

enum { THREADS = 8, SLOT = 20000 };

static pthread_barrier_t start_line;
static MPI_Win windows[THREADS];

static void in_threads(void *(*work)(void *))
{
    pthread_t threads[THREADS];
    pthread_barrier_init(&start_line, NULL, THREADS);
    for (intptr_t thread = 0; thread < THREADS; thread++)
        require(pthread_create(&threads[thread], NULL, work, (void *)thread) == 0, "cannot start a thread");
    for (int thread = 0; thread < THREADS; thread++)
        pthread_join(threads[thread], NULL);
    pthread_barrier_destroy(&start_line);
}

static int rounds(void)
{
    return 6 * volume;
}

static void *pass_messages(void *argument)
{
    static const size_t lengths[] = {8, 0, 300, 5000, 20000, 200000};
    int thread = (intptr_t)argument;
    pthread_barrier_wait(&start_line);
    for (int round = 0; round < rounds(); round++) {
        int distance = 1 + (thread + round) % (ranks - 1);
        shift(MPI_COMM_WORLD, (rank + distance) % ranks, (rank + ranks - distance) % ranks,
              lengths[(thread + round) % LENGTH(lengths)], round * THREADS + thread);
    }
    return NULL;
}

static void messages(void)
{
    require(ranks > 1, "this needs a peer");
    unsigned long long before = counter("messages_sent");
    in_threads(pass_messages);
    require_growth("messages_sent", before, THREADS * rounds());
}

static void *put_and_get(void *argument)
{
    int thread = (intptr_t)argument;
    MPI_Win window = windows[thread];
    char *out = allocate(SLOT), *in = allocate(SLOT);
    pthread_barrier_wait(&start_line);
    for (int round = 0; round < rounds(); round++) {
        fill(out, SLOT, seed_of(thread, round));
        MPI_Put(out, SLOT, MPI_BYTE, next, thread * SLOT, SLOT, MPI_BYTE, window);
        MPI_Win_flush(next, window);
        MPI_Get(in, SLOT, MPI_BYTE, next, thread * SLOT, SLOT, MPI_BYTE, window);
        MPI_Win_flush(next, window);
        verify(in, SLOT, seed_of(thread, round));
    }
    free(in);
    free(out);
    return NULL;
}

static void share_windows(int count)
{
    unsigned long long before = counter("puts");
    char *memory = allocate(THREADS * SLOT);
    for (int index = 0; index < count; index++) {
        MPI_Win_create(memory, THREADS * SLOT, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &windows[index]);
        MPI_Win_lock_all(0, windows[index]);
    }
    for (int thread = count; thread < THREADS; thread++)
        windows[thread] = windows[thread % count];
    in_threads(put_and_get);
    for (int index = 0; index < count; index++) {
        MPI_Win_unlock_all(windows[index]);
        MPI_Win_free(&windows[index]);
    }
    require_growth("puts", before, THREADS * rounds());
    free(memory);
}

static void one_sided(void)
{
    share_windows(1);
}

static void window_each(void)
{
    share_windows(THREADS);
}

int main(int argc, char **argv)
{
    static const struct check checks[] = {{"messages", messages}, {"one-sided", one_sided}, {"window-each", window_each}};
    return run_checks(argc, argv, checks, LENGTH(checks), MPI_THREAD_MULTIPLE);
}
