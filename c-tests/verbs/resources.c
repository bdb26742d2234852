/* Questions on creating, changing and destroying. */
#include "fixture.h"

#include <sys/mman.h>

static const struct options usual;

static void registration(void)
{
    topic("registration");
    size_t page = getpagesize();
    char *pages = mmap(NULL, 3 * page, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    MUST(pages != MAP_FAILED && mprotect(pages, page, PROT_READ | PROT_WRITE) == 0);
    MUST(munmap(pages + 2 * page, page) == 0);
    const struct {
        const char *question;
        size_t offset, len;
        int access;
    } tries[] = {
        {"one odd byte", 1, 1, ALL_RIGHTS},
        {"remote write without local write", 0, page, IBV_ACCESS_REMOTE_WRITE},
        {"atomics without local write", 0, page, IBV_ACCESS_REMOTE_ATOMIC},
        {"an unknown right", 0, page, 1 << 15},
        {"a read-only page, to read", page, page, IBV_ACCESS_REMOTE_READ},
        {"a read-only page, to write", page, page, IBV_ACCESS_LOCAL_WRITE},
        {"an unmapped page", 2 * page, page, 0},
        {"one byte into an unmapped page", page, page + 1, 0},
        {"no bytes", 0, 0, 0},
    };
    for (size_t at = 0; at < ARRAY_LEN(tries); at++) {
        struct ibv_mr *mr = ibv_reg_mr(device.pd, pages + tries[at].offset, tries[at].len, tries[at].access);
        say_created(tries[at].question, mr);
        MUST(!mr || ibv_dereg_mr(mr) == 0);
    }
    munmap(pages, 2 * page);
}

static void limits(void)
{
    topic("limits");
    struct ibv_port_attr port;
    say_result("port 0", ibv_query_port(device.context, 0, &port));
    say_result("a port too many", ibv_query_port(device.context, device.limits.phys_port_cnt + 1, &port));
    say_created("a CQ too deep", ibv_create_cq(device.context, device.limits.max_cqe + 1, NULL, NULL, 0));
    say_created("a CQ without entries", ibv_create_cq(device.context, 0, NULL, NULL, 0));
    say_created("a vector too many", ibv_create_cq(device.context, 1, NULL, NULL, device.context->num_comp_vectors));

    struct end end = new_end(usual);
    uint32_t too_deep = device.limits.max_qp_wr + 1, too_many = device.limits.max_sge + 1;
    const struct {
        const char *question;
        struct ibv_qp_cap cap;
    } tries[] = {
        {"a send queue too deep", {too_deep, 1, 1, 1, 0}},
        {"a receive queue too deep", {1, too_deep, 1, 1, 0}},
        {"a gather list too long", {1, 1, too_many, 1, 0}},
        {"a scatter list too long", {1, 1, 1, too_many, 0}},
        {"too much inline data", {1, 1, 1, 1, 1 << 20}},
    };
    for (size_t at = 0; at < ARRAY_LEN(tries); at++) {
        struct ibv_qp_init_attr init = {.send_cq = end.cq, .recv_cq = end.cq, .cap = tries[at].cap, .qp_type = IBV_QPT_RC};
        say_created(tries[at].question, ibv_create_qp(device.pd, &init));
    }
    struct ibv_srq_init_attr shared = {.attr = {.max_wr = device.limits.max_srq_wr + 1, .max_sge = 1}};
    say_created("an SRQ too deep", ibv_create_srq(device.pd, &shared));
    free_end(&end);
}

static void in_use(void)
{
    topic("in use");
    struct ibv_comp_channel *channel = ibv_create_comp_channel(device.context);
    struct ibv_srq *srq = ibv_create_srq(device.pd, &(struct ibv_srq_init_attr){.attr = {.max_wr = 7, .max_sge = 1}});
    struct end end = new_end((struct options){.srq = srq, .channel = channel});
    say_result("destroy a PD", ibv_dealloc_pd(device.pd));
    say_result("destroy a CQ", ibv_destroy_cq(end.cq));
    say_result("destroy an SRQ", ibv_destroy_srq(srq));
    say_result("destroy a channel", ibv_destroy_comp_channel(channel));
    free_end(&end);
    say_result("destroy the SRQ afterwards", ibv_destroy_srq(srq));
    say_result("destroy the channel afterwards", ibv_destroy_comp_channel(channel));
}

static void transitions(void)
{
    topic("transitions");
    struct pair pair = {new_end(usual), new_end(usual)};
    struct end *end = &pair.a;
    struct ibv_qp_attr attr;
    int mask = attributes_for(IBV_QPS_RTR, pair.b.qp->qp_num, usual, &attr);
    say_state("new", end);
    say_result("RESET to RTR", ibv_modify_qp(end->qp, &attr, mask));
    say_result("RESET to ERR", move_to(end, IBV_QPS_ERR));
    say_result("receive in RESET", post_receive(end, 1, piece(end, 0, 8)));

    for (enum ibv_qp_state state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++) {
        mask = attributes_for(state, pair.b.qp->qp_num, usual, &attr);
        int required = 0;
        for (int bit = IBV_QP_CUR_STATE; bit <= mask; bit <<= 1)
            required |= mask & bit && ibv_modify_qp(end->qp, &attr, mask & ~bit) == EINVAL ? bit : 0;
        say("required attributes", "%#x", required);
        say_result("with a Q_Key too", ibv_modify_qp(end->qp, &attr, mask | IBV_QP_QKEY));
        struct ibv_qp_attr wrong = attr;
        wrong.path_mtu = wrong.port_num = wrong.max_rd_atomic = 200;
        say_result("with a value out of range", ibv_modify_qp(end->qp, &wrong, mask));
        say_result("as the manual says", ibv_modify_qp(end->qp, &attr, mask));
        say_state("then", end);
    }
    say_result("MTU in RTS", ibv_modify_qp(end->qp, &attr, IBV_QP_STATE | IBV_QP_PATH_MTU));
    say_result("timeout in RTS", ibv_modify_qp(end->qp, &attr, IBV_QP_STATE | IBV_QP_TIMEOUT));
    attr.min_rnr_timer = 5;
    say_result("RNR timer in RTS", ibv_modify_qp(end->qp, &attr, IBV_QP_MIN_RNR_TIMER));

    struct ibv_qp_init_attr init;
    MUST(ibv_query_qp(end->qp, &attr, (IBV_QP_DEST_QPN << 1) - 1, &init) == 0);
    say("read back", "MTU %d, timeout %d, retries %d and %d, RNR timer %d, reads %d and %d, rights %#x, P_Key %d",
        attr.path_mtu, attr.timeout, attr.retry_cnt, attr.rnr_retry, attr.min_rnr_timer, attr.max_rd_atomic,
        attr.max_dest_rd_atomic, attr.qp_access_flags, attr.pkey_index);
    say_result("RTS to ERR", move_to(end, IBV_QPS_ERR));
    say_result("ERR to RTS", move_to(end, IBV_QPS_RTS));
    say_result("ERR to RESET", move_to(end, IBV_QPS_RESET));
    move_up_to(end, IBV_QPS_RTS, pair.b.qp->qp_num, usual);
    move_up_to(&pair.b, IBV_QPS_RTS, end->qp->qp_num, usual);
    MUST(post(end, request(&pair, IBV_WR_RDMA_WRITE, 8)) == 0);
    say_completion("used again", end);
    free_pair(&pair);
}

void ask_about_resources(void)
{
    registration();
    in_use();
    if (!device.is_iwarp) {
        limits();
        transitions();
    }
}
