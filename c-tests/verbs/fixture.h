/* Both ends of a connection in one process, and the printing of what the device answers. */
#pragma once

#include <errno.h>
#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* For steps that only prepare a question. */
#define MUST(condition) ((condition) ? (void)0 : give_up(#condition, __FILE__, __LINE__))
#define ARRAY_LEN(array) (sizeof(array) / sizeof *(array))

enum {
    BUFFER_BYTES = 1 << 17,
    ALL_RIGHTS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC,
    QKEY = 0x1234,
};

extern struct device {
    struct sockaddr_storage address;
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct rdma_event_channel *channel;
    struct ibv_ah_attr to_self;
    struct ibv_device_attr limits;
    bool is_iwarp;
    /* Also ask what the kernel's software devices answer in their own way. */
    bool is_exact;
} device;

struct end {
    struct ibv_cq *cq;
    struct ibv_qp *qp;
    struct ibv_mr *mr;
    struct rdma_cm_id *id;
    struct ibv_qp_cap cap;
    unsigned char *bytes;
};

/* Zeroes give the usual end: connected, with every right, and retrying for ever if no receive is posted. */
struct options {
    struct ibv_srq *srq;
    struct ibv_comp_channel *channel;
    int cq_depth, denied_by_pair, denied_by_key;
    bool is_datagram, gives_up_at_once;
};

/* `a` connects to `b`. */
struct pair {
    struct end a, b;
};

_Noreturn void give_up(const char *condition, const char *file, int line);
void open_device(const char *address);
void close_device(void);

struct scenario {
    const char *name;
    void (*run)(void);
};
#define SCENARIO(name) {#name, name}
/* The `main` of a program that takes SCENARIO [ADDRESS]. */
int run_scenario(const struct scenario *scenarios, size_t scenario_count, int count, char **arguments);

void topic(const char *name);
void say(const char *question, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* Takes an errno, or -1 with errno set. */
void say_result(const char *question, int result);
void say_created(const char *question, const void *object);
void say_completion(const char *question, struct end *end);
void say_quiet(const char *question, struct end *end);
void say_state(const char *question, struct end *end);
/* Waits for one of this type, and passes over others. */
void say_async(enum ibv_event_type type, const void *element);
bool is_readable(int descriptor, int ms);

struct end new_end(struct options options);
void free_end(struct end *end);
int attributes_for(enum ibv_qp_state state, uint32_t peer, struct options options, struct ibv_qp_attr *attr);
void move_up_to(struct end *end, enum ibv_qp_state last, uint32_t peer, struct options options);
int move_to(struct end *end, enum ibv_qp_state state);
struct pair new_pair(struct options a, struct options b);
void free_pair(struct pair *pair);

struct ibv_sge piece(struct end *end, size_t offset, uint32_t len);
int post_receive(struct end *end, uint64_t id, struct ibv_sge sge);
/* A signalled request on the start of both buffers. It is valid until the next one is made. */
struct ibv_send_wr request(struct pair *pair, enum ibv_wr_opcode opcode, uint32_t len);
int post(struct end *end, struct ibv_send_wr work);
struct ibv_wc next_completion(struct end *end);

struct rdma_cm_id *new_id(void);
struct rdma_cm_id *new_listener(void);
struct rdma_cm_id *new_route(struct sockaddr *to);
struct rdma_cm_event *next_event(void);
/* Returns the id of the next event, which must be of this type. */
struct rdma_cm_id *expect_event(enum rdma_cm_event_type type);
struct rdma_conn_param parameters(struct end *end, const void *data, uint8_t len);
/* Takes the queue pair to RTS with the attributes that its id gives. iWARP does that itself. */
void follow_id(struct end *end);
void connect_by_manager(struct pair *pair);

void ask_about_resources(void), ask_about_transfers(void), ask_about_connections(void);
