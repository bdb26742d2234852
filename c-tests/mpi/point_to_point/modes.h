/* The send modes, as blocking, nonblocking, persistent and partitioned operations. */
#include "pair.h"

enum mode { STANDARD, SYNCHRONOUS, BUFFERED, READY, MODE_COUNT };

static const struct {
    typeof(MPI_Send) *send;
    typeof(MPI_Isend) *isend, *send_init;
} mode_calls[MODE_COUNT] = {
    {MPI_Send, MPI_Isend, MPI_Send_init},
    {MPI_Ssend, MPI_Issend, MPI_Ssend_init},
    {MPI_Bsend, MPI_Ibsend, MPI_Bsend_init},
    {MPI_Rsend, MPI_Irsend, MPI_Rsend_init},
};

static const size_t mode_sizes[] = {
    0, 1, 8, 239, 255, 256, 257, 4 * KIB - 1, 4 * KIB, 4 * KIB + 1, 16 * KIB - 1, 16 * KIB, 16 * KIB + 1,
    64 * KIB - 32, 64 * KIB - 1, 64 * KIB, 64 * KIB + 1, MIB,
};

static void attach_buffer(size_t size)
{
    MPI_Buffer_attach(allocate(size), size);
}

/* Overwrites the buffer, which shows if MPI_Buffer_detach returned before its messages had left. */
static void detach_buffer(size_t expected_size)
{
    void *buffer;
    int size;
    MPI_Buffer_detach(&buffer, &size);
    require((size_t)size == expected_size, "MPI_Buffer_detach returned %d bytes; expected %zu", size, expected_size);
    explicit_bzero(buffer, size);
    free(buffer);
}

static void send_in_mode(enum mode mode, bool is_blocking, size_t size, int tag)
{
    char *buffer = create_payload(size, tag);
    if (mode == BUFFERED)
        attach_buffer(size + 4 * KIB);
    if (is_blocking) {
        mode_calls[mode].send(buffer, size, MPI_BYTE, peer, tag, WORLD);
    } else {
        MPI_Request request;
        MPI_Status status;
        mode_calls[mode].isend(buffer, size, MPI_BYTE, peer, tag, WORLD, &request);
        MPI_Wait(&request, &status);
        require(request == MPI_REQUEST_NULL && !is_cancelled(&status), "the send of tag %d is live or cancelled", tag);
    }
    explicit_bzero(buffer, size);
    if (mode == BUFFERED)
        detach_buffer(size + 4 * KIB);
    free(buffer);
}

/* The receive buffer is longer than the message for odd tags. */
static void transfer_in_mode(enum mode mode, bool is_blocking, enum arrival arrival, size_t size, int tag)
{
    if (is_sender) {
        wait_for_receiver(arrival);
        send_in_mode(mode, is_blocking, size, tag);
        return;
    }
    size_t capacity = size + tag % 2 * 1000;
    char *buffer = create_guarded_buffer(capacity);
    MPI_Request request;
    MPI_Status status;
    if (is_blocking && arrival == UNEXPECTED) {
        MPI_Probe(peer, tag, WORLD, MPI_STATUS_IGNORE);
        MPI_Recv(buffer, capacity, MPI_BYTE, peer, tag, WORLD, &status);
    } else {
        post_receive(buffer, capacity, MPI_BYTE, tag, arrival, &request);
        MPI_Wait(&request, &status);
    }
    verify_untouched(buffer, size, capacity);
    consume_message(buffer, &status, size, tag);
}

static void check_modes(void)
{
    int tag = 0;
    FOR_EACH(size_t, size, mode_sizes)
        for (enum mode mode = 0; mode < MODE_COUNT; mode++)
            for (int is_blocking = 0; is_blocking < 2; is_blocking++) {
                transfer_in_mode(mode, is_blocking, EXPECTED, size, tag++);
                if (mode != READY)
                    transfer_in_mode(mode, is_blocking, UNEXPECTED, size, tag++);
                tag += is_blocking;
            }
}

static void check_largest_tag(void)
{
    int *largest_tag, is_found;
    MPI_Comm_get_attr(WORLD, MPI_TAG_UB, &largest_tag, &is_found);
    require(is_found && *largest_tag >= 32767, "MPI_TAG_UB is missing or below 32767");
    FOR_EACH(size_t, size, protocol_sizes)
        transfer_in_mode(STANDARD, true, UNEXPECTED, size, *largest_tag);
}

