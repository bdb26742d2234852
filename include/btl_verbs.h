/* The C API of btl-verbs, an RDMA transport. SPDX-License-Identifier: BSD-3-Clause
 *
 * A function that returns an int returns a negative status on failure. A null pointer is BTL_VERBS_INVALID unless
 * the function allows it; a context may always be null. Callbacks run only within btl_verbs_progress, with no lock
 * held. They may call every function but btl_verbs_close, and must return: no exception and no longjmp.
 *
 * In the child of a fork, every call on an inherited instance or region is BTL_VERBS_INVALID, btl_verbs_close and
 * btl_verbs_deregister included. The child may open instances of its own.
 */

#ifndef BTL_VERBS_H
#define BTL_VERBS_H

/* Written by cbindgen: UPDATE_DOCS=1 cargo test -p btl-verbs --test c_api */

#include <stddef.h>
#include <stdint.h>

/**
 * Success. Every other status is negative, and comes with a text from btl_verbs_last_error.
 */
#define BTL_VERBS_OK 0

/**
 * Nothing was sent. Call btl_verbs_progress, and try again.
 */
#define BTL_VERBS_AGAIN -1

/**
 * An argument is wrong. Nothing was done.
 */
#define BTL_VERBS_INVALID -2

/**
 * The library does not offer this version of the API.
 */
#define BTL_VERBS_WRONG_VERSION -3

/**
 * This host has no usable RDMA port.
 */
#define BTL_VERBS_NO_DEVICE -4

/**
 * The peer cannot be reached, has closed or has failed. Other peers are not affected.
 */
#define BTL_VERBS_UNREACHABLE -5

/**
 * A setting is wrong, or the system or the device refused.
 */
#define BTL_VERBS_FAILED -6

/**
 * The instance cannot go on, and can only be closed.
 */
#define BTL_VERBS_FATAL -7

/**
 * The version of the API that this header describes.
 */
#define BTL_VERBS_API_VERSION 1

/**
 * A get may write to the region. Being the source of a put takes no right.
 */
#define BTL_VERBS_LOCAL_WRITE 1

/**
 * Peers may put to the region.
 */
#define BTL_VERBS_REMOTE_WRITE 2

/**
 * Peers may get from the region.
 */
#define BTL_VERBS_REMOTE_READ 4

/**
 * Peers may do atomics on the region.
 */
#define BTL_VERBS_REMOTE_ATOMIC 8

/**
 * The devices, the connections and the event thread of one user of the library.
 */
typedef struct btl_verbs_instance btl_verbs_instance;

/**
 * Registered memory of this process.
 */
typedef struct btl_verbs_region btl_verbs_region;

/**
 * A peer's number within one instance. Like a file descriptor, it may be given out again once it is removed.
 */
typedef uint32_t btl_verbs_peer;

/**
 * Takes a message. `data` is the library's, and lasts only during the call.
 *
 * One runs at a time in an instance, and a peer's messages come in the order in which they were sent. If the source
 * has not been added yet, its number is the one that btl_verbs_add_peer gives while it stays connected.
 */
typedef void (*btl_verbs_receive_fn)(void *context, btl_verbs_peer source, uint8_t tag, const void *data, size_t length);

/**
 * A port in use.
 */
typedef struct btl_verbs_port {
  /**
   * Such as "mlx5_0".
   */
  char device[64];
  /**
   * "InfiniBand", "RoCE" or "iWARP".
   */
  char link[16];
  /**
   * Counted from 1.
   */
  uint32_t number;
  /**
   * The largest path MTU, in bytes.
   */
  uint32_t mtu;
  /**
   * The speed, in Mbit/s.
   */
  uint32_t megabits;
} btl_verbs_port;

/**
 * One of the figures that btl_verbs_stats prints for an MPI job.
 */
typedef struct btl_verbs_counter {
  /**
   * Such as "messages_sent".
   */
  char name[32];
  uint64_t value;
} btl_verbs_counter;

/**
 * What a peer needs to reach a region. Copy it to the peer as it is.
 */
