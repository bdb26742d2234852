/* drivers SCENARIO: prints what a device does where drivers differ, for a test to judge. */
#include "fixture.h"

#include <pthread.h>
#include <time.h>

static const struct options defaults;
static char page[8192] __attribute__((aligned(4096)));

static struct ibv_qp *create_qp(struct ibv_pd *pd, struct ibv_cq *cq, uint32_t depth, uint32_t *inline_bytes)
{
    struct ibv_qp_init_attr init = {.send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC, .cap = {depth, depth, 1, 1, *inline_bytes}};
    struct ibv_qp *qp = ibv_create_qp(pd, &init);
    *inline_bytes = init.cap.max_inline_data;
    return qp;
}

/* A CQ of 1000 entries, QPs of depth 64 with various inline sizes one at a time, and an SRQ of 256 beside the last. */
static void sizes(void)
{
    struct ibv_cq *cq = ibv_create_cq(device.context, 1000, NULL, NULL, 0);
    MUST(cq);
    printf("%#x:%#x reads %d/%d/%d cq %d inline", device.limits.vendor_id, device.limits.vendor_part_id,
           device.limits.max_qp_rd_atom, device.limits.max_qp_init_rd_atom, device.limits.max_res_rd_atom, cq->cqe);
    const uint32_t requests[] = {1024, 220, 96, 40};
    struct ibv_qp *qp = NULL;
    for (size_t index = 0; index < ARRAY_LEN(requests); index++) {
        uint32_t inline_bytes = requests[index];
        MUST(!qp || ibv_destroy_qp(qp) == 0);
        qp = create_qp(device.pd, cq, 64, &inline_bytes);
        qp ? printf(" %u", inline_bytes) : printf(" %s", strerrorname_np(errno));
    }
    struct ibv_srq *srq = ibv_create_srq(device.pd, &(struct ibv_srq_init_attr){.attr = {256, 1, 0}});
    printf(" srq %s\n", srq ? "ok" : strerrorname_np(errno));
    MUST((!srq || ibv_destroy_srq(srq) == 0) && (!qp || ibv_destroy_qp(qp) == 0) && ibv_destroy_cq(cq) == 0);
}

static void say_registered(const char *question, size_t len, int access)
{
    struct ibv_mr *mr = ibv_reg_mr(device.pd, page, len, IBV_ACCESS_LOCAL_WRITE | access);
    say_created(question, mr);
    MUST(!mr || ibv_dereg_mr(mr) == 0);
}

static void registration(void)
{
    say_registered("one page", 4096, 0);
    say_registered("two pages", 8192, 0);
    say_registered("atomic", 4096, IBV_ACCESS_REMOTE_ATOMIC);
    say_registered("relaxed", 4096, IBV_ACCESS_RELAXED_ORDERING);
}

static void arming(void)
{
    struct end end = new_end(defaults);
    say_result("solicited", ibv_req_notify_cq(end.cq, 1));
    say_result("any", ibv_req_notify_cq(end.cq, 0));
    free_end(&end);
}

/* Several rounds, since this thread may be preempted between a post and the reuse of its buffer. */
static void inline_reuse(void)
{
    struct pair pair = new_pair(defaults, defaults);
    struct ibv_send_wr work = request(&pair, IBV_WR_SEND, 1);
    work.send_flags |= IBV_SEND_INLINE;
    bool is_corrupted = false;
    for (int round = 0; round < 20; round++) {
        pair.a.bytes[0] = 1;
        MUST(post_receive(&pair.b, 2, piece(&pair.b, 0, 1)) == 0 && post(&pair.a, work) == 0);
        pair.a.bytes[0] = 99;
        MUST(next_completion(&pair.a).status == IBV_WC_SUCCESS && next_completion(&pair.b).status == IBV_WC_SUCCESS);
        is_corrupted |= pair.b.bytes[0] != 1;
    }
    say("data", is_corrupted ? "corrupted" : "intact");
    work.sg_list->lkey = 0;
    MUST(post_receive(&pair.b, 2, piece(&pair.b, 0, 1)) == 0 && post(&pair.a, work) == 0);
    say("without a key", "%s", ibv_wc_status_str(next_completion(&pair.a).status));
    free_pair(&pair);
}

static void posts_in_error(void)
{
    struct pair pair = new_pair(defaults, defaults);
    MUST(move_to(&pair.a, IBV_QPS_ERR) == 0);
    say_result("send", post(&pair.a, request(&pair, IBV_WR_SEND, 1)));
    say_result("receive", post_receive(&pair.a, 2, piece(&pair.a, 0, 1)));
    free_pair(&pair);
}

