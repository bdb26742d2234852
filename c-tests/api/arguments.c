/* Each wrong argument is refused with its reason, and does no harm. */
#include <pthread.h>
#include <sys/mman.h>

#include "pair.h"

static void opening(void) {
    btl_verbs_instance *instance = (void *)1;
    CHECK(strcmp(btl_verbs_last_error(), "") == 0);
    FAILS(btl_verbs_open(BTL_VERBS_API_VERSION + 1, receive, NULL, &instance), BTL_VERBS_WRONG_VERSION, "version");
    CHECK(instance == NULL);
    INVALID(btl_verbs_open(BTL_VERBS_API_VERSION, NULL, NULL, &instance), "`receive`");
    INVALID(btl_verbs_open(BTL_VERBS_API_VERSION, receive, NULL, NULL), "`instance`");
    setenv("OMPI_MCA_btl_verbs_receive_queues", "nonsense", 1);
    FAILS(btl_verbs_open(BTL_VERBS_API_VERSION, receive, NULL, &instance), BTL_VERBS_FAILED, "nonsense");
    unsetenv("OMPI_MCA_btl_verbs_receive_queues");
}

static void *fail_otherwise(void *unused) {
    CHECK(strcmp(btl_verbs_last_error(), "") == 0);
    INVALID(btl_verbs_deregister(NULL), "`region`");
    return unused;
}

static void each_thread_has_its_error(void) {
    pthread_t thread;
    INVALID(btl_verbs_close(NULL), "`instance`");
    CHECK(pthread_create(&thread, NULL, fail_otherwise, NULL) == 0 && pthread_join(thread, NULL) == 0);
    CHECK(strstr(btl_verbs_last_error(), "`instance`"));
}

static void descriptions_and_peers(void) {
    const void *address;
    size_t length;
    btl_verbs_peer peer;
    INVALID(btl_verbs_progress(NULL), "`instance`");
    INVALID(btl_verbs_ports(NULL, NULL, 0), "`instance`");
    INVALID(btl_verbs_ports(a.instance, NULL, 1), "`ports`");
    INVALID(btl_verbs_counters(NULL, NULL, 0), "`instance`");
    INVALID(btl_verbs_counters(a.instance, NULL, 1), "`counters`");
    INVALID(btl_verbs_longest_message(NULL, &length), "`instance`");
    INVALID(btl_verbs_longest_message(a.instance, NULL), "`length`");
    INVALID(btl_verbs_address(NULL, &address, &length), "`instance`");
    INVALID(btl_verbs_address(a.instance, NULL, &length), "`address`");
    INVALID(btl_verbs_address(a.instance, &address, NULL), "`length`");

    OK(btl_verbs_address(b.instance, &address, &length));
    INVALID(btl_verbs_add_peer(NULL, address, length, &peer), "`instance`");
    INVALID(btl_verbs_add_peer(a.instance, NULL, length, &peer), "`address`");
    INVALID(btl_verbs_add_peer(a.instance, address, SIZE_MAX, &peer), "cannot have");
    INVALID(btl_verbs_add_peer(a.instance, address, length, NULL), "`peer`");
    while (length-- > 0) INVALID(btl_verbs_add_peer(a.instance, address, length, &peer), "damaged");
    INVALID(btl_verbs_remove_peer(NULL, 0), "`instance`");
    INVALID(btl_verbs_remove_peer(a.instance, 99), "no peer 99");
    INVALID(btl_verbs_check_peer(NULL, 0), "`instance`");
    INVALID(btl_verbs_check_peer(a.instance, UINT32_MAX), "no peer");

    OK(btl_verbs_longest_message(a.instance, &length));
    INVALID(btl_verbs_send(NULL, a.other, 0, "", 1), "`instance`");
    INVALID(btl_verbs_send(a.instance, 99, 0, "", 1), "no peer 99");
    INVALID(btl_verbs_send(a.instance, a.other, 0, NULL, 1), "`data`");
    INVALID(btl_verbs_send(a.instance, a.other, 0, "", length + 1), "at most");
}

