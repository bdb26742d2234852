/* A parent works on its child until something fails. That must come as an error return, with no operation left open.
 *
 * With an argument, the parent itself kills the child: `idle`, `busy`, or `unconnected`. Otherwise the suite injects a
 * fault, in the process whose ROLE is `parent`. A failure must come, unless ROUNDS sets another end.
 */
#include <signal.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "pair.h"

enum { SIZE = 100000 };

static uint64_t memory[SIZE / 8];
static btl_verbs_region *region;
static btl_verbs_remote remote;
static int accepted, finished, failure;
static unsigned sent;

/* Says whether the call succeeded, and prints the first failure. */
static int worked(int status) {
    if (status < 0 && status != BTL_VERBS_AGAIN) {
        CHECK(status != BTL_VERBS_INVALID && *LAST_ERROR);
        if (!failure) printf("status %d: %s\n", status, LAST_ERROR);
        if (failure != BTL_VERBS_FATAL) failure = status;
    }
    return status >= 0;
}

static void count(void *context, int status, uint64_t before) {
    (void)context, (void)before;
    CHECK(++finished <= accepted);
    worked(status);
}

static void step(void) {
    if (btl_verbs_progress(a.instance) == 0) usleep(100);
}

static void checked_step(void) {
    int status = btl_verbs_progress(a.instance);
    if (!worked(status) || status == 0) usleep(100);
}

static int start(int socket) {
    const uint32_t rights =
        BTL_VERBS_LOCAL_WRITE | BTL_VERBS_REMOTE_WRITE | BTL_VERBS_REMOTE_READ | BTL_VERBS_REMOTE_ATOMIC;
    const void *own;
    char others[4096];
    size_t length;
    if (!worked(btl_verbs_open(BTL_VERBS_API_VERSION, receive, &a, &a.instance)) ||
        !worked(btl_verbs_register(a.instance, memory, SIZE, rights, &region)) ||
        !worked(btl_verbs_address(a.instance, &own, &length)))
        return 0;
    OK(btl_verbs_share(region, &remote));
    /* The other has left if it could not start. */
    if (send(socket, &remote, sizeof remote, MSG_NOSIGNAL) < 0 || send(socket, own, length, MSG_NOSIGNAL) < 0 ||
        read(socket, &remote, sizeof remote) <= 0)
        return 0;
    return worked(btl_verbs_add_peer(a.instance, others, read(socket, others, sizeof others), &a.other));
}

static int try_to_send(void) {
    char message[1000];
    fill(message, sizeof message, sent);
    return worked(btl_verbs_send(a.instance, a.other, 0, message, sizeof message)) && ++sent;
}

static void start_operations(void) {
    accepted += worked(btl_verbs_put(a.instance, a.other, region, 8, &remote, 8, SIZE / 2, count, NULL));
    accepted += worked(btl_verbs_get(a.instance, a.other, region, SIZE - 800, &remote, 8, 800, count, NULL));
    accepted += worked(btl_verbs_fetch_add(a.instance, a.other, &remote, 0, 1, count, NULL));
}

static void finish_operations(void) {
    while (finished < accepted && failure != BTL_VERBS_FATAL) checked_step();
}

static void work(long rounds) {
    while (rounds-- && !failure) {
        while (!try_to_send() && !failure) checked_step();
        start_operations();
        finish_operations();
    }
}

static void kill_child(pid_t child, const char *when) {
    if (strcmp(when, "unconnected") != 0) work(10);
    CHECK(!failure);
    if (!strcmp(when, "busy")) {
        CHECK(kill(child, SIGSTOP) == 0 && waitpid(child, NULL, WUNTRACED) == child);
        while (try_to_send()) {}
        for (int round = 0; round < 100; round++) start_operations();
    }
    CHECK(kill(child, SIGKILL) == 0 && waitpid(child, NULL, 0) == child);
    if (strcmp(when, "idle") != 0) work(-1);
    while (!failure) checked_step();
    finish_operations();
    CHECK(failure == BTL_VERBS_UNREACHABLE);
    FAILS(btl_verbs_check_peer(a.instance, a.other), BTL_VERBS_UNREACHABLE, "has failed");
    OK(btl_verbs_remove_peer(a.instance, a.other));
}

int main(int argc, char **argv) {
    int sockets[2];
    CHECK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets) == 0);
    pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0) {
        char byte;
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        close(sockets[0]);
        if (start(sockets[1]))
            while (recv(sockets[1], &byte, 1, MSG_DONTWAIT) < 0) step();
    } else {
        close(sockets[1]);
        setenv("ROLE", "parent", 1);
        if (start(sockets[0])) {
            if (argc > 1)
                kill_child(child, argv[1]);
            else
                work(getenv("ROUNDS") ? atoi(getenv("ROUNDS")) : -1);
        }
    }
    if (failure == BTL_VERBS_FATAL) {
        CHECK(btl_verbs_send(a.instance, a.other, 0, NULL, 0) == BTL_VERBS_FATAL);
        CHECK(btl_verbs_progress(a.instance) == BTL_VERBS_FATAL);
    }
    if (a.instance) OK(btl_verbs_close(a.instance));
    if (region) OK(btl_verbs_deregister(region));
    if (child == 0) return 0;

    int status = 0;
    close(sockets[0]);
    CHECK(argc > 1 || (wait(&status) == child && status == 0));
    puts("closed in good order");
}
