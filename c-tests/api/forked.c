/* The child of a fork cannot use or harm what it has inherited, and can open instances of its own. */
#define _GNU_SOURCE
#include <pthread.h>
#include <sys/wait.h>

#include "observe.h"

#define REFUSED(call) INVALID(call, "inherited through fork")

enum { WORD_COUNT = 8192 };

static const uint32_t ALL_RIGHTS =
    BTL_VERBS_LOCAL_WRITE | BTL_VERBS_REMOTE_WRITE | BTL_VERBS_REMOTE_READ | BTL_VERBS_REMOTE_ATOMIC;
static uint64_t *source, *target;
static btl_verbs_region *source_region, *target_region;
static btl_verbs_remote remote;
static atomic_bool should_stop;

static void start_instances(void) {
    open_pair();
    source = calloc(WORD_COUNT, 8), target = calloc(WORD_COUNT, 8);
    source_region = share(&a, source, WORD_COUNT * 8, BTL_VERBS_LOCAL_WRITE, &remote);
    target_region = share(&b, target, WORD_COUNT * 8, ALL_RIGHTS, &remote);
}

static void stop_instances(void) {
    close_pair();
    OK(btl_verbs_deregister(source_region));
    OK(btl_verbs_deregister(target_region));
}

static void check_traffic(void) {
    static unsigned seed;
    struct outcome put = {0}, atomic = {0};
    exchange_message();
    fill(source, WORD_COUNT * 8, ++seed);
    OK(btl_verbs_put(a.instance, a.other, source_region, 0, &remote, 0, WORD_COUNT * 8, done, &put));
    while (put.calls == 0) turn();
    CHECK(put.status == BTL_VERBS_OK && holds(target, WORD_COUNT * 8, seed));
    OK(btl_verbs_fetch_add(a.instance, a.other, &remote, 0, 1, done, &atomic));
    while (atomic.calls == 0) turn();
    CHECK(atomic.status == BTL_VERBS_OK && atomic.before == source[0] && target[0] == source[0] + 1);
}

static void call_every_function(void) {
    const void *address;
    size_t length;
    btl_verbs_peer peer;
    btl_verbs_region *region;
    btl_verbs_remote copy;
    /* Twice, since a refused close or deregister frees nothing. */
    for (int round = 0; round < 2; round++) {
        REFUSED(btl_verbs_close(b.instance));
        REFUSED(btl_verbs_deregister(target_region));
        REFUSED(btl_verbs_deregister(source_region));
        REFUSED(btl_verbs_share(target_region, &copy));
        REFUSED(btl_verbs_ports(a.instance, NULL, 0));
        REFUSED(btl_verbs_counters(a.instance, NULL, 0));
        REFUSED(btl_verbs_longest_message(a.instance, &length));
        REFUSED(btl_verbs_address(a.instance, &address, &length));
        REFUSED(btl_verbs_add_peer(a.instance, "", 1, &peer));
        REFUSED(btl_verbs_check_peer(a.instance, a.other));
        REFUSED(btl_verbs_remove_peer(a.instance, a.other));
        REFUSED(btl_verbs_send(a.instance, a.other, 0, NULL, 0));
        REFUSED(btl_verbs_progress(a.instance));
        REFUSED(btl_verbs_register(a.instance, &copy, sizeof copy, 0, &region));
        REFUSED(btl_verbs_put(a.instance, a.other, source_region, 0, &remote, 0, 8, done, NULL));
        REFUSED(btl_verbs_get(a.instance, a.other, source_region, 0, &remote, 0, 8, done, NULL));
        REFUSED(btl_verbs_fetch_add(a.instance, a.other, &remote, 0, 1, done, NULL));
        REFUSED(btl_verbs_compare_swap(a.instance, a.other, &remote, 0, 0, 1, done, NULL));
    }
}

static void run_in_child(void (*run)(void)) {
    int status;
    pid_t child = fork();
    if (child == 0) {
        alarm(20);
        run();
        exit(0);
    }
    CHECK(child > 0 && waitpid(child, &status, 0) == child && status == 0);
}

static void use_own_instances(void) {
    btl_verbs_instance *inherited = a.instance;
    btl_verbs_region *inherited_region = source_region;
    start_instances();
    check_traffic();
    REFUSED(btl_verbs_close(inherited));
    INVALID(btl_verbs_put(a.instance, a.other, inherited_region, 0, &remote, 0, 8, done, NULL), "another instance");
    run_in_child(call_every_function);
    check_traffic();
    stop_instances();
}

/* The descriptors include librdmacm's, where it has any. */
static void open_after_closing_descriptors(void) {
    btl_verbs_instance *instance;
    struct descriptor_set inherited = list_descriptors();
    struct replacement replacement = create_replacement(FULL_SOCKET, NULL);
    install_replacement(&replacement, &inherited);
    call_every_function();
    int status = btl_verbs_open(BTL_VERBS_API_VERSION, receive, NULL, &instance);
    if (status == BTL_VERBS_OK)
        OK(btl_verbs_close(instance));
    else
        FAILS(status, BTL_VERBS_FAILED, "has closed file descriptors");
    CHECK(!find_damage(&replacement, &inherited));
}

static void deregister_after_close(void) { REFUSED(btl_verbs_deregister(target_region)); }

/* So that some children inherit a lock that is held. */
static void *poll_until_stopped(void *unused) {
    while (!should_stop) CHECK(btl_verbs_progress(a.instance) >= 0);
    return unused;
}

int main(void) {
    pthread_t thread;
    start_instances();
    /* The listeners must survive too, so the first connection comes after this child. */
    run_in_child(call_every_function);
    check_traffic();

    CHECK(pthread_create(&thread, NULL, poll_until_stopped, NULL) == 0);
    for (int count = 0; count < 8; count++) run_in_child(call_every_function);
    should_stop = true;
    CHECK(pthread_join(thread, NULL) == 0);
    check_traffic();

    /* A child inherits librdmacm's lock in whatever state it is, so the event threads must be asleep. */
    usleep(100000);
    run_in_child(use_own_instances);
    run_in_child(open_after_closing_descriptors);
    check_traffic();

    close_pair();
    run_in_child(deregister_after_close);
    OK(btl_verbs_deregister(source_region));
    OK(btl_verbs_deregister(target_region));
    puts("the parent is unharmed");
}
