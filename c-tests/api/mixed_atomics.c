/* Two initiators add to one word of a target that has not added its own address. It needs two devices.
 *
 * One initiator reaches the device that does the target's atomics. The other reaches only the second device, and so
 * sends its requests as messages. The argument is the number of additions of each.
 */
#include <pthread.h>
#include <stdbool.h>

#include "pair.h"

struct initiator {
    struct side side;
    pthread_t thread;
    int completed_count;
    bool polls_target;
};

static struct side target;
static btl_verbs_remote remote;
static int addition_count;
static atomic_bool *was_fetched;

static void record_old_value(void *context, int status, uint64_t old_value) {
    CHECK(status == BTL_VERBS_OK && old_value < 2u * addition_count);
    CHECK(!atomic_exchange(&was_fetched[old_value], true));
    ((struct initiator *)context)->completed_count++;
}

static void *add_repeatedly(void *context) {
    struct initiator *initiator = context;
    struct side *side = &initiator->side;
    for (int started_count = 0; initiator->completed_count < addition_count;) {
        for (; started_count < addition_count && started_count < initiator->completed_count + 8; started_count++)
            OK(btl_verbs_fetch_add(side->instance, side->other, &remote, 0, 1, record_old_value, initiator));
        CHECK(btl_verbs_progress(side->instance) >= 0);
        CHECK(!initiator->polls_target || btl_verbs_progress(target.instance) >= 0);
    }
    return NULL;
}

int main(int argc, char **argv) {
    static uint64_t word;
    static struct initiator initiators[2] = {[1] = {.polls_target = true}};
    btl_verbs_port ports[2];
    CHECK(argc == 2);
    addition_count = atoi(argv[1]);
    was_fetched = calloc(2 * addition_count, sizeof *was_fetched);
    open_side(&target);
    CHECK(btl_verbs_ports(target.instance, ports, 2) == 2);
    btl_verbs_region *region = share(&target, &word, sizeof word, BTL_VERBS_REMOTE_ATOMIC, &remote);
    for (int index = 0; index < 2; index++) {
        setenv("OMPI_MCA_btl_verbs_if_include", ports[index].device, 1);
        open_side(&initiators[index].side);
        OK(introduce(&initiators[index].side, &target));
    }
    for (int index = 0; index < 2; index++)
        CHECK(pthread_create(&initiators[index].thread, NULL, add_repeatedly, &initiators[index]) == 0);
    for (int index = 0; index < 2; index++) CHECK(pthread_join(initiators[index].thread, NULL) == 0);
    CHECK(word == 2u * addition_count);
    /* On one core no update need be lost. The third peer is the target itself, through which its device is reached. */
    CHECK(counter(&target, "peers") == 3);
    for (btl_verbs_peer peer = 0; peer < 4; peer++) INVALID(btl_verbs_check_peer(target.instance, peer), "no peer");

    for (int index = 0; index < 2; index++) OK(btl_verbs_close(initiators[index].side.instance));
    OK(btl_verbs_close(target.instance));
    OK(btl_verbs_deregister(region));
    puts("no update was lost");
}