typedef struct btl_verbs_remote {
  uint64_t address;
  uint64_t length;
  uint32_t keys[4];
  uint32_t rights;
  /**
   * 0.
   */
  uint32_t reserved;
} btl_verbs_remote;

/**
 * Ends a put, a get or an atomic that was accepted. It is called once, from btl_verbs_progress, in any order.
 *
 * `status` is BTL_VERBS_OK or BTL_VERBS_UNREACHABLE. `before` is the value that an atomic found, and otherwise 0.
 */
typedef void (*btl_verbs_done_fn)(void *context, int status, uint64_t before);

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/**
 * Says why this thread's last failed call failed; empty if none has. Never null.
 *
 * The text is the library's, and lasts until another call on this thread fails, or the thread ends.
 */
const char *btl_verbs_last_error(void);

/**
 * Opens the RDMA ports that the OMPI_MCA_btl_verbs_* variables and the device files choose.
 *
 * Pass BTL_VERBS_API_VERSION as `version`. `receive` is called with `context` for each message. `*instance` is
 * yours until btl_verbs_close, and null on failure. A process may have several. No other thread may change the
 * environment during the call.
 */
int btl_verbs_open(uint32_t version, btl_verbs_receive_fn receive, void *context, struct btl_verbs_instance **instance);

/**
 * Sends what is left, says goodbye to the peers and frees the instance.
 *
 * It waits for the peers for at most btl_verbs_connect_timeout, and runs no callback, not even those of unfinished
 * operations. If accepted messages may not have arrived it returns BTL_VERBS_UNREACHABLE, and has freed the instance
 * all the same. Regions must still be deregistered, before or after. No other call on the instance may overlap or
 * follow it. It is refused within a callback.
 */
int btl_verbs_close(struct btl_verbs_instance *instance);

/**
 * Returns the number of ports in use, and copies up to `capacity` of them, best first, into your array.
 *
 * `ports` may be null if `capacity` is 0. Any thread may call it.
 */
int btl_verbs_ports(const struct btl_verbs_instance *instance, struct btl_verbs_port *ports, size_t capacity);

/**
 * Returns the number of counters, and copies up to `capacity` of them into your array.
 *
 * Find them by name: later releases may add some. `counters` may be null if `capacity` is 0. Any thread may call it.
 */
int btl_verbs_counters(const struct btl_verbs_instance *instance, struct btl_verbs_counter *counters, size_t capacity);

/**
 * Stores the most bytes that btl_verbs_send takes, which is the size of the largest receive queue that all peers have.
 *
 * Any thread may call it.
 */
int btl_verbs_longest_message(const struct btl_verbs_instance *instance, size_t *length);

/**
 * Stores where the instance's address is, and its length. Carry these bytes to the peers by any means.
 *
 * They hold the secret that admits a peer, so keep them from strangers. They are the library's, and last until
 * btl_verbs_close. Any thread may call it.
 */
int btl_verbs_address(const struct btl_verbs_instance *instance, const void **address, size_t *length);

/**
 * Stores the number of the peer that has this address, which may be the instance's own.
 *
 * It connects only when there is something to send. Adding a peer again gives the same number. The address is
 * copied. Any thread may call it.
 */
int btl_verbs_add_peer(const struct btl_verbs_instance *instance,
                       const void *address,
                       size_t length,
                       btl_verbs_peer *peer);

/**
 * Gives up a peer's number, however often it was added.
 *
 * Work that was accepted goes on. The connections stay until either side closes, so the peer's messages still
 * arrive. Any thread may call it.
 */
int btl_verbs_remove_peer(const struct btl_verbs_instance *instance, btl_verbs_peer peer);

/**
 * Returns BTL_VERBS_UNREACHABLE if the peer is known to have closed or failed. It sends nothing.
 *
 * Any thread may call it.
 */
int btl_verbs_check_peer(const struct btl_verbs_instance *instance, btl_verbs_peer peer);

/**
 * Sends `length` bytes with a tag of your choice. It never waits.
 *
 * On success the bytes have been copied, and leave without a further call. BTL_VERBS_AGAIN means that there is no
 * connection yet, or that the peer has not taken enough of the earlier messages. A callback's messages are queued
 * instead, up to btl_verbs_send_buffer_limit, and it may wait for room by calling btl_verbs_progress. `data` may be
 * null if `length` is 0. Any thread may call it.
 */
