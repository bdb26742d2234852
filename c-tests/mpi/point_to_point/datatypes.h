/* Derived datatypes and truncation. MPI_Pack and MPI_Unpack, which involve no PML, give the expected bytes. */
#include "pair.h"

enum layout { CONTIGUOUS, OFFSET, VECTOR, MIXED_STRUCT, RESIZED, NEGATIVE_BOUND, REVERSED, ABSOLUTE, LAYOUT_COUNT };

/* Every layout packs to a multiple of this size, which is odd so that fragments end inside elements. */
enum { RECORD_SIZE = 1 + sizeof(long double) + 2 + 8 + 4, RECORD_EXTENT = 64 };

struct typed_buffer {
    char *memory;
    size_t memory_size;
    /* The arguments of a send or a receive. */
    void *address;
    int count;
    MPI_Datatype type;
};

/* With `is_opaque`, bytes stand in for the long double. */
static MPI_Datatype create_record_type(bool is_opaque)
{
    MPI_Datatype record, resized;
    MPI_Type_create_struct(5, (int[]){1, is_opaque ? sizeof(long double) : 1, 1, 1, 1}, (MPI_Aint[]){0, 16, 34, 40, 52},
                           (MPI_Datatype[]){MPI_CHAR, is_opaque ? MPI_BYTE : MPI_LONG_DOUBLE, MPI_SHORT, MPI_DOUBLE, MPI_INT},
                           &record);
    MPI_Type_create_resized(record, 0, RECORD_EXTENT, &resized);
    MPI_Type_free(&record);
    return resized;
}

static struct typed_buffer create_layout(enum layout layout, int record_count, bool is_opaque)
{
    size_t memory_size = (size_t)(record_count + 2) * RECORD_EXTENT;
    char *memory = create_guarded_buffer(memory_size), *start = memory + RECORD_EXTENT;
    struct typed_buffer buffer = {memory, memory_size, start, 1, MPI_DATATYPE_NULL};
    MPI_Datatype bytes, record = create_record_type(is_opaque);
    MPI_Aint displacement = 24;
    MPI_Type_contiguous(RECORD_SIZE, MPI_BYTE, &bytes);
    switch (layout) {
    case OFFSET:
        MPI_Type_create_hindexed(1, &record_count, &displacement, bytes, &buffer.type);
        break;
    case VECTOR:
        MPI_Type_vector(record_count, RECORD_SIZE, RECORD_SIZE + 6, MPI_BYTE, &buffer.type);
        break;
    case MIXED_STRUCT:
        MPI_Type_dup(record, &buffer.type);
        buffer.count = record_count;
        break;
    case RESIZED:
        MPI_Type_create_resized(bytes, -8, RECORD_SIZE + 9, &buffer.type);
        buffer.count = record_count;
        break;
    case NEGATIVE_BOUND:
        displacement = -40;
        MPI_Type_create_hindexed(1, &record_count, &displacement, bytes, &buffer.type);
        break;
    case REVERSED:
        MPI_Type_create_hvector(record_count, 1, -RECORD_EXTENT, record, &buffer.type);
        buffer.address = memory + (size_t)record_count * RECORD_EXTENT;
        break;
    case ABSOLUTE:
        MPI_Get_address(start, &displacement);
        /* Contiguous for an even count, with gaps for an odd one. */
        MPI_Type_create_hindexed(1, &record_count, &displacement, record_count % 2 ? record : bytes, &buffer.type);
        buffer.address = MPI_BOTTOM;
        break;
    default:
        MPI_Type_dup(bytes, &buffer.type);
        buffer.count = record_count;
    }
    MPI_Type_commit(&buffer.type);
    MPI_Type_free(&bytes);
    MPI_Type_free(&record);
    return buffer;
}

/* All of its memory holds GUARD_BYTE. */
static struct typed_buffer create_typed_buffer(enum layout layout, int record_count)
{
    return create_layout(layout, record_count, false);
}

static void destroy_typed_buffer(struct typed_buffer *buffer)
{
    if (buffer->type != MPI_DATATYPE_NULL)
        MPI_Type_free(&buffer->type);
    free(buffer->memory);
}

/* Its packed form is the payload of `source` and `tag`. */
static struct typed_buffer create_typed_payload(enum layout layout, int record_count, int source, int tag)
{
    struct typed_buffer buffer = create_typed_buffer(layout, record_count);
    int size = record_count * RECORD_SIZE, position = 0;
    char *packed = allocate(size);
    fill(packed, size, seed_of(source, tag));
    if (size > 0)
        MPI_Unpack(packed, size, &position, buffer.address, buffer.count, buffer.type, WORLD);
    free(packed);
    return buffer;
}

