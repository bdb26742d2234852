/* Questions on work requests and their completions. */
#include "fixture.h"

#include <fcntl.h>

static const struct options usual;

static void say_bytes(struct pair *pair, size_t offset, size_t len)
{
    bool is_equal = memcmp(pair->a.bytes, pair->b.bytes + offset, len) == 0;
    say("bytes", "%s, next %d", is_equal ? "equal" : "DIFFERENT", pair->b.bytes[offset + len]);
    memset(pair->b.bytes, 0, BUFFER_BYTES);
}

static void exchange(struct pair *pair, struct ibv_send_wr work, struct ibv_sge into)
{
    MUST(post_receive(&pair->b, 2, into) == 0 && post(&pair->a, work) == 0);
    say_completion("sender", &pair->a);
    say_completion("receiver", &pair->b);
}

static void sends(void)
{
    topic("send");
    struct pair pair = new_pair(usual, usual);
    struct ibv_sge all = piece(&pair.b, 0, BUFFER_BYTES);
    const uint32_t sizes[] = {0, 1, 1025, 16384, 16385, 100000};
    for (size_t at = 0; at < ARRAY_LEN(sizes); at++) {
        exchange(&pair, request(&pair, IBV_WR_SEND, sizes[at]), all);
        say_bytes(&pair, 0, sizes[at]);
    }

    topic("inline send without a key");
    struct ibv_send_wr work = request(&pair, IBV_WR_SEND, 64);
    work.send_flags |= IBV_SEND_INLINE;
    work.sg_list->lkey = 0;
    exchange(&pair, work, all);
    say_bytes(&pair, 0, 64);

    topic("gather and scatter");
    struct ibv_sge halves[] = {piece(&pair.b, 100, 7), piece(&pair.b, 107, 500)};
    struct ibv_recv_wr receive = {.wr_id = 3, .sg_list = halves, .num_sge = 2}, *bad;
    work = request(&pair, IBV_WR_SEND, 30);
    work.sg_list[work.num_sge++] = piece(&pair.a, 30, 40);
    work.send_flags = 0;
    MUST(ibv_post_recv(pair.b.qp, &receive, &bad) == 0 && post(&pair.a, work) == 0);
    say_completion("receiver", &pair.b);
    say_quiet("unsignalled sender", &pair.a);
    say_bytes(&pair, 100, 70);

    topic("immediate data");
    if (device.is_iwarp) {
        say_result("write", post(&pair.a, request(&pair, IBV_WR_RDMA_WRITE_WITH_IMM, 8)));
    } else {
        exchange(&pair, request(&pair, IBV_WR_SEND_WITH_IMM, 8), all);
        exchange(&pair, request(&pair, IBV_WR_RDMA_WRITE_WITH_IMM, 3000), piece(&pair.b, 0, 0));
        say_bytes(&pair, 0, 3000);
    }
    free_pair(&pair);
}

static void one_sided(void)
{
    topic("write, then read");
    struct pair pair = new_pair(usual, usual);
    MUST(post(&pair.a, request(&pair, IBV_WR_RDMA_WRITE, 70001)) == 0);
    say_completion("write", &pair.a);
    memset(pair.a.bytes, 0, BUFFER_BYTES);
    MUST(post(&pair.a, request(&pair, IBV_WR_RDMA_READ, 70001)) == 0);
    say_completion("read", &pair.a);
    say("last byte read", "%d", pair.a.bytes[70000]);
    say_bytes(&pair, 0, 70001);
    say_quiet("target", &pair.b);

    topic("atomics");
    const struct { enum ibv_wr_opcode opcode; uint64_t operand; } steps[] = {
        {IBV_WR_ATOMIC_FETCH_AND_ADD, 5}, {IBV_WR_ATOMIC_CMP_AND_SWP, 4},
        {IBV_WR_ATOMIC_CMP_AND_SWP, 5}, {IBV_WR_ATOMIC_FETCH_AND_ADD, -10},
    };
    for (size_t at = 0; at < ARRAY_LEN(steps) && !device.is_iwarp; at++) {
        struct ibv_send_wr work = request(&pair, steps[at].opcode, 8);
        work.wr.atomic.compare_add = steps[at].operand;
        work.wr.atomic.swap = 9;
        MUST(post(&pair.a, work) == 0);
        say_completion("requester", &pair.a);
        say("word", "was %ld, is %ld", *(int64_t *)pair.a.bytes, *(int64_t *)pair.b.bytes);
    }
    free_pair(&pair);
}

