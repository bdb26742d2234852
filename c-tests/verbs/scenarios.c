/* scenarios NAME [ADDRESS]: what only the soft adapter can show. Each prints its answers, for a test to judge. */
#include "fixture.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <infiniband/ib.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>

static const struct options usual, impatient = {.gives_up_at_once = true};

/* One letter for each of 32 registrations of a page, which all live at once. */
static void registrations(void)
{
    static char page[4096] __attribute__((aligned(4096)));
    struct ibv_mr *regions[32];
    char outcomes[ARRAY_LEN(regions) + 1] = "";
    int error = 0;
    for (size_t at = 0; at < ARRAY_LEN(regions); at++) {
        regions[at] = ibv_reg_mr(device.pd, page, sizeof page, 0);
        outcomes[at] = regions[at] ? '.' : 'x';
        error = regions[at] ? error : errno;
    }
    say("outcomes", "%s", outcomes);
    say_result("error", error);
    for (size_t at = 0; at < ARRAY_LEN(regions); at++)
        MUST(!regions[at] || ibv_dereg_mr(regions[at]) == 0);
}

/* Three writes, then the async events that they were to bring, as `poll` reports them. */
static void writes(void)
{
    struct pair pair = new_pair(getenv("IMPATIENT") ? impatient : usual, usual);
    for (int count = 0; count < 3; count++) {
        MUST(post(&pair.a, request(&pair, IBV_WR_RDMA_WRITE, 8)) == 0);
        say("write", "%s", ibv_wc_status_str(next_completion(&pair.a).status));
    }
    for (int count = atoi(getenv("EVENTS") ?: "0"); count > 0; count--) {
        struct pollfd watched = {.fd = device.context->async_fd, .events = POLLIN};
        struct ibv_async_event event;
        MUST(poll(&watched, 1, 30000) == 1 && ibv_get_async_event(device.context, &event) == 0);
        say("event", "%d, revents %#x", event.event_type, watched.revents);
        ibv_ack_async_event(&event);
    }
    struct ibv_port_attr port;
    int result = ibv_query_port(device.context, 1, &port);
    say("port", "%s", result ? strerrorname_np(result) : ibv_port_state_str(port.state));
    free_pair(&pair);
}

/* Changes the buffers of two sends as soon as they are posted. */
static void early_reuse(void)
{
    struct pair pair = new_pair(usual, usual);
    struct ibv_send_wr work = request(&pair, IBV_WR_SEND, 1);
    work.send_flags = IBV_SEND_INLINE;
    MUST(post(&pair.a, work) == 0 && post(&pair.a, request(&pair, IBV_WR_SEND, 1)) == 0);
    pair.a.bytes[0] = 99;
    for (int at = 0; at < 2; at++) {
        MUST(post_receive(&pair.b, 2, piece(&pair.b, at, 1)) == 0);
        next_completion(&pair.b);
    }
    say("received", "inline %d, other %d", pair.b.bytes[0], pair.b.bytes[1]);
    free_pair(&pair);
}

/* Goes as far as the events allow, and prints them. */
static void handshake_to(struct rdma_cm_id *listener, struct sockaddr *to)
{
    struct pair pair = {new_end(usual), new_end(usual)};
    struct rdma_conn_param offer = parameters(&pair.a, "\1\2\3", 3), answer = parameters(&pair.b, NULL, 0);
    pair.a.id = new_id();
    MUST(rdma_resolve_addr(pair.a.id, NULL, to, 1000) == 0);
    for (bool goes_on = true; goes_on;) {
        struct rdma_cm_event *event = next_event();
        const char *data = event->param.conn.private_data;
        printf("%s(%d) ", rdma_event_str(event->event) + strlen("RDMA_CM_EVENT_"), event->status);
        switch (event->event) {
        case RDMA_CM_EVENT_ADDR_RESOLVED:
            MUST(rdma_resolve_route(pair.a.id, 1000) == 0);
            break;
        case RDMA_CM_EVENT_ROUTE_RESOLVED:
            MUST(rdma_connect(pair.a.id, &offer) == 0);
            break;
        case RDMA_CM_EVENT_CONNECT_REQUEST:
            printf("%d%d%d ", data[0], data[1], data[2]);
            pair.b.id = event->id;
            follow_id(&pair.b);
            MUST(rdma_accept(pair.b.id, &answer) == 0);
            break;
        case RDMA_CM_EVENT_CONNECT_RESPONSE:
            follow_id(&pair.a);
            MUST(rdma_establish(pair.a.id) == 0);
            break;
        default:
            goes_on = false;
        }
        MUST(rdma_ack_cm_event(event) == 0);
    }
    putchar('\n');
    free_pair(&pair);
    MUST(rdma_destroy_id(listener) == 0);
}

static void handshake(void)
{
    struct rdma_cm_id *listener = new_listener();
    handshake_to(listener, rdma_get_local_addr(listener));
}

