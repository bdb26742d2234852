/* One-sided communication, in every synchronisation mode. */
#include "check.h"

enum { WINDOW_SIZE = (1 << 20) + 64, OFFSET = 3 };

static const size_t lengths[] = {1, 8, 61, 4099, 70001, 1 << 20};

struct window {
    MPI_Win handle;
    char *memory;
    int target, origin;
    MPI_Aint target_base;
};

/* How an origin and its target open and close an epoch. */
struct mode {
    void (*begin)(const struct window *), (*end)(const struct window *);
};

static void fence(const struct window *window)
{
    MPI_Win_fence(0, window->handle);
}

static MPI_Group group_of(int member)
{
    MPI_Group world, group;
    MPI_Comm_group(MPI_COMM_WORLD, &world);
    MPI_Group_incl(world, 1, &member, &group);
    MPI_Group_free(&world);
    return group;
}

static void post_and_start(const struct window *window)
{
    MPI_Group origins = group_of(window->origin), targets = group_of(window->target);
    MPI_Win_post(origins, 0, window->handle);
    MPI_Win_start(targets, 0, window->handle);
    MPI_Group_free(&origins);
    MPI_Group_free(&targets);
}

static void complete_and_wait(const struct window *window)
{
    MPI_Win_complete(window->handle);
    MPI_Win_wait(window->handle);
}

static void lock(const struct window *window)
{
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, window->target, 0, window->handle);
}

static void unlock(const struct window *window)
{
    MPI_Win_unlock(window->target, window->handle);
    MPI_Barrier(MPI_COMM_WORLD);
}

/* Inside MPI_Win_lock_all. */
static void flush(const struct window *window)
{
    MPI_Win_flush(window->target, window->handle);
    MPI_Win_sync(window->handle);
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Win_sync(window->handle);
}

static struct window create_window(int target, int origin)
{
    struct window window = {.memory = allocate(WINDOW_SIZE), .target = target, .origin = origin};
    MPI_Win_create(window.memory, WINDOW_SIZE, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window.handle);
    return window;
}

static void free_window(struct window *window)
{
    MPI_Win_free(&window->handle);
    free(window->memory);
}

static void put_and_get(const struct window *window, struct mode mode)
{
    char *buffer = allocate(WINDOW_SIZE);
    MPI_Aint there = window->target_base + OFFSET;
    for (size_t index = 0; index < LENGTH(lengths); index++) {
        size_t size = lengths[index];
        fill(buffer, size, seed_of(rank, index));
        mode.begin(window);
        MPI_Put(buffer, size, MPI_BYTE, window->target, there, size, MPI_BYTE, window->handle);
        mode.end(window);
        verify(window->memory + OFFSET, size, seed_of(window->origin, index));
        require(!window->memory[OFFSET - 1] && !window->memory[OFFSET + size], "a put wrote outside its range");

        fill(window->memory + OFFSET, size, seed_of(rank, 100 + index));
        mode.begin(window);
        MPI_Get(buffer + 1, size, MPI_BYTE, window->target, there, size, MPI_BYTE, window->handle);
        mode.end(window);
        verify(buffer + 1, size, seed_of(window->target, 100 + index));
    }
    free(buffer);
}

static void accumulate(const struct window *window, struct mode mode)
{
    enum { COUNT = 3000 };
    int64_t *own = (int64_t *)window->memory, added[COUNT], fetched[COUNT];
    for (int index = 0; index < COUNT; index++) {
        own[index] = index;
        added[index] = 7 * index + rank;
    }
    mode.begin(window);
    MPI_Accumulate(added, COUNT, MPI_INT64_T, window->target, window->target_base, COUNT, MPI_INT64_T, MPI_SUM,
                   window->handle);
    MPI_Get_accumulate(added, COUNT, MPI_INT64_T, fetched, COUNT, MPI_INT64_T, window->target,
                       window->target_base, COUNT, MPI_INT64_T, MPI_SUM, window->handle);
    mode.end(window);
    for (int index = 0; index < COUNT; index++) {
        require(fetched[index] == 8 * index + rank, "element %d was fetched wrong", index);
        require(own[index] == 15 * index + 2 * window->origin, "element %d was accumulated wrong", index);
    }
}

