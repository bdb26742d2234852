/* Rank 0 calls MPI_Finalize while rank 1 has yet to receive, or sends after rank 1 has finalized. The argument says
 * what rank 1 does:
 *
 *     sleeping-receiver    receives after SLEEP_SECONDS
 *     broken-link          runs the shell command in FAULT, and stays outside MPI, so that only rank 0 can notice
 *     lost-messages        runs that command before rank 0 sends, and waits in MPI_Recv, where it notices nothing
 *     finalized-receiver   finalizes without receiving
 *     late-send            has finalized before rank 0 sends
 *
 * The last two need async_mpi_finalize=1.
 */
#include "check.h"

enum { MESSAGE_COUNT = 300, MESSAGE_LENGTH = 4000 };

static void send_messages(int message_count)
{
    char data[MESSAGE_LENGTH];
    for (int message = 0; message < message_count; message++) {
        fill(data, sizeof data, seed_of(0, message));
        MPI_Send(data, sizeof data, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
    }
}

static void receive_messages(void)
{
    char data[MESSAGE_LENGTH];
    for (int message = 0; message < MESSAGE_COUNT; message++) {
        MPI_Recv(data, sizeof data, MPI_BYTE, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        verify(data, sizeof data, seed_of(0, message));
    }
    printf("all messages arrived\n");
}

static void break_link(void)
{
    require(system(getenv("FAULT")) == 0, "the command in FAULT failed");
}

static bool is_check(const char *name)
{
    return !strcmp(current_check, name);
}

static void send_late(void)
{
    if (rank == 1) {
        finish_mpi();
        signal_to(0);
        sleep(60);
        fail("the job outlived the send");
    }
    wait_outside_mpi(1, SLEEPING);
    /* Time for the disconnection to be handled, after which nothing else would notice the send. */
    usleep(300000);
    send_messages(1);
    fail("the send completed");
}

int main(int argc, char **argv)
{
    current_check = argv[parse_options(argc, argv)];
    start_mpi(MPI_THREAD_SINGLE);
    shift(MPI_COMM_WORLD, next, previous, 8, 1);
    if (is_check("late-send"))
        send_late();
    if (rank == 0) {
        wait_outside_mpi(1, SLEEPING);
        send_messages(MESSAGE_COUNT);
        signal_to(1);
        return finish_mpi();
    }
    if (is_check("lost-messages"))
        break_link();
    signal_to(0);
    wait_outside_mpi(0, SLEEPING);
    if (is_check("sleeping-receiver")) {
        sleep(atoi(getenv("SLEEP_SECONDS")));
        receive_messages();
    } else if (is_check("lost-messages")) {
        receive_messages();
        fail("the link is not broken");
    } else if (is_check("broken-link")) {
        /* By then the sender has nothing in flight, and only waits for credits. */
        sleep(1);
        break_link();
        sleep(60);
        fail("the job outlived its fault");
    } else {
        require(is_check("finalized-receiver"), "there is no such check");
    }
    return finish_mpi();
}
