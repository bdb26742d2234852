/* Two processes flood each other with requests, and answer each from the receive callback, waiting for room there.
 * Then a callback floods a peer that takes nothing, which must end in BTL_VERBS_AGAIN.
 */
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "pair.h"

enum { REQUEST, REPLY, FLOOD_TRIGGER, FLOOD, REQUEST_COUNT = 500, REPLIES_PER_REQUEST = 3, LENGTH = 4000 };

static unsigned sent_counts[FLOOD + 1];
static int peer_socket;

static int try_send(uint8_t tag) {
    char data[LENGTH];
    fill(data, sizeof data, tag + sent_counts[tag]);
    int status = btl_verbs_send(a.instance, a.other, tag, data, sizeof data);
    CHECK(status == BTL_VERBS_OK || status == BTL_VERBS_AGAIN);
    sent_counts[tag] += status == BTL_VERBS_OK;
    return status == BTL_VERBS_OK;
}

static void make_progress(void) {
    CHECK(btl_verbs_progress(a.instance) >= 0);
}

static void send_blocking(uint8_t tag) {
    while (!try_send(tag)) make_progress();
}

static void flood_until_refused(void) {
    const unsigned max_count = (atol(getenv("OMPI_MCA_btl_verbs_send_buffer_limit")) + (2 << 20)) / LENGTH;
    for (int retry = 0; retry < 300; retry++, usleep(1000), make_progress())
        while (try_send(FLOOD)) CHECK(sent_counts[FLOOD] < max_count);
}

static void handle_message(struct side *side) {
    while (sent_counts[REPLY] < side->by_tag[REQUEST] * REPLIES_PER_REQUEST) send_blocking(REPLY);
    if (side->by_tag[FLOOD_TRIGGER] > 0) flood_until_refused();
}

static void exchange_addresses(void) {
    const void *address;
    char other[4096];
    size_t length;
    OK(btl_verbs_address(a.instance, &address, &length));
    CHECK(write(peer_socket, address, length) > 0);
    OK(btl_verbs_add_peer(a.instance, other, read(peer_socket, other, sizeof other), &a.other));
}

int main(void) {
    int sockets[2], status;
    unsigned flood_count;
    CHECK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets) == 0);
    int is_parent = fork() != 0;
    peer_socket = sockets[is_parent];
    open_side(&a);
    exchange_addresses();
    a.then = handle_message;
    for (int request = 0; request < REQUEST_COUNT; request++) send_blocking(REQUEST);
    while (a.by_tag[REQUEST] < REQUEST_COUNT || a.by_tag[REPLY] < REQUEST_COUNT * REPLIES_PER_REQUEST) make_progress();

    if (is_parent) {
        send_blocking(FLOOD_TRIGGER);
        CHECK(read(peer_socket, &flood_count, sizeof flood_count) > 0 && flood_count > 0);
        while (a.by_tag[FLOOD] < flood_count) make_progress();
    } else {
        while (a.by_tag[FLOOD_TRIGGER] == 0) make_progress();
        CHECK(write(peer_socket, &sent_counts[FLOOD], sizeof flood_count) > 0);
    }
    OK(btl_verbs_close(a.instance));
    CHECK(!is_parent || (wait(&status) > 0 && status == 0));
}
