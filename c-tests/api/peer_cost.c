/* Prints and bounds the memory and the idle polling that a peer costs, once added and once connected.
 * All instances live in this process.
 */
#include <btl_verbs.h>
#include <limits.h>
#include <malloc.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { INSTANCES = 65, PEERS = INSTANCES - 1 };

static btl_verbs_instance *instances[INSTANCES];
static int received;

static void check(int status)
{
    if (status < 0) {
        fprintf(stderr, "%s\n", btl_verbs_last_error());
        exit(1);
    }
}

static void receive(void *context, btl_verbs_peer source, uint8_t tag, const void *data, size_t length)
{
    (void)context, (void)source, (void)tag, (void)data, (void)length;
    received++;
}

static double heap(void)
{
    struct mallinfo2 info = mallinfo2();
    return info.uordblks + info.hblkhd;
}

static double pinned(void)
{
    btl_verbs_counter counters[64];
    for (int index = btl_verbs_counters(instances[0], counters, 64) - 1; index >= 0; index--)
        if (!strcmp(counters[index].name, "pinned_bytes"))
            return counters[index].value;
    exit(1);
}

static void require(int condition, const char *otherwise)
{
    if (!condition) {
        fprintf(stderr, "%s\n", otherwise);
        exit(1);
    }
}

#ifdef __x86_64__
static volatile long steps;

static void note_step(int signal)
{
    (void)signal;
    steps++;
}

/* The fewest instructions that a call for progress takes, counted by single steps. */
static long idle_instructions(void)
{
    const unsigned long trap_flag = 0x100;
    long fewest = LONG_MAX;
    sigaction(SIGTRAP, &(struct sigaction){.sa_handler = note_step}, NULL);
    for (int attempt = 0; attempt < 20; attempt++) {
        steps = 0;
        __builtin_ia32_writeeflags_u64(__builtin_ia32_readeflags_u64() | trap_flag);
        int status = btl_verbs_progress(instances[0]);
        __builtin_ia32_writeeflags_u64(__builtin_ia32_readeflags_u64() & ~trap_flag);
        check(status);
        fewest = steps < fewest ? steps : fewest;
    }
    require(fewest > 0, "instructions are not being counted");
    return fewest;
}
#else
static long idle_instructions(void)
{
    puts("NOT TESTED: the cost of idle polling, which is counted on x86-64 only");
    return 0;
}
#endif

int main(void)
{
    btl_verbs_peer peers[INSTANCES];
    for (int index = 0; index < INSTANCES; index++)
        check(btl_verbs_open(BTL_VERBS_API_VERSION, receive, NULL, &instances[index]));

    long idle_alone = idle_instructions(), idle_with_one = 0;
    double before = heap(), pinned_before = pinned();
    for (int index = 1; index < INSTANCES; index++) {
        const void *address;
        size_t length;
        check(btl_verbs_address(instances[index], &address, &length));
        check(btl_verbs_add_peer(instances[0], address, length, &peers[index]));
    }
    printf("heap for a peer that is added: %.0f B\n", (heap() - before) / PEERS);
    require((heap() - before) / PEERS < 2048 && pinned() == pinned_before, "a peer that is not talked to costs too much");
    require(idle_instructions() <= idle_alone, "a peer that is not talked to slows idle polling");

    before = heap();
    for (int index = 1; index < INSTANCES; index++) {
        int status;
        while ((status = btl_verbs_send(instances[0], peers[index], 0, "8 bytes", 8)) == BTL_VERBS_AGAIN)
            check(btl_verbs_progress(instances[0]));
        check(status);
        while (received < index)
            check(btl_verbs_progress(instances[index]));
        if (index == 1)
            idle_with_one = idle_instructions();
    }
    printf("heap for one end of a connection: %.0f B\n", (heap() - before) / PEERS / 2);
    printf("pinned at the start: %.0f B, and for a connection: %.0f B\n", pinned_before,
           (pinned() - pinned_before) / PEERS);
    require(pinned() < 512 << 10, "small messages pinned too much");
    long idle_with_all = idle_instructions();
    printf("instructions for an idle poll: %ld alone, %ld with one connection, %ld with %d\n", idle_alone, idle_with_one,
           idle_with_all, PEERS);
    require(idle_with_all <= 2 * idle_with_one, "idle polling grows with the connections");
    for (int index = 0; index < INSTANCES; index++)
        check(btl_verbs_close(instances[index]));
    return 0;
}