static void native_handshake(void)
{
    struct sockaddr_ib address = {.sib_family = AF_IB, .sib_pkey = 0xffff, .sib_sid_mask = -1};
    memcpy(&address.sib_addr, &device.to_self.grh.dgid, sizeof address.sib_addr);
    memcpy(&device.address, &address, sizeof address);
    handshake();
}

static void send_and_poll(struct pair *pair)
{
    struct ibv_wc wc;
    MUST(post_receive(&pair->b, 2, piece(&pair->b, 0, 64)) == 0 && post(&pair->a, request(pair, IBV_WR_SEND, 64)) == 0);
    MUST(ibv_poll_cq(pair->a.cq, 1, &wc) == 1 && ibv_poll_cq(pair->b.cq, 1, &wc) == 1 && wc.status == IBV_WC_SUCCESS);
}

static int confined_rounds;

/* The kernel ends this thread at its first system call but the last. */
static void *send_confined(void *pair)
{
    MUST(prctl(PR_SET_SECCOMP, SECCOMP_MODE_STRICT) == 0);
    for (; confined_rounds < 20000; confined_rounds++)
        send_and_poll(pair);
    syscall(SYS_exit, 0);
    return NULL;
}

static void without_system_calls(void)
{
    struct pair pair = new_pair(usual, usual);
    pthread_t thread;
    MUST(pthread_create(&thread, NULL, send_confined, &pair) == 0 && pthread_join(thread, NULL) == 0);
    say("rounds", "%d", confined_rounds);
    free_pair(&pair);
}

static void *add_many(void *word)
{
    struct pair pair = new_pair(usual, usual);
    struct end *owner = word;
    struct ibv_sge into = piece(&pair.a, 0, 8);
    struct ibv_send_wr work = {.sg_list = &into, .num_sge = 1, .opcode = IBV_WR_ATOMIC_FETCH_AND_ADD,
                               .send_flags = IBV_SEND_SIGNALED,
                               .wr.atomic = {(uintptr_t)owner->bytes, 1, 0, owner->mr->rkey}};
    for (int count = 0; count < 5000; count++)
        MUST(post(&pair.a, work) == 0 && next_completion(&pair.a).status == IBV_WC_SUCCESS);
    free_pair(&pair);
    return NULL;
}

static void racing_atomics(void)
{
    struct end owner = new_end(usual);
    pthread_t threads[4];
    for (size_t at = 0; at < ARRAY_LEN(threads); at++)
        MUST(pthread_create(&threads[at], NULL, add_many, &owner) == 0);
    for (size_t at = 0; at < ARRAY_LEN(threads); at++)
        MUST(pthread_join(threads[at], NULL) == 0);
    say("sum", "%ld", *(int64_t *)owner.bytes);
    free_end(&owner);
}

/* A child connects and stops itself. It is written to and read while it is stopped, and then killed. */
static void stopped_then_killed(void)
{
    struct rdma_cm_id *listener = new_listener();
    struct sockaddr_storage to = listener->route.addr.src_storage;
    pid_t child = fork();
    if (child == 0) {
        open_device("198.18.0.1");
        struct end end = new_end(usual);
        struct ibv_sge where = piece(&end, 0, 8);
        struct rdma_conn_param offer = parameters(&end, &where, sizeof where);
        end.id = new_route((struct sockaddr *)&to);
        MUST(rdma_set_option(end.id, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &(uint8_t){10}, 1) == 0);
        MUST(rdma_connect(end.id, &offer) == 0);
        expect_event(RDMA_CM_EVENT_CONNECT_RESPONSE);
        follow_id(&end);
        MUST(rdma_establish(end.id) == 0 && post_receive(&end, 2, where) == 0);
        raise(SIGSTOP);
        _exit(1);
    }
    struct pair pair = {.a = new_end(usual)};
    struct rdma_cm_event *event = next_event();
    struct ibv_sge where = *(const struct ibv_sge *)event->param.conn.private_data;
    struct rdma_conn_param answer = parameters(&pair.a, NULL, 0);
    pair.a.id = event->id;
    follow_id(&pair.a);
    MUST(rdma_ack_cm_event(event) == 0 && rdma_accept(pair.a.id, &answer) == 0);
    expect_event(RDMA_CM_EVENT_ESTABLISHED);
    MUST(waitpid(child, NULL, WUNTRACED) == child);

    pair.b = (struct end){.bytes = (void *)where.addr, .mr = &(struct ibv_mr){.rkey = where.lkey}};
    const enum ibv_wr_opcode opcodes[] = {IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ};
    for (size_t at = 0; at < ARRAY_LEN(opcodes); at++) {
        pair.a.bytes[0] = 10 + at;
        MUST(post(&pair.a, request(&pair, opcodes[at], 8)) == 0);
        MUST(next_completion(&pair.a).status == IBV_WC_SUCCESS);
    }
    say("read from the stopped peer", "%d", pair.a.bytes[0]);
    MUST(kill(child, SIGKILL) == 0 && waitpid(child, NULL, 0) == child);
    expect_event(RDMA_CM_EVENT_DISCONNECTED);
    MUST(post(&pair.a, request(&pair, IBV_WR_SEND, 8)) == 0);
    say_completion("send to the dead peer", &pair.a);
    free_end(&pair.a);
    MUST(rdma_destroy_id(listener) == 0);
}

