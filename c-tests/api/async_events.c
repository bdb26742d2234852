/* Each instance gets the asynchronous events that concern it, while idle instances open and close beside it.
 *
 *     async_events PLUGIN srq-limit
 *     async_events PLUGIN qp-error
 *     async_events PLUGIN port COMMAND TEXT    COMMAND causes one event, which a verbose instance reports as TEXT
 *
 * Half of the idle instances belong to PLUGIN, a second copy of the library, as in a process that also uses MPI.
 */
#define _GNU_SOURCE
#include <dlfcn.h>

#include "observe.h"

enum { IDLE_COUNT = 4, ROUND_COUNT = 4 };

static struct {
    __typeof__(btl_verbs_open) *open;
    __typeof__(btl_verbs_close) *close;
} copies[2] = {{btl_verbs_open, btl_verbs_close}};
static btl_verbs_instance *idle[IDLE_COUNT];

static void open_idle(int index) { OK(copies[index % 2].open(BTL_VERBS_API_VERSION, receive, NULL, &idle[index])); }

static void close_idle(int index) { OK(copies[index % 2].close(idle[index])); }

static void reopen_idle(int round) {
    close_idle(round % IDLE_COUNT);
    open_idle(round % IDLE_COUNT);
}

/* The receiver makes no progress, so only the limit event can make its shared receive queue grow. */
static void check_srq_limit(void) {
    static char message[12000];
    setenv("OMPI_MCA_btl_verbs_receive_queues", "S,16512,256,252,24,4,2", 1);
    for (int round = 0; round < ROUND_COUNT; round++) {
        reopen_idle(round);
        open_pair();
        exchange_message();
        uint64_t pinned_bytes = counter(&b, "pinned_bytes");
        for (int count = 0; count < 4; count++) {
            fill(message, sizeof message, 1 + count);
            WAIT_UNTIL(btl_verbs_send(a.instance, a.other, 1, message, sizeof message) == BTL_VERBS_OK ||
                           btl_verbs_progress(a.instance) < 0,
                       3);
        }
        WAIT_UNTIL(counter(&b, "pinned_bytes") > pinned_bytes, 3);
        while (b.by_tag[1] < 4) turn();
        close_pair();
    }
}

static void close_disconnected(btl_verbs_instance *instance) {
    int status = btl_verbs_close(instance);
    CHECK(status == BTL_VERBS_OK || status == BTL_VERBS_UNREACHABLE);
}

/* Without the event, the target of a put with a wrong key would only see a disconnection. */
static void check_qp_error(void) {
    static uint64_t word;
    static struct outcome outcome;
    btl_verbs_instance *initiators[ROUND_COUNT], *targets[ROUND_COUNT];
    for (int round = 0; round < ROUND_COUNT; round++) {
        btl_verbs_remote remote;
        reopen_idle(round);
        open_pair();
        exchange_message();
        btl_verbs_region *region = share(&a, &word, sizeof word, BTL_VERBS_REMOTE_WRITE, &remote);
        OK(btl_verbs_put(a.instance, a.other, region, 0, &remote, 0, sizeof word, done, &outcome));
        OK(btl_verbs_deregister(region));
        initiators[round] = a.instance, targets[round] = b.instance;
    }
    for (int round = 0; round < ROUND_COUNT; round++) {
        WAIT_UNTIL(btl_verbs_progress(targets[round]) == BTL_VERBS_UNREACHABLE, 20);
        CHECK(strstr(LAST_ERROR, "access violation by the peer"));
        close_disconnected(targets[round]);
        close_disconnected(initiators[round]);
    }
}

static void check_port_events(const char *command, const char *text) {
    for (int round = 1; round <= ROUND_COUNT; round++) {
        CHECK(system(command) == 0);
        WAIT_UNTIL(count_in_stderr(text) >= round * IDLE_COUNT, 10);
        reopen_idle(round);
        CHECK(count_in_stderr(text) == round * IDLE_COUNT);
    }
}

int main(int argc, char **argv) {
    CHECK(argc >= 3);
    capture_stderr();
    void *plugin = dlopen(argv[1], RTLD_NOW | RTLD_LOCAL);
    CHECK(plugin);
    copies[1].open = dlsym(plugin, "btl_verbs_open"), copies[1].close = dlsym(plugin, "btl_verbs_close");
    CHECK(copies[1].open && copies[1].open != copies[0].open);
    setenv("OMPI_MCA_btl_verbs_verbose", "1", 1);
    for (int index = 0; index < IDLE_COUNT; index++) open_idle(index);
    if (!strcmp(argv[2], "srq-limit"))
        check_srq_limit();
    else if (!strcmp(argv[2], "qp-error"))
        check_qp_error();
    else
        check_port_events(argv[3], argv[4]);
    for (int index = 0; index < IDLE_COUNT; index++) close_idle(index);
    puts("every event arrived");
}
