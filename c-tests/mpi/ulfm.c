/* Under `mpirun --with-ft ulfm`, ranks 2 and 3 of four are killed while rank 0 has operations pending on them. Each
 * must end, and ranks 0 and 1 must then work on for longer than the transport takes to notice the failures itself.
 *
 * The argument is `messages` or `window`. Rank 0 is connected to rank 2, and never to rank 3.
 */
#include <signal.h>

#include "check.h"
#include "confine.h"

#if OMPI_MAJOR_VERSION >= 5
#include <mpi-ext.h>

enum { VICTIM = 2, UNCONNECTED_VICTIM = 3, LARGE = 1 << 20, SMALL = 4000, FLOOD_COUNT = 600 };
enum { TAG_GET, TAG_STRIDED, TAG_PUT, TAG_UNMATCHED, TAG_READY };

static MPI_Request requests[FLOOD_COUNT + 16];
static int request_count;

/* Rank 0 stays outside MPI meanwhile, so Open MPI does not know of the failures when it goes on. */
static void kill_victims(void)
{
    if (rank >= VICTIM) {
        wait_outside_mpi(0, SLEEPING);
        signal_to(0);
        raise(SIGKILL);
    }
    for (int victim = VICTIM; rank == 0 && victim < ranks; victim++) {
        signal_to(victim);
        wait_outside_mpi(victim, SLEEPING);
    }
    usleep(400000);
}

static void require_process_failure(int status, const char *operation)
{
    int class;
    MPI_Error_class(status, &class);
    require(class == MPIX_ERR_PROC_FAILED, "%s ended with error class %d", operation, class);
}

static MPI_Request *add_request(void)
{
    return &requests[request_count++];
}

