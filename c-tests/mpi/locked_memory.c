/* How much memory is pinned, and what happens when little may be. */
#include "check.h"
#include "confine.h"

/* Small messages around a ring cost the same however many ranks there are. Must be a job's first check. */
static void footprint(void)
{
    const unsigned long long most = 1536 * KIB;
    for (int message = 0; message < 200; message++)
        shift(MPI_COMM_WORLD, next, previous, 8, message);
    require_growth("pinned_bytes", 0, 1);
    require(counter("pinned_bytes_peak") <= most, "%llu bytes were pinned", counter("pinned_bytes_peak"));
    meet_outside_mpi();
}

static void require_within_limit(void)
{
    require_growth("messages_sent", 0, 1);
    require(counter("pinned_bytes_peak") <= locked_limit(), "%llu bytes were pinned", counter("pinned_bytes_peak"));
}

static void every_size(void)
{
    for (size_t size = 1; size <= MIB; size *= 4)
        shift(MPI_COMM_WORLD, next, previous, size, 0);
    require_within_limit();
}

/* More is in flight at once than can be pinned, and then the same buffers are used again. */
static void many_buffers(void)
{
    enum { BUFFERS = 12 };
    char *out = allocate(BUFFERS * MIB), *in = allocate(BUFFERS * MIB);
    MPI_Request requests[2 * BUFFERS];
    for (int round = 0; round < 2; round++) {
        fill(out, BUFFERS * MIB, seed_of(rank, round));
        for (int index = 0; index < BUFFERS; index++) {
            MPI_Irecv(in + index * MIB, MIB, MPI_BYTE, previous, 0, MPI_COMM_WORLD, &requests[index]);
            MPI_Isend(out + index * MIB, MIB, MPI_BYTE, next, 0, MPI_COMM_WORLD, &requests[BUFFERS + index]);
        }
        MPI_Waitall(2 * BUFFERS, requests, MPI_STATUSES_IGNORE);
        verify(in, BUFFERS * MIB, seed_of(previous, round));
    }
    require_within_limit();
    free(in);
    free(out);
}

struct message {
    int from, to;
    size_t length;
    bool is_strided;
    char *out, *in;
    MPI_Request send, receive;
};

static MPI_Datatype create_datatype(size_t length, bool is_strided)
{
    MPI_Datatype datatype;
    MPI_Type_vector(length / 8, 8, is_strided ? 16 : 8, MPI_BYTE, &datatype);
    MPI_Type_commit(&datatype);
    return datatype;
}

static void start_send(struct message *message, int tag)
{
    message->send = message->receive = MPI_REQUEST_NULL;
    if (rank != message->from)
        return;
    message->out = allocate(message->length);
    fill(message->out, message->length, seed_of(rank, tag));
    MPI_Isend(message->out, message->length, MPI_BYTE, message->to, tag, MPI_COMM_WORLD, &message->send);
}

static void start_receive(struct message *message, int tag)
{
    if (rank != message->to)
        return;
    MPI_Datatype datatype = create_datatype(message->length, message->is_strided);
    message->in = allocate(2 * message->length);
    MPI_Irecv(message->in, 1, datatype, message->from, tag, MPI_COMM_WORLD, &message->receive);
    MPI_Type_free(&datatype);
}

static void finish_message(struct message *message, int tag)
{
    MPI_Wait(&message->send, MPI_STATUS_IGNORE);
    MPI_Wait(&message->receive, MPI_STATUS_IGNORE);
    if (rank == message->to) {
        for (size_t offset = 0; message->is_strided && offset < message->length; offset += 8)
            memmove(message->in + offset, message->in + 2 * offset, 8);
        verify(message->in, message->length, seed_of(message->from, tag));
    }
    free(message->in);
    free(message->out);
}

/* Seeded by SEED. Large sends stay pending throughout, and hold what may be pinned, while bursts of every size make
 * the queues grow and further peers connect.
 */
