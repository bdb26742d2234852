#include "fixture.h"

#include <fcntl.h>
#include <netdb.h>
#include <poll.h>
#include <stdarg.h>

/* Generous, for an emulated guest on a busy machine. Only a failing run waits this long. */
enum { PATIENCE_MS = 30000 };

struct device device;
static const char *current_topic = "";

void give_up(const char *condition, const char *file, int line)
{
    printf("%s:%d: FAILED: %s (%m)\n", file, line, condition);
    exit(1);
}

void open_device(const char *address)
{
    setvbuf(stdout, NULL, _IOLBF, 0);
    struct addrinfo *found;
    MUST(getaddrinfo(address, NULL, &(struct addrinfo){.ai_flags = AI_NUMERICHOST}, &found) == 0);
    memcpy(&device.address, found->ai_addr, found->ai_addrlen);
    freeaddrinfo(found);

    MUST(device.channel = rdma_create_event_channel());
    struct rdma_cm_id *id = new_listener();
    MUST(device.context = id->verbs);
    MUST(device.pd = ibv_alloc_pd(device.context));
    MUST(ibv_query_device(device.context, &device.limits) == 0);
    MUST(fcntl(device.context->async_fd, F_SETFL, O_NONBLOCK) == 0);
    device.is_iwarp = device.context->device->transport_type == IBV_TRANSPORT_IWARP;

    struct ibv_port_attr port;
    MUST(ibv_query_port(device.context, id->port_num, &port) == 0);
    device.to_self = (struct ibv_ah_attr){.port_num = id->port_num, .dlid = port.lid, .is_global = 1};
    struct ibv_global_route *route = &device.to_self.grh;
    for (route->hop_limit = 1; !device.is_iwarp; route->sgid_index++) {
        MUST(ibv_query_gid(device.context, id->port_num, route->sgid_index, &route->dgid) == 0);
        if (memcmp(&route->dgid, &id->route.addr.addr.ibaddr.sgid, sizeof route->dgid) == 0)
            break;
    }
    MUST(rdma_destroy_id(id) == 0);
}

void close_device(void)
{
    MUST(ibv_dealloc_pd(device.pd) == 0);
    rdma_destroy_event_channel(device.channel);
}

int run_scenario(const struct scenario *scenarios, size_t scenario_count, int count, char **arguments)
{
    for (size_t index = 0; index < scenario_count && count > 1; index++) {
        if (strcmp(arguments[1], scenarios[index].name) == 0) {
            open_device(count > 2 ? arguments[2] : "198.18.0.1");
            topic(arguments[1]);
            scenarios[index].run();
            close_device();
            return 0;
        }
    }
    fprintf(stderr, "usage: %s SCENARIO [ADDRESS]\n", arguments[0]);
    return 2;
}

void topic(const char *name)
{
    current_topic = name;
}

void say(const char *question, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    printf("%s: %s: ", current_topic, question);
    vprintf(format, arguments);
    putchar('\n');
    va_end(arguments);
}

void say_result(const char *question, int result)
{
    say(question, "%s", result == 0 ? "ok" : strerrorname_np(result == -1 ? errno : result));
}

void say_created(const char *question, const void *object)
{
    say_result(question, object ? 0 : -1);
}

void say_completion(const char *question, struct end *end)
{
    struct ibv_wc wc = next_completion(end);
    MUST(wc.qp_num == end->qp->qp_num);
    int id = wc.wr_id;
    if (wc.status != IBV_WC_SUCCESS)
        say(question, "id %d, %s", id, ibv_wc_status_str(wc.status));
    else if (!(wc.opcode & IBV_WC_RECV))
        say(question, "id %d, opcode %d", id, wc.opcode);
    else
        say(question, "id %d, opcode %d, %u bytes, immediate %#x", id, wc.opcode, wc.byte_len,
            wc.wc_flags & IBV_WC_WITH_IMM ? wc.imm_data : 0);
}

void say_quiet(const char *question, struct end *end)
{
    struct ibv_wc wc;
    usleep(30000);
    say(question, "%d completions", ibv_poll_cq(end->cq, 1, &wc));
}

void say_state(const char *question, struct end *end)
{
    static const char *const names[] = {"RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR", "unknown"};
    struct ibv_qp_attr attr;
    struct ibv_qp_init_attr init;
    /* A device may report an error a moment before it changes the state. */
    usleep(30000);
    MUST(ibv_query_qp(end->qp, &attr, IBV_QP_STATE, &init) == 0);
    say(question, "%s", names[attr.qp_state]);
}

bool is_readable(int descriptor, int ms)
{
    return poll(&(struct pollfd){.fd = descriptor, .events = POLLIN}, 1, ms < 0 ? PATIENCE_MS : ms) == 1;
}

