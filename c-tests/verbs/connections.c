/* Questions on the connection manager. */
#include "fixture.h"

static const struct options usual;
static char text[255] = "private";

/* Returns the event's id. */
static struct rdma_cm_id *say_event(const char *question)
{
    struct rdma_cm_event *event = next_event();
    struct rdma_cm_id *id = event->id;
    struct rdma_conn_param *got = &event->param.conn;
    say(question, "%s, status %d, %d bytes \"%.*s\"", rdma_event_str(event->event), event->status,
        got->private_data_len, got->private_data_len, got->private_data ? (const char *)got->private_data : "");
    if (event->event == RDMA_CM_EVENT_CONNECT_REQUEST || event->event == RDMA_CM_EVENT_CONNECT_RESPONSE)
        say(question, "answers %d, starts %d, retries %d and %d", got->responder_resources, got->initiator_depth,
            got->retry_count, got->rnr_retry_count);
    MUST(id->context == &device && rdma_ack_cm_event(event) == 0);
    return id;
}

static void say_attributes(const char *question, struct rdma_cm_id *id, enum ibv_qp_state state)
{
    struct ibv_qp_attr attr = {.qp_state = state};
    int mask;
    if (rdma_init_qp_attr(id, &attr, &mask) != 0)
        return say_result(question, -1);
    say(question, "mask %#x, rights %#x, class %d, reads %d and %d, retries %d and %d, RNR timer %d", mask,
        attr.qp_access_flags & ALL_RIGHTS, attr.ah_attr.grh.traffic_class, attr.max_rd_atomic, attr.max_dest_rd_atomic,
        attr.retry_cnt, attr.rnr_retry, attr.min_rnr_timer);
}

static void binding(void)
{
    topic("bind");
    struct rdma_cm_id *listener = new_listener(), *id = new_id();
    say("listener", "port %d, has a service %d", listener->port_num, rdma_get_src_port(listener) != 0);
    say_result("twice", rdma_bind_addr(listener, (struct sockaddr *)&device.address));
    say_result("a service in use", rdma_bind_addr(id, rdma_get_local_addr(listener)));
    struct sockaddr_in any = {.sin_family = AF_INET, .sin_port = rdma_get_src_port(listener)};
    say_result("that service on any address", rdma_bind_addr(id, (struct sockaddr *)&any));
    say_result("a route without an address", rdma_resolve_route(listener, 1000));
    say_result("a TOS of four bytes", rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &(int){0}, 4));
    any.sin_port = 0;
    say_result("any address", rdma_bind_addr(id, (struct sockaddr *)&any));
    say("any address", "has a device %d", id->verbs != NULL);
    MUST(rdma_destroy_id(id) == 0 && rdma_destroy_id(listener) == 0);
}

