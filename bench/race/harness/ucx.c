/* UCX, through UCP. Its transports and settings come from the environment. */
#include <string.h>
#include <ucp/api/ucp.h>

#include "link.h"

struct ucx {
    struct link link;
    ucp_context_h context;
    ucp_worker_h worker;
    ucp_ep_h peer;
    ucp_rkey_h key;
    uint64_t remote;
};

static inline void check(ucs_status_t status, const char *call) {
    if (status != UCS_OK) fail("%s: %s", call, ucs_status_string(status));
}

static void pack(struct blob *blob, size_t at, const void *bytes, size_t len) {
    if (at + len > sizeof blob->bytes) fail("an address or key of %zu bytes is too long", len);
    memcpy(blob->bytes + at, bytes, len);
    blob->len = at + len;
}

void link_prepare(void) {}

struct link *link_open(int end, bool remote_access, struct blob *address) {
    (void)end;
    struct ucx *ucx = allocate(sizeof *ucx);
    ucp_params_t params = {
        .field_mask = UCP_PARAM_FIELD_FEATURES,
        .features = UCP_FEATURE_TAG | (remote_access ? UCP_FEATURE_RMA | UCP_FEATURE_AMO64 : 0),
    };
    check(ucp_init(&params, NULL, &ucx->context), "ucp_init");
    ucp_worker_params_t worker = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                  .thread_mode = UCS_THREAD_MODE_SINGLE};
    check(ucp_worker_create(ucx->context, &worker, &ucx->worker), "ucp_worker_create");
    ucp_worker_attr_t attributes = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
    check(ucp_worker_query(ucx->worker, &attributes), "ucp_worker_query");
    pack(address, 0, attributes.address, attributes.address_length);
    return &ucx->link;
}

void link_connect(struct link *link, const struct blob *address) {
    struct ucx *ucx = (struct ucx *)link;
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                              .address = (const ucp_address_t *)address->bytes};
    check(ucp_ep_create(ucx->worker, &params, &ucx->peer), "ucp_ep_create");
}

static void received(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info,
                     void *user) {
    struct link *link = user;
    check(status, "a receive");
    link->receiving--;
    link->received_bytes += info->length;
    ucp_request_free(request);
}

static void sent(void *request, ucs_status_t status, void *user) {
    check(status, "a send");
    ((struct link *)user)->sending--;
    ucp_request_free(request);
}

/* Filled field by field: zeroing the whole structure would be charged to UCX. */
static inline void notify(ucp_request_param_t *params, struct link *link) {
    params->op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA;
    params->cb.send = sent;
    params->user_data = link;
}

static inline void track(struct link *link, ucs_status_ptr_t request, const char *call) {
    if (!request) return;
    if (UCS_PTR_IS_ERR(request)) check(UCS_PTR_STATUS(request), call);
    link->sending++;
}

void link_receive(struct link *link, void *buffer, size_t len, uint64_t tag, uint64_t ignore) {
    ucp_request_param_t params;
    notify(&params, link);
    params.op_attr_mask |= UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
    params.cb.recv = received;
    link->receiving++;
    ucs_status_ptr_t request =
        ucp_tag_recv_nbx(((struct ucx *)link)->worker, buffer, len, tag, ~ignore, &params);
    if (UCS_PTR_IS_ERR(request)) check(UCS_PTR_STATUS(request), "ucp_tag_recv_nbx");
}

void link_send(struct link *link, const void *buffer, size_t len, uint64_t tag) {
    ucp_request_param_t params;
    notify(&params, link);
    track(link, ucp_tag_send_nbx(((struct ucx *)link)->peer, buffer, len, tag, &params), "send");
}

void link_poll(struct link *link) {
    ucp_worker_progress(((struct ucx *)link)->worker);
}

void *link_expose(struct link *link, size_t len, bool mapped, struct blob *key) {
    struct ucx *ucx = (struct ucx *)link;
    ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                      UCP_MEM_MAP_PARAM_FIELD_FLAGS,
        .address = mapped ? NULL : allocate(len),
        .length = len,
        .flags = mapped ? UCP_MEM_MAP_ALLOCATE : 0,
    };
    ucp_mem_h memory;
    check(ucp_mem_map(ucx->context, &params, &memory), "ucp_mem_map");
    ucp_mem_attr_t attributes = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
    check(ucp_mem_query(memory, &attributes), "ucp_mem_query");
    void *start = mapped ? attributes.address : params.address, *packed;
    size_t packed_len;
    check(ucp_rkey_pack(ucx->context, memory, &packed, &packed_len), "ucp_rkey_pack");
    pack(key, 0, &start, sizeof start);
    pack(key, sizeof ucx->remote, packed, packed_len);
    return memset(start, 0, len);
}

void link_import(struct link *link, const struct blob *key) {
    struct ucx *ucx = (struct ucx *)link;
    memcpy(&ucx->remote, key->bytes, sizeof ucx->remote);
    check(ucp_ep_rkey_unpack(ucx->peer, key->bytes + sizeof ucx->remote, &ucx->key), "unpack");
}

void link_put(struct link *link, const void *buffer, size_t len) {
    struct ucx *ucx = (struct ucx *)link;
    ucp_request_param_t params;
    notify(&params, link);
    track(link, ucp_put_nbx(ucx->peer, buffer, len, ucx->remote, ucx->key, &params), "put");
    track(link, ucp_ep_flush_nbx(ucx->peer, &params), "flush");
}

void link_get(struct link *link, void *buffer, size_t len) {
    struct ucx *ucx = (struct ucx *)link;
    ucp_request_param_t params;
    notify(&params, link);
    track(link, ucp_get_nbx(ucx->peer, buffer, len, ucx->remote, ucx->key, &params), "get");
}

void link_fetch_add(struct link *link, const uint64_t *addend, uint64_t *old) {
    struct ucx *ucx = (struct ucx *)link;
    ucp_request_param_t params;
    notify(&params, link);
    params.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER;
    params.datatype = ucp_dt_make_contig(sizeof *old);
    params.reply_buffer = old;
    ucs_status_ptr_t request =
        ucp_atomic_op_nbx(ucx->peer, UCP_ATOMIC_OP_ADD, addend, 1, ucx->remote, ucx->key, &params);
    track(link, request, "fetch-add");
}