static void refused_posts(void)
{
    topic("refused posts");
    struct pair pair = new_pair(usual, usual);
    struct ibv_send_wr work = request(&pair, IBV_WR_SEND, pair.a.cap.max_inline_data + 1);
    work.send_flags |= IBV_SEND_INLINE;
    say_result("too much inline data", post(&pair.a, work));
    work = request(&pair, IBV_WR_SEND, 1);
    work.num_sge = pair.a.cap.max_send_sge + 1;
    say_result("too many entries", post(&pair.a, work));
    /* No receive is posted, so none of these leaves the queue. */
    for (uint32_t count = 0; count < pair.a.cap.max_send_wr; count++)
        MUST(post(&pair.a, request(&pair, IBV_WR_SEND, 1)) == 0 && post_receive(&pair.a, 2, piece(&pair.a, 0, 1)) == 0);
    say_result("a full send queue", post(&pair.a, request(&pair, IBV_WR_SEND, 1)));
    say_result("a full receive queue", post_receive(&pair.a, 2, piece(&pair.a, 0, 1)));
    free_pair(&pair);
}

static void say_whether_failed(const char *question, struct end *end)
{
    say(question, "%s", next_completion(end).status == IBV_WC_SUCCESS ? "succeeds" : "fails");
}

enum flaw { NONE, LOCAL_KEY, LOCAL_RANGE, REMOTE_KEY, REMOTE_RANGE, ODD_WORD, SHORT_RECEIVE, RECEIVE_KEY, NO_BYTES };

static void failures(void)
{
    const struct {
        const char *topic;
        enum ibv_wr_opcode opcode;
        enum flaw flaw;
        struct options a, b;
    } tries[] = {
        {"send with a wrong key", IBV_WR_SEND, .flaw = LOCAL_KEY},
        {"send past its region", IBV_WR_SEND, .flaw = LOCAL_RANGE},
        {"send into a short receive", IBV_WR_SEND, .flaw = SHORT_RECEIVE},
        {"send into a receive with a wrong key", IBV_WR_SEND, .flaw = RECEIVE_KEY},
        {"send without a receive", IBV_WR_SEND, .a.gives_up_at_once = true},
        {"write with a stale key", IBV_WR_RDMA_WRITE, .flaw = REMOTE_KEY},
        {"write of no bytes with a wrong key", IBV_WR_RDMA_WRITE, .flaw = NO_BYTES},
        {"write past its target", IBV_WR_RDMA_WRITE, .flaw = REMOTE_RANGE},
        {"write that the key denies", IBV_WR_RDMA_WRITE, .b.denied_by_key = IBV_ACCESS_REMOTE_WRITE},
        {"write that the pair denies", IBV_WR_RDMA_WRITE, .b.denied_by_pair = IBV_ACCESS_REMOTE_WRITE},
        {"read past its target", IBV_WR_RDMA_READ, .flaw = REMOTE_RANGE},
        {"read that the key denies", IBV_WR_RDMA_READ, .b.denied_by_key = IBV_ACCESS_REMOTE_READ},
        {"read that the pair denies", IBV_WR_RDMA_READ, .b.denied_by_pair = IBV_ACCESS_REMOTE_READ},
        {"read into a read-only region", IBV_WR_RDMA_READ, .a.denied_by_key = ALL_RIGHTS},
        {"atomic that the key denies", IBV_WR_ATOMIC_FETCH_AND_ADD, .b.denied_by_key = IBV_ACCESS_REMOTE_ATOMIC},
        {"atomic on an odd word", IBV_WR_ATOMIC_FETCH_AND_ADD, .flaw = ODD_WORD},
    };
    for (size_t at = 0; at < ARRAY_LEN(tries); at++) {
        topic(tries[at].topic);
        enum flaw flaw = tries[at].flaw;
        struct pair pair = new_pair(tries[at].a, tries[at].b);
        struct ibv_send_wr work = request(&pair, tries[at].opcode, flaw == NO_BYTES ? 0 : 8);
        struct ibv_sge into = piece(&pair.b, 0, flaw == SHORT_RECEIVE ? 7 : 8);
        work.sg_list->lkey ^= flaw == LOCAL_KEY ? 0x40000000 : 0;
        work.sg_list->addr += flaw == LOCAL_RANGE ? BUFFER_BYTES - 7 : 0;
        work.wr.rdma.rkey ^= flaw == NO_BYTES ? 0x40000000 : 0;
        work.wr.rdma.remote_addr += flaw == REMOTE_RANGE ? BUFFER_BYTES - 7 : flaw == ODD_WORD ? 4 : 0;
        into.lkey ^= flaw == RECEIVE_KEY ? 0x40000000 : 0;
        if (flaw == REMOTE_KEY) {
            MUST(ibv_dereg_mr(pair.b.mr) == 0);
            pair.b.mr = NULL;
        }
        bool receives = flaw == SHORT_RECEIVE || flaw == RECEIVE_KEY;
        MUST(!receives || post_receive(&pair.b, 2, into) == 0);
        int result = post(&pair.a, work);
        /* A provider may see an odd word at once, or leave it to the target. */
        if (flaw == ODD_WORD) {
            say("requester", "%s", result || next_completion(&pair.a).status ? "fails" : "succeeds");
        } else {
            MUST(result == 0);
            /* For these flaws Soft-RoCE has statuses of its own. */
            bool is_vague = !device.is_exact && (receives || flaw == LOCAL_KEY || flaw == LOCAL_RANGE);
            (is_vague ? say_whether_failed : say_completion)("requester", &pair.a);
            if (receives)
                (is_vague ? say_whether_failed : say_completion)("receiver", &pair.b);
            say_state("requester", &pair.a);
            say_state("target", &pair.b);
        }
        free_pair(&pair);
    }
}

