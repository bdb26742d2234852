/* A large contiguous message from rank 0 to rank 1 moves while either rank, or both, stay outside MPI.
 * A rank stays outside until the transfer is known to be complete, so no check depends on timing. Needs pml/verbs.
 */
#include "check.h"
#include "confine.h"

#define WORLD MPI_COMM_WORLD

enum { SIZE = 1 << 20, LARGE_TAG = 1, SMALL_TAG, STRIDED_TAG, ROUND_COUNT = 3 };
enum absence { RECEIVER = 1, SENDER = 2, BOTH = RECEIVER | SENDER };

static char *buffer;
/* Numbers the transfers, so that each has its own payload. */
static int transfer_index;

static void prepare_buffer(void)
{
    require(ranks == 2, "this needs two ranks");
    if (!buffer)
        buffer = allocate(SIZE);
    transfer_index++;
    fill(buffer, SIZE, seed_of(rank, transfer_index));
}

static void wait_for_payload_outside_mpi(void)
{
    char *expected = allocate(SIZE);
    fill(expected, SIZE, seed_of(0, transfer_index));
    for (double start = now(); memcmp(buffer, expected, SIZE); usleep(2000))
        require(now() - start < 40, "transfer %d did not arrive in 40 s outside MPI", transfer_index);
    free(expected);
}

static void finish_receive(MPI_Request *request)
{
    int count;
    MPI_Status status;
    MPI_Wait(request, &status);
    MPI_Get_count(&status, MPI_BYTE, &count);
    require(status.MPI_SOURCE == 0 && status.MPI_TAG == LARGE_TAG && count == SIZE,
            "the status has source %d, tag %d and %d bytes", status.MPI_SOURCE, status.MPI_TAG, count);
    verify(buffer, SIZE, seed_of(0, transfer_index));
}

/* The sender's half of a transfer. It signals when its send is complete, or is signalled when the receive is. */
static void send_large(enum absence absence)
{
    MPI_Request request;
    MPI_Isend(buffer, SIZE, MPI_BYTE, 1, LARGE_TAG, WORLD, &request);
    if (absence & SENDER)
        wait_outside_mpi(1, SLEEPING);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    if (absence == RECEIVER)
        signal_to(1);
}

static void receive_large(MPI_Request *request, enum absence absence, enum waiting waiting)
{
    if (absence == RECEIVER)
        wait_outside_mpi(0, waiting);
    if (absence & RECEIVER)
        wait_for_payload_outside_mpi();
    if (absence == BOTH)
        signal_to(0);
    finish_receive(request);
    if (absence == SENDER)
        signal_to(0);
}

/* The receive is posted before the send starts. Later rounds find the buffers in the registration cache. */
static void transfer_to_posted(enum absence absence, enum waiting waiting, int source, int tag)
{
    for (int round = 0; round < ROUND_COUNT; round++) {
        prepare_buffer();
        if (rank == 0) {
            wait_outside_mpi(1, SLEEPING);
            send_large(absence);
        } else {
            MPI_Request request;
            MPI_Irecv(buffer, SIZE, MPI_BYTE, source, tag, WORLD, &request);
            signal_to(0);
            receive_large(&request, absence, waiting);
        }
        MPI_Barrier(WORLD);
    }
}

static void check_sleeping_receiver(void)
{
    transfer_to_posted(RECEIVER, SLEEPING, 0, LARGE_TAG);
}

static void check_computing_receiver(void)
{
    transfer_to_posted(RECEIVER, COMPUTING, 0, LARGE_TAG);
}

static void check_absent_sender(void)
{
    transfer_to_posted(SENDER, SLEEPING, 0, LARGE_TAG);
}

static void check_both_absent(void)
{
    transfer_to_posted(BOTH, SLEEPING, 0, LARGE_TAG);
}

static void check_wildcard(void)
{
    transfer_to_posted(RECEIVER, SLEEPING, MPI_ANY_SOURCE, MPI_ANY_TAG);
}

/* These two must be a job's first check. */
static void check_before_connection(void)
{
    require_count("connections", 0);
    check_sleeping_receiver();
}

static void check_both_absent_before_connection(void)
{
    require_count("connections", 0);
    check_both_absent();
}

static void check_persistent(void)
{
    MPI_Request request;
    prepare_buffer();
    MPI_Recv_init(buffer, SIZE, MPI_BYTE, 0, LARGE_TAG, WORLD, &request);
    for (int round = 0; round < ROUND_COUNT; round++) {
        prepare_buffer();
        if (rank == 0) {
            wait_outside_mpi(1, SLEEPING);
            send_large(RECEIVER);
        } else {
            MPI_Start(&request);
            signal_to(0);
            receive_large(&request, RECEIVER, SLEEPING);
        }
    }
    MPI_Request_free(&request);
}

/* The rendezvous header precedes the receive: unread in the device's queue, probed, or taken by a matched probe. */
static void check_unexpected(void)
{
    enum { UNREAD, PROBED, MATCHED };
    for (int state = UNREAD; state <= MATCHED; state++) {
        MPI_Request request;
        MPI_Message message;
        prepare_buffer();
        if (rank == 0) {
            wait_outside_mpi(1, SLEEPING);
            MPI_Isend(buffer, SIZE, MPI_BYTE, 1, LARGE_TAG, WORLD, &request);
            signal_to(1);
            wait_outside_mpi(1, SLEEPING);
            MPI_Wait(&request, MPI_STATUS_IGNORE);
            signal_to(1);
            continue;
        }
        signal_to(0);
        wait_outside_mpi(0, SLEEPING);
        if (state == UNREAD)
            usleep(100000);
        if (state == PROBED)
            MPI_Probe(0, LARGE_TAG, WORLD, MPI_STATUS_IGNORE);
        if (state == MATCHED) {
            MPI_Mprobe(0, LARGE_TAG, WORLD, &message, MPI_STATUS_IGNORE);
            MPI_Imrecv(buffer, SIZE, MPI_BYTE, &message, &request);
        } else {
            MPI_Irecv(buffer, SIZE, MPI_BYTE, 0, LARGE_TAG, WORLD, &request);
        }
        signal_to(0);
        receive_large(&request, RECEIVER, SLEEPING);
    }
}