/* Compares the gaps too, but not the padding of an x87 long double, which Open MPI 5 does not always copy. */
static void verify_typed_payload(const struct typed_buffer *buffer, enum layout layout, int record_count, int source, int tag)
{
    struct typed_buffer expected = create_typed_payload(layout, record_count, source, tag);
    struct typed_buffer mask = create_layout(layout, record_count, true);
    int size = record_count * RECORD_SIZE, position = 0;
    char *packed = allocate(size);
    for (int offset = 0; offset < size; offset++)
        packed[offset] = offset % RECORD_SIZE < 1 + 10 || offset % RECORD_SIZE > (int)sizeof(long double);
    if (size > 0)
        MPI_Unpack(packed, size, &position, mask.address, mask.count, mask.type, WORLD);
    for (size_t offset = 0; offset < buffer->memory_size; offset++)
        require(!mask.memory[offset] || buffer->memory[offset] == expected.memory[offset],
                "wrong byte at %zu: layout %d, %d records, tag %d", offset, layout, record_count, tag);
    free(packed);
    destroy_typed_buffer(&mask);
    destroy_typed_buffer(&expected);
}

static void consume_typed_payload(struct typed_buffer *buffer, enum layout layout, int record_count, int source, int tag)
{
    verify_typed_payload(buffer, layout, record_count, source, tag);
    destroy_typed_buffer(buffer);
}

/* Frees the type, and reuses its memory, while the request is active. */
static void free_type_in_use(struct typed_buffer *buffer)
{
    MPI_Type_free(&buffer->type);
    MPI_Type_vector(3, 1, 1000, MPI_INT, &buffer->type);
    MPI_Type_commit(&buffer->type);
}

static void transfer_layouts(enum layout sent, enum layout received, int record_count, enum arrival arrival, int tag)
{
    MPI_Request request;
    MPI_Status status;
    if (is_sender) {
        struct typed_buffer out = create_typed_payload(sent, record_count, rank, tag);
        wait_for_receiver(arrival);
        mode_calls[tag % 3].isend(out.address, out.count, out.type, peer, tag, WORLD, &request);
        free_type_in_use(&out);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        explicit_bzero(out.memory, out.memory_size);
        destroy_typed_buffer(&out);
        return;
    }
    struct typed_buffer in = create_typed_buffer(received, record_count);
    post_receive(in.address, in.count, in.type, tag, arrival, &request);
    free_type_in_use(&in);
    MPI_Wait(&request, &status);
    verify_status(&status, peer, tag, (size_t)record_count * RECORD_SIZE);
    consume_typed_payload(&in, received, record_count, peer, tag);
}

static void transfer_layouts_to_self(enum layout sent, enum layout received, int record_count)
{
    struct typed_buffer out = create_typed_payload(sent, record_count, rank, 0);
    struct typed_buffer in = create_typed_buffer(received, record_count);
    MPI_Sendrecv(out.address, out.count, out.type, 0, 0, in.address, in.count, in.type, 0, 0, MPI_COMM_SELF, MPI_STATUS_IGNORE);
    consume_typed_payload(&in, received, record_count, rank, 0);
    destroy_typed_buffer(&out);
}

