/* MPI's point-to-point semantics, for any PML and transport. The number of ranks must be a power of two.
 *
 * `all` runs the checks that need neither threads nor much memory, and `all-threads` those with threads.
 * A job that names a check with threads runs all its checks under MPI_THREAD_MULTIPLE.
 */
#include "point_to_point/modes.h"

#include "point_to_point/communicators.h"
#include "point_to_point/datatypes.h"
#include "point_to_point/matching.h"
#include "point_to_point/requests.h"
#include "point_to_point/threads.h"

static const struct {
    const char *name;
    void (*run)(void);
    const char *group;
} pair_checks[] = {
    {"modes", check_modes, "all"},
    {"largest-tag", check_largest_tag, "all"},
    {"synchronous", check_synchronous, "all"},
    {"buffered", check_buffered, "all"},
    {"buffer-reuse", check_buffer_reuse, "all"},
    {"persistent", check_persistent, "all"},
    {"self", check_self, "all"},
    {"send-receive", check_send_receive, "all"},
    {"probe", check_probe, "all"},
    {"matched-probe-order", check_matched_probe_order, "all"},
    {"cancel", check_cancel, "all"},
    {"order", check_order, "all"},
    {"any-source", check_any_source, "all"},
    {"collective-tags", check_collective_tags, "all"},
    {"datatypes", check_datatypes, "all"},
    {"short-message", check_short_message, "all"},
    {"truncation", check_truncation, "all"},
    {"request-free", check_request_free, "all"},
    {"fortran-handles", check_fortran_handles, "all"},
    {"completion", check_completion, "all"},
    {"freed-communicator", check_freed_communicator, "all"},
    {"context-reuse", check_context_reuse, "all"},
    {"separate-contexts", check_separate_contexts, "all"},
    {"intercommunicator", check_intercommunicator, "all"},
#if OMPI_MAJOR_VERSION >= 5
    {"partitioned", check_partitioned, "all"},
    {"sessions", check_sessions, "all"},
#endif
    {"thread-waits", check_thread_waits, "all-threads"},
    {"thread-probes", check_thread_probes, "all-threads"},
    {"thread-wakeups", check_thread_wakeups, "all-threads"},
    {"above-4-gib", check_above_4_gib, "above-4-gib"},
};

/* Pairs the ranks by each bit in turn. With ranks dealt to two nodes, bit 0 crosses nodes and the others do not. */
static void run_in_pairs(void (*run)(void))
{
    for (int bit = 1; bit < ranks; bit *= 2) {
        peer = rank ^ bit;
        is_sender = rank < peer;
        run();
        MPI_Barrier(control);
        require_no_message(WORLD);
        MPI_Barrier(control);
    }
}

int main(int argc, char **argv)
{
    int first = parse_options(argc, argv), thread_level = MPI_THREAD_SINGLE;
    require(first < argc, "name at least one check, or all");
    for (int index = first; index < argc; index++)
        if (strstr(argv[index], "thread"))
            thread_level = MPI_THREAD_MULTIPLE;
    start_mpi(thread_level);
    require(ranks > 1 && (ranks & (ranks - 1)) == 0, "the number of ranks, %d, is not a power of two above 1", ranks);
    MPI_Comm_dup(WORLD, &control);
    for (int index = first; index < argc; index++) {
        int run_count = 0;
        for (size_t found = 0; found < LENGTH(pair_checks); found++) {
            if (strcmp(argv[index], pair_checks[found].name) && strcmp(argv[index], pair_checks[found].group))
                continue;
            double start = now();
            current_check = pair_checks[found].name;
            run_in_pairs(pair_checks[found].run);
            run_count++;
            if (rank == 0) {
                printf("ok %s (%.1f s)\n", current_check, now() - start);
                fflush(stdout);
            }
        }
        require(run_count > 0, "there is no check %s", argv[index]);
    }
    MPI_Comm_free(&control);
    return finish_mpi();
}
