/* The collective measures of speed.c. None has 0 B, for which Open MPI returns without sending. */
#ifndef SPEED_COLLECTIVES_H
#define SPEED_COLLECTIVES_H

#include "speed_timing.h"

#define COLLECTIVE_SIZES 8, 256, 4 * KIB
#define EXTRA_COLLECTIVE_SIZES 16 * KIB, 64 * KIB

static void reduce_words(uint64_t step)
{
    uint64_t *terms = (uint64_t *)out, *sums = (uint64_t *)in;
    size_t last = size / 8 - 1;
    terms[last] = step + rank;
    MPI_Allreduce(terms, sums, last + 1, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);
    require(sums[last] == 2 * step + 1, "step %ju has a wrong sum", (uintmax_t)step);
}

static void measure_allreduce(void)
{
    time_steps("allreduce", reduce_words, 1, "us");
    for (size_t offset = 0; offset < size - 8; offset += 8)
        require(*(uint64_t *)(in + offset) == payload_word(seed_of(0, 0), offset) + payload_word(seed_of(1, 0), offset),
                "wrong sum at %zu of %zu bytes", offset, size);
}

static void run_allreduce(void)
{
    FOR_SIZES(1, measure_allreduce, COLLECTIVE_SIZES);
    FOR_EXTRA_SIZES(1, measure_allreduce, EXTRA_COLLECTIVE_SIZES);
}

static void exchange_blocks(uint64_t step)
{
    stamp(out + next * size, step);
    MPI_Alltoall(out, size, MPI_BYTE, in, size, MPI_BYTE, MPI_COMM_WORLD);
    verify_stamp(in + next * size, step);
}

static void measure_alltoall(void)
{
    fill(out + next * size, size, seed_of(rank, 0));
    time_steps("alltoall", exchange_blocks, 1, "us");
    verify(in + next * size, size - 1, seed_of(next, 0));
}

static void run_alltoall(void)
{
    FOR_SIZES(2, measure_alltoall, COLLECTIVE_SIZES, 1);
    FOR_EXTRA_SIZES(2, measure_alltoall, EXTRA_COLLECTIVE_SIZES);
}

/* The root alternates. With one root the broadcasts would overlap, and give a rate instead of a latency. */
static void broadcast_from_each_rank(uint64_t step)
{
    stamp(out, step);
    for (int root = 0; root < 2; root++)
        MPI_Bcast(root == rank ? out : in, size, MPI_BYTE, root, MPI_COMM_WORLD);
    verify_stamp(in, step);
}

static void measure_bcast(void)
{
    time_steps("bcast", broadcast_from_each_rank, 2, "us");
    verify_first_message();
}

static void run_bcast(void)
{
    FOR_SIZES(1, measure_bcast, COLLECTIVE_SIZES, 1);
    FOR_EXTRA_SIZES(1, measure_bcast, EXTRA_COLLECTIVE_SIZES);
}

#endif
