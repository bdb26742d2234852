/* Work for a peer that cannot be had ends in an error, and the instance goes on. */
#include <unistd.h>

#include "pair.h"

static void other_queue_sizes(void) {
    setenv("OMPI_MCA_btl_verbs_receive_queues", "P,1024,16", 1);
    open_side(&b);
    unsetenv("OMPI_MCA_btl_verbs_receive_queues");
    FAILS(introduce(&a, &b), BTL_VERBS_UNREACHABLE, "receive_queues");
    OK(btl_verbs_close(b.instance));
}

static void closed_before_the_first_message(void) {
    static uint64_t word;
    btl_verbs_remote remote;
    struct outcome outcome = {0};
    int status, reports = 0;
    open_side(&b);
    OK(introduce(&a, &b));
    OK(btl_verbs_deregister(share(&b, &word, sizeof word, BTL_VERBS_REMOTE_ATOMIC, &remote)));
    OK(btl_verbs_close(b.instance));

    OK(btl_verbs_fetch_add(a.instance, a.other, &remote, 0, 1, done, &outcome));
    while ((status = btl_verbs_send(a.instance, a.other, 0, NULL, 0)) == BTL_VERBS_AGAIN) usleep(1000);
    FAILS(status, BTL_VERBS_UNREACHABLE, "has failed");
    while (outcome.calls == 0)
        if ((status = btl_verbs_progress(a.instance)) < 0) {
            FAILS(status, BTL_VERBS_UNREACHABLE, "could not connect");
            reports++;
        }
    CHECK(reports == 1 && outcome.status == BTL_VERBS_UNREACHABLE && btl_verbs_progress(a.instance) == 0);
    FAILS(btl_verbs_check_peer(a.instance, a.other), BTL_VERBS_UNREACHABLE, "has failed");
    FAILS(btl_verbs_fetch_add(a.instance, a.other, &remote, 0, 1, done, NULL), BTL_VERBS_UNREACHABLE, "has failed");
    OK(btl_verbs_remove_peer(a.instance, a.other));
}

static void queue_replies(struct side *side) {
    char data[4000];
    for (unsigned nth = 0; nth < 200; nth++) {
        fill(data, sizeof data, 2 + nth);
        OK(btl_verbs_send(side->instance, side->other, 2, data, sizeof data));
    }
}

/* `a` takes none of the messages that `b` has accepted. */
static void close_with_undelivered_messages(void) {
    open_pair();
    b.then = queue_replies;
    send_pattern(1, 100, 0);
    while (b.received == 0) CHECK(btl_verbs_progress(b.instance) >= 0);
    FAILS(btl_verbs_close(b.instance), BTL_VERBS_UNREACHABLE, "had taken all its messages");
    /* Whether `a` has seen the disconnection by now decides whether it reports its own message. */
    int status = btl_verbs_close(a.instance);
    CHECK(status == BTL_VERBS_OK || status == BTL_VERBS_UNREACHABLE);
}

int main(void) {
    setenv("OMPI_MCA_btl_verbs_connect_timeout", "2s", 1);
    open_side(&a);
    other_queue_sizes();
    closed_before_the_first_message();

    open_side(&b);
    OK(introduce(&a, &b));
    OK(introduce(&b, &a));
    send_pattern(1, 100, 0);
    while (b.received == 0) turn();
    close_pair();

    close_with_undelivered_messages();
}
