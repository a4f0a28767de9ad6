/* libfabric, on the provider that RACE_PROVIDER names. */
#include <rdma/fabric.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <stdlib.h>
#include <string.h>

#include "link.h"

struct window {
    uint64_t address, key;
};

struct fabric {
    struct link link;
    struct fi_info *info;
    struct fid_domain *domain;
    struct fid_ep *endpoint;
    struct fid_cq *queue;
    struct fid_av *addresses;
    size_t inject_size;
    fi_addr_t peer;
    struct window remote;
};

#define CHECK(call)                                                 \
    do {                                                            \
        long status = (call);                                       \
        if (status) fail("%s: %s", #call, fi_strerror((int)-status)); \
    } while (0)

/* Repeats a post until the provider has room for it. */
#define POST(link, call)                                            \
    do {                                                            \
        long status;                                                \
        while ((status = (call)) == -FI_EAGAIN) make_room(link);    \
        if (status) fail("%s: %s", #call, fi_strerror((int)-status)); \
    } while (0)

void link_prepare(void) {
    if (fi_version() < FI_VERSION(2, 6)) fail("the libfabric that was loaded is older than 2.6");
    if (!getenv("RACE_PROVIDER")) fail("RACE_PROVIDER is not set");
}

static struct fi_info *find_provider(bool remote_access) {
    struct fi_info *hints = fi_allocinfo(), *info;
    hints->caps = FI_TAGGED | (remote_access ? FI_RMA | FI_ATOMIC : 0);
    hints->ep_attr->type = FI_EP_RDM;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    hints->domain_attr->mr_mode = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    hints->tx_attr->msg_order = hints->rx_attr->msg_order = FI_ORDER_SAS;
    hints->fabric_attr->prov_name = strdup(getenv("RACE_PROVIDER"));
    CHECK(fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, &info));
    return info;
}

struct link *link_open(int end, bool remote_access, struct blob *address) {
    (void)end;
    struct fabric *self = allocate(sizeof *self);
    struct fid_fabric *fabric;
    struct fi_cq_attr queue = {.format = FI_CQ_FORMAT_MSG, .size = 16384};
    struct fi_av_attr addresses = {.type = FI_AV_TABLE, .count = 2};
    self->info = find_provider(remote_access);
    self->inject_size = self->info->tx_attr->inject_size;
    CHECK(fi_fabric(self->info->fabric_attr, &fabric, NULL));
    CHECK(fi_domain(fabric, self->info, &self->domain, NULL));
    CHECK(fi_cq_open(self->domain, &queue, &self->queue, NULL));
    CHECK(fi_av_open(self->domain, &addresses, &self->addresses, NULL));
    CHECK(fi_endpoint(self->domain, self->info, &self->endpoint, NULL));
    CHECK(fi_ep_bind(self->endpoint, &self->queue->fid, FI_TRANSMIT | FI_RECV));
    CHECK(fi_ep_bind(self->endpoint, &self->addresses->fid, 0));
    CHECK(fi_enable(self->endpoint));
    address->len = sizeof address->bytes;
    CHECK(fi_getname(&self->endpoint->fid, address->bytes, &address->len));
    return &self->link;
}

void link_connect(struct link *link, const struct blob *address) {
    struct fabric *self = (struct fabric *)link;
    if (fi_av_insert(self->addresses, address->bytes, 1, &self->peer, 0, NULL) != 1)
        fail("fi_av_insert refused the peer's address");
}

void link_receive(struct link *link, void *buffer, size_t len, uint64_t tag, uint64_t ignore) {
    struct fabric *self = (struct fabric *)link;
    link->receiving++;
    POST(link, fi_trecv(self->endpoint, buffer, len, NULL, FI_ADDR_UNSPEC, tag, ignore, link));
}

void link_send(struct link *link, const void *buffer, size_t len, uint64_t tag) {
    struct fabric *self = (struct fabric *)link;
    if (len <= self->inject_size) {
        POST(link, fi_tinject(self->endpoint, buffer, len, self->peer, tag));
    } else {
        link->sending++;
        POST(link, fi_tsend(self->endpoint, buffer, len, NULL, self->peer, tag, link));
    }
}

void link_poll(struct link *link) {
    struct fabric *self = (struct fabric *)link;
    struct fi_cq_msg_entry entries[64];
    ssize_t count = fi_cq_read(self->queue, entries, 64);
    if (count < 0 && count != -FI_EAGAIN) {
        struct fi_cq_err_entry error = {0};
        fi_cq_readerr(self->queue, &error, 0);
        fail("an operation failed: %s", fi_strerror(error.err));
    }
    for (ssize_t i = 0; i < count; i++) {
        if (entries[i].flags & FI_RECV) {
            link->receiving--;
            link->received_bytes += entries[i].len;
        } else {
            link->sending--;
        }
    }
}

/* libfabric has no memory of its own to offer, so `mapped` changes nothing. */
void *link_expose(struct link *link, size_t len, bool mapped, struct blob *key) {
    (void)mapped;
    struct fabric *self = (struct fabric *)link;
    struct fid_mr *region;
    void *start = allocate(len);
    uint64_t access = FI_REMOTE_READ | FI_REMOTE_WRITE;
    CHECK(fi_mr_reg(self->domain, start, len, access, 0, 1, 0, &region, NULL));
    bool by_address = self->info->domain_attr->mr_mode & FI_MR_VIRT_ADDR;
    struct window window = {by_address ? (uintptr_t)start : 0, fi_mr_key(region)};
    memcpy(key->bytes, &window, key->len = sizeof window);
    return start;
}

void link_import(struct link *link, const struct blob *key) {
    memcpy(&((struct fabric *)link)->remote, key->bytes, sizeof(struct window));
}

void link_put(struct link *link, const void *buffer, size_t len) {
    struct fabric *self = (struct fabric *)link;
    struct iovec local = {(void *)buffer, len};
    struct fi_rma_iov remote = {self->remote.address, len, self->remote.key};
    struct fi_msg_rma message = {&local, NULL, 1, self->peer, &remote, 1, link, 0};
    link->sending++;
    POST(link, fi_writemsg(self->endpoint, &message, FI_COMPLETION | FI_DELIVERY_COMPLETE));
}

void link_get(struct link *link, void *buffer, size_t len) {
    struct fabric *self = (struct fabric *)link;
    link->sending++;
    POST(link, fi_read(self->endpoint, buffer, len, NULL, self->peer, self->remote.address,
                       self->remote.key, link));
}

void link_fetch_add(struct link *link, const uint64_t *addend, uint64_t *old) {
    struct fabric *self = (struct fabric *)link;
    link->sending++;
    POST(link, fi_fetch_atomic(self->endpoint, addend, 1, NULL, old, NULL, self->peer,
                               self->remote.address, self->remote.key, FI_UINT64, FI_SUM, link));
}
