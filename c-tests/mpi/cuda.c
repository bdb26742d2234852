/* Messages in CUDA memory. It needs an NVIDIA GPU, which all ranks share, and an Open MPI built with CUDA.
 * The driver is loaded at run time, so that this builds without CUDA's headers.
 */
#include "check.h"

#include <dlfcn.h>

#define GUARD_SIZE ((size_t)64)
#define GUARD_BYTE 0xa5
#define CU_MEM_ATTACH_GLOBAL 1

static void *driver;

static void *find_symbol(const char *name)
{
    void *symbol = dlsym(driver, name);
    require(symbol, "libcuda.so.1 has no symbol %s", name);
    return symbol;
}

/* `parameters` is the function's parameter list. A CUdeviceptr is passed like a pointer. */
#define CALL_DRIVER(name, parameters, ...)                                 \
    do {                                                                   \
        int result = ((int(*) parameters)find_symbol(#name))(__VA_ARGS__); \
        require(result == 0, #name " returned CUresult %d", result);       \
    } while (0)

static void open_device(void)
{
    int device;
    void *context;
    driver = dlopen("libcuda.so.1", RTLD_NOW);
    require(driver, "cannot load the CUDA driver: %s", dlerror());
    CALL_DRIVER(cuInit, (unsigned), 0);
    CALL_DRIVER(cuDeviceGet, (int *, int), &device, 0);
    CALL_DRIVER(cuDevicePrimaryCtxRetain, (void **, int), &context, device);
    CALL_DRIVER(cuCtxSetCurrent, (void *), context);
}

enum memory_kind { HOST, DEVICE, MANAGED };

struct buffer {
    enum memory_kind kind;
    size_t size;
    /* Has GUARD_SIZE bytes of GUARD_BYTE on each side. */
    char *data;
};

static void copy_memory(enum memory_kind kind, void *target, const void *source, size_t size)
{
    if (kind == HOST) {
        memcpy(target, source, size);
        return;
    }
    CALL_DRIVER(cuMemcpy, (void *, const void *, size_t), target, source, size);
    /* A copy from pageable memory can return before the device has the bytes. */
    CALL_DRIVER(cuCtxSynchronize, (void));
}

static struct buffer create_buffer(enum memory_kind kind, size_t size)
{
    size_t total_size = size + 2 * GUARD_SIZE;
    char *base, *contents = memset(allocate(total_size), GUARD_BYTE, total_size);
    if (kind == HOST)
        base = allocate(total_size);
    else if (kind == DEVICE)
        CALL_DRIVER(cuMemAlloc_v2, (char **, size_t), &base, total_size);
    else
        CALL_DRIVER(cuMemAllocManaged, (char **, size_t, unsigned), &base, total_size, CU_MEM_ATTACH_GLOBAL);
    copy_memory(kind, base, contents, total_size);
    free(contents);
    return (struct buffer){kind, size, base + GUARD_SIZE};
}

static void destroy_buffer(struct buffer buffer)
{
    if (buffer.kind == HOST)
        free(buffer.data - GUARD_SIZE);
    else
        CALL_DRIVER(cuMemFree_v2, (void *), buffer.data - GUARD_SIZE);
}

static void fill_buffer(struct buffer buffer, uint64_t seed)
{
    char *contents = allocate(buffer.size);
    fill(contents, buffer.size, seed);
    copy_memory(buffer.kind, buffer.data, contents, buffer.size);
    free(contents);
}

/* Compares the data with `expected`, and checks the guards. */
static void compare_buffer(struct buffer buffer, const char *expected)
{
    size_t total_size = buffer.size + 2 * GUARD_SIZE;
    unsigned char *actual = allocate(total_size);
    copy_memory(buffer.kind, actual, buffer.data - GUARD_SIZE, total_size);
    for (size_t index = 0; index < GUARD_SIZE; index++)
        require(actual[index] == GUARD_BYTE && actual[total_size - 1 - index] == GUARD_BYTE,
                "a guard of %zu bytes of memory_kind %d was overwritten", buffer.size, buffer.kind);
    require(!memcmp(actual + GUARD_SIZE, expected, buffer.size), "wrong data in %zu bytes of memory_kind %d",
            buffer.size, buffer.kind);
    free(actual);
}

static void verify_buffer(struct buffer buffer, uint64_t seed)
{
    char *expected = allocate(buffer.size);
    fill(expected, buffer.size, seed);
    compare_buffer(buffer, expected);
    free(expected);
}

/* Every rank calls it equally often. */
static uint64_t generate_seed(void)
{
    static uint64_t message;
    return seed_of(0, message++);
}

/* The sender's kind, and the receiver's. */
static const enum memory_kind KIND_PAIRS[][2] = {
    {DEVICE, DEVICE}, {DEVICE, HOST}, {HOST, DEVICE}, {MANAGED, MANAGED}, {MANAGED, HOST}, {HOST, MANAGED},
};
static const size_t SIZES[] = {1, 200, 4 * KIB + 1, 16 * KIB, 64 * KIB + 1, MIB + 3};

typedef int send_function(const void *, int, MPI_Datatype, int, int, MPI_Comm, MPI_Request *);

/* From rank 0 to rank 1. The message is expected if the receive is posted before it arrives. */
static void transfer_message(send_function *send, const enum memory_kind kinds[2], size_t size, bool is_expected)
{
    uint64_t seed = generate_seed();
    struct buffer buffer = create_buffer(rank < 2 ? kinds[rank] : HOST, size);
    MPI_Request request = MPI_REQUEST_NULL;
    if (rank == 1 && is_expected)
        MPI_Irecv(buffer.data, size, MPI_BYTE, 0, 0, MPI_COMM_WORLD, &request);
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0) {
        fill_buffer(buffer, seed);
        send(buffer.data, size, MPI_BYTE, 1, 0, MPI_COMM_WORLD, &request);
    } else if (rank == 1 && !is_expected) {
        MPI_Probe(0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        MPI_Irecv(buffer.data, size, MPI_BYTE, 0, 0, MPI_COMM_WORLD, &request);
    }
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    if (rank == 0)
        /* Shows a send that completes before it has read the buffer. */
        fill_buffer(buffer, ~seed);
    else if (rank == 1)
        verify_buffer(buffer, seed);
    destroy_buffer(buffer);
}

static void transfer_each_way(send_function *send, size_t size)
{
    for (size_t pair = 0; pair < LENGTH(KIND_PAIRS); pair++) {
        transfer_message(send, KIND_PAIRS[pair], size, true);
        transfer_message(send, KIND_PAIRS[pair], size, false);
    }
}

static void check_sizes(void)
{
    const size_t boundaries[] = {256, 4 * KIB, 16 * KIB, 64 * KIB};
    /* Headers count towards some limits. */
    const int offsets[] = {-64, -56, -48, -40, -32, -24, -17, -16, -15, -9, -8, -7, -1, 0, 1};
    for (size_t size = 1; size <= 4 * MIB; size *= 2)
        transfer_each_way(MPI_Isend, size);
    for (size_t boundary = 0; boundary < LENGTH(boundaries); boundary++)
        for (size_t offset = 0; offset < LENGTH(offsets); offset++)
            transfer_each_way(MPI_Isend, boundaries[boundary] + offsets[offset]);
}

static void check_64_mib(void)
{
    transfer_each_way(MPI_Isend, 64 * MIB);
}

/* Blocking sends have their own path in a PML. */
static int send_standard(const void *data, int count, MPI_Datatype type, int to, int tag, MPI_Comm comm, MPI_Request *request)
{
    *request = MPI_REQUEST_NULL;
    return MPI_Send(data, count, type, to, tag, comm);
}

static int send_synchronous(const void *data, int count, MPI_Datatype type, int to, int tag, MPI_Comm comm,
                            MPI_Request *request)
{
    *request = MPI_REQUEST_NULL;
    return MPI_Ssend(data, count, type, to, tag, comm);
}

static int send_buffered(const void *data, int count, MPI_Datatype type, int to, int tag, MPI_Comm comm, MPI_Request *request)
{
    *request = MPI_REQUEST_NULL;
    return MPI_Bsend(data, count, type, to, tag, comm);
}

static void check_modes(void)
{
    send_function *const modes[] = {send_standard, send_synchronous, MPI_Issend, send_buffered, MPI_Ibsend};
    int attached_size = 16 * MIB;
    void *attached = allocate(attached_size);
    MPI_Buffer_attach(attached, attached_size);
    for (size_t mode = 0; mode < LENGTH(modes); mode++)
        for (size_t index = 0; index < LENGTH(SIZES); index++)
            transfer_each_way(modes[mode], SIZES[index]);
    MPI_Buffer_detach(&attached, &attached_size);
    free(attached);
}

static void check_persistent(void)
{
    for (size_t pair = 0; pair < LENGTH(KIND_PAIRS); pair++)
        for (size_t index = 0; index < LENGTH(SIZES); index++) {
            struct buffer source = create_buffer(KIND_PAIRS[pair][0], SIZES[index]);
            struct buffer target = create_buffer(KIND_PAIRS[pair][1], SIZES[index]);
            MPI_Request requests[2];
            MPI_Recv_init(target.data, target.size, MPI_BYTE, previous, 0, MPI_COMM_WORLD, &requests[0]);
            MPI_Send_init(source.data, source.size, MPI_BYTE, next, 0, MPI_COMM_WORLD, &requests[1]);
            for (int round = 0; round < 3; round++) {
                fill_buffer(source, seed_of(rank, round));
                MPI_Startall(2, requests);
                MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
                verify_buffer(target, seed_of(previous, round));
            }
            MPI_Request_free(&requests[0]);
            MPI_Request_free(&requests[1]);
            destroy_buffer(source);
            destroy_buffer(target);
        }
}

/* Each rank sends to `to`, and receives from `from` with another stride. */
static void shift_strided(const enum memory_kind kinds[2], int to, int from, size_t block_count, size_t block_size)
{
    size_t source_stride = block_size + 8, target_stride = block_size + 24;
    uint64_t seed = generate_seed();
    struct buffer source = create_buffer(kinds[0], block_count * source_stride);
    struct buffer target = create_buffer(kinds[1], block_count * target_stride);
    MPI_Datatype source_type, target_type;
    MPI_Type_vector(block_count, block_size / 8, source_stride / 8, MPI_DOUBLE, &source_type);
    MPI_Type_vector(block_count, block_size / 8, target_stride / 8, MPI_DOUBLE, &target_type);
    MPI_Type_commit(&source_type);
    MPI_Type_commit(&target_type);
    fill_buffer(source, seed + rank);
    MPI_Sendrecv(source.data, 1, source_type, to, 0, target.data, 1, target_type, from, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);

    char *sent = allocate(source.size), *expected = memset(allocate(target.size), GUARD_BYTE, target.size);
    fill(sent, source.size, seed + from);
    for (size_t block = 0; block < block_count; block++)
        memcpy(expected + block * target_stride, sent + block * source_stride, block_size);
    compare_buffer(target, expected);
    free(sent);
    free(expected);
    MPI_Type_free(&source_type);
    MPI_Type_free(&target_type);
    destroy_buffer(source);
    destroy_buffer(target);
}

static void shift_each_shape(int to, int from)
{
    /* The number of blocks, and their size. One block is contiguous. */
    const size_t shapes[][2] = {{1, 8}, {1, MIB}, {3, 8}, {100, 40}, {300, 56}, {100, 1000}, {40, 50000}};
    for (size_t pair = 0; pair < LENGTH(KIND_PAIRS); pair++)
        for (size_t shape = 0; shape < LENGTH(shapes); shape++)
            shift_strided(KIND_PAIRS[pair], to, from, shapes[shape][0], shapes[shape][1]);
}

static void check_strided(void)
{
    shift_each_shape(next, previous);
}

static void check_self(void)
{
    shift_each_shape(rank, rank);
}

/* A progress thread may serve the host receive, but it has no CUDA context for the device receive. */
static void transfer_during_sleep(enum memory_kind source_kind, int device_tag, bool is_expected)
{
    uint64_t seed = generate_seed();
    struct buffer buffers[2];
    MPI_Request requests[2] = {MPI_REQUEST_NULL, MPI_REQUEST_NULL};
    for (int tag = 0; tag < 2; tag++) {
        buffers[tag] = create_buffer(tag != device_tag ? HOST : rank == 0 ? source_kind : DEVICE, 8 * MIB);
        if (rank == 0)
            fill_buffer(buffers[tag], seed + tag);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0) {
        if (is_expected)
            wait_outside_mpi(1, SLEEPING);
        for (int tag = 0; tag < 2; tag++)
            MPI_Isend(buffers[tag].data, buffers[tag].size, MPI_BYTE, 1, tag, MPI_COMM_WORLD, &requests[tag]);
    } else if (rank == 1) {
        if (!is_expected)
            MPI_Probe(0, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        for (int tag = 0; tag < 2; tag++)
            MPI_Irecv(buffers[tag].data, buffers[tag].size, MPI_BYTE, 0, tag, MPI_COMM_WORLD, &requests[tag]);
        if (is_expected)
            signal_to(0);
        usleep(200000);
    }
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
    for (int tag = 0; tag < 2; tag++) {
        if (rank == 1)
            verify_buffer(buffers[tag], seed + tag);
        destroy_buffer(buffers[tag]);
    }
}

static void check_sleeping_receiver(void)
{
    for (enum memory_kind source_kind = HOST; source_kind <= DEVICE; source_kind++)
        for (int device_tag = 0; device_tag < 2; device_tag++) {
            transfer_during_sleep(source_kind, device_tag, true);
            transfer_during_sleep(source_kind, device_tag, false);
        }
}

static void check_bcast(void)
{
    for (size_t pair = 0; pair < LENGTH(KIND_PAIRS); pair++)
        for (size_t index = 0; index < LENGTH(SIZES); index++) {
            int root = index % ranks;
            uint64_t seed = generate_seed();
            struct buffer buffer = create_buffer(KIND_PAIRS[pair][rank != root], SIZES[index]);
            if (rank == root)
                fill_buffer(buffer, seed);
            MPI_Bcast(buffer.data, buffer.size, MPI_BYTE, root, MPI_COMM_WORLD);
            verify_buffer(buffer, seed);
            destroy_buffer(buffer);
        }
}

static void check_alltoall(void)
{
    for (size_t pair = 0; pair < LENGTH(KIND_PAIRS); pair++)
        for (size_t index = 0; index < LENGTH(SIZES); index++) {
            size_t size = SIZES[index];
            uint64_t seed = generate_seed();
            struct buffer source = create_buffer(KIND_PAIRS[pair][0], ranks * size);
            struct buffer target = create_buffer(KIND_PAIRS[pair][1], ranks * size);
            char *contents = allocate(ranks * size);
            for (int peer = 0; peer < ranks; peer++)
                fill(contents + peer * size, size, seed + seed_of(rank, peer));
            copy_memory(source.kind, source.data, contents, source.size);
            MPI_Alltoall(source.data, size, MPI_BYTE, target.data, size, MPI_BYTE, MPI_COMM_WORLD);
            for (int peer = 0; peer < ranks; peer++)
                fill(contents + peer * size, size, seed + seed_of(peer, rank));
            compare_buffer(target, contents);
            free(contents);
            destroy_buffer(source);
            destroy_buffer(target);
        }
}

static int compare_times(const void *left, const void *right)
{
    double difference = *(const double *)left - *(const double *)right;
    return (difference > 0) - (difference < 0);
}

/* Prints the median one-way time between device buffers. */
static void check_ping_pong(void)
{
    /* The size, and the number of round trips. */
    const size_t runs[][2] = {{8, 501}, {MIB, 101}, {64 * MIB, 11}};
    for (size_t run = 0; run < LENGTH(runs); run++) {
        size_t size = runs[run][0], round_count = runs[run][1];
        uint64_t seed = generate_seed();
        struct buffer source = create_buffer(DEVICE, size), target = create_buffer(DEVICE, size);
        double *times = allocate(round_count * sizeof *times);
        fill_buffer(source, seed);
        for (size_t round = 0; round < round_count && rank < 2; round++) {
            double start = now();
            if (rank == 0)
                MPI_Send(source.data, size, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
            MPI_Recv(target.data, size, MPI_BYTE, 1 - rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            if (rank == 1)
                MPI_Send(target.data, size, MPI_BYTE, 0, 0, MPI_COMM_WORLD);
            times[round] = (now() - start) / 2;
        }
        if (rank == 0) {
            verify_buffer(target, seed);
            qsort(times, round_count, sizeof *times, compare_times);
            printf("%zu bytes: %.1f us\n", size, times[round_count / 2] * 1e6);
        }
        free(times);
        destroy_buffer(source);
        destroy_buffer(target);
    }
}

int main(int argc, char **argv)
{
    static const struct check checks[] = {
        {"sizes", check_sizes},
        {"64-mib", check_64_mib},
        {"modes", check_modes},
        {"persistent", check_persistent},
        {"strided", check_strided},
        {"self", check_self},
        {"sleeping-receiver", check_sleeping_receiver},
        {"bcast", check_bcast},
        {"alltoall", check_alltoall},
        {"ping-pong", check_ping_pong},
    };
    open_device();
    return run_checks(argc, argv, checks, LENGTH(checks), MPI_THREAD_SINGLE);
}