/* Neither the arrival of a synchronous send nor a probe of it may complete it. */
static void check_synchronous(void)
{
    FOR_EACH(size_t, size, mode_sizes) {
        if (is_sender) {
            MPI_Request request;
            char *buffer = create_payload(size, 1);
            MPI_Issend(buffer, size, MPI_BYTE, peer, 1, WORLD, &request);
            receive_token();
            require_pending(&request, "MPI_Issend");
            send_token();
            MPI_Wait(&request, MPI_STATUS_IGNORE);
            MPI_Ssend(buffer, size, MPI_BYTE, peer, 1, WORLD);
            MPI_Send(NULL, 0, MPI_BYTE, peer, 2, WORLD);
            free(buffer);
            continue;
        }
        MPI_Probe(peer, 1, WORLD, MPI_STATUS_IGNORE);
        send_token();
        receive_token();
        receive_message(size, 1);

        MPI_Request after_ssend;
        MPI_Irecv(NULL, 0, MPI_BYTE, peer, 2, WORLD, &after_ssend);
        MPI_Probe(peer, 1, WORLD, MPI_STATUS_IGNORE);
        usleep(2000);
        require_pending(&after_ssend, "MPI_Ssend");
        receive_message(size, 1);
        MPI_Wait(&after_ssend, MPI_STATUS_IGNORE);
    }
}

/* ob1 waits until a buffered send's first fragment has left, so its receiver stays inside MPI. */
static void check_buffered(void)
{
    enum { REPEAT_COUNT = 3 };
    size_t capacity = 64 * KIB;
    FOR_EACH(size_t, size, mode_sizes)
        capacity += REPEAT_COUNT * (size + MPI_BSEND_OVERHEAD);
    /* Open MPI's allocator rounds each message up to a power of two. */
    capacity *= 3;
    int tag = 0;
    if (!is_sender) {
        if (is_pml_verbs()) {
            signal_to(peer);
            wait_outside_mpi(peer, SLEEPING);
        }
        receive_token();
        FOR_EACH(size_t, size, mode_sizes)
            for (int repeat = 0; repeat < REPEAT_COUNT; repeat++)
                receive_message(size, tag++);
        return;
    }
    attach_buffer(capacity);
    if (is_pml_verbs())
        wait_outside_mpi(peer, SLEEPING);
    FOR_EACH(size_t, size, mode_sizes)
        for (int repeat = 0; repeat < REPEAT_COUNT; repeat++, tag++) {
            MPI_Request request = MPI_REQUEST_NULL;
            char *buffer = create_payload(size, tag);
            if (repeat == 0)
                MPI_Bsend(buffer, size, MPI_BYTE, peer, tag, WORLD);
            else if (repeat == 1)
                MPI_Ibsend(buffer, size, MPI_BYTE, peer, tag, WORLD, &request);
            else if (MPI_Bsend_init(buffer, size, MPI_BYTE, peer, tag, WORLD, &request) == MPI_SUCCESS)
                MPI_Start(&request);
            MPI_Wait(&request, MPI_STATUS_IGNORE);
            if (request != MPI_REQUEST_NULL)
                MPI_Request_free(&request);
            explicit_bzero(buffer, size);
            free(buffer);
        }
    if (is_pml_verbs())
        signal_to(peer);
    send_token();
    detach_buffer(capacity);
}

/* The attached buffer holds a few messages, so its space must come back. */
static void check_buffer_reuse(void)
{
    const size_t size = 100000, capacity = MIB;
    if (is_sender)
        attach_buffer(capacity);
    for (int tag = 0; tag < 40; tag++) {
        if (is_sender) {
            char *buffer = create_payload(size, tag);
            MPI_Bsend(buffer, size, MPI_BYTE, peer, tag, WORLD);
            free(buffer);
        } else {
            receive_message(size, tag);
        }
        synchronize_pair();
    }
    if (is_sender)
        detach_buffer(capacity);
}

/* Above its eager limit, ob1 sends a restarted buffered request from the attached buffer, with the old bytes. */
static bool can_restart_buffered(size_t size)
{
    return is_pml_verbs() || size < 4000;
}

