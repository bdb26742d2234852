/* Point-to-point messages, both ways around a ring of any size, with every byte checked. */
#include <sys/mman.h>

#include "check.h"

enum { GUARD = 64, GUARD_BYTE = 0xa5, REACH = 80 };

struct message {
    size_t size, send_offset, receive_offset;
};

static uint64_t messages_so_far;

static void verify_guard(const unsigned char *guard, size_t size)
{
    for (size_t index = 0; index < size; index++)
        require(guard[index] == GUARD_BYTE, "a byte outside the receive buffer was changed");
}

static void pass_on(const struct message *messages, int count, int to, int from)
{
    unsigned char **out = allocate(count * sizeof *out), **in = allocate(count * sizeof *in);
    MPI_Request *requests = allocate(2 * count * sizeof *requests);
    MPI_Status *statuses = allocate(2 * count * sizeof *statuses);
    unsigned long long sent = counter("messages_sent"), received = counter("messages_received");
    for (int index = 0; index < count; index++) {
        struct message message = messages[index];
        size_t before = GUARD + message.receive_offset;
        in[index] = memset(allocate(before + message.size + GUARD), GUARD_BYTE, before + message.size + GUARD);
        MPI_Irecv(in[index] + before, message.size, MPI_BYTE, from, 0, MPI_COMM_WORLD, &requests[index]);
        out[index] = allocate(message.send_offset + message.size);
        fill(out[index] + message.send_offset, message.size, seed_of(rank, messages_so_far + index));
    }
    for (int index = 0; index < count; index++)
        MPI_Isend(out[index] + messages[index].send_offset, messages[index].size, MPI_BYTE, to, 0,
                  MPI_COMM_WORLD, &requests[count + index]);
    MPI_Waitall(2 * count, requests, statuses);
    for (int index = 0; index < count; index++) {
        struct message message = messages[index];
        size_t before = GUARD + message.receive_offset;
        int size;
        MPI_Get_count(&statuses[index], MPI_BYTE, &size);
        require((size_t)size == message.size, "%d bytes arrived instead of %zu", size, message.size);
        verify(in[index] + before, message.size, seed_of(from, messages_so_far + index));
        verify_guard(in[index], before);
        verify_guard(in[index] + before + message.size, GUARD);
        free(in[index]);
        free(out[index]);
    }
    require_growth("messages_sent", sent, count);
    /* A faster neighbour's messages may have been counted before this round began. */
    require_growth("messages_received", received, to == rank ? count : 0);
    messages_so_far += count;
    free(statuses);
    free(requests);
    free(in);
    free(out);
}

static void exchange(const struct message *messages, int count)
{
    pass_on(messages, count, next, previous);
    if (next != previous)
        pass_on(messages, count, previous, next);
}

static void exchange_range(size_t smallest, size_t largest)
{
    struct message window[32];
    for (size_t size = smallest; size <= largest;) {
        size_t count = 0;
        while (count < LENGTH(window) && size <= largest)
            window[count++] = (struct message){.size = size++};
        exchange(window, count);
    }
}

static void sizes(void)
{
    exchange_range(0, 300);
    for (size_t size = 512; size <= (volume < 10 ? MIB : 16 * MIB); size *= 2)
        exchange_range(size - 1, size + 1);
    require_growth("messages_received", 0, 301);
}

static void size_64_mib(void)
{
    exchange_range(64 * MIB, 64 * MIB);
}

/* Limits include Open MPI's headers and shrink with the queues, so the sizes near each are all tried. */
static void boundaries(void)
{
    size_t largest = volume < 10 ? 64 * KIB : volume < 100 ? 256 * KIB : 4 * MIB;
    for (size_t size = 256; size <= largest; size *= 2)
        exchange_range(size - REACH, size + REACH);
    size_t limits[] = {12288, 48 * KIB, 131200, size_parameter("btl_verbs_eager_limit"),
                       size_parameter("btl_verbs_max_send_size")};
    for (size_t index = 0; index < LENGTH(limits); index++) {
        size_t limit = limits[index];
        bool swept = (limit <= largest && !(limit & (limit - 1))) || (index > 0 && limit == limits[0]);
        if (!swept && limit > REACH)
            exchange_range(limit - REACH, limit + REACH);
    }
}

