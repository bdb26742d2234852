/* Two ranks of which one sends and one receives, and the messages that they verify. */
#ifndef PAIR_H
#define PAIR_H

#include "../check.h"

#define WORLD MPI_COMM_WORLD

enum { GUARD_SIZE = 64, GUARD_BYTE = 0xa5, TOKEN_TAG = 1 };
enum arrival { EXPECTED, UNEXPECTED };

/* One size for each protocol: inline, one frame, several frames, rendezvous. */
static const size_t protocol_sizes[] = {8, 3000, 40000, 300000};

static int peer;
static bool is_sender;
/* Carries the tokens, so that no wildcard receive of a check matches one. */
static MPI_Comm control = MPI_COMM_NULL;

#define FOR_EACH(type, item, array) \
    for (const type *item##_cursor = (array); item##_cursor < (array) + LENGTH(array); item##_cursor++) \
        for (type item = *item##_cursor, *item##_once = &item; item##_once; item##_once = NULL)

static inline void send_token(void)
{
    MPI_Send(NULL, 0, MPI_BYTE, peer, TOKEN_TAG, control);
}

static inline void receive_token(void)
{
    MPI_Recv(NULL, 0, MPI_BYTE, peer, TOKEN_TAG, control, MPI_STATUS_IGNORE);
}

static inline void synchronize_pair(void)
{
    MPI_Sendrecv(NULL, 0, MPI_BYTE, peer, TOKEN_TAG, NULL, 0, MPI_BYTE, peer, TOKEN_TAG, control, MPI_STATUS_IGNORE);
}

/* The payload that this rank sends with `tag`. */
static inline char *create_payload(size_t size, int tag)
{
    char *buffer = allocate(size);
    fill(buffer, size, seed_of(rank, tag));
    return buffer;
}

/* A receive buffer of `size` bytes and a guard after them. */
static inline char *create_guarded_buffer(size_t size)
{
    return memset(allocate(size + GUARD_SIZE), GUARD_BYTE, size + GUARD_SIZE);
}

static inline void verify_untouched(const char *buffer, size_t start, size_t end)
{
    for (size_t offset = start; offset < end; offset++)
        require(buffer[offset] == (char)GUARD_BYTE, "byte %zu was overwritten, outside the %zu received", offset, start);
}

static inline bool is_cancelled(const MPI_Status *status)
{
    int flag;
    MPI_Test_cancelled(status, &flag);
    return flag;
}

static inline void verify_status(const MPI_Status *status, int source, int tag, size_t size)
{
    MPI_Count count;
    MPI_Get_elements_x(status, MPI_BYTE, &count);
    require(status->MPI_SOURCE == source && status->MPI_TAG == tag && (size_t)count == size,
            "the status has source %d, tag %d and %lld bytes; expected %d, %d and %zu", status->MPI_SOURCE,
            status->MPI_TAG, (long long)count, source, tag, size);
    require(!is_cancelled(status), "the status of tag %d is marked as cancelled", tag);
}

/* Verifies a guarded buffer that holds `create_payload(size, tag)` of the world rank `source`, and frees it. */
static inline void consume_payload(char *buffer, size_t size, int source, int tag)
{
    verify(buffer, size, seed_of(source, tag));
    verify_untouched(buffer, size, size + GUARD_SIZE);
    free(buffer);
}

static inline void consume_message(char *buffer, const MPI_Status *status, size_t size, int tag)
{
    verify_status(status, peer, tag, size);
    consume_payload(buffer, size, peer, tag);
}

static inline void send_message(size_t size, int tag)
{
    char *buffer = create_payload(size, tag);
    MPI_Send(buffer, size, MPI_BYTE, peer, tag, WORLD);
    /* A send that completed too early delivers this. */
    explicit_bzero(buffer, size);
    free(buffer);
}

static inline void receive_message(size_t size, int tag)
{
    MPI_Status status;
    char *buffer = create_guarded_buffer(size);
    MPI_Recv(buffer, size, MPI_BYTE, peer, tag, WORLD, &status);
    consume_message(buffer, &status, size, tag);
}

static inline void require_pending(MPI_Request *request, const char *description)
{
    for (int attempt = 0, is_complete; attempt < 20; attempt++) {
        MPI_Test(request, &is_complete, MPI_STATUS_IGNORE);
        require(!is_complete, "%s completed before it was matched", description);
    }
}

static inline void require_no_message(MPI_Comm comm)
{
    int is_found;
    MPI_Status status;
    MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, comm, &is_found, &status);
    require(!is_found, "an extra message from rank %d has tag %d", status.MPI_SOURCE, status.MPI_TAG);
}

static inline void require_error_class(int code, int expected, const char *call)
{
    int class;
    MPI_Error_class(code, &class);
    require(class == expected, "%s gave error class %d; expected %d", call, class, expected);
}

/* The receiver's half of ordering a send against its receive; the sender calls `wait_for_receiver`. */
static inline void post_receive(void *buffer, int count, MPI_Datatype type, int tag, enum arrival arrival, MPI_Request *request)
{
    if (arrival == UNEXPECTED)
        MPI_Probe(peer, tag, WORLD, MPI_STATUS_IGNORE);
    MPI_Irecv(buffer, count, type, peer, tag, WORLD, request);
    if (arrival == EXPECTED)
        send_token();
}

static inline void wait_for_receiver(enum arrival arrival)
{
    if (arrival == EXPECTED)
        receive_token();
}

#endif