/* The request outlives its type, and must rewind it for each start. */
static void restart_with_layout(enum layout layout, int record_count)
{
    MPI_Request request;
    struct typed_buffer buffer = create_typed_buffer(layout, record_count);
    if (is_sender)
        MPI_Send_init(buffer.address, buffer.count, buffer.type, peer, 0, WORLD, &request);
    else
        MPI_Recv_init(buffer.address, buffer.count, buffer.type, peer, 0, WORLD, &request);
    free_type_in_use(&buffer);
    for (int round = 0; round < 3; round++) {
        struct typed_buffer expected = create_typed_payload(layout, record_count, 0, round);
        if (is_sender)
            memcpy(buffer.memory, expected.memory, buffer.memory_size);
        MPI_Start(&request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        verify_typed_payload(&buffer, layout, record_count, 0, round);
        destroy_typed_buffer(&expected);
    }
    MPI_Request_free(&request);
    destroy_typed_buffer(&buffer);
}

static void check_datatypes(void)
{
    static const int record_counts[] = {0, 1, 2, 101, 1300, 9000, 9001};
    int tag = 0;
    attach_buffer(8 * MIB);
    FOR_EACH(int, record_count, record_counts)
        for (enum layout layout = OFFSET; layout < LAYOUT_COUNT; layout++) {
            enum layout pairs[][2] = {{layout, layout}, {layout, CONTIGUOUS}, {CONTIGUOUS, layout}};
            for (size_t index = 0; index < LENGTH(pairs); index++) {
                transfer_layouts(pairs[index][0], pairs[index][1], record_count, EXPECTED, tag++);
                transfer_layouts(pairs[index][0], pairs[index][1], record_count, UNEXPECTED, tag++);
                transfer_layouts_to_self(pairs[index][0], pairs[index][1], record_count);
            }
            restart_with_layout(layout, record_count);
            synchronize_pair();
            tag++;
        }
    detach_buffer(8 * MIB);
}

/* A message may end inside the receiver's type. */
static void check_short_message(void)
{
    FOR_EACH(size_t, size, protocol_sizes) {
        if (is_sender) {
            send_message(size, 0);
            continue;
        }
        const int record_count = size / RECORD_SIZE + 50;
        struct typed_buffer in = create_typed_buffer(VECTOR, record_count);
        int position = 0, count;
        char *packed = allocate(record_count * RECORD_SIZE);
        MPI_Status status;
        MPI_Recv(in.address, in.count, in.type, peer, 0, WORLD, &status);
        MPI_Get_count(&status, in.type, &count);
        require(count == MPI_UNDEFINED, "MPI_Get_count gave %d for part of one element", count);
        MPI_Pack(in.address, in.count, in.type, packed, record_count * RECORD_SIZE, &position, WORLD);
        verify_untouched(packed, size, position);
        consume_message(packed, &status, size, 0);
        destroy_typed_buffer(&in);
    }
}

static void truncate_message(enum layout sent, enum layout received, int sent_count, int received_count, enum arrival arrival)
{
    /* ob1's RDMA read ignores the length of the receive buffer, over shared memory too. */
    if (!is_pml_verbs() && sent == CONTIGUOUS && sent_count * RECORD_SIZE > 4000)
        return;
    if (is_sender) {
        struct typed_buffer out = create_typed_payload(sent, sent_count, rank, 0);
        wait_for_receiver(arrival);
        require_error_class(MPI_Send(out.address, out.count, out.type, peer, 0, WORLD), MPI_SUCCESS, "a truncated send");
        destroy_typed_buffer(&out);
        send_message(100, 0);
        return;
    }
    struct typed_buffer in = create_typed_buffer(received, received_count);
    MPI_Request request;
    MPI_Status status;
    int code;
    if (arrival == EXPECTED) {
        post_receive(in.address, in.count, in.type, 0, arrival, &request);
        code = MPI_Wait(&request, &status);
    } else {
        MPI_Probe(peer, 0, WORLD, MPI_STATUS_IGNORE);
        code = MPI_Recv(in.address, in.count, in.type, peer, 0, WORLD, &status);
    }
    require_error_class(code, MPI_ERR_TRUNCATE, "a truncated receive");
    require(status.MPI_SOURCE == peer && status.MPI_TAG == 0, "a truncated receive has source %d and tag %d",
            status.MPI_SOURCE, status.MPI_TAG);
    receive_message(100, 0);
    consume_typed_payload(&in, received, received_count, peer, 0);
}

/* MPI_Waitall may return at the failure, and then reports the other request as pending. */
static void truncate_in_waitall(void)
{
    if (is_sender) {
        receive_token();
        send_message(100, 0);
        usleep(20000);
        send_message(8, 1);
        return;
    }
    MPI_Request requests[2];
    MPI_Status statuses[2];
    char *truncated = create_guarded_buffer(8), *pending = create_guarded_buffer(8);
    MPI_Irecv(truncated, 8, MPI_BYTE, peer, 0, WORLD, &requests[0]);
    post_receive(pending, 8, MPI_BYTE, 1, EXPECTED, &requests[1]);
    require_error_class(MPI_Waitall(2, requests, statuses), MPI_ERR_IN_STATUS, "MPI_Waitall");
    require_error_class(statuses[0].MPI_ERROR, MPI_ERR_TRUNCATE, "the truncated request of MPI_Waitall");
    if (statuses[1].MPI_ERROR == MPI_ERR_PENDING)
        require_error_class(MPI_Wait(&requests[1], &statuses[1]), MPI_SUCCESS, "the pending request of MPI_Waitall");
    else
        require_error_class(statuses[1].MPI_ERROR, MPI_SUCCESS, "the second request of MPI_Waitall");
    consume_message(pending, &statuses[1], 8, 1);
    consume_payload(truncated, 8, peer, 0);
}

static void truncate_message_to_self(size_t size)
{
    MPI_Request request;
    char *out = create_payload(size, 0), *in = create_guarded_buffer(size / 2);
    MPI_Isend(out, size, MPI_BYTE, rank, 0, WORLD, &request);
    require_error_class(MPI_Recv(in, size / 2, MPI_BYTE, rank, 0, WORLD, MPI_STATUS_IGNORE), MPI_ERR_TRUNCATE,
                        "a truncated receive from self");
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    consume_payload(in, size / 2, rank, 0);
    free(out);
}

static void check_truncation(void)
{
    static const int record_counts[] = {2, 100, 1300, 9000};
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    FOR_EACH(int, sent_count, record_counts) {
        int received_counts[] = {0, 1, sent_count / 2, sent_count - 1};
        FOR_EACH(int, received_count, received_counts)
            for (int variant = 0; variant < 8; variant++)
                truncate_message(variant & 1 ? VECTOR : CONTIGUOUS, variant & 2 ? VECTOR : CONTIGUOUS, sent_count,
                                 received_count, variant & 4 ? UNEXPECTED : EXPECTED);
    }
    truncate_in_waitall();
    FOR_EACH(size_t, size, protocol_sizes)
        if (is_pml_verbs() || size < 1000)
            truncate_message_to_self(size);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
}
