/* How speed.c takes samples, prints them, and checks the messages that it times. */
#ifndef SPEED_TIMING_H
#define SPEED_TIMING_H

#include "check.h"
#include "turns.h"

static size_t size;
static char *out, *in;
/* Not NULL while the messages are meant for another BTL. It is then the first word of each measure's name. */
static const char *other_btl;
/* 0, or the number of samples of a measure whose steps are slow. */
static int reduced_sample_count;

static unsigned long long count_operations(void)
{
    return counter("messages_sent") + counter("puts") + counter("gets") + counter("atomics");
}

/* Fails unless the intended BTL has carried the `step_count` steps since `initial_count` was read. */
static void verify_transport(unsigned long long initial_count, uint64_t step_count)
{
    unsigned long long growth = count_operations() - initial_count;
    if (other_btl)
        require(growth == 0, "btl/verbs carried %llu operations that were meant for %s", growth, other_btl);
    else
        require(reference || rank != 0 || growth >= step_count, "another transport was measured");
}

static int get_sample_count(void)
{
    return !jobs_in_turn ? 1 : reduced_sample_count ? reduced_sample_count : size > MIB ? 3 : 7;
}

/* In seconds. */
static double get_min_sample_time(void)
{
    return jobs_in_turn ? 0.012 : 0.3;
}

static void print_sample(const char *name, double value, const char *unit)
{
    if (rank == 0)
        printf("%s%s%s, %zu B: %.*f %s\n", other_btl ? other_btl : "", other_btl ? " " : "", name, size,
               value < 10 ? 3 : value < 1000 ? 2 : 0, value, unit);
}

/* Counts the steps of one measure, which stamp their messages with their number. */
struct stepper {
    void (*step)(uint64_t);
    uint64_t step_count;
};

/* Returns the seconds that rank 0 took, on both ranks. */
static double time_batch(struct stepper *stepper, long batch_length)
{
    double start = now();
    for (long done = 0; done < batch_length; done++)
        stepper->step(stepper->step_count++);
    double elapsed = now() - start;
    MPI_Bcast(&elapsed, 1, MPI_DOUBLE, 0, MPI_COMM_WORLD);
    return elapsed;
}

/* Doubles `*batch_length` until a batch takes `min_time` seconds. Returns the seconds for each step of that batch. */
static double time_long_batch(struct stepper *stepper, long *batch_length, double min_time)
{
    for (;; *batch_length *= 2) {
        double elapsed = time_batch(stepper, *batch_length);
        if (elapsed >= min_time)
            return elapsed / *batch_length;
    }
}

/* `amount` is what one step does of a rate's unit, or for "us" how many of the timed things it holds. */
static void time_steps(const char *name, void (*step)(uint64_t), double amount, const char *unit)
{
    unsigned long long initial_count = count_operations();
    struct stepper stepper = {step, 0};
    long batch_length = 1;
    for (int sample = 0; sample < get_sample_count(); sample++) {
        pass_turn();
        for (long warming = sample ? batch_length / 4 : 1; warming > 0; warming--)
            step(stepper.step_count++);
        double rate = amount / time_long_batch(&stepper, &batch_length, get_min_sample_time());
        print_sample(name, strcmp(unit, "us") ? rate : 1e6 / rate, unit);
    }
    verify_transport(initial_count, stepper.step_count);
}

static bool is_size_selected(void)
{
    if (!getenv("ONLY_SIZES"))
        return true;
    char list[512], item[32];
    snprintf(list, sizeof list, ",%s,", getenv("ONLY_SIZES"));
    snprintf(item, sizeof item, ",%zu,", size);
    return strstr(list, item);
}

/* Calls `measure` with `size` set to the first of `sizes`, or to each, and room for `slots` messages. */
static void for_sizes(const size_t *sizes, size_t count, size_t slots, void (*measure)(void))
{
    require(ranks == 2, "this needs two ranks");
    for (size_t index = 0; index < (getenv("EVERY_SIZE") ? count : 1); index++) {
        size = sizes[index];
        if (!is_size_selected())
            continue;
        out = allocate(slots * size);
        in = allocate(slots * size);
        fill(out, slots * size, seed_of(rank, 0));
        measure();
        free(in);
        free(out);
    }
}

#define FOR_SIZES(slots, measure, ...) \
    for_sizes((const size_t[]){__VA_ARGS__}, LENGTH(((const size_t[]){__VA_ARGS__})), slots, measure)

#define FOR_EXTRA_SIZES(...) (getenv("EXTRA_SIZES") ? FOR_SIZES(__VA_ARGS__) : (void)0)

static void stamp(char *message, uint64_t number)
{
    if (size)
        message[size - 1] = number;
}

static void verify_stamp(const char *message, uint64_t number)
{
    require(!size || message[size - 1] == (char)number, "a wrong payload arrived");
}

/* For a message that was stamped. */
static void verify_first_message(void)
{
    if (size)
        verify(in, size - 1, seed_of(next, 0));
}

static void round_trip(uint64_t step)
{
    stamp(out, step);
    if (rank == 0)
        MPI_Send(out, size, MPI_BYTE, next, 0, MPI_COMM_WORLD);
    MPI_Recv(in, size, MPI_BYTE, next, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    if (rank == 1)
        MPI_Send(out, size, MPI_BYTE, next, 0, MPI_COMM_WORLD);
    verify_stamp(in, step);
}

#endif