static void alignments(void)
{
    static const size_t lengths[] = {1, 7, 61, 1021, 4099, 12301, 70001}, offsets[] = {0, 1, 3, 7, 4095};
    for (size_t length = 0; length < LENGTH(lengths); length++) {
        struct message window[LENGTH(offsets) * LENGTH(offsets)];
        for (size_t pair = 0; pair < LENGTH(window); pair++)
            window[pair] = (struct message){lengths[length], offsets[pair % LENGTH(offsets)],
                                            offsets[pair / LENGTH(offsets)]};
        exchange(window, LENGTH(window));
    }
}

static MPI_Datatype vector_of(int blocks, int block, int stride)
{
    MPI_Datatype type;
    MPI_Type_vector(blocks, block, stride, MPI_BYTE, &type);
    MPI_Type_commit(&type);
    return type;
}

static void exchange_vectors(size_t blocks, size_t block, size_t send_gap, size_t receive_gap)
{
    size_t send_stride = block + send_gap, receive_stride = block + receive_gap;
    MPI_Datatype send_type = vector_of(blocks, block, send_stride);
    MPI_Datatype receive_type = vector_of(blocks, block, receive_stride);
    unsigned char *out = allocate(blocks * send_stride), *in = allocate(blocks * receive_stride);
    memset(in, GUARD_BYTE, blocks * receive_stride);
    for (size_t index = 0; index < blocks; index++)
        fill(out + index * send_stride, block, seed_of(rank, messages_so_far + index));
    MPI_Sendrecv(out, 1, send_type, next, 0, in, 1, receive_type, previous, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    for (size_t index = 0; index < blocks; index++) {
        verify(in + index * receive_stride, block, seed_of(previous, messages_so_far + index));
        verify_guard(in + index * receive_stride + block, receive_gap);
    }
    messages_so_far += blocks;
    free(in);
    free(out);
    MPI_Type_free(&send_type);
    MPI_Type_free(&receive_type);
}

static void strided(void)
{
    const size_t shapes[][2] = {{2, 1}, {5, 3}, {100, 8}, {1000, 13}, {3, 5000}, {9000, 24}, {4 * volume, 70001}};
    unsigned long long before = counter("bytes_sent"), total = 0;
    for (size_t shape = 0; shape < LENGTH(shapes); shape++) {
        exchange_vectors(shapes[shape][0], shapes[shape][1], 5, 11);
        exchange_vectors(shapes[shape][0], shapes[shape][1], 5, 0);
        exchange_vectors(shapes[shape][0], shapes[shape][1], 0, 11);
        total += shapes[shape][0] * shapes[shape][1];
    }
    require_growth("bytes_sent", before, total);
}

static void read_only(void)
{
    static const size_t lengths[] = {8, 5000, 100000, 2 * MIB};
    unsigned long long before = counter("messages_sent");
    for (size_t index = 0; index < LENGTH(lengths); index++) {
        size_t size = lengths[index];
        void *out = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        require(out != MAP_FAILED, "cannot map %zu bytes", size);
        fill(out, size, seed_of(rank, index));
        require(mprotect(out, size, PROT_READ) == 0, "cannot protect the buffer");
        void *in = allocate(size);
        MPI_Sendrecv(out, size, MPI_BYTE, next, 0, in, size, MPI_BYTE, previous, 0, MPI_COMM_WORLD,
                     MPI_STATUS_IGNORE);
        verify(in, size, seed_of(previous, index));
        free(in);
        munmap(out, size);
    }
    require_growth("messages_sent", before, LENGTH(lengths));
}

static void modes(void)
{
    static const size_t lengths[] = {0, 8, 5000, 20000, 64 * KIB, 100000};
    int (*const sends[])(const void *, int, MPI_Datatype, int, int, MPI_Comm) = {MPI_Ssend, MPI_Bsend, MPI_Rsend};
    char *attached = allocate(MIB), *out = allocate(100000), *in = allocate(100000);
    unsigned long long before = counter("messages_sent");
    MPI_Buffer_attach(attached, MIB);
    for (size_t index = 0; index < LENGTH(sends) * LENGTH(lengths); index++) {
        size_t size = lengths[index / LENGTH(sends)];
        MPI_Request request;
        MPI_Irecv(in, size, MPI_BYTE, previous, 0, MPI_COMM_WORLD, &request);
        fill(out, size, seed_of(rank, index));
        MPI_Barrier(MPI_COMM_WORLD);
        sends[index % LENGTH(sends)](out, size, MPI_BYTE, next, 0, MPI_COMM_WORLD);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        verify(in, size, seed_of(previous, index));
    }
    MPI_Buffer_detach(&attached, &(int){0});
    require_growth("messages_sent", before, LENGTH(sends) * LENGTH(lengths));
    free(attached);
    free(out);
    free(in);
}

static size_t flood_size(int message)
{
    return message % 500 == 499 ? 100000 : message % 50 == 49 ? 3000 : message % 97;
}

/* Every rank posts all of its sends before any posts a receive. */
static void flood(void)
{
    int count = 2000 + 500 * volume;
    unsigned long long before = counter("messages_sent");
    char **out = allocate(count * sizeof *out), *in = allocate(flood_size(499));
    MPI_Request *requests = allocate(count * sizeof *requests);
    for (int message = 0; message < count; message++) {
        out[message] = allocate(flood_size(message));
        fill(out[message], flood_size(message), seed_of(rank, message));
        MPI_Isend(out[message], flood_size(message), MPI_BYTE, next, 1, MPI_COMM_WORLD, &requests[message]);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    for (int message = 0; message < count; message++) {
        MPI_Recv(in, flood_size(message), MPI_BYTE, previous, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        verify(in, flood_size(message), seed_of(previous, message));
    }
    MPI_Waitall(count, requests, MPI_STATUSES_IGNORE);
    require_growth("messages_sent", before, count);
    for (int message = 0; message < count; message++)
        free(out[message]);
    free(requests);
    free(in);
    free(out);
}

static unsigned long long rdma_bytes(void)
{
    return counter("get_bytes") + counter("put_bytes");
}

static void zero_copy(void)
{
    unsigned long long before = rdma_bytes();
    /* The barriers keep the neighbour's transfer between the two readings. */
    MPI_Barrier(MPI_COMM_WORLD);
    exchange_range(4 * MIB, 4 * MIB);
    MPI_Barrier(MPI_COMM_WORLD);
    require(reference || rdma_bytes() - before >= 2 * MIB, "most of a 4 MiB message was copied");
}

static void striping(void)
{
    unsigned long long before = counter("striped_bytes");
    /* Further rails connect in the background, at the first large transfer. */
    int striped = 0;
    for (int round = 0; round < 50 && !striped; round++) {
        exchange_range(4 * MIB + round, 4 * MIB + round);
        striped = reference || counter("striped_bytes") - before >= MIB;
        MPI_Allreduce(MPI_IN_PLACE, &striped, 1, MPI_INT, MPI_LAND, MPI_COMM_WORLD);
    }
    require_growth("striped_bytes", before, MIB);
    exchange_range(8 * MIB - 1, 8 * MIB - 1);
}

static double bytes_received_on(int cable)
{
    char path[64];
    double bytes;
    snprintf(path, sizeof path, "/sys/class/net/eth%d/statistics/rx_bytes", cable);
    FILE *file = fopen(path, "r");
    require(file && fscanf(file, "%lf", &bytes) == 1, "cannot read %s", path);
    fclose(file);
    return bytes;
}

static double share_of_first_cable(size_t size, int count)
{
    double first = -bytes_received_on(0), second = -bytes_received_on(1);
    MPI_Barrier(MPI_COMM_WORLD);
    for (int message = 0; message < count; message++)
        shift(MPI_COMM_WORLD, next, previous, size, message);
    first += bytes_received_on(0);
    second += bytes_received_on(1);
    printf("%zu B: rank %d received %.0f B on the first cable and %.0f B on the second\n", size, rank, first, second);
    require(first + second >= size * count, "the cables did not carry the messages");
    MPI_Barrier(MPI_COMM_WORLD);
    return first / (first + second);
}

/* For the lab's two cables after `striping`, with the first said to be three times as fast as the second. */
static void cable_shares(void)
{
    double large = share_of_first_cable(4 * MIB, 2), small = share_of_first_cable(4000, 200);
    require(large > 0.72 && large < 0.78, "the first cable carried %.2f of large messages", large);
    require(small < 0.02 || small > 0.98, "the first cable carried %.2f of small messages", small);
}

static void above_4_gib(void)
{
    unsigned long long before = counter("messages_sent");
    send_one_way(4096 * MIB + 8216);
    require_growth("messages_sent", before, rank < 2);
}

int main(int argc, char **argv)
{
    static const struct check checks[] = {
        {"sizes", sizes},         {"boundaries", boundaries}, {"alignments", alignments},
        {"strided", strided},     {"read-only", read_only},   {"flood", flood},
        {"zero-copy", zero_copy}, {"striping", striping},     {"above-4-gib", above_4_gib},
        {"64-mib", size_64_mib},  {"modes", modes},           {"cable-shares", cable_shares},
    };
    return run_checks(argc, argv, checks, LENGTH(checks), MPI_THREAD_SINGLE);
}