/* More QPs in all than 16 bits can number, and more connections than there are free service ports. */
enum { PROCESS_COUNT = 258, FIRST_SERVICE = 2000 };

/* Connects to each process of a lower rank, and accepts the others. */
static void connect_to_all(int rank, pthread_barrier_t *barrier)
{
    open_device("198.18.0.1");
    struct sockaddr_in address = *(struct sockaddr_in *)&device.address;
    address.sin_port = htons(FIRST_SERVICE + rank);
    struct rdma_cm_id *listener = new_id();
    MUST(rdma_bind_addr(listener, (struct sockaddr *)&address) == 0 && rdma_listen(listener, PROCESS_COUNT) == 0);
    struct ibv_cq *cq = ibv_create_cq(device.context, 1, NULL, NULL, 0);
    struct ibv_qp_init_attr init = {.send_cq = cq, .recv_cq = cq, .cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC};
    pthread_barrier_wait(barrier);
    for (int peer = 0; peer < rank; peer++) {
        address.sin_port = htons(FIRST_SERVICE + peer);
        MUST(rdma_resolve_addr(new_id(), (struct sockaddr *)&device.address, (struct sockaddr *)&address, 1000) == 0);
    }
    for (int connected_count = 0; connected_count < PROCESS_COUNT - 1;) {
        struct rdma_cm_event *event = next_event();
        if (event->event == RDMA_CM_EVENT_ADDR_RESOLVED)
            MUST(rdma_resolve_route(event->id, 1000) == 0);
        else if (event->event == RDMA_CM_EVENT_ROUTE_RESOLVED)
            MUST(rdma_create_qp(event->id, device.pd, &init) == 0 && rdma_connect(event->id, NULL) == 0);
        else if (event->event == RDMA_CM_EVENT_CONNECT_REQUEST)
            MUST(rdma_create_qp(event->id, device.pd, &init) == 0 && rdma_accept(event->id, NULL) == 0);
        else
            MUST(event->event == RDMA_CM_EVENT_ESTABLISHED && ++connected_count);
        MUST(rdma_ack_cm_event(event) == 0);
    }
    pthread_barrier_wait(barrier);
}

static void all_to_all(void)
{
    pthread_barrier_t *barrier = mmap(NULL, sizeof *barrier, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pthread_barrierattr_t shared;
    MUST(pthread_barrierattr_init(&shared) == 0 && pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED) == 0);
    MUST(barrier != MAP_FAILED && pthread_barrier_init(barrier, &shared, PROCESS_COUNT) == 0);
    for (int rank = 0; rank < PROCESS_COUNT; rank++) {
        if (fork() == 0) {
            /* If one child fails, the others must not stay at the barrier. */
            prctl(PR_SET_PDEATHSIG, SIGKILL);
            connect_to_all(rank, barrier);
            _exit(0);
        }
    }
    for (int status; wait(&status) > 0;)
        MUST(status == 0);
}

static void destroy_twice(void)
{
    struct rdma_cm_id *id = new_id();
    MUST(rdma_destroy_id(id) == 0);
    struct rdma_cm_id *other = new_id();
    say_result("again", rdma_destroy_id(id));
    say_result("a newer id", rdma_destroy_id(other));
}

static void leak(void)
{
    MUST(ibv_create_cq(device.context, 1, NULL, NULL, 0));
}

static void interfaces(void)
{
    struct ifaddrs *list;
    MUST(getifaddrs(&list) == 0);
    for (struct ifaddrs *entry = list; entry; entry = entry->ifa_next) {
        if (strncmp(entry->ifa_name, "soft", 4) != 0 || entry->ifa_addr->sa_family != AF_INET)
            continue;
        struct rdma_cm_id *id = new_id();
        MUST(rdma_bind_addr(id, entry->ifa_addr) == 0);
        /* With no socket, nothing can be sent whatever happens: the kernel would say EBADF. */
        MUST(connect(-1, entry->ifa_addr, sizeof(struct sockaddr_in)) == -1);
        say(entry->ifa_name, "%s on %s, P_Key %#x, a socket gets %s",
            inet_ntoa(((struct sockaddr_in *)entry->ifa_addr)->sin_addr), id->verbs->device->name,
            ntohs(id->route.addr.addr.ibaddr.pkey), strerrorname_np(errno));
        MUST(rdma_destroy_id(id) == 0);
    }
    freeifaddrs(list);
}

int main(int count, char **arguments)
{
    const struct scenario scenarios[] = {
        SCENARIO(registrations), SCENARIO(writes), SCENARIO(early_reuse), SCENARIO(handshake),
        SCENARIO(native_handshake), SCENARIO(without_system_calls), SCENARIO(racing_atomics),
        SCENARIO(stopped_then_killed), SCENARIO(destroy_twice), SCENARIO(leak), SCENARIO(interfaces),
        SCENARIO(all_to_all),
    };
    return run_scenario(scenarios, ARRAY_LEN(scenarios), count, arguments);
}
