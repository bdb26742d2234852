/* A job under an Open MPI whose convertor is longer than usual, as it is with --enable-debug. */
#include <dlfcn.h>

#include "check.h"

int main(int argc, char **argv)
{
    /* An opal_class_t ends with the size of its objects. */
    struct {
        void *construction[7];
        size_t size;
    } *class = dlsym(RTLD_DEFAULT, "opal_convertor_t_class");
    require(class, "this Open MPI has no convertor");
    class->size += 64;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    shift(MPI_COMM_WORLD, rank ^ 1, rank ^ 1, 100000, 0);
    return MPI_Finalize();
}