static void exchange_seeded_mix(void)
{
    enum { ROUND_COUNT = 4, PENDING_PER_RANK = 12, BURST_PER_RANK = 60 };
    static const size_t max_lengths[] = {64, 3000, 16000, 16000, 16000, 60000, 60000, 300000};
    unsigned seed = atoi(getenv("SEED") ?: "0");
    int pending_count = ranks * PENDING_PER_RANK, total_count = pending_count + ranks * BURST_PER_RANK;
    struct message *messages = allocate(total_count * sizeof *messages);
    for (int tag = 0; tag < pending_count; tag++) {
        size_t length = (72 * KIB + rand_r(&seed) % (locked_limit() / 6)) & ~(size_t)7;
        messages[tag] = (struct message){.from = tag % ranks, .to = (tag + 1) % ranks, .length = length};
        start_send(&messages[tag], tag);
    }
    for (int round = 1; round <= ROUND_COUNT; round++) {
        int max_distance = ((ranks - 1) * round + ROUND_COUNT - 1) / ROUND_COUNT;
        for (int tag = pending_count; tag < total_count; tag++) {
            int from = tag % ranks, to = (from + 1 + rand_r(&seed) % max_distance) % ranks;
            size_t max_length = max_lengths[rand_r(&seed) % LENGTH(max_lengths)];
            size_t length = (rand_r(&seed) % max_length) & ~(size_t)7;
            bool is_strided = rand_r(&seed) % 8 == 0;
            messages[tag] = (struct message){.from = from, .to = to, .length = length, .is_strided = is_strided};
            start_send(&messages[tag], tag);
        }
        for (int tag = pending_count; tag < total_count; tag++)
            start_receive(&messages[tag], tag);
        for (int tag = pending_count; tag < total_count; tag++)
            finish_message(&messages[tag], tag);
    }
    for (int tag = 0; tag < pending_count; tag++)
        start_receive(&messages[tag], tag);
    for (int tag = 0; tag < pending_count; tag++)
        finish_message(&messages[tag], tag);
    free(messages);
    require_within_limit();
}

/* A rank's pending sends hold all that may be pinned, so its gets are staged. Must be a job's first check. */
static void receive_without_registration(void)
{
    enum { MESSAGE_COUNT = 48 };
    struct message messages[2][MESSAGE_COUNT];
    for (int tag = 0; tag < MESSAGE_COUNT; tag++)
        for (int from = 0; from < 2; from++) {
            size_t length = locked_limit() / 32 + 8 * tag;
            messages[from][tag] = (struct message){.from = from, .to = !from, .length = length};
            start_send(&messages[from][tag], tag);
        }
    for (int tag = 0; tag < MESSAGE_COUNT; tag++)
        start_receive(&messages[!rank][tag], tag);
    for (int tag = 0; tag < MESSAGE_COUNT; tag++)
        for (int from = 0; from < 2; from++)
            finish_message(&messages[from][tag], tag);
    require_growth("staged_bytes", 0, 1);
    require_within_limit();
}

static void send_8_mib(void)
{
    send_one_way(8 * MIB);
}

static void huge_message(void)
{
    send_one_way(256 * MIB);
    MPI_Barrier(MPI_COMM_WORLD);
    require_within_limit();
}

/* The window and the origin's buffer do not fit together, and osc/rdma cannot copy instead. */
static void put_and_get(size_t size)
{
    char *memory = allocate(size), *out = allocate(size), *in = allocate(size);
    MPI_Win window;
    fill(out, size, seed_of(rank, 0));
    MPI_Win_create(memory, size, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    MPI_Win_fence(0, window);
    MPI_Put(out, size, MPI_BYTE, next, 0, size, MPI_BYTE, window);
    MPI_Win_fence(0, window);
    MPI_Get(in, size, MPI_BYTE, next, 0, size, MPI_BYTE, window);
    MPI_Win_fence(0, window);
    verify(memory, size, seed_of(previous, 0));
    verify(in, size, seed_of(rank, 0));
    MPI_Win_free(&window);
    require_within_limit();
    free(in);
    free(out);
    free(memory);
}

static void large_window(void)
{
    /* Memory counts once for each device. */
    put_and_get(locked_limit() / 8 * 5 / (getenv("TWO_DEVICES") ? 2 : 1));
}

static void window_beyond_limit(void)
{
    put_and_get(locked_limit() + MIB);
}

static void window_that_leaves_no_room(void)
{
    put_and_get(locked_limit() / (getenv("TWO_DEVICES") ? 2 : 1) - 640 * KIB);
    require_growth("staged_bytes", 0, 1);
}

int main(int argc, char **argv)
{
    static const struct check checks[] = {
        {"footprint", footprint},
        {"every-size", every_size},
        {"many-buffers", many_buffers},
        {"large-window", large_window},
        {"beyond-limit", window_beyond_limit},
        {"no-room", window_that_leaves_no_room},
        {"seeded-mix", exchange_seeded_mix},
        {"staged-gets", receive_without_registration},
        {"8-mib", send_8_mib},
        {"256-mib", huge_message},
    };
    confine();
    return run_checks(argc, argv, checks, LENGTH(checks), MPI_THREAD_SINGLE);
}