/* The victim starts rendezvous in both directions, and leaves them half done. */
static void start_rendezvous(char *buffers, MPI_Datatype strided)
{
    if (rank == VICTIM) {
        MPI_Isend(buffers, LARGE, MPI_BYTE, 0, TAG_GET, MPI_COMM_WORLD, add_request());
        MPI_Isend(buffers, 1, strided, 0, TAG_STRIDED, MPI_COMM_WORLD, add_request());
        MPI_Recv(NULL, 0, MPI_BYTE, 0, TAG_READY, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        MPI_Send(NULL, 0, MPI_BYTE, 0, TAG_READY, MPI_COMM_WORLD);
        wait_outside_mpi(0, SLEEPING);
        MPI_Irecv(buffers + 2 * LARGE, LARGE, MPI_BYTE, 0, TAG_PUT, MPI_COMM_WORLD, add_request());
        for (double start = now(); now() - start < 0.2;)
            MPI_Iprobe(0, TAG_READY, MPI_COMM_WORLD, &(int){0}, MPI_STATUS_IGNORE);
        signal_to(0);
    } else if (rank == 0) {
        MPI_Isend(buffers, LARGE, MPI_BYTE, VICTIM, TAG_PUT, MPI_COMM_WORLD, add_request());
        MPI_Send(NULL, 0, MPI_BYTE, VICTIM, TAG_READY, MPI_COMM_WORLD);
        MPI_Recv(NULL, 0, MPI_BYTE, VICTIM, TAG_READY, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        MPI_Irecv(buffers + LARGE, LARGE, MPI_BYTE, VICTIM, TAG_STRIDED, MPI_COMM_WORLD, add_request());
        signal_to(VICTIM);
        wait_outside_mpi(VICTIM, SLEEPING);
    }
}

static void fail_messages(void)
{
    char *buffers = allocate(4 * LARGE);
    MPI_Datatype strided;
    MPI_Type_vector(LARGE / 8, 8, 16, MPI_BYTE, &strided);
    MPI_Type_commit(&strided);
    start_rendezvous(buffers, strided);
    kill_victims();
    if (rank != 0)
        return;

    /* These may complete before the failure is known. */
    int optional_count = request_count;
    for (int message = 0; message < FLOOD_COUNT; message++, optional_count++)
        MPI_Isend(buffers, message % 2 ? SMALL : 8, MPI_BYTE, VICTIM, TAG_UNMATCHED, MPI_COMM_WORLD, add_request());
    MPI_Irecv(buffers + 2 * LARGE, LARGE, MPI_BYTE, VICTIM, TAG_GET, MPI_COMM_WORLD, add_request());
    MPI_Irecv(buffers + 3 * LARGE, 8, MPI_BYTE, VICTIM, TAG_UNMATCHED, MPI_COMM_WORLD, add_request());
    MPI_Isend(buffers, LARGE, MPI_BYTE, VICTIM, TAG_UNMATCHED, MPI_COMM_WORLD, add_request());
    MPI_Isend(buffers, 8, MPI_BYTE, UNCONNECTED_VICTIM, TAG_UNMATCHED, MPI_COMM_WORLD, add_request());
    /* ob1 reuses a blocking send's request at once. */
    require_process_failure(MPI_Ssend(buffers, 8, MPI_BYTE, VICTIM, TAG_UNMATCHED, MPI_COMM_WORLD), "MPI_Ssend");
    for (int index = 0; index < request_count; index++) {
        int status = MPI_Wait(&requests[index], MPI_STATUS_IGNORE);
        if (status != MPI_SUCCESS || index >= optional_count)
            require_process_failure(status, "a request");
    }
    require_process_failure(MPI_Ssend(buffers, 8, MPI_BYTE, VICTIM, TAG_UNMATCHED, MPI_COMM_WORLD), "a later send");
}

static MPI_Comm create_pair(int other)
{
    MPI_Group world, pair;
    MPI_Comm comm;
    MPI_Comm_group(MPI_COMM_WORLD, &world);
    MPI_Group_incl(world, 2, (int[]){0, other}, &pair);
    MPI_Comm_create_group(MPI_COMM_WORLD, pair, other, &comm);
    return comm;
}

/* Open MPI defines no outcome for one-sided operations on a failed process, so they only have to return. */
static void fail_window(void)
{
    char *memory = allocate(LARGE), *local = allocate(2 * LARGE);
    int64_t one = 1, previous_value;
    MPI_Win window = MPI_WIN_NULL;
    if (rank == 0 || rank == VICTIM) {
        MPI_Win_create(memory, LARGE, 1, MPI_INFO_NULL, create_pair(VICTIM), &window);
        MPI_Win_set_errhandler(window, MPI_ERRORS_RETURN);
    }
    if (rank == 0) {
        MPI_Win_lock(MPI_LOCK_SHARED, 1, 0, window);
        MPI_Fetch_and_op(&one, &previous_value, MPI_INT64_T, 1, 0, MPI_SUM, window);
        MPI_Win_flush(1, window);
        require(previous_value == 0, "the window does not work");
    }
    kill_victims();
    if (rank != 0)
        return;
    /* In the second round Open MPI knows of the failure. */
    for (int round = 0; round < 2; round++) {
        MPI_Put(local, LARGE / 2, MPI_BYTE, 1, 8, LARGE / 2, MPI_BYTE, window);
        MPI_Get(local + LARGE, LARGE / 4, MPI_BYTE, 1, LARGE / 4 * 3, LARGE / 4, MPI_BYTE, window);
        MPI_Fetch_and_op(&one, &previous_value, MPI_INT64_T, 1, 0, MPI_SUM, window);
        MPI_Accumulate(&one, 1, MPI_INT64_T, 1, 0, 1, MPI_INT64_T, MPI_MAX, window);
        MPI_Compare_and_swap(&one, &one, &previous_value, MPI_INT64_T, 1, 0, window);
        MPI_Win_flush(1, window);
    }
    MPI_Win_unlock(1, window);
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 1, 0, window);
}

static void continue_with_survivors(void)
{
    enum { DURATION_SECONDS = 5 };
    MPI_Comm survivors;
    int size;
    require(MPIX_Comm_shrink(MPI_COMM_WORLD, &survivors) == MPI_SUCCESS, "MPIX_Comm_shrink failed");
    MPI_Comm_size(survivors, &size);
    require(size == 2, "there are %d survivors", size);
    MPI_Comm_set_errhandler(survivors, MPI_ERRORS_ARE_FATAL);
    double start = now();
    for (int round = 0, is_done = 0; !is_done; round++) {
        shift(survivors, !rank, !rank, round % 2 ? SMALL : 300000, round);
        usleep(20000);
        is_done = now() - start > DURATION_SECONDS;
        MPI_Allreduce(MPI_IN_PLACE, &is_done, 1, MPI_INT, MPI_MAX, survivors);
    }
}

int main(int argc, char **argv)
{
    current_check = argv[parse_options(argc, argv)];
    confine();
    start_mpi(MPI_THREAD_SINGLE);
    require(ranks == 4, "this needs four ranks");
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    strcmp(current_check, "window") ? fail_messages() : fail_window();
    continue_with_survivors();
    finish_mpi();
    printf("rank %d survived\n", rank);
}
#else
int main(void)
{
    fail("Open MPI %d has no ULFM", OMPI_MAJOR_VERSION);
}
#endif
