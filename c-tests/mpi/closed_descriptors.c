/* Rank 0 closes descriptors that it did not open, and gives their numbers to the file `replacement`.
 *
 *     receive     the plugin's; then it waits for a message, and the job must end
 *     finalize    the plugin's; then it calls MPI_Finalize, which must return or end the job
 *     all         Open MPI's too; then it waits for a message
 */
#include "../api/replacement.h"
#include "check.h"

static struct replacement replacement;
static struct descriptor_set replaced;

static bool is_link_to(int number, const char *text)
{
    char path[64], target[256] = "";
    snprintf(path, sizeof path, "/proc/self/fd/%d", number);
    return readlink(path, target, sizeof target - 1) > 0 && strstr(target, text);
}

/* Open MPI has no timerfd. The eventfds among the plugin's timers are the soft adapter's channels. */
static struct descriptor_set list_plugin_descriptors(void)
{
    struct descriptor_set set = {0};
    int first_timer = 0, last_timer = 0;
    for (int number = 3; number < FIRST_RESERVED; number++)
        if (is_link_to(number, "timerfd"))
            first_timer = first_timer ? first_timer : number, last_timer = number;
    require(first_timer, "the plugin has no timerfd");
    for (int number = 3; number < FIRST_RESERVED; number++)
        set.contains[number] = is_link_to(number, "timerfd") || is_link_to(number, "infiniband") ||
                               (number > first_timer && number < last_timer && is_link_to(number, "eventfd"));
    return set;
}

static void require_no_damage(void)
{
    const char *damage = find_damage(&replacement, &replaced);
    require(!damage, "the application's file was %s", damage);
}

int main(int argc, char **argv)
{
    current_check = argv[parse_options(argc, argv)];
    bool closes_all = !strcmp(current_check, "all");
    start_mpi(MPI_THREAD_SINGLE);
    shift(MPI_COMM_WORLD, next, previous, 1000, 0);
    meet_outside_mpi();
    if (rank == 0) {
        replacement = create_replacement(REGULAR_FILE, "replacement");
        replaced = closes_all ? list_descriptors() : list_plugin_descriptors();
        /* No check protects a system call that a thread is just about to make, so the threads must be asleep. */
        usleep(200000);
        for (int number = 0; number < FIRST_RESERVED; number++)
            if (replaced.contains[number])
                close(number);
        install_replacement(&replacement, &replaced);
    }
    if (!strcmp(current_check, "finalize")) {
        finish_mpi();
        if (rank == 0)
            require_no_damage();
        return 0;
    }
    /* Open MPI's own threads do use their old numbers. */
    if (rank == 0 && !closes_all) {
        usleep(2500000);
        require_no_damage();
    }
    MPI_Recv(NULL, 0, MPI_BYTE, previous, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    fail("nobody sent this message");
}
