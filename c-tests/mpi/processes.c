/* Dynamic processes: peers that come and go, again and again, and leave nothing behind. */
#include <dirent.h>

#include "check.h"

static char *program;

static int rounds(void)
{
    return 2 + volume / 5;
}

/* Passes messages around both groups of `bridge`, then parts them. */
static void talk_and_disconnect(MPI_Comm bridge, bool high)
{
    MPI_Comm all;
    int self, size;
    unsigned long long before = counter("messages_sent");
    MPI_Intercomm_merge(bridge, high, &all);
    MPI_Comm_rank(all, &self);
    MPI_Comm_size(all, &size);
    shift(all, (self + 1) % size, (self + size - 1) % size, 8, 0);
    shift(all, (self + size - 1) % size, (self + 1) % size, 300000, 1);
    require_growth("messages_sent", before, 2);
    MPI_Comm_free(&all);
    MPI_Comm_disconnect(&bridge);
}

/* Only the kinds that the transport opens: Open MPI 5 itself leaks pipes and sockets with each session. */
static int open_files(void)
{
    int count = 0, monitor_count = 0;
    DIR *files = opendir("/proc/self/fd");
    for (struct dirent *entry; (entry = readdir(files));) {
        char kind[256] = "";
        if (readlinkat(dirfd(files), entry->d_name, kind, sizeof kind - 1) > 0)
            count += strstr(kind, "timerfd") || strstr(kind, "infiniband");
        monitor_count += strstr(kind, "userfaultfd") != NULL;
    }
    /* It is opened in whichever round first reuses a buffer. */
    require(monitor_count <= 1, "there are %d userfaultfds", monitor_count);
    closedir(files);
    return count;
}

static void repeat(void (*round)(void))
{
    round();
    int files = open_files();
    for (int done = 1; done < rounds(); done++)
        round();
    require(reference || open_files() <= files, "open files grew from %d to %d", files, open_files());
}

static void spawn_once(void)
{
    MPI_Comm children;
    char *arguments[] = {"child", reference ? "--reference" : NULL, NULL};
    MPI_Comm_spawn(program, arguments, 2, MPI_INFO_NULL, 0, MPI_COMM_WORLD, &children, MPI_ERRCODES_IGNORE);
    talk_and_disconnect(children, false);
}

static int child(int argc, char **argv)
{
    MPI_Comm parents;
    current_check = "child";
    parse_options(argc, argv);
    start_mpi(MPI_THREAD_SINGLE);
    MPI_Comm_get_parent(&parents);
    talk_and_disconnect(parents, true);
    return finish_mpi();
}

static void connect_once(void)
{
    MPI_Comm half, bridge;
    char port[MPI_MAX_PORT_NAME] = "";
    MPI_Comm_split(MPI_COMM_WORLD, rank % 2, rank, &half);
    if (rank == 0)
        MPI_Open_port(MPI_INFO_NULL, port);
    MPI_Bcast(port, sizeof port, MPI_CHAR, 0, MPI_COMM_WORLD);
    (rank % 2 ? MPI_Comm_connect : MPI_Comm_accept)(port, MPI_INFO_NULL, 0, half, &bridge);
    talk_and_disconnect(bridge, rank % 2);
    if (rank == 0)
        MPI_Close_port(port);
    MPI_Comm_free(&half);
}

static void spawn(void)
{
    /* Over any transport, a second spawn often hangs under 4.1.4, and fails across hosts under 5.0.7. */
    if (OMPI_MAJOR_VERSION < 5 || !shares_host_with(next))
        spawn_once();
    else
        repeat(spawn_once);
}

static void connect_and_accept(void)
{
    repeat(connect_once);
}

#ifdef MPI_SESSION_NULL
/* Each session starts and stops Open MPI, and with it the transport. MPI_T would keep both alive. */
static void run_in_session(void (*communicate)(MPI_Comm))
{
    MPI_Session session;
    MPI_Group group;
    MPI_Comm comm;
    MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &session);
    MPI_Group_from_session_pset(session, "mpi://WORLD", &group);
    MPI_Comm_create_from_group(group, "btl-verbs", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &comm);
    MPI_Comm_rank(comm, &rank);
    MPI_Comm_size(comm, &ranks);
    communicate(comm);
    MPI_Comm_free(&comm);
    MPI_Group_free(&group);
    MPI_Session_finalize(&session);
}
#else
static void run_in_session(void (*communicate)(MPI_Comm))
{
    (void)communicate;
    fail("this MPI has no sessions");
}
#endif

static void shift_around_ring(MPI_Comm comm)
{
    shift(comm, (rank + 1) % ranks, (rank + ranks - 1) % ranks, 8, 0);
    shift(comm, (rank + 1) % ranks, (rank + ranks - 1) % ranks, 300000, 1);
    MPI_Barrier(comm);
}

static void session_once(void)
{
    run_in_session(shift_around_ring);
}

/* ob1 replies to a communicator's first message, whose sender has closed by then. That is no error.
 * Of four ranks, 1 and 2 exchange nothing while the communicator is created.
 */
static void receive_from_finalized_sender(MPI_Comm comm)
{
    uint64_t word;
    if (rank == 1) {
        fill(&word, sizeof word, seed_of(1, 0));
        MPI_Send(&word, sizeof word, MPI_BYTE, 2, 0, comm);
    } else if (rank == 2) {
        wait_outside_mpi(1, SLEEPING);
        MPI_Recv(&word, sizeof word, MPI_BYTE, 1, 0, comm, MPI_STATUS_IGNORE);
        verify(&word, sizeof word, seed_of(1, 0));
    }
}

int main(int argc, char **argv)
{
    static const struct check checks[] = {{"spawn", spawn}, {"connect", connect_and_accept}};
    program = argv[0];
    if (argc > 1 && !strcmp(argv[1], "child"))
        return child(argc - 1, argv + 1);
    if (!strcmp(argv[argc - 1], "spawn-after-session")) {
        argv[argc - 1] = "spawn";
        session_once();
    }
    if (!strcmp(argv[argc - 1], "sessions")) {
        current_check = "sessions";
        parse_options(argc, argv);
        repeat(session_once);
        return 0;
    }
    if (!strcmp(argv[argc - 1], "session-without-barrier")) {
        run_in_session(receive_from_finalized_sender);
        if (rank == 1)
            signal_to(2);
        return 0;
    }
    return run_checks(argc, argv, checks, LENGTH(checks), MPI_THREAD_SINGLE);
}