static void exercise(const struct window *window, struct mode mode)
{
    unsigned long long put = counter("put_bytes"), got = counter("get_bytes");
    put_and_get(window, mode);
    accumulate(window, mode);
    /* Open MPI may reach a rank's own window, or one that it allocated on this host, by a plain copy. */
    int *flavor, found;
    MPI_Win_get_attr(window->handle, MPI_WIN_CREATE_FLAVOR, &flavor, &found);
    bool local = shares_host_with(window->target) && *flavor == MPI_WIN_FLAVOR_ALLOCATE;
    if (window->target != rank && !local) {
        require_growth("put_bytes", put, MIB);
        require_growth("get_bytes", got, MIB);
    }
}

static void exercise_new_window(int target, int origin, struct mode mode)
{
    struct window window = create_window(target, origin);
    exercise(&window, mode);
    free_window(&window);
}

static void with_fence(void)
{
    exercise_new_window(next, previous, (struct mode){fence, fence});
}

static void with_post_and_start(void)
{
    exercise_new_window(next, previous, (struct mode){post_and_start, complete_and_wait});
}

static void with_lock(void)
{
    exercise_new_window(previous, next, (struct mode){lock, unlock});
}

static void own_rank(void)
{
    exercise_new_window(rank, rank, (struct mode){lock, unlock});
}