/* The SRQ without an initial limit runs low first, so that its event, if any, is the first one. */
static void srq_limit(void)
{
    struct ibv_srq *srqs[2];
    for (uint32_t limit = 0; limit < 2; limit++) {
        MUST(srqs[limit] = ibv_create_srq(device.pd, &(struct ibv_srq_init_attr){.attr = {8, 1, limit}}));
        struct pair pair = new_pair(defaults, (struct options){.srq = srqs[limit]});
        MUST(post_receive(&pair.b, 2, piece(&pair.b, 0, 1)) == 0);
        MUST(ibv_modify_srq(srqs[limit], &(struct ibv_srq_attr){.srq_limit = 1}, IBV_SRQ_LIMIT) == 0);
        MUST(post(&pair.a, request(&pair, IBV_WR_SEND, 1)) == 0 && next_completion(&pair.b).status == IBV_WC_SUCCESS);
        free_pair(&pair);
    }
    struct ibv_async_event event;
    MUST(is_readable(device.context->async_fd, -1) && ibv_get_async_event(device.context, &event) == 0);
    say("first event", "initial limit %d", event.element.srq == srqs[1]);
    ibv_ack_async_event(&event);
    MUST(ibv_destroy_srq(srqs[0]) == 0 && ibv_destroy_srq(srqs[1]) == 0);
}

/* Sends a request from `pair->a`, and returns its listener. */
static struct rdma_cm_id *start_connect(struct pair *pair)
{
    struct rdma_cm_id *listener = new_listener();
    struct rdma_conn_param param = parameters(&pair->a, NULL, 0);
    pair->a.id = new_route(rdma_get_local_addr(listener));
    MUST(rdma_connect(pair->a.id, &param) == 0);
    pair->b.id = expect_event(RDMA_CM_EVENT_CONNECT_REQUEST);
    return listener;
}

/* On iWARP. Each end of a connection takes 4 responder resources. */
static void read_pool(void)
{
    struct pair first = new_pair(defaults, defaults), second = {new_end(defaults), new_end(defaults)};
    struct rdma_cm_id *listener = start_connect(&second);
    struct rdma_conn_param param = parameters(&second.b, NULL, 0);
    int result = rdma_accept(second.b.id, &param);
    say_result("beside another", result);
    free_pair(&first);
    if (result != 0)
        say_result("alone", rdma_accept(second.b.id, &param));
    free_pair(&second);
    MUST(rdma_destroy_id(listener) == 0);
}