void say_async(enum ibv_event_type type, const void *element)
{
    struct ibv_async_event event;
    do {
        MUST(is_readable(device.context->async_fd, -1) && ibv_get_async_event(device.context, &event) == 0);
        ibv_ack_async_event(&event);
    } while (event.event_type != type);
    MUST(!element || event.element.qp == element);
    say("async event", "%s", ibv_event_type_str(type));
}

struct end new_end(struct options options)
{
    struct end end = {.bytes = aligned_alloc(4096, BUFFER_BYTES)};
    memset(end.bytes, 0, BUFFER_BYTES);
    MUST(end.mr = ibv_reg_mr(device.pd, end.bytes, BUFFER_BYTES, ALL_RIGHTS & ~options.denied_by_key));
    MUST(end.cq = ibv_create_cq(device.context, options.cq_depth ?: 127, &device, options.channel, 0));
    struct ibv_qp_init_attr init = {
        .send_cq = end.cq,
        .recv_cq = end.cq,
        .srq = options.srq,
        .cap = {.max_send_wr = 15, .max_recv_wr = 15, .max_send_sge = 2, .max_recv_sge = 2, .max_inline_data = 64},
        .qp_type = options.is_datagram ? IBV_QPT_UD : IBV_QPT_RC,
    };
    MUST(end.qp = ibv_create_qp(device.pd, &init));
    end.cap = init.cap;
    return end;
}

void free_end(struct end *end)
{
    MUST(ibv_destroy_qp(end->qp) == 0 && ibv_destroy_cq(end->cq) == 0);
    MUST(!end->mr || ibv_dereg_mr(end->mr) == 0);
    MUST(!end->id || rdma_destroy_id(end->id) == 0);
    free(end->bytes);
}

int attributes_for(enum ibv_qp_state state, uint32_t peer, struct options options, struct ibv_qp_attr *attr)
{
    *attr = (struct ibv_qp_attr){
        .qp_state = state,
        .port_num = device.to_self.port_num,
        .qp_access_flags = ALL_RIGHTS & ~options.denied_by_pair,
        .qkey = QKEY,
        .ah_attr = device.to_self,
        .path_mtu = IBV_MTU_1024,
        .dest_qp_num = peer,
        .max_dest_rd_atomic = 4,
        .max_rd_atomic = 4,
        .min_rnr_timer = 12,
        .timeout = options.gives_up_at_once ? 14 : 18,
        .retry_cnt = options.gives_up_at_once ? 2 : 7,
        .rnr_retry = options.gives_up_at_once ? 1 : 7,
    };
    int initial = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT;
    if (state == IBV_QPS_INIT)
        return initial | (options.is_datagram ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS);
    int receiving = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
                    IBV_QP_MIN_RNR_TIMER;
    int sending = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
    int connected = options.is_datagram ? 0 : state == IBV_QPS_RTR ? receiving : sending;
    return IBV_QP_STATE | connected | (state == IBV_QPS_RTS ? IBV_QP_SQ_PSN : 0);
}

void move_up_to(struct end *end, enum ibv_qp_state last, uint32_t peer, struct options options)
{
    for (enum ibv_qp_state state = end->qp->state + 1; state <= last; state++) {
        struct ibv_qp_attr attr;
        int mask = attributes_for(state, peer, options, &attr);
        MUST(ibv_modify_qp(end->qp, &attr, mask) == 0);
    }
}

int move_to(struct end *end, enum ibv_qp_state state)
{
    return ibv_modify_qp(end->qp, &(struct ibv_qp_attr){.qp_state = state}, IBV_QP_STATE);
}

struct pair new_pair(struct options a, struct options b)
{
    struct pair pair = {new_end(a), new_end(b)};
    for (size_t at = 0; at < BUFFER_BYTES; at++)
        pair.a.bytes[at] = at % 251 + 1;
    if (device.is_iwarp) {
        connect_by_manager(&pair);
    } else {
        move_up_to(&pair.a, IBV_QPS_RTS, pair.b.qp->qp_num, a);
        move_up_to(&pair.b, IBV_QPS_RTS, pair.a.qp->qp_num, b);
    }
    return pair;
}

void free_pair(struct pair *pair)
{
    free_end(&pair->a);
    free_end(&pair->b);
}

struct ibv_sge piece(struct end *end, size_t offset, uint32_t len)
{
    return (struct ibv_sge){(uintptr_t)end->bytes + offset, len, end->mr->lkey};
}

int post_receive(struct end *end, uint64_t id, struct ibv_sge sge)
{
    struct ibv_recv_wr work = {.wr_id = id, .sg_list = &sge, .num_sge = 1}, *bad = NULL;
    int result = end->qp->srq ? ibv_post_srq_recv(end->qp->srq, &work, &bad) : ibv_post_recv(end->qp, &work, &bad);
    return abs(result);
}