/* One request for each mode, restarted with a new payload. Odd rounds use MPI_Startall. */
static void restart_persistent(size_t size)
{
    MPI_Request requests[MODE_COUNT];
    MPI_Status statuses[MODE_COUNT];
    char *buffers[MODE_COUNT];
    for (enum mode mode = 0; mode < MODE_COUNT; mode++) {
        buffers[mode] = create_guarded_buffer(size);
        enum mode used = mode == BUFFERED && !can_restart_buffered(size) ? STANDARD : mode;
        if (is_sender)
            mode_calls[used].send_init(buffers[mode], size, MPI_BYTE, peer, mode, WORLD, &requests[mode]);
        else
            MPI_Recv_init(buffers[mode], size, MPI_BYTE, peer, mode, WORLD, &requests[mode]);
    }
    for (int round = 0; round < 4; round++) {
        if (is_sender) {
            for (enum mode mode = 0; mode < MODE_COUNT; mode++)
                fill(buffers[mode], size, seed_of(mode, round));
            receive_token();
        }
        if (round % 2)
            MPI_Startall(MODE_COUNT, requests);
        else
            for (enum mode mode = 0; mode < MODE_COUNT; mode++)
                MPI_Start(&requests[mode]);
        if (!is_sender)
            send_token();
        MPI_Waitall(MODE_COUNT, requests, statuses);
        for (enum mode mode = 0; mode < MODE_COUNT; mode++) {
            require(requests[mode] != MPI_REQUEST_NULL, "MPI_Waitall freed a persistent request");
            if (is_sender)
                continue;
            verify_status(&statuses[mode], peer, mode, size);
            verify(buffers[mode], size, seed_of(mode, round));
            verify_untouched(buffers[mode], size, size + GUARD_SIZE);
        }
    }
    for (enum mode mode = 0; mode < MODE_COUNT; mode++) {
        MPI_Request_free(&requests[mode]);
        free(buffers[mode]);
    }
}

/* A restart must match the wildcards again, not the previous message's source, tag and length. */
static void restart_persistent_wildcard(void)
{
    const size_t capacity = 300000;
    static const size_t sizes[] = {8, 300000, 0, 40000, 3000};
    char *buffer = allocate(capacity);
    MPI_Request request;
    MPI_Status status;
    MPI_Recv_init(buffer, capacity, MPI_BYTE, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &request);
    for (size_t tag = 0; tag < LENGTH(sizes); tag++) {
        if (is_sender) {
            send_message(sizes[tag], tag);
            continue;
        }
        if (tag % 2)
            MPI_Probe(peer, tag, WORLD, MPI_STATUS_IGNORE);
        MPI_Start(&request);
        MPI_Wait(&request, &status);
        verify_status(&status, peer, tag, sizes[tag]);
        verify(buffer, sizes[tag], seed_of(peer, tag));
    }
    MPI_Request_free(&request);
    free(buffer);
}

/* A buffered request is complete, and so can be restarted, while its earlier messages are still unmatched. */
static void restart_persistent_buffered(size_t size)
{
    char *buffer = allocate(size);
    MPI_Request request;
    if (is_sender) {
        MPI_Bsend_init(buffer, size, MPI_BYTE, peer, 0, WORLD, &request);
        for (int round = 0; round < 3; round++) {
            fill(buffer, size, seed_of(0, round));
            MPI_Start(&request);
            MPI_Wait(&request, MPI_STATUS_IGNORE);
        }
        MPI_Request_free(&request);
        send_token();
    } else {
        receive_token();
        for (int round = 0; round < 3; round++) {
            MPI_Recv(buffer, size, MPI_BYTE, peer, 0, WORLD, MPI_STATUS_IGNORE);
            verify(buffer, size, seed_of(0, round));
        }
    }
    synchronize_pair();
    free(buffer);
}

static void check_persistent(void)
{
    attach_buffer(8 * MIB);
    restart_persistent(0);
    FOR_EACH(size_t, size, protocol_sizes) {
        restart_persistent(size);
        if (can_restart_buffered(size))
            restart_persistent_buffered(size);
    }
    restart_persistent_wildcard();
    detach_buffer(8 * MIB);
}

