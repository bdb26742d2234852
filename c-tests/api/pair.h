/* Two instances in one process, which know each other and check every message that they get. */
#include <stdatomic.h>

#include "check.h"

struct side {
    btl_verbs_instance *instance;
    btl_verbs_peer other;
    /* The n-th message with a tag has the bytes of `pattern` with the seed tag + n. */
    unsigned by_tag[256];
    atomic_uint received;
    size_t last_length;
    void (*then)(struct side *);
};

struct outcome {
    int calls, status;
    uint64_t before;
};

static struct side a, b;

static inline unsigned char pattern(size_t index, unsigned seed) { return index % 251 + index / 251 + seed * 7; }

static inline void fill(void *bytes, size_t length, unsigned seed) {
    for (size_t index = 0; index < length; index++) ((unsigned char *)bytes)[index] = pattern(index, seed);
}

static inline int holds(const void *bytes, size_t length, unsigned seed) {
    for (size_t index = 0; index < length; index++)
        if (((const unsigned char *)bytes)[index] != pattern(index, seed)) return 0;
    return 1;
}

static inline void receive(void *context, btl_verbs_peer source, uint8_t tag, const void *data, size_t length) {
    struct side *side = context;
    CHECK(source == side->other && holds(data, length, tag + side->by_tag[tag]++));
    side->last_length = length;
    side->received++;
    if (side->then) side->then(side);
}

static inline void done(void *context, int status, uint64_t before) {
    struct outcome *outcome = context;
    *outcome = (struct outcome){outcome->calls + 1, status, before};
}

static inline void open_side(struct side *side) {
    *side = (struct side){0};
    OK(btl_verbs_open(BTL_VERBS_API_VERSION, receive, side, &side->instance));
}

static inline int introduce(struct side *to, struct side *whom) {
    const void *address;
    size_t length;
    OK(btl_verbs_address(whom->instance, &address, &length));
    return btl_verbs_add_peer(to->instance, address, length, &to->other);
}

static inline void open_pair(void) {
    open_side(&a);
    open_side(&b);
    OK(introduce(&a, &b));
    OK(introduce(&b, &a));
}

static inline void close_pair(void) {
    OK(btl_verbs_close(a.instance));
    OK(btl_verbs_close(b.instance));
}

static inline void turn(void) {
    CHECK(btl_verbs_progress(a.instance) >= 0 && btl_verbs_progress(b.instance) >= 0);
    sched_yield();
}

/* From `a` to `b`. */
static inline void send_pattern(uint8_t tag, size_t length, unsigned nth) {
    void *data = malloc(length + 1);
    int status;
    fill(data, length, tag + nth);
    while ((status = btl_verbs_send(a.instance, a.other, tag, data, length)) == BTL_VERBS_AGAIN) turn();
    OK(status);
    memset(data, 0, length);
    free(data);
}

static inline btl_verbs_region *share(struct side *side, void *start, size_t length, uint32_t rights,
                                      btl_verbs_remote *remote) {
    btl_verbs_region *region;
    OK(btl_verbs_register(side->instance, start, length, rights, &region));
    OK(btl_verbs_share(region, remote));
    return region;
}

static inline uint64_t counter(struct side *side, const char *name) {
    btl_verbs_counter counters[64];
    int count = btl_verbs_counters(side->instance, counters, 64);
    CHECK(count <= 64);
    while (--count >= 0 && strcmp(counters[count].name, name) != 0) {}
    CHECK(count >= 0);
    return counters[count].value;
}
