/* The life cycle of requests: freeing, Fortran handles, and every way to complete one. */
#include "pair.h"

static void free_active_request(size_t size, bool is_persistent)
{
    MPI_Request request;
    char *buffer = is_sender ? create_payload(size, 0) : create_guarded_buffer(size);
    if (is_sender) {
        receive_token();
        (is_persistent ? MPI_Ssend_init : MPI_Issend)(buffer, size, MPI_BYTE, peer, 0, WORLD, &request);
    } else {
        (is_persistent ? MPI_Recv_init : MPI_Irecv)(buffer, size, MPI_BYTE, peer, 0, WORLD, &request);
    }
    if (is_persistent)
        MPI_Start(&request);
    MPI_Request_free(&request);
    require(request == MPI_REQUEST_NULL, "MPI_Request_free left its handle");
    if (is_sender) {
        receive_token();
        free(buffer);
        return;
    }
    send_token();
    /* Only the bytes tell when a freed receive is complete. The probes drive progress. */
    char *expected = allocate(size);
    fill(expected, size, seed_of(peer, 0));
    for (double start = now(); memcmp(buffer, expected, size);) {
        require(now() - start < 40, "a freed receive of %zu bytes did not complete in 40 s", size);
        require_no_message(WORLD);
    }
    send_token();
    shift(MPI_COMM_SELF, 0, 0, size, 0);
    consume_payload(buffer, size, peer, 0);
    free(expected);
}

static void check_request_free(void)
{
    FOR_EACH(size_t, size, protocol_sizes)
        for (int is_persistent = 0; is_persistent < 2; is_persistent++) {
            free_active_request(size, is_persistent);
            shift(WORLD, peer, peer, size, 1);
            synchronize_pair();
        }
}

static void check_fortran_handles(void)
{
    MPI_Fint largest_handle = 0;
    for (int round = 0; round < 100; round++) {
        size_t size = protocol_sizes[round % 10 % LENGTH(protocol_sizes)];
        char *buffer = is_sender ? create_payload(size, round) : create_guarded_buffer(size);
        MPI_Request request;
        MPI_Status status;
        MPI_Fint handle;
        if (is_sender) {
            MPI_Isend(buffer, size, MPI_BYTE, peer, round, WORLD, &request);
        } else {
            MPI_Message message;
            MPI_Mprobe(peer, round, WORLD, &message, MPI_STATUS_IGNORE);
            handle = MPI_Message_c2f(message);
            require(MPI_Message_f2c(handle) == message, "the Fortran handle %d is of another message", handle);
            largest_handle = handle > largest_handle ? handle : largest_handle;
            MPI_Imrecv(buffer, size, MPI_BYTE, &message, &request);
        }
        handle = MPI_Request_c2f(request);
        require(MPI_Request_c2f(request) == handle && MPI_Request_f2c(handle) == request,
                "the Fortran handle %d is of another request", handle);
        largest_handle = handle > largest_handle ? handle : largest_handle;
        MPI_Wait(&request, &status);
        is_sender ? free(buffer) : consume_message(buffer, &status, size, round);
    }
    require(largest_handle < 50, "Fortran handles are not reused: they reached %d", largest_handle);
}

enum completion { WAIT, WAITANY, WAITSOME, WAITALL, TEST, TESTANY, TESTSOME, TESTALL, GET_STATUS, COMPLETION_COUNT };
enum { NULL_INDEX, INACTIVE_INDEX, GENERALIZED_INDEX, RECEIVE_INDEX, SEND_INDEX, REQUEST_COUNT };
enum { GENERALIZED_TAG = 77 };

static int query_generalized(void *state, MPI_Status *status)
{
    (void)state;
    status->MPI_SOURCE = 0;
    status->MPI_TAG = GENERALIZED_TAG;
    MPI_Status_set_cancelled(status, 0);
    return MPI_Status_set_elements(status, MPI_BYTE, 5);
}

static int free_generalized(void *free_count)
{
    ++*(int *)free_count;
    return MPI_SUCCESS;
}

static int cancel_generalized(void *state, int is_complete)
{
    (void)state, (void)is_complete;
    fail("a generalized request was cancelled");
}

