/* Probes, cancellation, wildcards and the order of matching. */
#include "pair.h"

enum probe { PROBE, IPROBE, MPROBE, IMPROBE, PROBE_COUNT };

static void wait_for_message(enum probe probe, int source, int tag, MPI_Message *message, MPI_Status *status)
{
    int is_found = 0;
    if (probe == PROBE)
        MPI_Probe(source, tag, WORLD, status);
    else if (probe == MPROBE)
        MPI_Mprobe(source, tag, WORLD, message, status);
    while (probe == IPROBE && !is_found)
        MPI_Iprobe(source, tag, WORLD, &is_found, status);
    while (probe == IMPROBE && !is_found)
        MPI_Improbe(source, tag, WORLD, &is_found, message, status);
}

static void receive_probed(enum probe probe, int source, int tag_pattern, size_t size, int tag)
{
    MPI_Message message;
    MPI_Request request;
    MPI_Status status;
    char *buffer = create_guarded_buffer(size);
    wait_for_message(probe, source, tag_pattern, &message, &status);
    verify_status(&status, peer, tag, size);
    if (probe == PROBE || probe == IPROBE) {
        MPI_Probe(peer, tag, WORLD, &status);
        verify_status(&status, peer, tag, size);
        MPI_Recv(buffer, size, MPI_BYTE, source, tag_pattern, WORLD, &status);
    } else {
        require_no_message(WORLD);
        if (probe == MPROBE)
            MPI_Mrecv(buffer, size, MPI_BYTE, &message, &status);
        else if (MPI_Imrecv(buffer, size, MPI_BYTE, &message, &request) == MPI_SUCCESS)
            MPI_Wait(&request, &status);
        require(message == MPI_MESSAGE_NULL, "the message handle is live after its receive");
    }
    consume_message(buffer, &status, size, tag);
}

static void check_probe(void)
{
    static const size_t sizes[] = {0, 8, 3000, 40000, MIB};
    int tag = 0;
    FOR_EACH(size_t, size, sizes)
        for (enum probe probe = 0; probe < PROBE_COUNT; probe++)
            for (int wildcards = 0; wildcards < 4; wildcards++, tag++) {
                if (is_sender) {
                    receive_token();
                    send_in_mode(wildcards == 1 ? SYNCHRONOUS : STANDARD, true, size, tag);
                    continue;
                }
                require_no_message(WORLD);
                send_token();
                receive_probed(probe, wildcards & 1 ? MPI_ANY_SOURCE : peer, wildcards & 2 ? MPI_ANY_TAG : tag, size, tag);
            }
}

/* Messages that a matched probe took are received in reverse order, after a later one with the same tag. */
static void check_matched_probe_order(void)
{
    enum { COUNT = LENGTH(protocol_sizes) };
    if (is_sender) {
        MPI_Request requests[COUNT];
        char *buffers[COUNT];
        for (int index = 0; index < COUNT; index++) {
            buffers[index] = create_payload(protocol_sizes[index], 0);
            MPI_Isend(buffers[index], protocol_sizes[index], MPI_BYTE, peer, 0, WORLD, &requests[index]);
        }
        send_message(100, 0);
        MPI_Waitall(COUNT, requests, MPI_STATUSES_IGNORE);
        for (int index = 0; index < COUNT; index++)
            free(buffers[index]);
        return;
    }
    MPI_Message messages[COUNT];
    MPI_Status status;
    for (int index = 0; index < COUNT; index++)
        MPI_Mprobe(MPI_ANY_SOURCE, 0, WORLD, &messages[index], MPI_STATUS_IGNORE);
    receive_message(100, 0);
    for (int index = COUNT - 1; index >= 0; index--) {
        char *buffer = create_guarded_buffer(protocol_sizes[index]);
        MPI_Mrecv(buffer, protocol_sizes[index], MPI_BYTE, &messages[index], &status);
        consume_message(buffer, &status, protocol_sizes[index], 0);
    }
}

static void cancel_posted(int source, int tag, bool is_persistent)
{
    if (is_sender) {
        receive_token();
        send_message(8, 0);
        return;
    }
    MPI_Request request;
    MPI_Status status;
    char *buffer = create_guarded_buffer(8);
    if (!is_persistent)
        MPI_Irecv(buffer, 8, MPI_BYTE, source, tag, WORLD, &request);
    else if (MPI_Recv_init(buffer, 8, MPI_BYTE, source, tag, WORLD, &request) == MPI_SUCCESS)
        MPI_Start(&request);
    MPI_Cancel(&request);
    MPI_Wait(&request, &status);
    require(is_cancelled(&status), "an unmatched receive of source %d and tag %d was not cancelled", source, tag);
    send_token();
    MPI_Probe(peer, 0, WORLD, MPI_STATUS_IGNORE);
    verify_untouched(buffer, 0, 8);
    if (is_persistent) {
        MPI_Start(&request);
        MPI_Wait(&request, &status);
        MPI_Request_free(&request);
    } else {
        MPI_Recv(buffer, 8, MPI_BYTE, peer, 0, WORLD, &status);
    }
    consume_message(buffer, &status, 8, 0);
}

