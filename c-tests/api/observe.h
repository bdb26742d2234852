/* Observes the library from outside: what it prints, and how long it takes. */
#include <time.h>

#include "pair.h"
#include "replacement.h"

static int captured_stderr;

static inline double read_clock(clockid_t clock) {
    struct timespec time;
    CHECK(clock_gettime(clock, &time) == 0);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

/* Sleeps until `condition` holds, and fails after `timeout` seconds. */
#define WAIT_UNTIL(condition, timeout)                                                                      \
    for (double start = read_clock(CLOCK_MONOTONIC); !(condition); usleep(2000))                            \
    CHECK(#condition && read_clock(CLOCK_MONOTONIC) - start < (timeout))

static inline const char *read_stderr(void) {
    static char text[1 << 16];
    ssize_t length = pread(captured_stderr, text, sizeof text - 1, 0);
    text[length < 0 ? 0 : length] = 0;
    return text;
}

static inline int count_in_stderr(const char *text) {
    int count = 0;
    for (const char *rest = read_stderr(); (rest = strstr(rest, text)); rest++) count++;
    return count;
}

static inline void print_stderr_on_failure(int status, void *unused) {
    (void)unused;
    if (status != 0) printf("standard error:\n%.2000s\n", read_stderr());
}

static inline void capture_stderr(void) {
    captured_stderr = move_to_reserved(memfd_create("stderr", 0));
    CHECK(fcntl(captured_stderr, F_SETFL, O_APPEND) == 0 && dup2(captured_stderr, STDERR_FILENO) >= 0);
    CHECK(on_exit(print_stderr_on_failure, NULL) == 0);
}

/* Sends one message from `a` to `b`, and waits for it. */
static inline void exchange_message(void) {
    unsigned count = b.received;
    send_pattern(0, 100, b.by_tag[0]);
    while (b.received == count) turn();
}
