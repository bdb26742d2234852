/* MPI_THREAD_MULTIPLE: threads that wait, probe and complete each other's requests. */
#include <pthread.h>
#include <stdatomic.h>

#include "pair.h"

enum { THREAD_COUNT = 4 };

static void run_in_threads(void *(*work)(void *))
{
    pthread_t threads[THREAD_COUNT];
    for (intptr_t index = 0; index < THREAD_COUNT; index++)
        require(pthread_create(&threads[index], NULL, work, (void *)index) == 0, "cannot start thread %d", (int)index);
    for (int index = 0; index < THREAD_COUNT; index++)
        pthread_join(threads[index], NULL);
}

static int get_thread_round_count(void)
{
    return 9 + 2 * volume;
}

static size_t get_size_of_tag(int tag)
{
    return protocol_sizes[tag / THREAD_COUNT % LENGTH(protocol_sizes)];
}

static void *exchange_in_thread(void *argument)
{
    for (int round = 0; round < get_thread_round_count(); round++) {
        int tag = round * THREAD_COUNT + (intptr_t)argument;
        size_t size = get_size_of_tag(tag);
        if (is_sender)
            send_in_mode(round % 3 ? STANDARD : SYNCHRONOUS, round % 2, size, tag);
        else
            receive_message(size, tag);

        MPI_Request requests[REQUEST_COUNT] = {MPI_REQUEST_NULL, MPI_REQUEST_NULL, MPI_REQUEST_NULL};
        MPI_Status statuses[REQUEST_COUNT];
        char *out = create_payload(size, tag), *in = create_guarded_buffer(size);
        MPI_Irecv(in, size, MPI_BYTE, peer, tag, WORLD, &requests[RECEIVE_INDEX]);
        MPI_Isend(out, size, MPI_BYTE, peer, tag, WORLD, &requests[SEND_INDEX]);
        while (complete_requests(round % COMPLETION_COUNT, requests, statuses)) {}
        consume_message(in, &statuses[RECEIVE_INDEX], size, tag);
        free(out);
    }
    return NULL;
}

static void check_thread_waits(void)
{
    run_in_threads(exchange_in_thread);
}

static atomic_int *receive_counts;

static void *probe_in_thread(void *argument)
{
    for (int round = 0; round < get_thread_round_count(); round++) {
        int tag = round * THREAD_COUNT + (intptr_t)argument;
        if (is_sender) {
            send_message(get_size_of_tag(tag), tag);
            continue;
        }
        MPI_Message message;
        MPI_Status status;
        wait_for_message(round % 2 ? MPROBE : IMPROBE, MPI_ANY_SOURCE, MPI_ANY_TAG, &message, &status);
        tag = status.MPI_TAG;
        require(tag >= 0 && tag < get_thread_round_count() * THREAD_COUNT && receive_counts[tag]++ == 0,
                "tag %d was not sent, or was matched twice", tag);
        size_t size = get_size_of_tag(tag);
        char *buffer = create_guarded_buffer(size);
        MPI_Mrecv(buffer, size, MPI_BYTE, &message, &status);
        consume_message(buffer, &status, size, tag);
    }
    return NULL;
}

static void check_thread_probes(void)
{
    receive_counts = allocate(get_thread_round_count() * THREAD_COUNT * sizeof *receive_counts);
    run_in_threads(probe_in_thread);
    free(receive_counts);
}

static MPI_Request generalized_request;

/* Thread 0 ends the waits of the others, without any traffic from another rank. */
static void *wake_in_thread(void *argument)
{
    const size_t size = 300000;
    MPI_Status status;
    char *buffer = argument ? create_guarded_buffer(size) : create_payload(size, 0);
    switch ((intptr_t)argument) {
    case 0:
        usleep(50000);
        MPI_Grequest_complete(generalized_request);
        MPI_Ssend(buffer, size, MPI_BYTE, rank, 2, WORLD);
        MPI_Send(buffer, size, MPI_BYTE, rank, 3, WORLD);
        free(buffer);
        break;
    case 1:
        MPI_Wait((MPI_Request[]){generalized_request}, &status);
        verify_status(&status, 0, GENERALIZED_TAG, 5);
        free(buffer);
        break;
    case 3:
        MPI_Probe(rank, 3, WORLD, MPI_STATUS_IGNORE);
        /* fall through */
    default:
        MPI_Recv(buffer, size, MPI_BYTE, rank, (intptr_t)argument, WORLD, &status);
        verify_status(&status, rank, (intptr_t)argument, size);
        consume_payload(buffer, size, rank, 0);
    }
    return NULL;
}

static void check_thread_wakeups(void)
{
    int free_count = 0;
    MPI_Grequest_start(query_generalized, free_generalized, cancel_generalized, &free_count, &generalized_request);
    run_in_threads(wake_in_thread);
    require(free_count == 1, "the generalized request was freed %d times", free_count);
}
