/* routes FROM TO [copy|flags|dlid|sgid]: prints the events of a connection request between two ports of this host.
 * An address is IPv4, or DEVICE/PKEY for AF_IB. With the third argument a second request follows, on a copy of the
 * first one's path record in which that field is wrong. */
#include "fixture.h"

#include <arpa/inet.h>
#include <infiniband/ib.h>

enum { RESOLVE_TIMEOUT_MS = 50 };

static struct sockaddr_storage parse_address(char *text)
{
    struct sockaddr_storage storage = {.ss_family = AF_INET};
    char *pkey = strchr(text, '/');
    if (!pkey) {
        MUST(inet_pton(AF_INET, text, &((struct sockaddr_in *)&storage)->sin_addr) == 1);
        return storage;
    }
    *pkey++ = 0;
    struct sockaddr_ib address = {.sib_family = AF_IB, .sib_pkey = htons(strtol(pkey, NULL, 0)), .sib_sid_mask = -1};
    struct ibv_context **contexts = rdma_get_devices(NULL);
    for (struct ibv_context **context = contexts; *context; context++)
        if (strcmp((*context)->device->name, text) == 0)
            MUST(ibv_query_gid(*context, 1, 0, (union ibv_gid *)&address.sib_addr) == 0);
    rdma_free_devices(contexts);
    memcpy(&storage, &address, sizeof address);
    return storage;
}

static struct ibv_path_data pack_path(const struct ibv_sa_path_rec *record)
{
    return (struct ibv_path_data){
        .flags = IBV_PATH_FLAG_GMP | IBV_PATH_FLAG_PRIMARY | IBV_PATH_FLAG_BIDIRECTIONAL,
        .path = {.dgid = record->dgid, .sgid = record->sgid, .dlid = record->dlid, .slid = record->slid,
                 .reversible_numpath = record->reversible << 7, .pkey = record->pkey, .qosclass_sl = htons(record->sl),
                 .mtu = record->mtu_selector << 6 | record->mtu, .packetlifetime = record->packet_life_time},
    };
}

/* Sets `path` as the route if `uses_path`, and otherwise stores the resolved route there. */
static void request_connection(struct sockaddr *from, struct sockaddr *to, struct ibv_path_data *path, bool uses_path)
{
    struct rdma_cm_id *id = new_id();
    MUST(rdma_resolve_addr(id, from, to, RESOLVE_TIMEOUT_MS) == 0);
    int result = 0;
    for (bool is_done = false; !is_done && result == 0;) {
        struct rdma_cm_event *event = next_event(), copy = *event;
        MUST(rdma_ack_cm_event(event) == 0);
        printf("%s(%d) ", rdma_event_str(copy.event) + strlen("RDMA_CM_EVENT_"), copy.status);
        switch (copy.event) {
        case RDMA_CM_EVENT_ADDR_RESOLVED:
            result = uses_path ? rdma_set_option(id, RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, path, sizeof *path)
                               : rdma_resolve_route(id, RESOLVE_TIMEOUT_MS);
            break;
        case RDMA_CM_EVENT_ROUTE_RESOLVED:
            MUST(id->route.num_paths == 1);
            *path = pack_path(id->route.path_rec);
            result = rdma_connect(id, &(struct rdma_conn_param){.qp_num = 1});
            break;
        case RDMA_CM_EVENT_CONNECT_REQUEST: {
            struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT};
            MUST(rdma_init_qp_attr(copy.id, &attr, &(int){0}) == 0);
            printf("pkey_index=%d mtu=%d ", attr.pkey_index, copy.id->route.path_rec->mtu);
            MUST(rdma_destroy_id(copy.id) == 0);
        } /* fall through */
        default:
            is_done = true;
        }
    }
    puts(result == 0 ? "" : strerrorname_np(errno));
    MUST(rdma_destroy_id(id) == 0);
}

int main(int count, char **arguments)
{
    MUST(count >= 3 && (device.channel = rdma_create_event_channel()));
    struct sockaddr_storage from = parse_address(arguments[1]);
    device.address = parse_address(arguments[2]);
    struct rdma_cm_id *listener = new_listener();
    struct ibv_path_data path;
    request_connection((struct sockaddr *)&from, rdma_get_local_addr(listener), &path, false);
    if (count > 3) {
        path.flags ^= strcmp(arguments[3], "flags") == 0;
        path.path.dlid ^= strcmp(arguments[3], "dlid") == 0;
        path.path.sgid.raw[15] ^= strcmp(arguments[3], "sgid") == 0;
        request_connection((struct sockaddr *)&from, rdma_get_local_addr(listener), &path, true);
    }
    MUST(rdma_destroy_id(listener) == 0);
    rdma_destroy_event_channel(device.channel);
    return 0;
}
