/* The measures of speed.c that show whether unrelated entries in the matching queues slow a message down. */
#ifndef SPEED_MATCHING_H
#define SPEED_MATCHING_H

#include "speed_timing.h"

enum { QUEUE_DEPTH = 1000, FIRST_QUEUED_TAG = 100, ALTERNATION_COUNT = 4 };

static struct queue_load {
    const char *description;
    bool is_posted;
    /* Otherwise the entries are on MPI_COMM_WORLD, with the rank itself as their source. */
    bool uses_other_communicator;
    bool is_wildcard;
} queue_load;
static MPI_Comm other_communicator;
static uint64_t queued_words[2][QUEUE_DEPTH];
static MPI_Request queued_requests[2][QUEUE_DEPTH];

static int get_queued_peer(void)
{
    return queue_load.uses_other_communicator ? next : rank;
}

static void start_queued_requests(bool is_receive)
{
    MPI_Comm comm = queue_load.uses_other_communicator ? other_communicator : MPI_COMM_WORLD;
    for (int index = 0; index < QUEUE_DEPTH; index++) {
        uint64_t *word = &queued_words[is_receive][index];
        MPI_Request *request = &queued_requests[is_receive][index];
        *word = is_receive ? 0 : seed_of(rank, index);
        if (!is_receive)
            MPI_Isend(word, 1, MPI_UINT64_T, get_queued_peer(), FIRST_QUEUED_TAG + index, comm, request);
        else if (queue_load.is_wildcard)
            MPI_Irecv(word, 1, MPI_UINT64_T, MPI_ANY_SOURCE, MPI_ANY_TAG, comm, request);
        else
            MPI_Irecv(word, 1, MPI_UINT64_T, get_queued_peer(), FIRST_QUEUED_TAG + index, comm, request);
    }
}

static void fill_queue(void)
{
    start_queued_requests(queue_load.is_posted);
    /* Its messages follow the unexpected ones, which have then arrived. */
    MPI_Barrier(MPI_COMM_WORLD);
}

static void drain_queue(void)
{
    start_queued_requests(!queue_load.is_posted);
    for (int side = 0; side < 2; side++)
        MPI_Waitall(QUEUE_DEPTH, queued_requests[side], MPI_STATUSES_IGNORE);
    for (int index = 0; index < QUEUE_DEPTH; index++)
        require(queued_words[true][index] == seed_of(get_queued_peer(), index), "queued message %d is wrong", index);
    MPI_Barrier(MPI_COMM_WORLD);
}

/* Each sample alternates between empty and full queues, so that a change in the machine's speed falls on both. */
static void measure_matching(void)
{
    char name[128];
    snprintf(name, sizeof name, "latency with %d %s", QUEUE_DEPTH, queue_load.description);
    unsigned long long initial_count = count_operations();
    struct stepper stepper = {round_trip, 0};
    long batch_lengths[2] = {1, 1};
    for (int sample = 0; sample < get_sample_count(); sample++) {
        pass_turn();
        double step_times[2] = {0, 0};
        for (int batch = 0; batch < 2 * ALTERNATION_COUNT; batch++) {
            bool is_full = batch % 2;
            if (is_full)
                fill_queue();
            time_batch(&stepper, batch_lengths[is_full] / 4 + 1);
            step_times[is_full] += time_long_batch(&stepper, &batch_lengths[is_full], get_min_sample_time() / 8);
            if (is_full)
                drain_queue();
        }
        print_sample(name, step_times[true] / step_times[false], "ratio to none");
    }
    verify_transport(initial_count, stepper.step_count);
    verify_first_message();
}

static void run_matching(void)
{
    static const struct queue_load loads[] = {
        {"receives from another source", .is_posted = true},
        {"receives on another communicator", .is_posted = true, .uses_other_communicator = true},
        {"wildcard receives on another communicator", true, .uses_other_communicator = true, .is_wildcard = true},
        {"unexpected messages from another source", .is_posted = false},
        {"unexpected messages on another communicator", .is_posted = false, .uses_other_communicator = true},
    };
    MPI_Comm_dup(MPI_COMM_WORLD, &other_communicator);
    for (size_t index = 0; index < LENGTH(loads); index++) {
        queue_load = loads[index];
        FOR_SIZES(1, measure_matching, 8);
    }
    MPI_Comm_free(&other_communicator);
}

#endif