#if OMPI_MAJOR_VERSION >= 5
static void check_partitioned(void)
{
    enum { PARTITION_COUNT = 4 };
    FOR_EACH(size_t, size, protocol_sizes) {
        char *buffer = create_guarded_buffer(PARTITION_COUNT * size);
        MPI_Request request;
        if (is_sender)
            MPI_Psend_init(buffer, PARTITION_COUNT, size, MPI_BYTE, peer, 0, WORLD, MPI_INFO_NULL, &request);
        else
            MPI_Precv_init(buffer, PARTITION_COUNT, size, MPI_BYTE, peer, 0, WORLD, MPI_INFO_NULL, &request);
        for (int round = 0; round < 3; round++) {
            MPI_Start(&request);
            for (int index = PARTITION_COUNT - 1; index >= 0; index--) {
                if (is_sender) {
                    fill(buffer + index * size, size, seed_of(index, round));
                    MPI_Pready(index, request);
                    continue;
                }
                for (int has_arrived = 0; !has_arrived;)
                    MPI_Parrived(request, index, &has_arrived);
                verify(buffer + index * size, size, seed_of(index, round));
            }
            MPI_Wait(&request, MPI_STATUS_IGNORE);
        }
        verify_untouched(buffer, PARTITION_COUNT * size, PARTITION_COUNT * size + GUARD_SIZE);
        MPI_Request_free(&request);
        free(buffer);
    }
}
#endif

static void check_self(void)
{
    attach_buffer(8 * MIB);
    FOR_EACH(size_t, size, mode_sizes)
        for (enum mode mode = 0; mode < MODE_COUNT; mode++)
            for (enum arrival arrival = EXPECTED; arrival <= (mode == READY ? EXPECTED : UNEXPECTED); arrival++) {
                MPI_Comm comm = (mode + arrival) % 2 ? MPI_COMM_SELF : WORLD;
                int self = comm == WORLD ? rank : 0;
                char *out = create_payload(size, mode), *in = create_guarded_buffer(size);
                MPI_Request request;
                MPI_Status status;
                if (arrival == EXPECTED) {
                    MPI_Irecv(in, size, MPI_BYTE, self, mode, comm, &request);
                    mode_calls[mode].send(out, size, MPI_BYTE, self, mode, comm);
                    explicit_bzero(out, size);
                    MPI_Wait(&request, &status);
                } else {
                    mode_calls[mode].isend(out, size, MPI_BYTE, self, mode, comm, &request);
                    if (mode == SYNCHRONOUS)
                        require_pending(&request, "MPI_Issend to self");
                    MPI_Probe(self, MPI_ANY_TAG, comm, &status);
                    verify_status(&status, self, mode, size);
                    MPI_Recv(in, size, MPI_BYTE, MPI_ANY_SOURCE, mode, comm, &status);
                    MPI_Wait(&request, MPI_STATUS_IGNORE);
                }
                verify_status(&status, self, mode, size);
                consume_payload(in, size, rank, mode);
                free(out);
            }
    detach_buffer(8 * MIB);
}

static void check_send_receive(void)
{
    FOR_EACH(size_t, size, mode_sizes) {
        MPI_Status status;
        char *buffer = create_guarded_buffer(size);
        fill(buffer, size, seed_of(rank, 3));
        MPI_Sendrecv_replace(buffer, size, MPI_BYTE, peer, 3, peer, MPI_ANY_TAG, WORLD, &status);
        consume_message(buffer, &status, size, 3);
        shift(WORLD, peer, peer, size, 4);
    }
}

/* By RDMA, and then through the copied protocol, which a gap in the receiver's type selects. */
static void check_above_4_gib(void)
{
    const size_t half_count = ((size_t)1 << 28) + 1001, half_size = 8 * half_count, size = 2 * half_size;
    char *buffer = create_guarded_buffer(size + 8);
    for (size_t gap = 0; gap <= 8; gap += 8) {
        MPI_Datatype type;
        MPI_Status status;
        MPI_Type_create_hvector(2, half_count, half_size + (is_sender ? 0 : gap), MPI_UINT64_T, &type);
        MPI_Type_commit(&type);
        if (is_sender) {
            fill(buffer, size, seed_of(0, gap));
            MPI_Send(buffer, 1, type, peer, 0, WORLD);
        } else {
            MPI_Probe(peer, 0, WORLD, &status);
            verify_status(&status, peer, 0, size);
            MPI_Recv(buffer, 1, type, peer, 0, WORLD, &status);
            verify_status(&status, peer, 0, size);
            verify(buffer, half_size, seed_of(0, gap));
            verify(buffer + half_size + gap, half_size, seed_of(0, gap) + half_size);
            verify_untouched(buffer, size + gap, size + GUARD_SIZE);
        }
        MPI_Type_free(&type);
    }
    free(buffer);
}
