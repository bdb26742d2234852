/* load LIBRARY: finds the functions with dlopen, and sends to itself. It is compiled as C and as C++. */
#define LAST_ERROR (api.last_error ? api.last_error() : dlerror())
#include <dlfcn.h>

#include "check.h"

#define FUNCTIONS(X) X(last_error) X(open) X(address) X(add_peer) X(send) X(progress) X(close)
#define DECLARE(name) __typeof__(btl_verbs_##name) *name;
#define FIND(name) CHECK((*(void **)&api.name = dlsym(library, "btl_verbs_" #name)));

static struct { FUNCTIONS(DECLARE) } api;

static void receive(void *heard, btl_verbs_peer source, uint8_t tag, const void *data, size_t length) {
    CHECK(tag == 200 && length == 5 && memcmp(data, "hello", 5) == 0);
    *(long *)heard = source;
}

int main(int argc, char **argv) {
    CHECK(argc == 2);
    /* Twice, since the library must survive being unloaded. */
    for (int round = 0; round < 2; round++) {
        void *library = dlopen(argv[1], RTLD_NOW | RTLD_LOCAL);
        CHECK(library);
        FUNCTIONS(FIND)
        CHECK(!dlsym(library, "opal_init"));

        btl_verbs_instance *instance;
        long heard = -1;
        int status = api.open(BTL_VERBS_API_VERSION, receive, &heard, &instance);
        if (status == BTL_VERBS_NO_DEVICE && !instance) {
            printf("no device: %s\n", LAST_ERROR);
            return 0;
        }
        OK(status);

        const void *address;
        size_t length;
        btl_verbs_peer self;
        OK(api.address(instance, &address, &length));
        OK(api.add_peer(instance, address, length, &self));
        while ((status = api.send(instance, self, 200, "hello", 5)) == BTL_VERBS_AGAIN) sched_yield();
        OK(status);
        while (heard < 0) CHECK(api.progress(instance) >= 0);
        CHECK(heard == (long)self);
        OK(api.close(instance));
        CHECK(dlclose(library) == 0);
    }
    puts("loaded");
    return 0;
}
