// An endpoint of unmodified libfabric's efa provider that obeys orders on its standard input.
// src/order.rs defines the orders and the replies. With --zero-copy it can send to a peer that has that.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <inttypes.h>
#include <poll.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>

enum { TAGGED = 1, WITH_DATA = 2, DELIVERED = 4, FETCH = 8 };

struct order {
    struct fi_context2 context;
    char verb[16];
    uint64_t id, len, seed, tag, data, flags, address, key, type, op, operand, compare;
    // Three runs of `len` bytes: what is sent or received, compare values, fetched values.
    uint8_t *bytes;
    struct fid_mr *region;
};

static struct fid_fabric *fabric;
static struct fid_domain *domain;
static struct fid_av *vector;
static struct fid_cq *queue;
static struct fid_ep *endpoint;
static fi_addr_t peer;

static void must(ssize_t result, const char *call) {
    if (result < 0) {
        fprintf(stderr, "libfabric-peer: %s: %s\n", call, fi_strerror((int)-result));
        exit(1);
    }
}
#define MUST(call) must(call, #call)

static void open_endpoint(bool is_plain) {
    struct fi_info *hints = fi_allocinfo(), *info;
    hints->caps = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC;
    hints->mode = FI_CONTEXT | FI_CONTEXT2;
    hints->ep_attr->type = FI_EP_RDM;
    hints->tx_attr->msg_order = hints->rx_attr->msg_order = FI_ORDER_SAS;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    hints->fabric_attr->prov_name = strdup("efa");
    // From 2.1 on there is also `efa-direct`, which speaks no protocol.
    if (FI_MAJOR(fi_version()) >= 2)
        hints->fabric_attr->name = strdup("efa");
    MUST(fi_getinfo(fi_version(), NULL, NULL, 0, hints, &info));
    if (is_plain) {
        // Only such an endpoint asks whether a peer has zero-copy receive before it sends.
        info->caps &= ~(FI_TAGGED | FI_ATOMIC | FI_DIRECTED_RECV);
        info->tx_attr->msg_order = info->rx_attr->msg_order = 0;
        info->ep_attr->max_msg_size = 8192;
    }
    MUST(fi_fabric(info->fabric_attr, &fabric, NULL));
    MUST(fi_domain(fabric, info, &domain, NULL));
    MUST(fi_av_open(domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &vector, NULL));
    MUST(fi_cq_open(domain, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_TAGGED}, &queue, NULL));
    MUST(fi_endpoint(domain, info, &endpoint, NULL));
    MUST(fi_ep_bind(endpoint, &vector->fid, 0));
    MUST(fi_ep_bind(endpoint, &queue->fid, FI_SEND | FI_RECV));
    MUST(fi_enable(endpoint));
    fi_freeinfo(info);
    fi_freeinfo(hints);
}

static uint64_t digest(const uint8_t *bytes, size_t len) {
    uint64_t sum = 0;
    for (size_t at = 0; at < len; at += 8) {
        uint64_t word = 0;
        memcpy(&word, bytes + at, len - at < 8 ? len - at : 8);
        sum = sum * 0x100000001b3 + word;
    }
    return sum;
}

// Gives an order its registered buffer, filled with its pattern or its operands.
static void prepare(struct order *order, uint64_t remote) {
    bool is_atomic = !strcmp(order->verb, "atomic");
    size_t len = order->len, size = (is_atomic ? 3 : 1) * len + 8;
    order->bytes = calloc(1, size);
    for (size_t at = 0; at < len; at += 8) {
        uint64_t word = (order->seed + at) * 0x9e3779b97f4a7c15;
        word = is_atomic ? order->operand : word ^ word >> 29;
        memcpy(order->bytes + at, &word, 8);
        if (is_atomic)
            memcpy(order->bytes + len + at, &order->compare, 8);
    }
    uint64_t access = FI_SEND | FI_RECV | FI_READ | FI_WRITE | remote;
    MUST(fi_mr_reg(domain, order->bytes, size, access, 0, 0, 0, &order->region, NULL));
}

static void release(struct order *order) {
    if (order->region)
        MUST(fi_close(&order->region->fid));
    free(order->bytes);
    free(order);
}

static void reply(uint64_t id, uint64_t a, uint64_t b, uint64_t c, uint64_t d) {
    printf("%" PRIx64 " ok %" PRIx64 " %" PRIx64 " %" PRIx64 " %" PRIx64 "\n", id, a, b, c, d);
}

static void fail(struct order *order, int error) {
    printf("%" PRIx64 " failed %s\n", order ? order->id : 0, fi_strerror(error));
    if (order)
        release(order);
}

static void report(const struct fi_cq_tagged_entry *entry) {
    struct order *order = entry->op_context;
    uint64_t data = entry->flags & FI_REMOTE_CQ_DATA ? entry->data : 0;
    if (entry->flags & FI_REMOTE_WRITE) {
        reply(0, entry->len, 0, 0, data);
        return;
    }
    if (entry->flags & FI_RECV) {
        uint64_t tag = entry->flags & FI_TAGGED ? entry->tag : 0;
        reply(order->id, entry->len, digest(order->bytes, entry->len), tag, data);
    } else {
        size_t start = order->flags & FETCH ? 2 * order->len : 0;
        reply(order->id, order->len, digest(order->bytes + start, order->len), 0, 0);
    }
    release(order);
}

