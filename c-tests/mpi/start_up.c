/* What a job pays before its first result, as figures like those of speed.c. Takes an even number of ranks.
 * MPI_T stays off, because it loads every component.
 */
#include "check.h"

static double pinned_kib(void)
{
    char line[256];
    double kib = 0;
    FILE *status = fopen("/proc/self/status", "r");
    while (fgets(line, sizeof line, status) && sscanf(line, "VmPin: %lf", &kib) != 1) {}
    fclose(status);
    return kib;
}

static double first_round_trip(void)
{
    uint64_t word = seed_of(rank, 0);
    /* Rank 0 goes last, so that its peer is waiting. */
    if (rank == 1)
        signal_to(0);
    if (rank == 0)
        wait_outside_mpi(1, SLEEPING);
    double start = now();
    if (rank % 2 == 0)
        MPI_Send(&word, 8, MPI_BYTE, rank ^ 1, 0, MPI_COMM_WORLD);
    MPI_Recv(&word, 8, MPI_BYTE, rank ^ 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    if (rank % 2 == 1)
        MPI_Send(&word, 8, MPI_BYTE, rank ^ 1, 0, MPI_COMM_WORLD);
    require(word == seed_of(rank & ~1, 0), "a wrong payload arrived");
    return now() - start;
}

int main(void)
{
    double start = now();
    MPI_Init(NULL, NULL);
    double in_init = now() - start;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    double contact = first_round_trip();
    for (int message = 0; message < 200; message++) {
        int distance = 1 + message % (ranks - 1);
        shift(MPI_COMM_WORLD, (rank + distance) % ranks, (rank + ranks - distance) % ranks, 8, message);
    }
    double pinned = pinned_kib();
    start = now();
    MPI_Finalize();
    if (rank == 0 && ranks == 2) {
        printf("MPI_Init and MPI_Finalize, 0 B: %.2f ms\n", (in_init + now() - start) * 1e3);
        printf("first round trip, 8 B: %.2f ms\n", contact * 1e3);
    }
    if (rank == 0 && pinned > 0)
        printf("pinned memory of %d ranks, 8 B: %.0f KiB\n", ranks, pinned);
    return 0;
}
