/* Sends below the eager limit complete while their receiver is outside MPI, up to btl_verbs_send_buffer_limit.
 * Needs two ranks. Each rank stays outside MPI until the other is done, so no check depends on timing.
 */
#include <sys/resource.h>

#include "check.h"

enum send_mode { STANDARD, BUFFERED, NONBLOCKING, STRIDED, MODE_COUNT };

static size_t get_length(int message)
{
    static const size_t lengths[] = {0, 8, 1000, 200, 3000, 16000, 64, 60000, 1000};
    size_t eager_limit = size_parameter("btl_verbs_eager_limit"), length = lengths[message % LENGTH(lengths)];
    return reference || length < eager_limit - 200 ? length : 1000;
}

static void send_in_mode(enum send_mode mode, const char *data, size_t length)
{
    if (mode == STANDARD) {
        MPI_Send(data, length, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
    } else if (mode == BUFFERED) {
        MPI_Bsend(data, length, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
    } else if (mode == NONBLOCKING) {
        MPI_Request request;
        MPI_Isend(data, length, MPI_BYTE, 1, 0, MPI_COMM_WORLD, &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    } else {
        char *spread = allocate(2 * length);
        MPI_Datatype strided;
        for (size_t offset = 0; offset < length; offset += 8)
            memcpy(spread + 2 * offset, data + offset, 8);
        MPI_Type_vector(length / 8, 8, 16, MPI_BYTE, &strided);
        MPI_Type_commit(&strided);
        MPI_Send(spread, 1, strided, 1, 0, MPI_COMM_WORLD);
        MPI_Type_free(&strided);
        free(spread);
    }
}

/* Rank 1 receives only after rank 0 has sent all, and rank 0 then stays outside MPI. */
static void receive_from_absent_sender(int message_count, size_t (*get_message_length)(int))
{
    if (rank == 0) {
        signal_to(1);
        wait_outside_mpi(1, COMPUTING);
        return;
    }
    char *data = allocate(64 * KIB);
    wait_outside_mpi(0, SLEEPING);
    double start = now();
    for (int message = 0; message < message_count; message++) {
        MPI_Recv(data, get_message_length(message), MPI_BYTE, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        verify(data, get_message_length(message), seed_of(0, message));
    }
    printf("%s: %d messages arrived in %.0f us\n", current_check, message_count, (now() - start) * 1e6);
    signal_to(0);
    free(data);
}

static void send_in_every_mode(void)
{
    enum { MESSAGE_COUNT = 400 };
    if (rank == 0) {
        int attached_size = 128 * KIB;
        char *data = allocate(64 * KIB), *attached = allocate(attached_size);
        unsigned long long before = counter("messages_buffered");
        MPI_Buffer_attach(attached, attached_size);
        for (int message = 0; message < MESSAGE_COUNT; message++) {
            fill(data, get_length(message), seed_of(0, message));
            send_in_mode(message % MODE_COUNT, data, get_length(message));
            /* A pause keeps the next message from being coalesced with this one. */
            usleep(150);
        }
        MPI_Buffer_detach(&attached, &attached_size);
        require_growth("messages_buffered", before, MESSAGE_COUNT / 2);
        free(attached);
        free(data);
    }
    receive_from_absent_sender(MESSAGE_COUNT, get_length);
}

enum { FIXED_LENGTH = 4000 };

static size_t get_fixed_length(int message)
{
    (void)message;
    return FIXED_LENGTH;
}

/* The sends start before there is a connection. Must be a job's first check. */
static void send_before_connection(void)
{
    enum { MESSAGE_COUNT = 300 };
    if (rank == 0) {
        MPI_Request requests[MESSAGE_COUNT];
        char *data = allocate(MESSAGE_COUNT * FIXED_LENGTH);
        require_count("connections", 0);
        for (int message = 0; message < MESSAGE_COUNT; message++) {
            char *start = data + message * FIXED_LENGTH;
            fill(start, FIXED_LENGTH, seed_of(0, message));
            MPI_Isend(start, FIXED_LENGTH, MPI_BYTE, 1, 0, MPI_COMM_WORLD, &requests[message]);
        }
        MPI_Waitall(MESSAGE_COUNT, requests, MPI_STATUSES_IGNORE);
        memset(data, 0, MESSAGE_COUNT * FIXED_LENGTH);
        free(data);
    }
    receive_from_absent_sender(MESSAGE_COUNT, get_fixed_length);
}

static size_t get_peak_resident_bytes(void)
{
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_maxrss * KIB;
}

/* Sends until one stays incomplete, and returns their number. */
static int fill_send_buffer(size_t limit)
{
    static char data[FIXED_LENGTH];
    size_t resident_bytes = get_peak_resident_bytes(), pinned_bytes = counter("pinned_bytes");
    MPI_Request request;
    int message_count = 0;
    for (int is_complete = 1; is_complete; message_count++) {
        require(message_count * sizeof data < limit + 2 * MIB, "%d sends completed", message_count);
        fill(data, sizeof data, seed_of(0, message_count));
        MPI_Isend(data, sizeof data, MPI_BYTE, 1, 0, MPI_COMM_WORLD, &request);
        is_complete = 0;
        for (double start = now(); !is_complete && now() - start < 0.3;)
            MPI_Test(&request, &is_complete, MPI_STATUS_IGNORE);
    }
    require(message_count * sizeof data > limit / 10 * 9, "only %d sends completed", message_count);
    resident_bytes = get_peak_resident_bytes() - resident_bytes;
    require(resident_bytes < limit + 4 * MIB, "memory grew by %zu bytes", resident_bytes);
    pinned_bytes = counter("pinned_bytes") - pinned_bytes;
    require(pinned_bytes < 2 * MIB, "%zu more bytes are pinned", pinned_bytes);
    signal_to(1);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    return message_count;
}

/* The second round shows that the budget has come back. */
static void flood_beyond_limit(void)
{
    char data[FIXED_LENGTH];
    for (int round = 0; round < 2; round++) {
        MPI_Barrier(MPI_COMM_WORLD);
        int message_count = 0, sent_count;
        if (rank == 0) {
            sent_count = fill_send_buffer(size_parameter("btl_verbs_send_buffer_limit"));
            MPI_Send(&sent_count, 1, MPI_INT, 1, 1, MPI_COMM_WORLD);
            continue;
        }
        wait_outside_mpi(0, SLEEPING);
        for (MPI_Status status;; message_count++) {
            MPI_Recv(data, sizeof data, MPI_BYTE, 0, MPI_ANY_TAG, MPI_COMM_WORLD, &status);
            if (status.MPI_TAG == 1)
                break;
            verify(data, sizeof data, seed_of(0, message_count));
        }
        memcpy(&sent_count, data, sizeof sent_count);
        require(message_count == sent_count, "%d of %d messages arrived", message_count, sent_count);
    }
}

int main(int argc, char **argv)
{
    static const struct check checks[] = {
        {"before-connection", send_before_connection},
        {"every-mode", send_in_every_mode},
        {"beyond-limit", flood_beyond_limit},
    };
    return run_checks(argc, argv, checks, LENGTH(checks), MPI_THREAD_SINGLE);
}