static long get_time_ms(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

/* On iWARP. The request is never answered. */
static void unanswered_connect(void)
{
    struct pair pair = {new_end(defaults), new_end(defaults)};
    long start_ms = get_time_ms();
    struct rdma_cm_id *listener = start_connect(&pair);
    MUST(rdma_destroy_id(pair.a.id) == 0 && rdma_destroy_id(listener) == 0);
    printf("%ld", get_time_ms() - start_ms);
    pair.a.id = NULL;
    free_pair(&pair);
}

static void destroy_qp_first(void)
{
    struct pair pair = new_pair(defaults, defaults);
    free_pair(&pair);
}

static void destroy_id_first(void)
{
    struct pair pair = new_pair(defaults, defaults);
    MUST(rdma_destroy_id(pair.a.id) == 0 && rdma_destroy_id(pair.b.id) == 0);
    pair.a.id = pair.b.id = NULL;
    free_pair(&pair);
}

static struct ibv_pd *create_parent_domain(struct ibv_td *td)
{
    return ibv_alloc_parent_domain(device.context, &(struct ibv_parent_domain_init_attr){.pd = device.pd, .td = td});
}

static struct ibv_cq_ex *create_extended_cq(struct ibv_pd *parent_domain)
{
    uint32_t mask = IBV_CQ_INIT_ATTR_MASK_FLAGS | (parent_domain ? IBV_CQ_INIT_ATTR_MASK_PD : 0);
    return ibv_create_cq_ex(device.context, &(struct ibv_cq_init_attr_ex){
        .cqe = 8, .comp_mask = mask, .flags = IBV_CREATE_CQ_ATTR_SINGLE_THREADED, .parent_domain = parent_domain});
}

static void domains(void)
{
    struct ibv_td *td = ibv_alloc_td(device.context, &(struct ibv_td_init_attr){0});
    struct ibv_pd *parent_domain = create_parent_domain(td);
    struct ibv_cq_ex *cq = create_extended_cq(NULL);
    printf("%s%s%s\n", td ? "td " : "", parent_domain ? "parent " : "", cq ? "cq" : "");
    MUST(!cq || ibv_destroy_cq(ibv_cq_ex_to_cq(cq)) == 0);
    if (cq && parent_domain) {
        say_created("cq in a domain", cq = create_extended_cq(parent_domain));
        MUST(!cq || ibv_destroy_cq(ibv_cq_ex_to_cq(cq)) == 0);
    }
    MUST((!parent_domain || ibv_dealloc_pd(parent_domain) == 0) && (!td || ibv_dealloc_td(td) == 0));
}

/* A QP of a parent domain sends to itself, with a key of the base domain, and then starts a poll within a poll. */
static void extended_poll(void)
{
    struct ibv_pd *parent_domain = create_parent_domain(NULL);
    struct ibv_cq_ex *cq = create_extended_cq(parent_domain);
    struct pair pair = {.a = new_end(defaults)};
    MUST(cq && ibv_destroy_qp(pair.a.qp) == 0);
    MUST(pair.a.qp = create_qp(parent_domain, ibv_cq_ex_to_cq(cq), 4, &(uint32_t){0}));
    move_up_to(&pair.a, IBV_QPS_RTS, pair.a.qp->qp_num, defaults);
    pair.b = pair.a;
    say_result("empty", ibv_start_poll(cq, &(struct ibv_poll_cq_attr){0}));
    MUST(post_receive(&pair.a, 2, piece(&pair.a, 64, 8)) == 0 && post(&pair.a, request(&pair, IBV_WR_SEND, 5)) == 0);
    for (int status = ibv_start_poll(cq, &(struct ibv_poll_cq_attr){0}); status == 0; status = ibv_next_poll(cq))
        say("polled", "id %d, status %d, opcode %d, %u bytes", (int)cq->wr_id, cq->status, ibv_wc_read_opcode(cq),
            ibv_wc_read_byte_len(cq));
    say_result("nested", ibv_start_poll(cq, &(struct ibv_poll_cq_attr){0}));
    ibv_end_poll(cq);
    free_end(&pair.a);
    MUST(ibv_destroy_cq(ibv_cq_ex_to_cq(cq)) == 0 && ibv_dealloc_pd(parent_domain) == 0);
}

/* Long writes, so that the posts of two threads overlap even on one core. */
static void *write_repeatedly(void *pair)
{
    struct end *source = &((struct pair *)pair)->a, *target = &((struct pair *)pair)->b;
    struct ibv_sge sge = piece(source, 0, BUFFER_BYTES);
    struct ibv_send_wr work = {.sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED,
                               .wr.rdma = {(uintptr_t)target->bytes, target->mr->rkey}};
    for (int count = 0; count < 5000; count++)
        MUST(post(source, work) == 0 && next_completion(source).status == IBV_WC_SUCCESS);
    return NULL;
}

static void racing_posts(void)
{
    struct ibv_td *td = ibv_alloc_td(device.context, &(struct ibv_td_init_attr){0});
    struct ibv_pd *base = device.pd;
    MUST(td && (device.pd = create_parent_domain(td)));
    struct pair pairs[] = {new_pair(defaults, defaults), new_pair(defaults, defaults)};
    pthread_t thread;
    MUST(pthread_create(&thread, NULL, write_repeatedly, &pairs[1]) == 0);
    write_repeatedly(&pairs[0]);
    MUST(pthread_join(thread, NULL) == 0);
    free_pair(&pairs[0]);
    free_pair(&pairs[1]);
    MUST(ibv_dealloc_pd(device.pd) == 0 && ibv_dealloc_td(td) == 0);
    device.pd = base;
}

int main(int count, char **arguments)
{
    const struct scenario scenarios[] = {
        SCENARIO(sizes), SCENARIO(registration), SCENARIO(arming), SCENARIO(inline_reuse), SCENARIO(posts_in_error),
        SCENARIO(srq_limit), SCENARIO(read_pool), SCENARIO(unanswered_connect), SCENARIO(destroy_qp_first),
        SCENARIO(destroy_id_first), SCENARIO(domains), SCENARIO(extended_poll), SCENARIO(racing_posts),
    };
    return run_scenario(scenarios, ARRAY_LEN(scenarios), count, arguments);
}