/* The message with tag 1 follows the one with tag 0, so its arrival shows that the receive is matched. */
static void cancel_matched(size_t size)
{
    MPI_Request request;
    MPI_Status status;
    char *buffer = is_sender ? create_payload(size, 0) : create_guarded_buffer(size);
    if (is_sender) {
        receive_token();
        MPI_Isend(buffer, size, MPI_BYTE, peer, 0, WORLD, &request);
        send_message(8, 1);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        free(buffer);
        return;
    }
    post_receive(buffer, size, MPI_BYTE, 0, EXPECTED, &request);
    receive_message(8, 1);
    MPI_Cancel(&request);
    MPI_Wait(&request, &status);
    consume_message(buffer, &status, size, 0);
}

/* Either the receive is cancelled and the message is still to be had, or it is complete. */
static void cancel_during_send(size_t size, int round)
{
    if (is_sender) {
        receive_token();
        send_message(size, round);
        return;
    }
    MPI_Request request;
    MPI_Status status;
    char *buffer = create_guarded_buffer(size);
    post_receive(buffer, size, MPI_BYTE, round, EXPECTED, &request);
    int is_complete;
    for (double start = now(); now() - start < round % 16 * 20e-6;)
        MPI_Request_get_status(request, &is_complete, MPI_STATUS_IGNORE);
    MPI_Cancel(&request);
    MPI_Wait(&request, &status);
    if (is_cancelled(&status)) {
        MPI_Probe(peer, round, WORLD, MPI_STATUS_IGNORE);
        verify_untouched(buffer, 0, size);
        MPI_Recv(buffer, size, MPI_BYTE, peer, round, WORLD, &status);
    }
    consume_message(buffer, &status, size, round);
}

/* MPI allows either outcome, provided that the status tells which. */
static void cancel_send(size_t size)
{
    int was_cancelled;
    if (!is_sender) {
        MPI_Request request;
        MPI_Status status;
        char *buffer = create_guarded_buffer(size);
        receive_token();
        MPI_Irecv(buffer, size, MPI_BYTE, peer, 0, WORLD, &request);
        MPI_Recv(&was_cancelled, 1, MPI_INT, peer, 1, WORLD, MPI_STATUS_IGNORE);
        if (was_cancelled)
            MPI_Cancel(&request);
        MPI_Wait(&request, &status);
        require(is_cancelled(&status) == was_cancelled, "a cancelled send of %zu bytes was delivered", size);
        was_cancelled ? free(buffer) : consume_message(buffer, &status, size, 0);
        return;
    }
    MPI_Request request;
    MPI_Status status;
    char *buffer = create_payload(size, 0);
    MPI_Isend(buffer, size, MPI_BYTE, peer, 0, WORLD, &request);
    MPI_Cancel(&request);
    send_token();
    MPI_Wait(&request, &status);
    was_cancelled = is_cancelled(&status);
    MPI_Send(&was_cancelled, 1, MPI_INT, peer, 1, WORLD);
    free(buffer);
}

static void check_cancel(void)
{
    for (int variant = 0; variant < 8; variant++)
        cancel_posted(variant & 1 ? MPI_ANY_SOURCE : peer, variant & 2 ? MPI_ANY_TAG : 0, variant & 4);
    FOR_EACH(size_t, size, protocol_sizes) {
        cancel_matched(size);
        cancel_send(size);
    }
    for (int round = 0; round < 16 + 4 * volume; round++)
        cancel_during_send(round % 3 ? 300000 : 8, round);
}

enum { ORDER_MESSAGE_COUNT = 48, ORDER_TAG_COUNT = 3, ORDER_CAPACITY = 100000 };

/* A random sequence of messages and of receive patterns that matches completely, and the message of each receive. */
struct schedule {
    struct {
        int tag;
        size_t size;
    } messages[ORDER_MESSAGE_COUNT];
    struct {
        int source, tag, message_index;
    } receives[ORDER_MESSAGE_COUNT];
};

static void draw_schedule(struct schedule *schedule, unsigned seed)
{
    static const size_t sizes[] = {0, 8, 8, 8, 200, 3000, 40000, ORDER_CAPACITY};
    bool is_taken[ORDER_MESSAGE_COUNT] = {false};
    for (int index = 0; index < ORDER_MESSAGE_COUNT; index++) {
        schedule->messages[index].tag = rand_r(&seed) % ORDER_TAG_COUNT;
        schedule->messages[index].size = sizes[rand_r(&seed) % LENGTH(sizes)];
    }
    for (int index = 0; index < ORDER_MESSAGE_COUNT; index++) {
        int tag, match;
        do {
            tag = rand_r(&seed) % 4 ? rand_r(&seed) % ORDER_TAG_COUNT : MPI_ANY_TAG;
            for (match = 0; match < ORDER_MESSAGE_COUNT; match++)
                if (!is_taken[match] && (tag == MPI_ANY_TAG || tag == schedule->messages[match].tag))
                    break;
        } while (match == ORDER_MESSAGE_COUNT);
        is_taken[match] = true;
        schedule->receives[index].source = rand_r(&seed) % 2 ? MPI_ANY_SOURCE : peer;
        schedule->receives[index].tag = tag;
        schedule->receives[index].message_index = match;
    }
}