int btl_verbs_send(const struct btl_verbs_instance *instance,
                   btl_verbs_peer peer,
                   uint8_t tag,
                   const void *data,
                   size_t length);

/**
 * Runs the callbacks that are due, on this thread, and returns their number. It never waits.
 *
 * It returns BTL_VERBS_UNREACHABLE instead, once, when a peer has failed: btl_verbs_check_peer tells which, and the
 * instance goes on. Any thread may call it, and several at once.
 */
int btl_verbs_progress(const struct btl_verbs_instance *instance);

/**
 * Registers `length` bytes at `start` with every device. `rights` is a sum of BTL_VERBS_LOCAL_WRITE and
 * BTL_VERBS_REMOTE_*, or 0.
 *
 * The memory stays yours, and must stay mapped until the region is deregistered and its operations have completed.
 * `*region` is yours until btl_verbs_deregister, and null on failure. Any thread may call it.
 */
int btl_verbs_register(const struct btl_verbs_instance *instance,
                       void *start,
                       size_t length,
                       uint32_t rights,
                       struct btl_verbs_region **region);

/**
 * Stores what a peer needs to reach the region. The copy is yours. Any thread may call it.
 */
int btl_verbs_share(const struct btl_verbs_region *region, struct btl_verbs_remote *remote);

/**
 * Frees the region. Your own operations on it go on; the peers' must be over.
 *
 * Unless it had BTL_VERBS_REMOTE_ATOMIC, the registration may stay in the cache, with its rights, until the memory
 * is unmapped; btl_verbs_cache_limit = 0 prevents that. Any thread may call it, also after btl_verbs_close, but no
 * other call on the region may overlap or follow it.
 */
int btl_verbs_deregister(struct btl_verbs_region *region);

/**
 * Starts to copy `length` bytes from the local region to the peer's. `done` follows once they are in its memory.
 *
 * Leave the local bytes unchanged until then. `*remote` is copied. If the call fails, `done` is not called. Any
 * thread may call it.
 */
int btl_verbs_put(const struct btl_verbs_instance *instance,
                  btl_verbs_peer peer,
                  const struct btl_verbs_region *local,
                  size_t local_offset,
                  const struct btl_verbs_remote *remote,
                  uint64_t remote_offset,
                  size_t length,
                  btl_verbs_done_fn done,
                  void *context);

/**
 * Starts to copy `length` bytes from the peer's region to the local one. `done` follows once they are there.
 *
 * Leave the local bytes alone until then. `*remote` is copied. If the call fails, `done` is not called. Any thread
 * may call it.
 */
int btl_verbs_get(const struct btl_verbs_instance *instance,
                  btl_verbs_peer peer,
                  const struct btl_verbs_region *local,
                  size_t local_offset,
                  const struct btl_verbs_remote *remote,
                  uint64_t remote_offset,
                  size_t length,
                  btl_verbs_done_fn done,
                  void *context);

/**
 * Starts to add to an aligned 64-bit word in the peer's region. `done` gets the value before.
 *
 * It is atomic towards this API's other atomics, not towards a CPU's. `*remote` is copied. If the call fails, `done`
 * is not called. Any thread may call it.
 */
int btl_verbs_fetch_add(const struct btl_verbs_instance *instance,
                        btl_verbs_peer peer,
                        const struct btl_verbs_remote *remote,
                        uint64_t remote_offset,
                        uint64_t addend,
                        btl_verbs_done_fn done,
                        void *context);

/**
 * Starts to store `desired` in such a word if it holds `expected`. Otherwise like btl_verbs_fetch_add.
 */
int btl_verbs_compare_swap(const struct btl_verbs_instance *instance,
                           btl_verbs_peer peer,
                           const struct btl_verbs_remote *remote,
                           uint64_t remote_offset,
                           uint64_t expected,
                           uint64_t desired,
                           btl_verbs_done_fn done,
                           void *context);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* BTL_VERBS_H */