static void waiting(void)
{
    topic("a receive that comes late");
    struct pair pair = new_pair(usual, usual);
    MUST(post(&pair.a, request(&pair, IBV_WR_SEND, 8)) == 0);
    say_quiet("meanwhile", &pair.a);
    MUST(post_receive(&pair.b, 2, piece(&pair.b, 0, 8)) == 0);
    say_completion("sender", &pair.a);
    say_completion("receiver", &pair.b);

    topic("flush");
    struct ibv_send_wr unsignalled = request(&pair, IBV_WR_SEND, 8);
    unsignalled.send_flags = 0;
    MUST(post(&pair.a, unsignalled) == 0 && move_to(&pair.a, IBV_QPS_ERR) == 0);
    say_completion("an unsignalled send", &pair.a);
    MUST(post_receive(&pair.b, 3, piece(&pair.b, 0, 8)) == 0 && post_receive(&pair.b, 4, piece(&pair.b, 0, 8)) == 0);
    usleep(30000);
    MUST(move_to(&pair.b, IBV_QPS_ERR) == 0);
    say_completion("the first receive", &pair.b);
    say_completion("the second receive", &pair.b);
    MUST(post(&pair.a, request(&pair, IBV_WR_SEND, 8)) == 0);
    say_completion("a send posted afterwards", &pair.a);
    free_pair(&pair);

    topic("a target that is gone");
    pair = new_pair((struct options){.gives_up_at_once = true}, usual);
    struct ibv_send_wr work = request(&pair, IBV_WR_RDMA_WRITE, 8);
    free_end(&pair.b);
    MUST(post(&pair.a, work) == 0);
    work.wr_id++;
    MUST(post(&pair.a, work) == 0);
    say_completion("the first write", &pair.a);
    say_completion("the second write", &pair.a);
    free_end(&pair.a);
}

static void shared_queue(void)
{
    topic("SRQ");
    struct ibv_srq *srq = ibv_create_srq(device.pd, &(struct ibv_srq_init_attr){.attr = {.max_wr = 7, .max_sge = 1}});
    struct pair pairs[] = {new_pair(usual, (struct options){.srq = srq}), new_pair(usual, (struct options){.srq = srq})};
    for (int id = 1; id <= 4; id++)
        MUST(post_receive(&pairs[0].b, id, piece(&pairs[0].b, 0, 8)) == 0);
    say_result("a limit above the depth", ibv_modify_srq(srq, &(struct ibv_srq_attr){.srq_limit = 100}, IBV_SRQ_LIMIT));
    struct ibv_srq_attr attr = {.srq_limit = 3};
    say_result("a limit of 3", ibv_modify_srq(srq, &attr, IBV_SRQ_LIMIT));
    for (int at = 0; at < 2; at++) {
        MUST(post(&pairs[at].a, request(&pairs[at], IBV_WR_SEND, 8)) == 0);
        say_completion("receiver", &pairs[at].b);
        MUST(ibv_query_srq(srq, &attr) == 0);
        say("limit", "%u", attr.srq_limit);
    }
    say_async(IBV_EVENT_SRQ_LIMIT_REACHED, srq);
    MUST(move_to(&pairs[0].b, IBV_QPS_ERR) == 0);
    say_quiet("flushed from the SRQ", &pairs[0].b);
    free_pair(&pairs[0]);
    free_pair(&pairs[1]);
    MUST(ibv_destroy_srq(srq) == 0);
}

static void send_and_listen(struct pair *pair, const char *question, int flags, bool is_expected)
{
    struct ibv_comp_channel *channel = pair->b.cq->channel;
    struct ibv_send_wr work = request(pair, IBV_WR_SEND, 8);
    work.send_flags |= flags;
    MUST(post_receive(&pair->b, 2, piece(&pair->b, 0, 8)) == 0 && post(&pair->a, work) == 0);
    next_completion(&pair->a);
    is_readable(channel->fd, is_expected ? -1 : 30);
    struct ibv_cq *cq;
    void *tag;
    int result = ibv_get_cq_event(channel, &cq, &tag);
    say_result(question, result);
    if (result == 0) {
        MUST(cq == pair->b.cq && tag == &device);
        ibv_ack_cq_events(cq, 1);
    }
    next_completion(&pair->b);
}

