/* The one-sided measures of speed.c. Rank 1 is the target, and waits in the broadcast that ends each batch. */
#ifndef SPEED_ONE_SIDED_H
#define SPEED_ONE_SIDED_H

#include "speed_timing.h"

enum { OPERATIONS_PER_FLUSH = 64 };

static MPI_Win window;

static void put(uint64_t step)
{
    (void)step;
    if (rank == 0) {
        MPI_Put(out, size, MPI_BYTE, 1, 0, size, MPI_BYTE, window);
        MPI_Win_flush(1, window);
    }
}

static void get(uint64_t step)
{
    (void)step;
    if (rank == 0) {
        MPI_Get(in, size, MPI_BYTE, 1, 0, size, MPI_BYTE, window);
        MPI_Win_flush(1, window);
    }
}

static void fetch_and_add(uint64_t step)
{
    uint64_t one = 1, fetched;
    if (rank == 0) {
        MPI_Fetch_and_op(&one, &fetched, MPI_UINT64_T, 1, 0, MPI_SUM, window);
        MPI_Win_flush(1, window);
        require(fetched == step, "a wrong count was fetched");
    }
}

static void measure_one_sided(void)
{
    MPI_Win_create(in, size, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    MPI_Win_lock_all(0, window);
    if (size == 8)
        time_steps("fetch-and-op", fetch_and_add, 1, "us");
    time_steps("put", put, 1, "us");
    time_steps("get", get, 1, "us");
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
    verify(in, size, seed_of(0, 0));
}

static void one_sided(void)
{
    FOR_SIZES(1, measure_one_sided, 8, MIB);
}

static void stream_puts(uint64_t step)
{
    (void)step;
    if (rank == 0) {
        for (int slot = 0; slot < OPERATIONS_PER_FLUSH; slot++)
            MPI_Put(out + slot * size, size, MPI_BYTE, 1, slot * size, size, MPI_BYTE, window);
        MPI_Win_flush(1, window);
    }
}

static void stream_gets(uint64_t step)
{
    (void)step;
    if (rank == 0) {
        for (int slot = 0; slot < OPERATIONS_PER_FLUSH; slot++)
            MPI_Get(in + slot * size, size, MPI_BYTE, 1, slot * size, size, MPI_BYTE, window);
        MPI_Win_flush(1, window);
    }
}

static void measure_streaming_put_get(void)
{
    MPI_Win_create(in, OPERATIONS_PER_FLUSH * size, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    MPI_Win_lock_all(0, window);
    time_steps("streaming put", stream_puts, OPERATIONS_PER_FLUSH * size / 1e6, "MB/s");
    time_steps("streaming get", stream_gets, OPERATIONS_PER_FLUSH * size / 1e6, "MB/s");
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
    /* Rank 1 holds what rank 0 put, and rank 0 has read it back. */
    verify(in, OPERATIONS_PER_FLUSH * size, seed_of(0, 0));
}

static void run_streaming_put_get(void)
{
    FOR_SIZES(OPERATIONS_PER_FLUSH, measure_streaming_put_get, KIB, 2 * KIB, 4 * KIB, 8 * KIB, 16 * KIB, 32 * KIB);
}

#endif
