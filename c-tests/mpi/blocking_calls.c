/* Connections on a device whose rdmacm calls block. Each check must be the first of its job. */
#include "check.h"

/* Each rdma_connect of rank 0 blocks for CONNECT_MS, and they must not wait for each other. */
static void connect_to_all(void)
{
    double serial_seconds = (ranks - 1) * atoi(getenv("CONNECT_MS") ?: "0") / 1000.0;
    MPI_Request *requests = allocate(ranks * sizeof *requests);
    meet_outside_mpi();
    double start = now();
    if (rank == 0) {
        for (int peer = 1; peer < ranks; peer++)
            MPI_Issend(NULL, 0, MPI_BYTE, peer, 0, MPI_COMM_WORLD, &requests[peer - 1]);
        MPI_Waitall(ranks - 1, requests, MPI_STATUSES_IGNORE);
        require(now() - start < serial_seconds, "%d connects took %.1f s", ranks - 1, now() - start);
        require_count("connections", ranks - 1);
    } else {
        MPI_Recv(NULL, 0, MPI_BYTE, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    }
    meet_outside_mpi();
    free(requests);
}

/* The first request is lost, and fails after LOSS_MS. The job lasts until then, so MPI_Finalize finds none pending. */
static void outlast_lost_request(void)
{
    meet_outside_mpi();
    send_one_way(8);
    usleep(atoi(getenv("LOSS_MS") ?: "0") * 1000);
    require_count("connections", 1);
}

int main(int argc, char **argv)
{
    static const struct check checks[] = {
        {"connect-to-all", connect_to_all},
        {"outlast-lost-request", outlast_lost_request},
    };
    return run_checks(argc, argv, checks, LENGTH(checks), MPI_THREAD_SINGLE);
}
