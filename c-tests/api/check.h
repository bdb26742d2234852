/* What the tests of the C API share. A wait has no limit of its own: the suite's ends it. */
#include <btl_verbs.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition)                                                                                    \
    do {                                                                                                    \
        if (!(condition)) {                                                                                 \
            printf("FAILED %s:%d: %s\nlast error: %s\n", __FILE__, __LINE__, #condition, LAST_ERROR);       \
            exit(1);                                                                                        \
        }                                                                                                   \
    } while (0)
#define OK(call) CHECK((call) == BTL_VERBS_OK)
#define FAILS(call, status, text) CHECK((call) == (status) && strstr(LAST_ERROR, text))
#define INVALID(call, text) FAILS(call, BTL_VERBS_INVALID, text)

#ifndef LAST_ERROR
#define LAST_ERROR btl_verbs_last_error()
#endif
