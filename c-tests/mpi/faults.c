/* Checked traffic while something goes wrong. The fault is the device's, or else made here:
 *
 *     FAULT=COMMAND    the shell command with which rank 0 damages the link
 *     STOP_SECONDS=N   how long rank 1 stays stopped
 *     THREAD_LEVEL=N   what to ask of MPI_Init_thread
 *     SEED=N           which ranks talk in leave-apart
 */
#include <glob.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/time.h>
#include <sys/wait.h>

#include "check.h"

/* A job must end within 30 s of a lasting fault. The rest is for a crowded machine. */
enum { LONGEST_AGONY = 50 };

static void mixed_messages(int rounds)
{
    static const size_t lengths[] = {8, 3000, 20000, 300000};
    unsigned long long before = counter("messages_sent");
    for (int round = 0; round < rounds; round++)
        shift(MPI_COMM_WORLD, next, previous, lengths[round % LENGTH(lengths)], round);
    require_growth("messages_sent", before, rounds);
}

static void flood_rank_1(int count)
{
    char buffer[1000];
    for (int message = 0; message < count; message++) {
        if (rank == 0) {
            fill(buffer, sizeof buffer, seed_of(0, message));
            MPI_Send(buffer, sizeof buffer, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
        } else if (rank == 1) {
            MPI_Recv(buffer, sizeof buffer, MPI_BYTE, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            verify(buffer, sizeof buffer, seed_of(0, message));
        }
    }
}

static void brief_traffic(void)
{
    mixed_messages(4);
}

static void traffic(void)
{
    mixed_messages(40);
    flood_rank_1(300);
}

static void damage_link(void)
{
    brief_traffic();
    MPI_Barrier(MPI_COMM_WORLD);
    require(rank != 0 || (getenv("FAULT") && system(getenv("FAULT")) == 0), "the command in FAULT failed");
}

static void give_up(int signal)
{
    (void)signal;
    static const char text[] = "FAILED: the job outlived its fault\n";
    _exit(write(STDERR_FILENO, text, sizeof text - 1) > 0 ? 1 : 2);
}

static void until_the_end(void)
{
    signal(SIGALRM, give_up);
    alarm(LONGEST_AGONY);
    for (;;)
        traffic();
}

static void kill_rank_1(void)
{
    brief_traffic();
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 1)
        raise(SIGKILL);
    until_the_end();
}

/* As a debugger does, this stops every thread. */
static void stop_rank_1(void)
{
    require(getenv("STOP_SECONDS"), "set STOP_SECONDS");
    if (rank == 0)
        wait_outside_mpi(1, SLEEPING);
    if (rank == 1) {
        pid_t self = getpid(), debugger = fork();
        if (debugger == 0) {
            kill(self, SIGSTOP);
            signal_to(0);
            sleep(atoi(getenv("STOP_SECONDS")));
            _exit(kill(self, SIGCONT));
        }
        int status;
        require(waitpid(debugger, &status, 0) == debugger && status == 0, "this rank was not stopped");
    }
    flood_rank_1(2000);
    brief_traffic();
}

static void ignore(int signal)
{
    (void)signal;
}

/* As a profiler's do, the signals interrupt whatever system call is under way. */
static void interrupted(void)
{
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore}, NULL);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 500}, {0, 500}}, NULL);
    traffic();
    setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL);
}

/* Requires that the plugin's threads block signals. Returns how often they have left a processor, and sets `asleep`. */
static unsigned long long look_at_threads(bool *asleep)
{
    const unsigned long long wanted = 1 << (SIGINT - 1) | 1 << (SIGALRM - 1) | 1 << (SIGUSR1 - 1) | 1 << (SIGPROF - 1);
    unsigned long long switches = 0, value;
    glob_t threads;
    require(glob("/proc/self/task/*/status", 0, NULL, &threads) == 0, "cannot list the threads");
    *asleep = true;
    for (size_t thread = 0; thread < threads.gl_pathc; thread++) {
        char line[256];
        FILE *status = fopen(threads.gl_pathv[thread], "r");
        bool ours = status && fgets(line, sizeof line, status) && strstr(line, "btl-verbs") && !strstr(line, "soft");
        while (ours && fgets(line, sizeof line, status)) {
            *asleep &= !strstr(line, "(running)");
            require(sscanf(line, "SigBlk: %llx", &value) != 1 || (value & wanted) == wanted, "a thread takes signals");
            if (strstr(line, "ctxt_switches:"))
                switches += atoll(strchr(line, ':') + 1);
        }
        if (status)
            fclose(status);
    }
    globfree(&threads);
    require(switches > 0, "the plugin has no thread");
    return switches;
}

