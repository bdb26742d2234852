/* Buffers in accelerator memory, under Open MPI 5.0. The accelerator is played by a range that the CPU cannot
 * touch and no device can register, and whose bytes are kept elsewhere.
 */
#include <dlfcn.h>
#include <sys/mman.h>

#include "check.h"

enum { HALF = 4 << 20, SIZE = 2 * HALF };

static char *device, *bytes;

/* The start of opal_accelerator_base_module_t. */
struct accelerator {
    int (*check_addr)(const void *, int *, uint64_t *);
    void *streams_and_events[5];
    int (*mem_copy)(int, int, void *, const void *, size_t, int);
};

/* The start of mca_base_component_t. */
struct component {
    char versions_project_and_framework[84];
    char name[64];
};

static int check_address(const void *address, int *id, uint64_t *flags)
{
    *id = 0;
    *flags = 0;
    return (uintptr_t)address - (uintptr_t)device < SIZE;
}

static char *reachable(const void *address)
{
    uintptr_t offset = (uintptr_t)address - (uintptr_t)device;
    return offset < SIZE ? bytes + offset : (char *)address;
}

static int copy(int to_id, int from_id, void *to, const void *from, size_t size, int direction)
{
    (void)to_id, (void)from_id, (void)direction;
    memcpy(reachable(to), reachable(from), size);
    return 0;
}

/* Runs at the start of MPI_Finalize. Unless the name is `null`, ob1 then releases streams that it never created. */
static int restore_component_name(MPI_Comm communicator, int key, void *component, void *state)
{
    (void)communicator, (void)key, (void)state;
    strcpy(((struct component *)component)->name, "null");
    return MPI_SUCCESS;
}

static void install_accelerator(void)
{
    struct accelerator *accelerator = dlsym(RTLD_DEFAULT, "opal_accelerator");
    device = mmap(NULL, SIZE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(accelerator && device != MAP_FAILED, "this Open MPI has no accelerator framework");
    bytes = allocate(SIZE);
    accelerator->check_addr = check_address;
    accelerator->mem_copy = copy;
    /* pml/verbs asks about buffers only if the selected component is not `null`. It looks for each new communicator. */
    struct component *selected = dlsym(RTLD_DEFAULT, "opal_accelerator_base_selected_component");
    MPI_Comm communicator;
    require(selected, "this Open MPI does not export its accelerator component");
    if (!strcmp(selected->name, "null")) {
        int key;
        MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, restore_component_name, &key, NULL);
        MPI_Comm_set_attr(MPI_COMM_SELF, key, selected);
        MPI_Comm_free_keyval(&key);
        strcpy(selected->name, "mock");
    }
    MPI_Comm_dup(MPI_COMM_SELF, &communicator);
    MPI_Comm_free(&communicator);
}

static void messages(void)
{
    static const size_t sizes[] = {1, 8, 200, 5000, 16384, 70001, HALF};
    install_accelerator();
    /* From the device, into it, and both. */
    for (int places = 1; places <= 3; places++) {
        for (size_t index = 0; index < LENGTH(sizes); index++) {
            size_t size = sizes[index];
            char *out = places & 1 ? device : bytes, *in = (places & 2 ? device : bytes) + HALF;
            unsigned long long sent = counter("bytes_sent"), got = counter("gets");
            fill(bytes, size, seed_of(rank, size + places));
            MPI_Sendrecv(out, size, MPI_BYTE, next, 0, in, size, MPI_BYTE, previous, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            verify(bytes + HALF, size, seed_of(previous, size + places));
            require_growth("bytes_sent", sent, size);
            require_count("gets", got);
        }
    }
}

/* osc/rdma copies a short origin buffer, and asks for a long one to be registered. */
/* ob1 offers such a receive buffer for registration. */
static void from_the_host(void)
{
    install_accelerator();
    unsigned long long before = counter("cache_misses");
    if (rank == 0) {
        fill(bytes, MIB, seed_of(0, 0));
        MPI_Send(bytes, MIB, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
    } else {
        MPI_Recv(device, MIB, MPI_BYTE, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        verify(bytes, MIB, seed_of(0, 0));
        require_count("cache_misses", before);
    }
}

static void put(size_t size)
{
    MPI_Win window;
    char *memory = allocate(size);
    MPI_Win_create(memory, size, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    install_accelerator();
    fill(bytes, size, seed_of(rank, 0));
    MPI_Win_fence(0, window);
    MPI_Put(device, size, MPI_BYTE, next, 0, size, MPI_BYTE, window);
    MPI_Win_fence(0, window);
    verify(memory, size, seed_of(previous, 0));
    MPI_Win_free(&window);
    free(memory);
}

static void short_put(void)
{
    put(100);
}

static void long_put(void)
{
    put(MIB);
}

int main(int argc, char **argv)
{
    static const struct check checks[] = {
        {"messages", messages}, {"from-the-host", from_the_host}, {"short-put", short_put}, {"long-put", long_put},
    };
    return run_checks(argc, argv, checks, LENGTH(checks), MPI_THREAD_SINGLE);
}
