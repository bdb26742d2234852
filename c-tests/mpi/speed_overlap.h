/* The measures of speed.c in which a rank is outside MPI while its messages are under way. */
#ifndef SPEED_OVERLAP_H
#define SPEED_OVERLAP_H

#include "speed_timing.h"

static void burst_then_compute(uint64_t step)
{
    MPI_Request requests[4];
    for (size_t slot = 0; slot < LENGTH(requests); slot++) {
        stamp(out + slot * size, step);
        MPI_Isend(out + slot * size, size, MPI_BYTE, next, 0, MPI_COMM_WORLD, &requests[slot]);
    }
    for (volatile long turn = 0; turn < 50000; turn++) {}
    for (size_t slot = 0; slot < LENGTH(requests); slot++) {
        MPI_Recv(in, size, MPI_BYTE, next, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        verify_stamp(in, step);
    }
    MPI_Waitall(LENGTH(requests), requests, MPI_STATUSES_IGNORE);
}

static void measure_computing(void)
{
    time_steps("4 messages, then computing", burst_then_compute, 1, "us");
}

static void computing(void)
{
    FOR_SIZES(4, measure_computing, 8);
}

static double read_thread_cpu_time(void)
{
    struct timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

/* CPU time, not elapsed time: a transport's thread that takes this core must make the computation longer. */
static void compute_for(int microseconds)
{
    for (double end = read_thread_cpu_time() + microseconds * 1e-6; read_thread_cpu_time() < end;)
        for (volatile int iteration = 0; iteration < 1000; iteration++) {}
}

/* Returns the seconds that rank 0 spent in MPI_Send. It starts after a tenth of the computation, so that rank 1
 * has left MPI.
 */
static double send_to_computing_rank(int message, int compute_microseconds)
{
    if (rank == 1) {
        MPI_Request request;
        MPI_Irecv(in, size, MPI_BYTE, 0, 0, MPI_COMM_WORLD, &request);
        MPI_Send(NULL, 0, MPI_BYTE, 0, 1, MPI_COMM_WORLD);
        compute_for(compute_microseconds);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        verify(in, size, seed_of(0, message));
        return 0;
    }
    fill(out, size, seed_of(0, message));
    MPI_Recv(NULL, 0, MPI_BYTE, 1, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    usleep(compute_microseconds / 10);
    double start = now();
    MPI_Send(out, size, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
    return now() - start;
}

static void measure_computing_receiver(void)
{
    enum { WARM_UP_COUNT = 3, SAMPLE_COUNT = 3 };
    unsigned long long initial_count = count_operations();
    int message = 0;
    while (message < WARM_UP_COUNT)
        send_to_computing_rank(message++, 0);
    for (int sample = 0; sample < SAMPLE_COUNT; sample++) {
        pass_turn();
        print_sample("send to a rank that computes for 300 ms", send_to_computing_rank(message++, 300000) * 1e3, "ms");
    }
    verify_transport(initial_count, message);
}

static void run_computing_receiver(void)
{
    FOR_SIZES(1, measure_computing_receiver, MIB);
}

/* In a periodic one-dimensional domain of two ranks, both neighbours are the other rank. */
enum { FACE_COUNT = 2 };

static struct halo_pause {
    enum waiting kind;
    int microseconds;
} halo_pause;
static double halo_wait_time;

static void exchange_halo(uint64_t step)
{
    MPI_Request requests[2 * FACE_COUNT], *request = requests;
    for (int face = 0; face < FACE_COUNT; face++)
        MPI_Irecv(in + face * size, size, MPI_BYTE, next, face, MPI_COMM_WORLD, request++);
    for (int face = 0; face < FACE_COUNT; face++) {
        stamp(out + face * size, step + face);
        MPI_Isend(out + face * size, size, MPI_BYTE, next, face, MPI_COMM_WORLD, request++);
    }
    if (halo_pause.kind == COMPUTING)
        compute_for(halo_pause.microseconds);
    else
        usleep(halo_pause.microseconds);
    double start = now();
    MPI_Waitall(LENGTH(requests), requests, MPI_STATUSES_IGNORE);
    halo_wait_time += now() - start;
    for (int face = 0; face < FACE_COUNT; face++)
        verify_stamp(in + face * size, step + face);
}

static void measure_halo(void)
{
    char step_name[80], wait_name[80];
    const char *activity = halo_pause.kind == COMPUTING ? "computing" : "sleep";
    snprintf(step_name, sizeof step_name, "halo step with %d us of %s", halo_pause.microseconds, activity);
    snprintf(wait_name, sizeof wait_name, "halo wait after %d us of %s", halo_pause.microseconds, activity);
    unsigned long long initial_count = count_operations();
    struct stepper stepper = {exchange_halo, 0};
    long batch_length = 1;
    time_long_batch(&stepper, &batch_length, get_min_sample_time());
    for (int sample = 0; sample < get_sample_count(); sample++) {
        pass_turn();
        time_batch(&stepper, 1);
        halo_wait_time = 0;
        print_sample(step_name, time_batch(&stepper, batch_length) / batch_length * 1e6, "us");
        MPI_Allreduce(MPI_IN_PLACE, &halo_wait_time, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
        print_sample(wait_name, halo_wait_time / ranks / batch_length * 1e6, "us");
    }
    verify_transport(initial_count, stepper.step_count);
    verify_first_message();
}

static void run_halo(void)
{
    /* A software device copies on the ranks' own cores, so only sleep shows what an HCA would hide. */
    static const struct halo_pause pauses[] = {{COMPUTING, 100}, {COMPUTING, 1000}, {SLEEPING, 1000}};
    for (size_t index = 0; index < LENGTH(pauses); index++) {
        halo_pause = pauses[index];
        FOR_SIZES(FACE_COUNT, measure_halo, MIB, 8 * KIB, 128 * KIB);
    }
}

#endif
