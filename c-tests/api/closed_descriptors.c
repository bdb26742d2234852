/* The application closes the library's descriptors, and reuses their numbers. Each scenario has its own process.
 *
 *     all      every descriptor is closed, for each kind of replacement and each next call
 *     few      the same, for each next call with one kind; without sends, since rxe and siw post by descriptor
 *     single   one descriptor at a time
 */
#define _GNU_SOURCE
#include <sys/wait.h>

#include "observe.h"

#define MESSAGE "can no longer follow its connections"
#define REFUSAL "has closed file descriptors"

enum { REGION_SIZE = 1 << 16, TIMEOUT = 20, NO_SUCH_DESCRIPTOR = 77 };
enum method { CLOSE_RANGE, CLOSE_LOOP, DUP2_ONLY, NO_REUSE, METHOD_COUNT };
enum next_call { NONE, PROGRESS, CLOSE, REGISTER, DEREGISTER, CONNECT, OPEN, SEND_BURST, NEXT_CALL_COUNT };

static struct replacement replacement;
static struct descriptor_set replaced;
static btl_verbs_region *region;
static char *memory, scenario[100];

static void print_scenario_on_failure(int status, void *unused) {
    (void)unused;
    if (status != 0) printf("in the scenario: %s\n", scenario);
}

static void prepare_process(enum file_kind kind) {
    capture_stderr();
    on_exit(print_scenario_on_failure, NULL);
    replacement = create_replacement(kind, NULL);
}

static void require_no_damage(void) {
    const char *damage = find_damage(&replacement, &replaced);
    if (damage) printf("the application's file was %s\n", damage);
    CHECK(!damage && count_in_stderr("panicked") == 0);
}