/* The last deadlines of the connections still have to pass, so it takes a few tries. */
static void idle(void)
{
    meet_outside_mpi();
    for (int try = 0;; try++) {
        bool asleep;
        unsigned long long before = look_at_threads(&asleep);
        usleep(500000);
        if (look_at_threads(&asleep) == before && asleep)
            break;
        require(try < 20, "the plugin's threads do not rest");
    }
    meet_outside_mpi();
}

/* The others together send more than rank 0's shared queue holds, while only its event thread can notice. */
static void low_shared_queue(void)
{
    enum { EACH = 4 };
    static char buffer[12000];
    for (int distance = 1; distance < ranks; distance++)
        shift(MPI_COMM_WORLD, (rank + distance) % ranks, (rank + ranks - distance) % ranks, 8, 0);
    unsigned long long before = counter("pinned_bytes");
    meet_outside_mpi();
    /* Rank 0's event thread polls for some milliseconds more, and would then need no limit event. */
    usleep(200000);
    for (double start = now(); rank == 0 && counter("pinned_bytes") <= before; usleep(1000))
        require(now() - start < 20, "the shared queue did not grow");
    for (int message = 0; message < EACH; message++) {
        fill(buffer, sizeof buffer, seed_of(rank, message));
        if (rank != 0)
            MPI_Send(buffer, sizeof buffer, MPI_BYTE, 0, 0, MPI_COMM_WORLD);
        for (int peer = 1; rank == 0 && peer < ranks; peer++) {
            MPI_Recv(buffer, sizeof buffer, MPI_BYTE, peer, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            verify(buffer, sizeof buffer, seed_of(peer, message));
        }
    }
}

/* Ranks reach MPI_Finalize at different times, some with no connection and some straight after a send. */
static int leave_apart(void)
{
    unsigned seed = atoi(getenv("SEED") ?: "0");
    start_mpi(MPI_THREAD_SINGLE);
    for (int pair = 0; pair < ranks * ranks; pair++) {
        int from = pair / ranks, to = pair % ranks;
        bool talks = rand_r(&seed) % 4 == 0 && from != to;
        size_t size = rand_r(&seed) % 2 ? 8 : 100000;
        char *buffer = allocate(size);
        if (talks && rank == from) {
            fill(buffer, size, seed_of(from, to));
            MPI_Send(buffer, size, MPI_BYTE, to, 0, MPI_COMM_WORLD);
            require_growth("messages_sent", 0, 1);
        } else if (talks && rank == to) {
            MPI_Recv(buffer, size, MPI_BYTE, from, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            verify(buffer, size, seed_of(from, to));
        }
        free(buffer);
    }
    seed += rank;
    usleep(rand_r(&seed) % 3 * 10000);
    return finish_mpi();
}

/* Leaves a parent in the rank's place, so that the launcher does not see the rank die. */
static void hide_from_launcher(void)
{
    if (fork() == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        return;
    }
    int status;
    wait(&status);
    if (WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL)
        sleep(2 * LONGEST_AGONY);
    exit(WIFEXITED(status) ? WEXITSTATUS(status) : 1);
}

int main(int argc, char **argv)
{
    static const struct check checks[] = {
        {"brief-traffic", brief_traffic}, {"traffic", traffic},  {"damage-link", damage_link},
        {"until-the-end", until_the_end}, {"kill", kill_rank_1}, {"stop", stop_rank_1},
        {"interrupted", interrupted},     {"idle", idle},        {"low-shared-queue", low_shared_queue},
    };
    if (getenv("HIDE_FROM_LAUNCHER"))
        hide_from_launcher();
    if (!strcmp(argv[argc - 1], "leave-apart")) {
        current_check = "leave-apart";
        parse_options(argc, argv);
        return leave_apart();
    }
    return run_checks(argc, argv, checks, LENGTH(checks), atoi(getenv("THREAD_LEVEL") ?: "0"));
}
