/* A file of the application that takes over descriptor numbers, and shows whether anyone has used it since. */
#include <fcntl.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/timerfd.h>
#include <unistd.h>

/* The test keeps its own descriptors from this number up. */
enum { FIRST_RESERVED = 512 };

/* An empty socket never wakes `poll`. An eventfd and a timerfd have the same inode as the library's. */
enum file_kind { REGULAR_FILE, FULL_PIPE, FULL_SOCKET, EMPTY_SOCKET, EVENTFD, TIMERFD, FILE_KIND_COUNT };

struct descriptor_set {
    bool contains[FIRST_RESERVED];
};

struct replacement {
    enum file_kind kind;
    int file, other_end;
};

static const char CONTENT[] = "the application's bytes are intact\n";
enum { EVENT_COUNT = 77, TIMER_SECONDS = 100000 };

static inline int move_to_reserved(int descriptor) {
    int moved = fcntl(descriptor, F_DUPFD, FIRST_RESERVED);
    if (moved < 0) perror("FAILED to reserve a descriptor"), exit(1);
    close(descriptor);
    return moved;
}

/* Without the standard streams. */
static inline struct descriptor_set list_descriptors(void) {
    struct descriptor_set open = {0};
    for (int number = 3; number < FIRST_RESERVED; number++) open.contains[number] = fcntl(number, F_GETFD) >= 0;
    return open;
}

/* A regular file is created at `path`, or in memory if that is null. */
static inline struct replacement create_replacement(enum file_kind kind, const char *path) {
    int ends[2] = {-1, -1};
    bool failed = false;
    if (kind == REGULAR_FILE) {
        ends[0] = path ? open(path, O_RDWR | O_CREAT, 0600) : memfd_create("replacement", 0);
        failed = pwrite(ends[0], CONTENT, strlen(CONTENT), 0) < 0;
    } else if (kind == EVENTFD) {
        ends[0] = eventfd(EVENT_COUNT, EFD_NONBLOCK);
    } else if (kind == TIMERFD) {
        ends[0] = timerfd_create(CLOCK_MONOTONIC, 0);
        failed = timerfd_settime(ends[0], 0, &(struct itimerspec){.it_value = {TIMER_SECONDS, 0}}, NULL);
    } else {
        failed = (kind == FULL_PIPE ? pipe(ends) : socketpair(AF_UNIX, SOCK_STREAM, 0, ends)) ||
                 (kind != EMPTY_SOCKET && write(ends[1], CONTENT, strlen(CONTENT)) < 0);
    }
    if (failed) perror("FAILED to create the replacement"), exit(1);
    return (struct replacement){kind, move_to_reserved(ends[0]), ends[1] < 0 ? -1 : move_to_reserved(ends[1])};
}

static inline void install_replacement(const struct replacement *replacement, const struct descriptor_set *numbers) {
    for (int number = 0; number < FIRST_RESERVED; number++)
        if (numbers->contains[number] && dup2(replacement->file, number) < 0) perror("FAILED dup2"), exit(1);
}

static inline int count_readable_bytes(int descriptor) {
    int count = -1;
    ioctl(descriptor, FIONREAD, &count);
    return count;
}

/* Returns what was done to the file, or null if nothing was. */
static inline const char *find_damage(const struct replacement *replacement, const struct descriptor_set *numbers) {
    const int file = replacement->file, length = strlen(CONTENT);
    struct stat expected, actual;
    struct itimerspec timer;
    eventfd_t count;
    fstat(file, &expected);
    for (int number = 0; number < FIRST_RESERVED; number++)
        if (numbers->contains[number] && (fstat(number, &actual) || actual.st_ino != expected.st_ino))
            return "closed";
    switch (replacement->kind) {
    case REGULAR_FILE:
        return lseek(file, 0, SEEK_CUR) != 0 || expected.st_size != length ? "read or written" : NULL;
    case EVENTFD:
        return eventfd_read(file, &count) || count != EVENT_COUNT || eventfd_write(file, count) ? "read or written" : NULL;
    case TIMERFD:
        return timerfd_gettime(file, &timer) || timer.it_value.tv_sec < TIMER_SECONDS / 2 ? "set" : NULL;
    default:
        if (count_readable_bytes(file) != (replacement->kind == EMPTY_SOCKET ? 0 : length)) return "read";
        return replacement->kind != FULL_PIPE && count_readable_bytes(replacement->other_end) ? "written" : NULL;
    }
}