struct ibv_send_wr request(struct pair *pair, enum ibv_wr_opcode opcode, uint32_t len)
{
    static struct ibv_sge sges[8];
    sges[0] = piece(&pair->a, 0, len);
    struct ibv_send_wr work = {.wr_id = 1, .sg_list = sges, .num_sge = len > 0, .opcode = opcode,
                               .send_flags = IBV_SEND_SIGNALED, .imm_data = 0xfeed};
    if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD || opcode == IBV_WR_ATOMIC_CMP_AND_SWP)
        work.wr.atomic = (typeof(work.wr.atomic)){.remote_addr = (uintptr_t)pair->b.bytes, .rkey = pair->b.mr->rkey};
    else
        work.wr.rdma = (typeof(work.wr.rdma)){(uintptr_t)pair->b.bytes, pair->b.mr->rkey};
    return work;
}

int post(struct end *end, struct ibv_send_wr work)
{
    struct ibv_send_wr *bad = NULL;
    int result = ibv_post_send(end->qp, &work, &bad);
    MUST(result == 0 || bad == &work);
    return abs(result);
}

struct ibv_wc next_completion(struct end *end)
{
    struct ibv_wc wc;
    for (int waited = 0, count; (count = ibv_poll_cq(end->cq, 1, &wc)) != 1; waited++, usleep(1000))
        MUST(count == 0 && waited < PATIENCE_MS);
    return wc;
}

struct rdma_cm_id *new_id(void)
{
    struct rdma_cm_id *id;
    MUST(rdma_create_id(device.channel, &id, &device, RDMA_PS_TCP) == 0);
    return id;
}

struct rdma_cm_id *new_listener(void)
{
    struct rdma_cm_id *id = new_id();
    MUST(rdma_bind_addr(id, (struct sockaddr *)&device.address) == 0 && rdma_listen(id, 8) == 0);
    return id;
}

struct rdma_cm_id *new_route(struct sockaddr *to)
{
    struct rdma_cm_id *id = new_id();
    MUST(rdma_resolve_addr(id, (struct sockaddr *)&device.address, to, PATIENCE_MS) == 0);
    expect_event(RDMA_CM_EVENT_ADDR_RESOLVED);
    MUST(rdma_resolve_route(id, PATIENCE_MS) == 0);
    return expect_event(RDMA_CM_EVENT_ROUTE_RESOLVED);
}

struct rdma_cm_event *next_event(void)
{
    struct rdma_cm_event *event;
    MUST(is_readable(device.channel->fd, -1) && rdma_get_cm_event(device.channel, &event) == 0);
    if (event->event != RDMA_CM_EVENT_TIMEWAIT_EXIT)
        return event;
    rdma_ack_cm_event(event);
    return next_event();
}

struct rdma_cm_id *expect_event(enum rdma_cm_event_type type)
{
    struct rdma_cm_event *event = next_event();
    struct rdma_cm_id *id = event->id;
    if (event->event != type)
        give_up(rdma_event_str(event->event), rdma_event_str(type), event->status);
    MUST(rdma_ack_cm_event(event) == 0);
    return id;
}

struct rdma_conn_param parameters(struct end *end, const void *data, uint8_t len)
{
    return (struct rdma_conn_param){.private_data = data, .private_data_len = len, .responder_resources = 4,
                                    .initiator_depth = 4, .retry_count = 7, .rnr_retry_count = 7,
                                    .qp_num = end->qp->qp_num};
}

void follow_id(struct end *end)
{
    for (enum ibv_qp_state state = IBV_QPS_INIT; state <= IBV_QPS_RTS && !device.is_iwarp; state++) {
        struct ibv_qp_attr attr = {.qp_state = state};
        int mask;
        MUST(rdma_init_qp_attr(end->id, &attr, &mask) == 0 && ibv_modify_qp(end->qp, &attr, mask) == 0);
    }
}

void connect_by_manager(struct pair *pair)
{
    struct rdma_cm_id *listener = new_listener();
    struct rdma_conn_param from_a = parameters(&pair->a, NULL, 0), from_b = parameters(&pair->b, NULL, 0);
    pair->a.id = new_route(rdma_get_local_addr(listener));
    MUST(rdma_connect(pair->a.id, &from_a) == 0);
    pair->b.id = expect_event(RDMA_CM_EVENT_CONNECT_REQUEST);
    follow_id(&pair->b);
    MUST(rdma_accept(pair->b.id, &from_b) == 0);
    expect_event(device.is_iwarp ? RDMA_CM_EVENT_ESTABLISHED : RDMA_CM_EVENT_CONNECT_RESPONSE);
    follow_id(&pair->a);
    MUST(device.is_iwarp || rdma_establish(pair->a.id) == 0);
    expect_event(RDMA_CM_EVENT_ESTABLISHED);
    MUST(rdma_destroy_id(listener) == 0);
}