static void start_instances(bool connect) {
    btl_verbs_remote remote;
    open_pair();
    memory = mmap(NULL, REGION_SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    /* The second registration starts the userfaultfd monitor. */
    OK(btl_verbs_deregister(share(&a, memory, REGION_SIZE, BTL_VERBS_REMOTE_READ, &remote)));
    region = share(&a, memory, REGION_SIZE, BTL_VERBS_REMOTE_READ, &remote);
    if (connect) exchange_message();
    /* No check protects a system call that a thread is just about to make, so the threads must be asleep. */
    usleep(300000);
}

static void close_descriptors(enum method method) {
    struct descriptor_set open = list_descriptors();
    if (method == CLOSE_LOOP)
        for (int number = 3; number < FIRST_RESERVED; number++) close(number);
    else if (method != DUP2_ONLY)
        CHECK(close_range(3, FIRST_RESERVED - 1, 0) == 0);
    if (method != NO_REUSE) replaced = open;
    install_replacement(&replacement, &replaced);
}

static void require_fatal_error(btl_verbs_instance *instance) {
    WAIT_UNTIL(btl_verbs_progress(instance) == BTL_VERBS_FATAL, TIMEOUT);
    CHECK(strstr(LAST_ERROR, MESSAGE));
    FAILS(btl_verbs_send(instance, a.other, 0, NULL, 0), BTL_VERBS_FATAL, MESSAGE);
}

/* Closing must not wait for the peers, which would take the 1000 s of connect_timeout. */
static void close_instance(btl_verbs_instance *instance, bool must_report_loss) {
    int status = btl_verbs_close(instance);
    if (must_report_loss || status != BTL_VERBS_OK) FAILS(status, BTL_VERBS_UNREACHABLE, MESSAGE);
}

static void finish_scenario(bool must_report_loss) {
    close_instance(a.instance, must_report_loss);
    close_instance(b.instance, must_report_loss);
    if (region) OK(btl_verbs_deregister(region));
    if (memory) CHECK(munmap(memory, REGION_SIZE) == 0);
    require_no_damage();
}

static void make_next_call(enum next_call call) {
    static uint64_t word;
    btl_verbs_instance *instance;
    btl_verbs_region *window;
    double cpu_time;
    switch (call) {
    case NONE:
        WAIT_UNTIL(count_in_stderr(MESSAGE) > 0, TIMEOUT);
        cpu_time = read_clock(CLOCK_PROCESS_CPUTIME_ID);
        usleep(500000);
        CHECK(read_clock(CLOCK_PROCESS_CPUTIME_ID) - cpu_time < 0.02);
        break;
    case REGISTER:
        switch (btl_verbs_register(a.instance, &word, sizeof word, BTL_VERBS_REMOTE_ATOMIC, &window)) {
        case BTL_VERBS_OK: OK(btl_verbs_deregister(window));
        case BTL_VERBS_FATAL: break;
        default: CHECK(!"the status is OK or FATAL");
        }
        break;
    case DEREGISTER:
        OK(btl_verbs_deregister(region));
        CHECK(munmap(memory, REGION_SIZE) == 0);
        region = NULL, memory = NULL;
        break;
    case OPEN:
        FAILS(btl_verbs_open(BTL_VERBS_API_VERSION, receive, NULL, &instance), BTL_VERBS_FAILED, REFUSAL);
        break;
    case CONNECT:
    case SEND_BURST:
        for (int count = 0; count < 50; count++) btl_verbs_send(a.instance, a.other, 1, NULL, 0);
        break;
    default:
        break;
    }
}

static void close_all(enum file_kind kind, enum method method, enum next_call call) {
    sprintf(scenario, "file kind %d, method %d, next call %d", kind, method, call);
    prepare_process(kind);
    start_instances(call != CONNECT);
    close_descriptors(method);
    make_next_call(call);
    if (call != CLOSE) require_fatal_error(a.instance), require_fatal_error(b.instance);
    finish_scenario(true);
    CHECK(count_in_stderr(MESSAGE) == 1 && count_in_stderr("btl_verbs:") == 1);
}

/* librdmacm keeps its devices open after the last instance. A new one must be refused unless it can do without them. */
static void close_between_instances(void) {
    sprintf(scenario, "between instances");
    prepare_process(FULL_SOCKET);
    open_pair();
    close_pair();
    close_descriptors(CLOSE_RANGE);
    int status = btl_verbs_open(BTL_VERBS_API_VERSION, receive, &a, &a.instance);
    if (status == BTL_VERBS_OK) {
        OK(btl_verbs_close(a.instance));
        start_instances(true);
        finish_scenario(false);
    } else {
        FAILS(status, BTL_VERBS_FAILED, REFUSAL);
        require_no_damage();
    }
}

/* Returns false if there are not that many descriptors. */
static bool replace_one(int index) {
    sprintf(scenario, "descriptor at index %d", index);
    prepare_process(index % 2 ? FULL_SOCKET : REGULAR_FILE);
    open_side(&a);
    OK(btl_verbs_close(a.instance));
    struct descriptor_set of_librdmacm = list_descriptors();
    start_instances(true);
    struct descriptor_set open = list_descriptors();
    int number = 0;
    while (number < FIRST_RESERVED && (index -= open.contains[number]) >= 0) number++;
    bool exists = number < FIRST_RESERVED, must_report_loss = exists && !of_librdmacm.contains[number];
    if (exists) replaced.contains[number] = true;
    install_replacement(&replacement, &replaced);
    if (must_report_loss) require_fatal_error(a.instance);
    finish_scenario(must_report_loss);
    return exists;
}

#define IN_CHILD(call)                                                                                      \
    do {                                                                                                    \
        pid_t child = fork();                                                                               \
        CHECK(child >= 0);                                                                                  \
        if (child == 0) {                                                                                   \
            alarm(2 * TIMEOUT);                                                                             \
            call;                                                                                           \
            exit(0);                                                                                        \
        }                                                                                                   \
    } while (0)

/* Returns whether a child has found no descriptor at its index. */
static bool wait_for_children(void) {
    int status, failure_count = 0;
    bool is_exhausted = false;
    while (wait(&status) > 0) {
        if (WIFSIGNALED(status)) printf("a scenario ended with signal %d\n", WTERMSIG(status));
        if (WIFEXITED(status) && WEXITSTATUS(status) == NO_SUCH_DESCRIPTOR)
            is_exhausted = true;
        else
            failure_count += status != 0;
    }
    if (failure_count) printf("%d scenarios failed\n", failure_count);
    CHECK(failure_count == 0);
    return is_exhausted;
}

int main(int argc, char **argv) {
    CHECK(argc == 2 && close_range(3, ~0u, 0) == 0);
    setenv("OMPI_MCA_btl_verbs_connect_timeout", "1000s", 1);
    if (!strcmp(argv[1], "single")) {
        int index = 0;
        do {
            for (int end = index + 32; index < end; index++) IN_CHILD(if (!replace_one(index)) _exit(NO_SUCH_DESCRIPTOR));
        } while (!wait_for_children());
    } else {
        bool is_all = !strcmp(argv[1], "all");
        for (int call = 0; call < (is_all ? NEXT_CALL_COUNT : SEND_BURST); call++)
            for (int kind = 0; kind < FILE_KIND_COUNT; kind++)
                if (is_all)
                    IN_CHILD(close_all(kind, (call + kind) % METHOD_COUNT, call));
                else if (kind == (call % 2 ? FULL_SOCKET : REGULAR_FILE))
                    IN_CHILD(close_all(kind, call % NO_REUSE, call));
        IN_CHILD(close_between_instances());
        wait_for_children();
    }
    puts("every scenario passed");
}
