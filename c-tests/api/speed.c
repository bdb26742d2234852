/* The C API's figures for two processes, under the names and in the format of ../mpi/speed.c.
 *
 * mpirun only starts them, in one directory that both can write to. EVERY_SIZE=1 adds more sizes, and UNTIMED=1 runs
 * only the first few steps. Each message carries a checked stamp, and whole payloads are checked outside the timed parts.
 */
#include <stdbool.h>
#include <time.h>
#include <unistd.h>

#include "pair.h"

#define LENGTH(array) (sizeof(array) / sizeof *(array))

enum { WINDOW = 64, KIB = 1 << 10, MIB = 1 << 20 };
enum tag { STAMPED, WHOLE, SIGNAL, NOTE, TAGS };

static btl_verbs_instance *instance;
static btl_verbs_peer other;
static int rank;
static struct options {
    bool every_size, untimed;
} options;
static size_t size;
static char *out, *in;
static btl_verbs_region *out_region, *in_region;
static btl_verbs_remote others_in;
static uint64_t sent[TAGS], received[TAGS], awaited[TAGS];
static char note[sizeof(btl_verbs_remote)];

static void report(const char *measure, double value, const char *unit) {
    if (rank == 0 && !options.untimed) printf("%s, %zu B: %.*f %s\n", measure, size, value < 1000 ? 2 : 0, value, unit);
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static void take(void *context, btl_verbs_peer source, uint8_t tag, const void *data, size_t length) {
    (void)context;
    CHECK(source == other && tag < TAGS);
    if (tag == STAMPED) CHECK(length == size && (!size || ((const char *)data)[size - 1] == (char)received[tag]));
    if (tag == WHOLE) CHECK(length == size && (!size || holds(data, size - 1, !rank)));
    if (tag == NOTE) memcpy(note, data, length);
    received[tag]++;
}

static void progress(void) { CHECK(btl_verbs_progress(instance) >= 0); }

static void post(enum tag tag, const void *data, size_t length) {
    int status;
    while ((status = btl_verbs_send(instance, other, tag, data, length)) == BTL_VERBS_AGAIN) progress();
    OK(status);
    sent[tag]++;
}

static void await(enum tag tag, int count) {
    for (awaited[tag] += count; received[tag] < awaited[tag];) progress();
}

static void signal_from(int sender) {
    if (rank == sender)
        post(SIGNAL, NULL, 0);
    else
        await(SIGNAL, 1);
}

/* Each gets the other's bytes. Neither returns before the other has read its note. */
static void swap_notes(const void *own, void *others, size_t length) {
    post(NOTE, own, length);
    await(NOTE, 1);
    memcpy(others, note, length);
    post(SIGNAL, NULL, 0);
    await(SIGNAL, 1);
}

/* Repeats `step` in doubling batches, and returns its mean time in the first batch that is long enough. */
static double seconds_per(void (*step)(uint64_t)) {
    const double long_enough = options.untimed ? 0 : options.every_size ? 0.1 : 0.3;
    uint64_t steps = 0;
    step(steps++);
    for (long batch = 1;; batch *= 2) {
        double start = now(), elapsed[2];
        for (long finished = 0; finished < batch; finished++) step(steps++);
        elapsed[rank] = now() - start;
        swap_notes(&elapsed[rank], &elapsed[!rank], sizeof *elapsed);
        if (elapsed[0] >= long_enough) return elapsed[0] / batch;
    }
}

static void post_stamped(void) {
    if (size) out[size - 1] = sent[STAMPED];
    post(STAMPED, out, size);
}

static void verify_whole_message(void) {
    post(WHOLE, out, size);
    await(WHOLE, 1);
}

static void round_trip(uint64_t step) {
    (void)step;
    if (rank == 0) post_stamped();
    await(STAMPED, 1);
    if (rank == 1) post_stamped();
}

static void latency(void) {
    report("latency", seconds_per(round_trip) / 2 * 1e6, "us");
    verify_whole_message();
}

static void one_way_window(uint64_t step) {
    (void)step;
    for (int slot = 0; rank == 0 && slot < WINDOW; slot++) post_stamped();
    if (rank == 1) await(STAMPED, WINDOW);
    signal_from(1);
}

static void rate(void) {
    report("message rate", WINDOW / seconds_per(one_way_window), "messages/s");
    verify_whole_message();
}

static void two_way_window(uint64_t step) {
    (void)step;
    for (int slot = 0; slot < WINDOW; slot++) post_stamped();
    await(STAMPED, WINDOW);
}

static void two_way_rate(void) {
    report("two-way message rate", 2 * WINDOW / seconds_per(two_way_window), "messages/s");
    verify_whole_message();
}

/* Rank 1 is the target, and waits for the note that ends each batch. */

static struct outcome outcome;

static void finish(int status) {
    OK(status);
    for (outcome.calls = 0; outcome.calls == 0;) progress();
    OK(outcome.status);
}

static void put(uint64_t step) {
    (void)step;
    if (rank == 0) finish(btl_verbs_put(instance, other, out_region, 0, &others_in, 0, size, done, &outcome));
}

static void get(uint64_t step) {
    (void)step;
    if (rank == 0) finish(btl_verbs_get(instance, other, in_region, 0, &others_in, 0, size, done, &outcome));
}

static void fetch_and_add(uint64_t step) {
    if (rank == 0) {
        finish(btl_verbs_fetch_add(instance, other, &others_in, 0, 1, done, &outcome));
        CHECK(outcome.before == step);
    }
}

static void one_sided(void) {
    if (size == 8) report("fetch-and-op", seconds_per(fetch_and_add) * 1e6, "us");
    report("put", seconds_per(put) * 1e6, "us");
    report("get", seconds_per(get) * 1e6, "us");
    CHECK(holds(in, size, 0));
}

/* The counterpart of a long MPI message: the receiver learns of the data, and acknowledges it. */
static void announced_put(uint64_t step) {
    put(step);
    signal_from(0);
    signal_from(1);
}

static void bandwidth(void) {
    report("bandwidth", size / seconds_per(announced_put) / 1e6, "MB/s");
    report("bandwidth of gets", size / seconds_per(get) / 1e6, "MB/s");
    CHECK(holds(in, size, 0));
}

struct measure {
    const char *name;
    void (*run)(void);
    size_t count, sizes[7];
};

static void run_with_buffers(const struct measure *measure) {
    const uint32_t rights = BTL_VERBS_LOCAL_WRITE | BTL_VERBS_REMOTE_WRITE | BTL_VERBS_REMOTE_READ |
                            (measure->run == one_sided ? BTL_VERBS_REMOTE_ATOMIC : 0);
    btl_verbs_remote own_in;
    CHECK((out = malloc(size + 1)) && (in = calloc(size + 1, 1)));
    fill(out, size, rank);
    OK(btl_verbs_register(instance, out, size + 1, 0, &out_region));
    OK(btl_verbs_register(instance, in, size + 1, rights, &in_region));
    OK(btl_verbs_share(in_region, &own_in));
    swap_notes(&own_in, &others_in, sizeof own_in);
    measure->run();
    OK(btl_verbs_deregister(in_region));
    OK(btl_verbs_deregister(out_region));
    free(in);
    free(out);
}

/* An address holds a secret, so its file is private, and its reader removes it. */
static void meet(void) {
    const char *names[] = {"address-of-0", "address-of-1"};
    char draft[] = "address-XXXXXX", address[4096];
    const void *own;
    size_t length;
    OK(btl_verbs_address(instance, &own, &length));
    int file = mkstemp(draft);
    CHECK(write(file, own, length) == (ssize_t)length && close(file) == 0 && rename(draft, names[rank]) == 0);

    FILE *others;
    while (!(others = fopen(names[!rank], "r"))) usleep(10000);
    OK(btl_verbs_add_peer(instance, address, fread(address, 1, sizeof address, others), &other));
    CHECK(fclose(others) == 0 && unlink(names[!rank]) == 0);
}

int main(int argc, char **argv) {
    static const struct measure measures[] = {
        {"latency", latency, 6, {8, 0, 100, 1000, 4096, 8192}},
        {"rate", rate, 5, {8, 1, 64, 200, 512}},
        {"two-way-rate", two_way_rate, 5, {8, 1, 64, 200, 512}},
        {"bandwidth", bandwidth, 7, {MIB, 16 * KIB, 24 * KIB, 64 * KIB, 256 * KIB, 8 * MIB, 64 * MIB}},
        {"one-sided", one_sided, 2, {8, MIB}},
    };
    const char *ranks = getenv("OMPI_COMM_WORLD_SIZE");
    if (argc < 2 || !ranks || strcmp(ranks, "2") != 0) {
        fprintf(stderr, "usage: mpirun -n 2 %s latency|rate|two-way-rate|bandwidth|one-sided...\n", argv[0]);
        return 2;
    }
    rank = atoi(getenv("OMPI_COMM_WORLD_RANK"));
    setlinebuf(stdout);
    OK(btl_verbs_open(BTL_VERBS_API_VERSION, take, NULL, &instance));
    meet();
    /* mpirun does not hand its environment to other hosts, so rank 0's counts. */
    struct options both[2];
    both[rank] = (struct options){getenv("EVERY_SIZE") != NULL, getenv("UNTIMED") != NULL};
    swap_notes(&both[rank], &both[!rank], sizeof *both);
    options = both[0];
    for (char **name = argv + 1; *name; name++) {
        const struct measure *measure = measures;
        while (strcmp(measure->name, *name) != 0) CHECK(++measure < measures + LENGTH(measures));
        for (size_t index = 0; index < (options.every_size ? measure->count : 1); index++) {
            size = measure->sizes[index];
            run_with_buffers(measure);
        }
        if (rank == 0) printf("ok %s\n", *name);
    }
    OK(btl_verbs_close(instance));
}