static void memory(void) {
    static uint64_t words[8];
    btl_verbs_region *region = (void *)1;
    btl_verbs_remote all, none;
    INVALID(btl_verbs_register(NULL, words, 8, 0, &region), "`instance`");
    CHECK(region == NULL);
    INVALID(btl_verbs_register(a.instance, NULL, 8, 0, &region), "`start`");
    INVALID(btl_verbs_register(a.instance, words, 0, 0, &region), "0 bytes");
    INVALID(btl_verbs_register(a.instance, words, SIZE_MAX, 0, &region), "cannot have");
    INVALID(btl_verbs_register(a.instance, words, 8, 16, &region), "unknown bit");
    INVALID(btl_verbs_register(a.instance, words, 8, 0, NULL), "`region`");
    void *closed = mmap(NULL, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    FAILS(btl_verbs_register(a.instance, closed, 8, BTL_VERBS_LOCAL_WRITE, &region), BTL_VERBS_FAILED, "mapped");

    /* With a larger registration in the cache, a region is still only what was asked for. */
    char *heap = malloc(4096);
    for (int use = 0; use < 2; use++)
        OK(btl_verbs_deregister(share(&a, heap, 4096, 0, &none)));
    btl_verbs_region *local = share(&a, heap, 32, 0, &none), *foreign = share(&b, words, sizeof words, 15, &all);
    INVALID(btl_verbs_share(NULL, &none), "`region`");
    INVALID(btl_verbs_share(local, NULL), "`remote`");

    __typeof__(btl_verbs_put) *transfers[] = {btl_verbs_put, btl_verbs_get};
    btl_verbs_region *writable = share(&a, heap, 32, BTL_VERBS_LOCAL_WRITE, &none);
    for (int index = 0; index < 2; index++) {
        __typeof__(btl_verbs_put) *transfer = transfers[index];
        region = index ? writable : local;
        INVALID(transfer(NULL, a.other, region, 0, &all, 0, 8, done, NULL), "`instance`");
        INVALID(transfer(a.instance, 99, region, 0, &all, 0, 8, done, NULL), "no peer 99");
        INVALID(transfer(a.instance, a.other, NULL, 0, &all, 0, 8, done, NULL), "`local`");
        INVALID(transfer(a.instance, a.other, foreign, 0, &all, 0, 8, done, NULL), "another instance");
        INVALID(transfer(a.instance, a.other, region, 25, &all, 0, 8, done, NULL), "local region");
        INVALID(transfer(a.instance, a.other, region, SIZE_MAX, &all, 0, 8, done, NULL), "local region");
        INVALID(transfer(a.instance, a.other, region, 0, NULL, 0, 8, done, NULL), "`remote`");
        INVALID(transfer(a.instance, a.other, region, 0, &all, 57, 8, done, NULL), "remote region");
        INVALID(transfer(a.instance, a.other, region, 0, &all, UINT64_MAX, 8, done, NULL), "remote region");
        INVALID(transfer(a.instance, a.other, region, 0, &none, 0, 8, done, NULL), "without BTL_VERBS_REMOTE_");
        INVALID(transfer(a.instance, a.other, region, 0, &all, 0, 8, NULL, NULL), "`done`");
    }
    INVALID(btl_verbs_get(a.instance, a.other, local, 0, &all, 0, 8, done, NULL), "BTL_VERBS_LOCAL_WRITE");

    INVALID(btl_verbs_fetch_add(NULL, a.other, &all, 0, 1, done, NULL), "`instance`");
    INVALID(btl_verbs_fetch_add(a.instance, 99, &all, 0, 1, done, NULL), "no peer 99");
    INVALID(btl_verbs_fetch_add(a.instance, a.other, NULL, 0, 1, done, NULL), "`remote`");
    INVALID(btl_verbs_fetch_add(a.instance, a.other, &all, 4, 1, done, NULL), "aligned");
    INVALID(btl_verbs_fetch_add(a.instance, a.other, &all, 64, 1, done, NULL), "remote region");
    INVALID(btl_verbs_fetch_add(a.instance, a.other, &all, 0, 1, NULL, NULL), "`done`");
    INVALID(btl_verbs_compare_swap(NULL, a.other, &all, 0, 0, 1, done, NULL), "`instance`");
    INVALID(btl_verbs_compare_swap(a.instance, a.other, &none, 0, 0, 1, done, NULL), "BTL_VERBS_REMOTE_ATOMIC");

    OK(btl_verbs_deregister(local));
    OK(btl_verbs_deregister(writable));
    OK(btl_verbs_deregister(foreign));
    free(heap);
}

int main(void) {
    opening();
    each_thread_has_its_error();
    open_pair();
    descriptions_and_peers();
    memory();
    send_pattern(1, 100, 0);
    while (b.received == 0) turn();
    CHECK(counter(&a, "messages_sent") == 1 && counter(&a, "puts") + counter(&a, "gets") + counter(&a, "atomics") == 0);
    close_pair();
}