/* Makes one call, and stores the status of each request that it completed. Returns whether any may remain. */
static bool complete_requests(enum completion completion, MPI_Request *requests, MPI_Status *statuses)
{
    MPI_Status found[REQUEST_COUNT];
    int indexes[REQUEST_COUNT], count, is_complete = 1;
    switch (completion) {
    case WAITALL:
        MPI_Waitall(REQUEST_COUNT, requests, statuses);
        return false;
    case TESTALL:
        MPI_Testall(REQUEST_COUNT, requests, &is_complete, statuses);
        return !is_complete;
    case WAITANY:
    case TESTANY:
        if (completion == WAITANY)
            MPI_Waitany(REQUEST_COUNT, requests, indexes, found);
        else
            MPI_Testany(REQUEST_COUNT, requests, indexes, &is_complete, found);
        count = !is_complete ? 0 : indexes[0] == MPI_UNDEFINED ? MPI_UNDEFINED : 1;
        break;
    case WAITSOME:
    case TESTSOME:
        (completion == WAITSOME ? MPI_Waitsome : MPI_Testsome)(REQUEST_COUNT, requests, &count, indexes, found);
        break;
    default:
        for (int index = 0; index < REQUEST_COUNT; index++) {
            for (is_complete = 0; completion == TEST && !is_complete;)
                MPI_Test(&requests[index], &is_complete, &statuses[index]);
            while (completion == GET_STATUS && !is_complete)
                MPI_Request_get_status(requests[index], &is_complete, &statuses[index]);
            MPI_Wait(&requests[index], completion == WAIT ? &statuses[index] : MPI_STATUS_IGNORE);
        }
        return false;
    }
    for (int index = 0; count != MPI_UNDEFINED && index < count; index++) {
        require(indexes[index] > INACTIVE_INDEX, "call %d completed the inactive request %d", completion, indexes[index]);
        statuses[indexes[index]] = found[index];
    }
    return count != MPI_UNDEFINED;
}

static void complete_mixed_requests(enum completion completion, size_t size)
{
    MPI_Request requests[REQUEST_COUNT] = {[NULL_INDEX] = MPI_REQUEST_NULL};
    MPI_Status statuses[REQUEST_COUNT] = {0};
    char *out = create_payload(size, completion), *in = create_guarded_buffer(size);
    int free_count = 0;
    MPI_Recv_init(NULL, 0, MPI_BYTE, peer, 0, WORLD, &requests[INACTIVE_INDEX]);
    MPI_Grequest_start(query_generalized, free_generalized, cancel_generalized, &free_count, &requests[GENERALIZED_INDEX]);
    MPI_Irecv(in, size, MPI_BYTE, peer, completion, WORLD, &requests[RECEIVE_INDEX]);
    MPI_Isend(out, size, MPI_BYTE, peer, completion, WORLD, &requests[SEND_INDEX]);
    MPI_Grequest_complete(requests[GENERALIZED_INDEX]);
    while (complete_requests(completion, requests, statuses)) {}

    for (int index = 0; index < REQUEST_COUNT; index++)
        require((requests[index] == MPI_REQUEST_NULL) == (index != INACTIVE_INDEX), "call %d left request %d in the wrong state",
                completion, index);
    if (completion != WAITANY && completion != WAITSOME && completion != TESTANY && completion != TESTSOME) {
        verify_status(&statuses[NULL_INDEX], MPI_ANY_SOURCE, MPI_ANY_TAG, 0);
        verify_status(&statuses[INACTIVE_INDEX], MPI_ANY_SOURCE, MPI_ANY_TAG, 0);
    }
    verify_status(&statuses[GENERALIZED_INDEX], 0, GENERALIZED_TAG, 5);
    require(free_count == 1, "call %d freed the generalized request %d times", completion, free_count);
    consume_message(in, &statuses[RECEIVE_INDEX], size, completion);
    MPI_Request_free(&requests[INACTIVE_INDEX]);
    free(out);
}

static void check_completion(void)
{
    FOR_EACH(size_t, size, protocol_sizes)
        for (enum completion completion = 0; completion < COMPLETION_COUNT; completion++)
            complete_mixed_requests(completion, size);

    MPI_Request requests[2];
    MPI_Status statuses[2];
    MPI_Irecv(NULL, 0, MPI_BYTE, MPI_PROC_NULL, 0, WORLD, &requests[0]);
    MPI_Isend(NULL, 0, MPI_BYTE, MPI_PROC_NULL, 0, WORLD, &requests[1]);
    MPI_Waitall(2, requests, statuses);
    verify_status(&statuses[0], MPI_PROC_NULL, MPI_ANY_TAG, 0);
}