static void progress(void) {
    struct fi_cq_tagged_entry entry;
    for (ssize_t result; (result = fi_cq_read(queue, &entry, 1)) != -FI_EAGAIN;) {
        if (result == -FI_EAVAIL) {
            // Later versions fill in more than these headers declare.
            struct fi_cq_err_entry error[2] = {0};
            MUST(fi_cq_readerr(queue, error, 0));
            fail(error->op_context, error->err);
        } else {
            MUST(result);
            report(&entry);
        }
    }
}

static ssize_t post_atomic(struct order *order, void *key, uint64_t flags) {
    static const size_t sizes[] = {1, 1, 2, 2, 4, 4, 8, 8, 4, 8};
    size_t len = order->len, count = len / sizes[order->type];
    struct fi_ioc operands = {order->bytes, count}, compares = {order->bytes + len, count},
                  results = {order->bytes + 2 * len, count};
    struct fi_rma_ioc target = {order->address, count, order->key};
    struct fi_msg_atomic atomic = {
        &operands, &key, 1, peer, &target, 1, order->type, order->op, order, 0,
    };
    if (order->op >= FI_CSWAP)
        return fi_compare_atomicmsg(endpoint, &atomic, &compares, &key, 1, &results, &key, 1, flags);
    if (order->flags & FETCH)
        return fi_fetch_atomicmsg(endpoint, &atomic, &results, &key, 1, flags);
    return fi_atomicmsg(endpoint, &atomic, flags);
}

static ssize_t post(struct order *order) {
    void *key = fi_mr_desc(order->region);
    struct iovec local = {order->bytes, order->len};
    struct fi_rma_iov remote = {order->address, order->len, order->key};
    struct fi_msg plain = {&local, &key, 1, peer, order, order->data};
    struct fi_msg_tagged tagged = {&local, &key, 1, peer, order->tag, 0, order, order->data};
    struct fi_msg_rma access = {&local, &key, 1, peer, &remote, 1, order, order->data};
    bool has_tag = order->flags & TAGGED;
    uint64_t flags = FI_COMPLETION | (order->flags & WITH_DATA ? FI_REMOTE_CQ_DATA : 0) |
                     (order->flags & DELIVERED ? FI_DELIVERY_COMPLETE : 0);
    if (!strcmp(order->verb, "send"))
        return has_tag ? fi_tsendmsg(endpoint, &tagged, flags) : fi_sendmsg(endpoint, &plain, flags);
    if (!strcmp(order->verb, "receive"))
        return has_tag ? fi_trecvmsg(endpoint, &tagged, flags) : fi_recvmsg(endpoint, &plain, flags);
    if (!strcmp(order->verb, "write"))
        return fi_writemsg(endpoint, &access, flags);
    if (!strcmp(order->verb, "read"))
        return fi_readmsg(endpoint, &access, flags);
    return strcmp(order->verb, "atomic") ? -FI_EINVAL : post_atomic(order, key, flags);
}

static void obey(struct order *order) {
    uint64_t name[4] = {order->len, order->seed, order->tag, order->data};
    if (!strcmp(order->verb, "address")) {
        MUST(fi_getname(&endpoint->fid, name, &(size_t){sizeof name}));
        reply(order->id, name[0], name[1], name[2], name[3]);
    } else if (!strcmp(order->verb, "insert")) {
        MUST(fi_av_insert(vector, name, 1, &peer, 0, NULL) - 1);
        reply(order->id, fi_version(), 0, 0, 0);
    } else if (!strcmp(order->verb, "peek")) {
        uint8_t *start = (uint8_t *)(uintptr_t)order->address;
        reply(order->id, order->len, digest(start, order->len), 0, 0);
    } else if (!strcmp(order->verb, "unsolicited")) {
        uint64_t (*count)(const char *) = dlsym(RTLD_DEFAULT, "soft_efa_count");
        reply(order->id, count("unsolicited_writes"), 0, 0, 0);
    } else if (!strcmp(order->verb, "expose")) {
        prepare(order, FI_REMOTE_READ | FI_REMOTE_WRITE);
        reply(order->id, (uintptr_t)order->bytes, fi_mr_key(order->region), 0, 0);
        return;
    } else {
        ssize_t result;
        for (prepare(order, 0); (result = post(order)) == -FI_EAGAIN; usleep(50))
            progress();
        if (result < 0)
            fail(order, (int)-result);
        return;
    }
    release(order);
}

// Each order has one length, so that reading never takes in part of the next.
static struct order *next_order(void) {
    char line[257] = {0};
    struct order *o = calloc(1, sizeof *o);
    if (read(STDIN_FILENO, line, 256) != 256)
        return NULL;
    int fields = sscanf(line, "%15s %lx %lx %lx %lx %lx %lx %lx %lx %lx %lx %lx %lx", o->verb, &o->id,
                        &o->len, &o->seed, &o->tag, &o->data, &o->flags, &o->address, &o->key,
                        &o->type, &o->op, &o->operand, &o->compare);
    must(fields == 13 ? 0 : -FI_EINVAL, line);
    return o;
}

int main(int count, char **arguments) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    open_endpoint(count > 1 && !strcmp(arguments[1], "--zero-copy"));
    for (;; progress()) {
        if (poll(&(struct pollfd){.fd = STDIN_FILENO, .events = POLLIN}, 1, 0) == 0) {
            usleep(100);
            continue;
        }
        struct order *order = next_order();
        if (!order)
            break;
        obey(order);
    }
    // This also removes the file that 1.17 keeps in /dev/shm.
    MUST(fi_close(&endpoint->fid));
}