/* With one sender, MPI's rules give each receive the same message however many receives precede the sends. */
static void run_schedule(const struct schedule *schedule, int preposted_count)
{
    MPI_Request requests[ORDER_MESSAGE_COUNT];
    MPI_Status statuses[ORDER_MESSAGE_COUNT];
    char *buffers[ORDER_MESSAGE_COUNT];
    if (is_sender)
        receive_token();
    for (int index = 0; index <= ORDER_MESSAGE_COUNT; index++) {
        if (!is_sender && index == preposted_count) {
            send_token();
            receive_token();
        }
        if (index == ORDER_MESSAGE_COUNT)
            break;
        size_t size = schedule->messages[index].size;
        buffers[index] = is_sender ? create_payload(size, index) : create_guarded_buffer(ORDER_CAPACITY);
        if (is_sender)
            MPI_Isend(buffers[index], size, MPI_BYTE, peer, schedule->messages[index].tag, WORLD, &requests[index]);
        else
            MPI_Irecv(buffers[index], ORDER_CAPACITY, MPI_BYTE, schedule->receives[index].source,
                      schedule->receives[index].tag, WORLD, &requests[index]);
    }
    if (is_sender)
        send_token();
    MPI_Waitall(ORDER_MESSAGE_COUNT, requests, statuses);
    for (int index = 0; index < ORDER_MESSAGE_COUNT; index++) {
        int match = schedule->receives[index].message_index;
        if (is_sender) {
            free(buffers[index]);
            continue;
        }
        verify_status(&statuses[index], peer, schedule->messages[match].tag, schedule->messages[match].size);
        consume_payload(buffers[index], schedule->messages[match].size, peer, match);
    }
}

static void check_order(void)
{
    for (int round = 0; round < 3 + volume; round++) {
        struct schedule schedule;
        draw_schedule(&schedule, round);
        run_schedule(&schedule, round % 3 * ORDER_MESSAGE_COUNT / 2);
    }
}

/* Each rank in turn receives from all, itself included. What a wildcard probe reports is what is received next. */
static void check_any_source(void)
{
    enum { COUNT = 3 * LENGTH(protocol_sizes) };
    const size_t capacity = protocol_sizes[LENGTH(protocol_sizes) - 1];
    for (int root = 0; root < ranks; root++) {
        MPI_Request requests[COUNT];
        char *buffers[COUNT];
        for (int tag = 0; tag < COUNT; tag++) {
            size_t size = protocol_sizes[tag % LENGTH(protocol_sizes)];
            buffers[tag] = create_payload(size, tag);
            MPI_Isend(buffers[tag], size, MPI_BYTE, root, tag, WORLD, &requests[tag]);
        }
        int *next_tags = allocate(ranks * sizeof *next_tags);
        for (int index = 0; rank == root && index < ranks * COUNT; index++) {
            MPI_Status probed, status;
            char *buffer = create_guarded_buffer(capacity);
            if (index % 2)
                MPI_Probe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &probed);
            MPI_Recv(buffer, capacity, MPI_BYTE, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &status);
            int source = status.MPI_SOURCE;
            require(source >= 0 && source < ranks, "the status has source %d", source);
            int tag = next_tags[source]++;
            size_t size = protocol_sizes[tag % LENGTH(protocol_sizes)];
            verify_status(&status, source, tag, size);
            /* ob1 serves the sources in turn, so a message that arrives after the probe can come first. */
            if (index % 2 && is_pml_verbs())
                verify_status(&probed, source, tag, size);
            consume_payload(buffer, size, source, tag);
        }
        MPI_Waitall(COUNT, requests, MPI_STATUSES_IGNORE);
        for (int tag = 0; tag < COUNT; tag++)
            free(buffers[tag]);
        free(next_tags);
        MPI_Barrier(WORLD);
    }
}

/* Collectives send with negative tags on the same communicator. */
static void check_collective_tags(void)
{
    MPI_Request request, barrier;
    MPI_Status status;
    char *buffer = create_guarded_buffer(8), *broadcast = create_payload(300000, 0);
    MPI_Irecv(buffer, 8, MPI_BYTE, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &request);
    int sum = 1;
    MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, WORLD);
    require(sum == ranks, "MPI_Allreduce gave %d; expected %d", sum, ranks);
    MPI_Bcast(broadcast, 300000, MPI_BYTE, 0, WORLD);
    verify(broadcast, 300000, seed_of(0, 0));
    require_pending(&request, "a receive of MPI_ANY_TAG");

    /* The sender's barrier traffic is unexpected while the receiver probes. */
    if (is_sender)
        MPI_Ibarrier(WORLD, &barrier);
    synchronize_pair();
    require_no_message(WORLD);
    if (!is_sender)
        MPI_Ibarrier(WORLD, &barrier);
    MPI_Wait(&barrier, MPI_STATUS_IGNORE);

    send_message(8, 5);
    MPI_Wait(&request, &status);
    consume_message(buffer, &status, 8, 5);
    free(broadcast);
}