static void notification(void)
{
    topic("completion event");
    struct ibv_comp_channel *channel = ibv_create_comp_channel(device.context);
    MUST(channel && fcntl(channel->fd, F_SETFL, O_NONBLOCK) == 0);
    struct pair pair = new_pair(usual, (struct options){.channel = channel});
    send_and_listen(&pair, "not armed", IBV_SEND_SOLICITED, false);
    MUST(ibv_req_notify_cq(pair.b.cq, 1) == 0);
    send_and_listen(&pair, "armed for solicited, plain send", 0, false);
    /* Soft-iWARP never reports a solicited send. */
    if (device.is_exact || !device.is_iwarp) {
        send_and_listen(&pair, "armed for solicited, solicited send", IBV_SEND_SOLICITED, true);
        send_and_listen(&pair, "not armed again", IBV_SEND_SOLICITED, false);
    }
    MUST(ibv_req_notify_cq(pair.b.cq, 0) == 0);
    send_and_listen(&pair, "armed for any", 0, true);
    free_pair(&pair);
    MUST(ibv_destroy_comp_channel(channel) == 0);
}

static void completion_queue(void)
{
    topic("CQ");
    struct pair pair = new_pair((struct options){.cq_depth = 3}, usual);
    struct ibv_send_wr work = request(&pair, IBV_WR_RDMA_WRITE_WITH_IMM, 8);
    for (int count = 1; count <= 9; count++) {
        work.wr_id = count;
        MUST(post_receive(&pair.b, 2, piece(&pair.b, 0, 0)) == 0 && post(&pair.a, work) == 0);
        next_completion(&pair.b);
        if (count == 3) {
            usleep(100000);
            say_result("shrink below its contents", ibv_resize_cq(pair.a.cq, 1));
            say_result("grow", ibv_resize_cq(pair.a.cq, 7));
            say_completion("the oldest", &pair.a);
        }
    }
    say_async(IBV_EVENT_CQ_ERR, pair.a.cq);
    free_pair(&pair);
}

static void datagrams(void)
{
    topic("UD");
    struct options datagram = {.is_datagram = true};
    struct pair pair = new_pair(datagram, datagram);
    struct ibv_ah *ah = ibv_create_ah(device.pd, &device.to_self);
    struct ibv_send_wr work = request(&pair, IBV_WR_SEND, 100);
    work.wr.ud = (typeof(work.wr.ud)){ah, pair.b.qp->qp_num, QKEY + 1};
    MUST(ah && post_receive(&pair.b, 2, piece(&pair.b, 0, 140)) == 0 && post(&pair.a, work) == 0);
    say_completion("sender, wrong Q_Key", &pair.a);
    say_quiet("receiver, wrong Q_Key", &pair.b);
    work.wr.ud.remote_qkey = QKEY;
    MUST(post(&pair.a, work) == 0);
    say_completion("sender", &pair.a);
    struct ibv_wc wc = next_completion(&pair.b);
    say("receiver", "%u bytes, header %d, names the sender %d", wc.byte_len, wc.wc_flags & IBV_WC_GRH,
        wc.src_qp == pair.a.qp->qp_num);
    say_bytes(&pair, sizeof(struct ibv_grh), 100);
    MUST(post(&pair.a, work) == 0);
    say_completion("sender, no receive", &pair.a);
    free_pair(&pair);
    MUST(ibv_destroy_ah(ah) == 0);
}

/* iWARP has no retries: the connection ends. */
static void broken_streams(void)
{
    for (int is_write = 0; is_write < 2; is_write++) {
        topic(is_write ? "write with a wrong key" : "send without a receive");
        struct pair pair = new_pair(usual, usual);
        struct ibv_send_wr work = request(&pair, is_write ? IBV_WR_RDMA_WRITE : IBV_WR_SEND, 8);
        work.wr.rdma.rkey ^= 0x40000000;
        MUST(post(&pair.a, work) == 0);
        say_completion("requester", &pair.a);
        expect_event(RDMA_CM_EVENT_DISCONNECTED);
        expect_event(RDMA_CM_EVENT_DISCONNECTED);
        say_state("requester", &pair.a);
        say_state("target", &pair.b);
        free_pair(&pair);
    }
}

void ask_about_transfers(void)
{
    sends();
    one_sided();
    notification();
    if (device.is_iwarp) {
        broken_streams();
        return;
    }
    refused_posts();
    failures();
    waiting();
    shared_queue();
    completion_queue();
    datagrams();
}
