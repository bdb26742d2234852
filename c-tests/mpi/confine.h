/* What a container or a batch system takes from a process. Call confine() before MPI starts.
 *
 *     DENY_USERFAULTFD=1   userfaultfd fails with EPERM
 *     LOCKED_KIB=N         at most N KiB can be locked, also by root
 */
#ifndef CONFINE_H
#define CONFINE_H

#include <errno.h>
#include <linux/capability.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include "check.h"

static inline void deny_userfaultfd(void)
{
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_userfaultfd, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {LENGTH(rules), rules};
    require(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 && prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0,
            "cannot filter system calls: %s", strerror(errno));
}

static inline size_t locked_limit(void)
{
    const char *kib = getenv("LOCKED_KIB");
    return kib ? strtoull(kib, NULL, 10) * KIB : SIZE_MAX;
}

static inline void limit_locked_memory(size_t bytes)
{
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct capabilities[_LINUX_CAPABILITY_U32S_3] = {0};
    require(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){bytes, bytes}) == 0 &&
                syscall(SYS_capget, &header, capabilities) == 0,
            "cannot limit locked memory to %zu bytes: %s", bytes, strerror(errno));
    capabilities[CAP_TO_INDEX(CAP_IPC_LOCK)].effective &= ~CAP_TO_MASK(CAP_IPC_LOCK);
    require(syscall(SYS_capset, &header, capabilities) == 0, "cannot drop CAP_IPC_LOCK: %s", strerror(errno));
}

static inline void confine(void)
{
    if (getenv("DENY_USERFAULTFD"))
        deny_userfaultfd();
    if (locked_limit() != SIZE_MAX)
        limit_locked_memory(locked_limit());
}

#endif