static void handshake(void)
{
    topic("handshake");
    struct pair pair = {new_end(usual), new_end(usual)};
    struct rdma_cm_id *listener = new_listener();
    pair.a.id = new_id();
    MUST(rdma_set_option(pair.a.id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &(uint8_t){104}, 1) == 0);
    MUST(rdma_resolve_addr(pair.a.id, (struct sockaddr *)&device.address, rdma_get_local_addr(listener), 9000) == 0);
    say_event("address");
    struct rdma_conn_param offer = parameters(&pair.a, text, 57), answer = parameters(&pair.b, text, 197);
    MUST(rdma_resolve_route(pair.a.id, 9000) == 0);
    say_event("route");
    say_attributes("INIT, before the request", pair.a.id, IBV_QPS_INIT);
    offer.initiator_depth = 200;
    say_result("too many reads", rdma_connect(pair.a.id, &offer));
    offer.initiator_depth = answer.responder_resources = 2;
    offer.retry_count = 5;
    offer.rnr_retry_count = 6;
    if (!device.is_iwarp) {
        say_result("57 bytes in a request", rdma_connect(pair.a.id, &offer));
        offer.private_data_len--;
    }
    say_result("connect", rdma_connect(pair.a.id, &offer));
    pair.b.id = say_event("listener");
    say("new id", "on the device %d, names its peer %d", pair.b.id->verbs == device.context,
        rdma_get_dst_port(pair.b.id) == rdma_get_src_port(pair.a.id) || device.is_iwarp);
    for (enum ibv_qp_state state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++)
        say_attributes("passive", pair.b.id, state);
    follow_id(&pair.b);
    answer.private_data_len--;
    say_result("accept", rdma_accept(pair.b.id, &answer));
    if (device.is_iwarp) {
        expect_event(RDMA_CM_EVENT_ESTABLISHED);
        expect_event(RDMA_CM_EVENT_ESTABLISHED);
    } else {
        say_event("active");
        for (enum ibv_qp_state state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++)
            say_attributes("active", pair.a.id, state);
        follow_id(&pair.a);
        say_result("notify instead of the confirmation", rdma_notify(pair.b.id, IBV_EVENT_COMM_EST));
        say_event("passive");
        say_result("establish", rdma_establish(pair.a.id));
    }
    say_result("notify when established", rdma_notify(pair.b.id, IBV_EVENT_COMM_EST));
    MUST(post(&pair.a, request(&pair, IBV_WR_RDMA_READ, 8)) == 0);
    say_completion("a read", &pair.a);

    topic("disconnect");
    say_result("active", rdma_disconnect(pair.a.id));
    struct rdma_cm_id *first = say_event("first");
    MUST(device.is_iwarp || (first == pair.b.id && rdma_disconnect(pair.b.id) == 0));
    MUST(say_event("second") != first);
    if (!device.is_iwarp)
        say_state("active", &pair.a);
    say_state("passive", &pair.b);
    free_pair(&pair);
    MUST(rdma_destroy_id(listener) == 0);
}

enum refusal { NOT_LISTENING, REJECTS, DESTROYS_THE_ID, ACCEPTS_WITH_TOO_MUCH, REFUSALS };

static void refusals(void)
{
    const char *const topics[] = {"bound but not listening", "reject", "destroy the request's id", "accept with too much"};
    for (enum refusal how = 0; how < (device.is_iwarp ? DESTROYS_THE_ID : REFUSALS); how++) {
        topic(topics[how]);
        struct pair pair = {new_end(usual), new_end(usual)};
        struct rdma_cm_id *listener = new_id();
        MUST(rdma_bind_addr(listener, (struct sockaddr *)&device.address) == 0);
        MUST(how == NOT_LISTENING || rdma_listen(listener, 8) == 0);
        struct rdma_conn_param offer = parameters(&pair.a, NULL, 0), answer = parameters(&pair.b, text, 197);
        pair.a.id = new_route(rdma_get_local_addr(listener));
        int result = rdma_connect(pair.a.id, &offer);
        /* Soft-iWARP connects within the call, so it can refuse there. */
        bool is_refused = device.is_iwarp && how == NOT_LISTENING;
        if (is_refused) {
            struct rdma_cm_event *event = result == 0 ? next_event() : NULL;
            say_result("connect", event ? -event->status : result);
            MUST(!event || rdma_ack_cm_event(event) == 0);
        } else {
            say_result("connect", result);
        }
        struct rdma_cm_id *id = how == NOT_LISTENING ? NULL : expect_event(RDMA_CM_EVENT_CONNECT_REQUEST);
        if (how == REJECTS && !device.is_iwarp)
            say_result("149 bytes", rdma_reject(id, text, 149));
        if (how == REJECTS)
            say_result("148 bytes", rdma_reject(id, text, 148));
        if (how == ACCEPTS_WITH_TOO_MUCH)
            say_result("197 bytes", rdma_accept(id, &answer));
        MUST(!id || rdma_destroy_id(id) == 0);
        if (!is_refused)
            say_event("active");
        free_pair(&pair);
        MUST(rdma_destroy_id(listener) == 0);
    }
}

static void abandonment(void)
{
    topic("destroy a connected id");
    struct pair pair = {new_end(usual), new_end(usual)};
    connect_by_manager(&pair);
    free_end(&pair.a);
    say_event("peer");
    say_state("peer", &pair.b);
    free_end(&pair.b);
}

void ask_about_connections(void)
{
    binding();
    handshake();
    refusals();
    abandonment();
}
