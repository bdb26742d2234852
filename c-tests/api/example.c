/* A parent and its child swap addresses over a socket, then greet each other over RDMA. */
#include <btl_verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

static void check(int status) {
    if (status < 0) {
        fprintf(stderr, "%s\n", btl_verbs_last_error());
        exit(1);
    }
}

static void receive(void *heard, btl_verbs_peer source, uint8_t tag, const void *data, size_t length) {
    printf("peer %u, tag %u: %.*s\n", source, tag, (int)length, (const char *)data);
    *(int *)heard = 1;
}

int main(void) {
    int sockets[2], heard = 0, status;
    if (socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets) != 0) return 1;
    int is_parent = fork() != 0;
    close(sockets[!is_parent]);

    btl_verbs_instance *rdma;
    check(btl_verbs_open(BTL_VERBS_API_VERSION, receive, &heard, &rdma));

    const void *own;
    size_t own_length;
    char other[4096];
    btl_verbs_peer peer;
    check(btl_verbs_address(rdma, &own, &own_length));
    if (write(sockets[is_parent], own, own_length) < 0) return 1;
    check(btl_verbs_add_peer(rdma, other, read(sockets[is_parent], other, sizeof other), &peer));

    const char *text = is_parent ? "hello, child" : "hello, parent";
    while ((status = btl_verbs_send(rdma, peer, 7, text, strlen(text))) == BTL_VERBS_AGAIN)
        check(btl_verbs_progress(rdma));
    check(status);
    while (!heard) check(btl_verbs_progress(rdma));

    check(btl_verbs_close(rdma));
    return is_parent && (wait(&status) < 0 || status != 0);
}
