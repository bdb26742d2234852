/* Opens libmpi as language bindings do, with RTLD_LOCAL, so that its symbols are not global. */
#include <dlfcn.h>

#include "check.h"

static void *library;

static void *find(const char *name)
{
    void *symbol = dlsym(library, name);
    require(symbol, "libmpi lacks %s", name);
    return symbol;
}

#define LOCAL(function) ((typeof(function) *)find(#function))

int main(void)
{
    require(!dlsym(RTLD_DEFAULT, "MPI_Init"), "this program is linked with libmpi");
    library = dlopen("libmpi.so.40", RTLD_NOW | RTLD_LOCAL);
    require(library, "%s", dlerror());
    MPI_Comm world = find("ompi_mpi_comm_world");
    MPI_Datatype byte = find("ompi_mpi_byte");
    LOCAL(MPI_Init)(NULL, NULL);
    LOCAL(MPI_Comm_rank)(world, &rank);
    char *buffer = allocate(MIB);
    fill(buffer, MIB, seed_of(rank, 0));
    LOCAL(MPI_Sendrecv_replace)(buffer, MIB, byte, rank ^ 1, 0, rank ^ 1, 0, world, MPI_STATUS_IGNORE);
    verify(buffer, MIB, seed_of(rank ^ 1, 0));
    free(buffer);
    return LOCAL(MPI_Finalize)();
}