static void with_lock_all(void)
{
    struct window window = create_window(next, previous);
    MPI_Win_lock_all(0, window.handle);
    exercise(&window, (struct mode){flush, flush});
    MPI_Barrier(MPI_COMM_WORLD);

    char out[5000], in[sizeof out];
    MPI_Request request;
    fill(out, sizeof out, seed_of(rank, 0));
    MPI_Rput(out, sizeof out, MPI_BYTE, next, 0, sizeof out, MPI_BYTE, window.handle, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    memset(out, 0, sizeof out);
    MPI_Win_flush(next, window.handle);
    MPI_Rget(in, sizeof in, MPI_BYTE, next, 0, sizeof in, MPI_BYTE, window.handle, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    verify(in, sizeof in, seed_of(rank, 0));
    MPI_Win_unlock_all(window.handle);
    free_window(&window);
}

static void allocated_window(void)
{
    struct window window = {.target = next, .origin = previous};
    MPI_Win_allocate(WINDOW_SIZE, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window.memory, &window.handle);
    memset(window.memory, 0, WINDOW_SIZE);
    exercise(&window, (struct mode){lock, unlock});
    MPI_Win_free(&window.handle);
}

static void dynamic_window(void)
{
    struct window window = {.target = next, .origin = previous};
    MPI_Win_create_dynamic(MPI_INFO_NULL, MPI_COMM_WORLD, &window.handle);
    for (int round = 0; round < 2; round++) {
        MPI_Aint base;
        window.memory = allocate(WINDOW_SIZE);
        MPI_Win_attach(window.handle, window.memory, WINDOW_SIZE);
        MPI_Get_address(window.memory, &base);
        MPI_Sendrecv(&base, 1, MPI_AINT, previous, 0, &window.target_base, 1, MPI_AINT, next, 0, MPI_COMM_WORLD,
                     MPI_STATUS_IGNORE);
        exercise(&window, (struct mode){lock, unlock});
        MPI_Win_detach(window.handle, window.memory);
        free(window.memory);
    }
    MPI_Win_free(&window.handle);
}

static int64_t add_one(const struct window *window)
{
    int64_t one = 1, fetched;
    MPI_Fetch_and_op(&one, &fetched, MPI_INT64_T, window->target, 0, MPI_SUM, window->handle);
    MPI_Win_flush(window->target, window->handle);
    return fetched;
}

/* The steps by which osc/rdma of 4.1.4 locks itself out. A program that takes them must see the true values. */
static void like_a_lock(void)
{
    const int64_t unlocked = 0, exclusive = INT64_MIN, minus_one = -1;
    int64_t found;
    struct window window = create_window(next, previous);
    lock(&window);
    MPI_Compare_and_swap(&exclusive, &unlocked, &found, MPI_INT64_T, next, 0, window.handle);
    for (int try = 0; try < 5; try++) {
        require(add_one(&window) == exclusive, "the top bit of a word was hidden");
        MPI_Accumulate(&minus_one, 1, MPI_INT64_T, next, 0, 1, MPI_INT64_T, MPI_SUM, window.handle);
    }
    unlock(&window);
    free_window(&window);
}

static int64_t swap_in_successor(const struct window *window)
{
    for (int64_t expected = 0, found;; expected = found) {
        int64_t successor = expected + 1;
        MPI_Compare_and_swap(&successor, &expected, &found, MPI_INT64_T, window->target, 0, window->handle);
        MPI_Win_flush(window->target, window->handle);
        if (found == expected)
            return found;
    }
}

/* All ranks, the owner too, draw tickets from one counter. Each number must be drawn exactly once. */
static void draw_tickets(int64_t (*draw)(const struct window *), int each)
{
    int total = each * ranks, *drawn = allocate(total * sizeof *drawn);
    unsigned long long before = counter("atomics");
    struct window window = create_window(0, 0);
    MPI_Win_lock_all(0, window.handle);
    for (int round = 0; round < each; round++) {
        int64_t ticket = draw(&window);
        require(ticket >= 0 && ticket < total, "drew ticket %lld of %d", (long long)ticket, total);
        drawn[ticket]++;
    }
    MPI_Win_unlock_all(window.handle);
    MPI_Allreduce(MPI_IN_PLACE, drawn, total, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    for (int ticket = 0; ticket < total; ticket++)
        require(drawn[ticket] == 1, "ticket %d was drawn %d times", ticket, drawn[ticket]);
    if (!shares_host_with(0))
        require_growth("atomics", before, each);
    free_window(&window);
    free(drawn);
}

static void fetch_and_op(void)
{
    draw_tickets(add_one, 40 * volume);
}

static void compare_and_swap(void)
{
    draw_tickets(swap_in_successor, 10 * volume);
}

/* osc/rdma offers each of these to the transport first, which has only addition. */
static void every_operation(void)
{
    const struct {
        MPI_Op operation;
        int64_t operand, result;
    } steps[] = {
        {MPI_REPLACE, 12, 12}, {MPI_MAX, 30, 30}, {MPI_MIN, 28, 28}, {MPI_BAND, 13, 12}, {MPI_BOR, 3, 15},
        {MPI_BXOR, 5, 10},     {MPI_PROD, 3, 30}, {MPI_SUM, -31, -1}, {MPI_LAND, 4, 1},  {MPI_LXOR, 9, 0},
        {MPI_LOR, 2, 1},       {MPI_NO_OP, 7, 1},
    };
    struct window window = create_window(next, previous);
    int64_t expected[2] = {0, 0}, fetched;
    MPI_Win_lock_all(0, window.handle);
    MPI_Put(expected, 2, MPI_INT64_T, next, 0, 2, MPI_INT64_T, window.handle);
    MPI_Win_flush(next, window.handle);
    for (size_t step = 0; step < LENGTH(steps); step++) {
        MPI_Fetch_and_op(&steps[step].operand, &fetched, MPI_INT64_T, next, 0, steps[step].operation, window.handle);
        if (steps[step].operation != MPI_NO_OP)
            MPI_Accumulate(&steps[step].operand, 1, MPI_INT64_T, next, 8, 1, MPI_INT64_T, steps[step].operation,
                           window.handle);
        MPI_Win_flush(next, window.handle);
        require(fetched == expected[0], "step %zu fetched %lld", step, (long long)fetched);
        expected[0] = expected[1] = steps[step].result;
    }
    flush(&window);
    MPI_Win_unlock_all(window.handle);
    require(!memcmp(window.memory, expected, sizeof expected), "the words have other values");
    free_window(&window);
}

/* Enough to wrap osc/rdma's own buffer, at each step of an accumulate in turn. */
static void many_accumulates(void)
{
    enum { COUNT = 3000 };
    for (int puts = 0; puts < 4; puts++) {
        struct window window = create_window(next, previous);
        double zero = 0, one = 1, *sum = (double *)window.memory;
        *sum = 0;
        MPI_Barrier(MPI_COMM_WORLD);
        MPI_Win_lock_all(0, window.handle);
        for (int done = 0; done < puts; done++)
            MPI_Put(&zero, 1, MPI_DOUBLE, next, 8, 1, MPI_DOUBLE, window.handle);
        for (int done = 0; done < COUNT; done++)
            MPI_Accumulate(&one, 1, MPI_DOUBLE, next, 0, 1, MPI_DOUBLE, MPI_SUM, window.handle);
        flush(&window);
        MPI_Win_unlock_all(window.handle);
        require(*sum == COUNT, "the sum is %g", *sum);
        free_window(&window);
    }
}

/* Rank 0 also leads its node, so it holds the others' window state there. */
/* The target sleeps, and so does rank 0, which leads its node. */
static void access_while_asleep(int target)
{
    struct window window = create_window(target, target);
    char out[5000], in[sizeof out];
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0 || rank == target) {
        for (int peer = 1; peer < ranks; peer++)
            if (peer != target)
                signal_to(peer);
        for (int peer = 1; peer < ranks; peer++)
            if (peer != target)
                wait_outside_mpi(peer, SLEEPING);
    } else {
        wait_outside_mpi(0, SLEEPING);
        if (target != 0)
            wait_outside_mpi(target, SLEEPING);
        unsigned long long before = counter("puts");
        fill(out, sizeof out, seed_of(rank, 0));
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, target, 0, window.handle);
        MPI_Put(out, sizeof out, MPI_BYTE, target, rank * sizeof out, sizeof out, MPI_BYTE, window.handle);
        add_one(&window);
        MPI_Get(in, sizeof in, MPI_BYTE, target, rank * sizeof in, sizeof in, MPI_BYTE, window.handle);
        MPI_Win_unlock(target, window.handle);
        verify(in, sizeof in, seed_of(rank, 0));
        require_growth("puts", before, 1);
        signal_to(0);
        if (target != 0)
            signal_to(target);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    for (int peer = 1; rank == target && peer < ranks; peer++)
        if (peer != target)
            verify(window.memory + peer * sizeof out, sizeof out, seed_of(peer, 0));
    require(rank != target || *(int64_t *)window.memory == ranks - (target ? 2 : 1), "an addition was lost");
    free_window(&window);
}

static void sleeping_target(void)
{
    access_while_asleep(0);
    /* Ranks alternate between two nodes, so this one shares rank 0's. */
    if (ranks > 2)
        access_while_asleep(2);
}

static void above_4_gib(void)
{
    const int count = (1 << 29) + 1027;
    size_t size = (size_t)count * 8;
    unsigned long long put = counter("put_bytes"), got = counter("get_bytes");
    char *memory = allocate(size);
    MPI_Win window;
    MPI_Win_create(memory, rank == 1 ? size : 0, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    if (rank == 0) {
        fill(memory, size, seed_of(0, 0));
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 1, 0, window);
        MPI_Put(memory, count, MPI_UINT64_T, 1, 0, count, MPI_UINT64_T, window);
        MPI_Win_flush(1, window);
        memset(memory, 0, size);
        MPI_Get(memory, count, MPI_UINT64_T, 1, 0, count, MPI_UINT64_T, window);
        MPI_Win_unlock(1, window);
        require_growth("put_bytes", put, size);
        require_growth("get_bytes", got, size);
    }
    MPI_Win_free(&window);
    if (rank < 2)
        verify(memory, size, seed_of(0, 0));
    free(memory);
}

int main(int argc, char **argv)
{
    static const struct check checks[] = {
        {"fence", with_fence},
        {"post-start", with_post_and_start},
        {"lock", with_lock},
        {"lock-all", with_lock_all},
        {"own-rank", own_rank},
        {"allocated", allocated_window},
        {"dynamic", dynamic_window},
        {"like-a-lock", like_a_lock},
        {"fetch-and-op", fetch_and_op},
        {"compare-and-swap", compare_and_swap},
        {"sleeping-target", sleeping_target},
        {"every-operation", every_operation},
        {"many-accumulates", many_accumulates},
        {"above-4-gib", above_4_gib},
    };
    return run_checks(argc, argv, checks, LENGTH(checks), MPI_THREAD_SINGLE);
}