/* The rendezvous header waits for credits that only the absent receiver can return. */
static void check_behind_flood(void)
{
    enum { COUNT = 4000, SMALL_SIZE = 1000 };
    char small[SMALL_SIZE];
    MPI_Request request;
    prepare_buffer();
    if (rank == 0) {
        wait_outside_mpi(1, SLEEPING);
        for (int index = 0; index < COUNT; index++) {
            fill(small, SMALL_SIZE, seed_of(0, index));
            MPI_Send(small, SMALL_SIZE, MPI_BYTE, 1, SMALL_TAG, WORLD);
        }
        send_large(RECEIVER);
        return;
    }
    MPI_Irecv(buffer, SIZE, MPI_BYTE, 0, LARGE_TAG, WORLD, &request);
    signal_to(0);
    receive_large(&request, RECEIVER, SLEEPING);
    for (int index = 0; index < COUNT; index++) {
        MPI_Recv(small, SMALL_SIZE, MPI_BYTE, 0, SMALL_TAG, WORLD, MPI_STATUS_IGNORE);
        verify(small, SMALL_SIZE, seed_of(0, index));
    }
}

/* A strided receive needs the application's thread, and must not hold up the contiguous one that follows it. */
static void check_beside_strided(void)
{
    static const int word_counts[] = {100, 5000, 100000};
    for (size_t index = 0; index < LENGTH(word_counts); index++) {
        int word_count = word_counts[index];
        uint64_t *words = allocate(2 * word_count * sizeof *words);
        MPI_Request strided, request;
        prepare_buffer();
        if (rank == 0) {
            fill(words, word_count * sizeof *words, seed_of(0, 0));
            wait_outside_mpi(1, SLEEPING);
            MPI_Isend(words, word_count, MPI_UINT64_T, 1, STRIDED_TAG, WORLD, &strided);
            send_large(RECEIVER);
            MPI_Wait(&strided, MPI_STATUS_IGNORE);
        } else {
            MPI_Datatype type;
            MPI_Type_vector(word_count, 1, 2, MPI_UINT64_T, &type);
            MPI_Type_commit(&type);
            MPI_Irecv(words, 1, type, 0, STRIDED_TAG, WORLD, &strided);
            MPI_Irecv(buffer, SIZE, MPI_BYTE, 0, LARGE_TAG, WORLD, &request);
            signal_to(0);
            receive_large(&request, RECEIVER, SLEEPING);
            MPI_Wait(&strided, MPI_STATUS_IGNORE);
            for (int word = 0; word < word_count; word++)
                require(words[2 * word] == payload_word(seed_of(0, 0), 8 * word) && words[2 * word + 1] == 0,
                        "wrong strided word %d of %d", word, word_count);
            MPI_Type_free(&type);
        }
        free(words);
    }
}

/* The delays sweep the cancellation across the event thread's match. The last round's receive is matched for certain. */
static void check_cancel(void)
{
    const int round_count = 20 * volume;
    for (int round = 0; round <= round_count; round++) {
        MPI_Request request;
        MPI_Status status;
        int is_cancelled;
        prepare_buffer();
        if (rank == 0) {
            MPI_Recv(NULL, 0, MPI_BYTE, 1, SMALL_TAG, WORLD, MPI_STATUS_IGNORE);
            usleep(round % 4 * 300);
            MPI_Send(buffer, SIZE, MPI_BYTE, 1, LARGE_TAG, WORLD);
            continue;
        }
        MPI_Irecv(buffer, SIZE, MPI_BYTE, round % 2 ? MPI_ANY_SOURCE : 0, LARGE_TAG, WORLD, &request);
        MPI_Send(NULL, 0, MPI_BYTE, 0, SMALL_TAG, WORLD);
        if (round == round_count)
            wait_for_payload_outside_mpi();
        usleep(round % 41 * 50);
        MPI_Cancel(&request);
        MPI_Wait(&request, &status);
        MPI_Test_cancelled(&status, &is_cancelled);
        require(!is_cancelled || round < round_count, "a receive was cancelled after its payload had arrived");
        if (is_cancelled) {
            MPI_Probe(0, LARGE_TAG, WORLD, MPI_STATUS_IGNORE);
            verify(buffer, SIZE, seed_of(1, transfer_index));
            MPI_Recv(buffer, SIZE, MPI_BYTE, 0, LARGE_TAG, WORLD, MPI_STATUS_IGNORE);
        }
        verify(buffer, SIZE, seed_of(0, transfer_index));
    }
}

int main(int argc, char **argv)
{
    static const struct check checks[] = {
        {"before-connection", check_before_connection},
        {"both-absent-before-connection", check_both_absent_before_connection},
        {"sleeping-receiver", check_sleeping_receiver},
        {"computing-receiver", check_computing_receiver},
        {"absent-sender", check_absent_sender},
        {"both-absent", check_both_absent},
        {"wildcard", check_wildcard},
        {"persistent", check_persistent},
        {"unexpected", check_unexpected},
        {"behind-flood", check_behind_flood},
        {"beside-strided", check_beside_strided},
        {"cancel", check_cancel},
    };
    confine();
    return run_checks(argc, argv, checks, LENGTH(checks), getenv("THREAD_MULTIPLE") ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE);
}
