/* overhead SHAPE SIZE COUNT: passes messages through the provider between endpoints of one thread,
 * in the shapes of `cambric bench overhead`. */
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { TAG = 0x100, KEY = 1, MOST_SENDERS = 6, BURST_MESSAGES = 50, MOST_BYTES = 4096, WARM_UP_MESSAGES = 1200 };

enum shape {
    PLAIN, UNTAGGED, DIRECTED, MASKED, DATA, SEND, UNEXPECTED, COUNTERS, TWO_ENDPOINTS, SIX_PEERS, BURST,
    SECOND_IN_LINE, WRITE, READ, ATOMIC, SHAPES
};
static const char *const NAMES[SHAPES] = {
    "plain", "untagged", "directed", "masked", "data", "send", "unexpected", "counters", "two-endpoints",
    "six-peers", "burst", "second-in-line", "write", "read", "atomic"};

struct station {
    struct fid_domain *domain;
    struct fid_cq *queue;
    struct fid_av *addresses;
    struct fid_ep *endpoint;
};

/* A sender knows the receiver as address 0, and the receiver knows each sender by its place. */
static struct station receiver, senders[MOST_SENDERS];
/* The first target is also the region that accesses reach. */
static _Alignas(uint64_t) char source[MOST_BYTES], targets[BURST_MESSAGES][MOST_BYTES];
static struct fi_info *info;

static _Noreturn void fail(const char *what, long status) {
    fprintf(stderr, "overhead: %s: %s\n", what, fi_strerror((int)-status));
    exit(1);
}

#define CHECK(call)                        \
    do {                                   \
        long status = (call);              \
        if (status) fail(#call, status);   \
    } while (0)

static struct fid_ep *open_endpoint(struct station *station, enum shape shape) {
    struct fid_ep *endpoint;
    struct fid_cntr *counter;
    CHECK(fi_endpoint(station->domain, info, &endpoint, NULL));
    CHECK(fi_ep_bind(endpoint, &station->queue->fid, FI_TRANSMIT | FI_RECV));
    CHECK(fi_ep_bind(endpoint, &station->addresses->fid, 0));
    if (shape == COUNTERS) {
        CHECK(fi_cntr_open(station->domain, &(struct fi_cntr_attr){0}, &counter, NULL));
        CHECK(fi_ep_bind(endpoint, &counter->fid, FI_SEND | FI_RECV));
    }
    CHECK(fi_enable(endpoint));
    return endpoint;
}

static void open_station(struct station *station, enum shape shape) {
    struct fid_fabric *fabric;
    CHECK(fi_fabric(info->fabric_attr, &fabric, NULL));
    CHECK(fi_domain(fabric, info, &station->domain, NULL));
    CHECK(fi_cq_open(station->domain, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_TAGGED}, &station->queue, NULL));
    CHECK(fi_av_open(station->domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &station->addresses, NULL));
    station->endpoint = open_endpoint(station, shape);
}

static void tell(struct station *station, struct station *about) {
    char name[FI_NAME_MAX];
    CHECK(fi_getname(&about->endpoint->fid, name, &(size_t){sizeof name}));
    CHECK(fi_av_insert(station->addresses, name, 1, NULL, 0, NULL) - 1);
}

static void open_all(enum shape shape, int sender_count) {
    struct fi_info *hints = fi_allocinfo();
    hints->caps = FI_MSG | FI_TAGGED | FI_DIRECTED_RECV | FI_RMA | FI_ATOMIC;
    hints->ep_attr->type = FI_EP_RDM;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    hints->fabric_attr->prov_name = strdup("cambric");
    CHECK(fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, &info));
    open_station(&receiver, shape);
    if (shape == TWO_ENDPOINTS) open_endpoint(&receiver, shape);
    if (shape == SECOND_IN_LINE) CHECK(fi_trecv(receiver.endpoint, NULL, 0, NULL, FI_ADDR_UNSPEC, ~TAG, 0, NULL));
    if (shape >= WRITE) {
        struct fid_mr *region;
        CHECK(fi_mr_reg(receiver.domain, targets[0], MOST_BYTES, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, KEY, 0, &region, NULL));
    }
    for (int i = 0; i < sender_count; i++) {
        open_station(&senders[i], shape);
        tell(&senders[i], &receiver);
        tell(&receiver, &senders[i]);
    }
}

__attribute__((always_inline)) static inline long completions(struct station *station) {
    struct fi_cq_tagged_entry entries[BURST_MESSAGES];
    long count = fi_cq_read(station->queue, entries, BURST_MESSAGES);
    if (count < 0 && count != -FI_EAGAIN) fail("fi_cq_read", count);
    return count < 0 ? 0 : count;
}

/* Lets a sender take in credits, and leaves the completions where they are. */
__attribute__((cold)) static void attend(struct station *sender) {
    fi_cq_read(sender->queue, NULL, 0);
    fi_cq_read(receiver.queue, NULL, 0);
}

static inline void send_from(struct station *sender, enum shape shape, size_t size) {
    for (;; attend(sender)) {
        long status = shape == UNTAGGED ? fi_inject(sender->endpoint, source, size, 0)
                      : shape == DATA   ? fi_tinjectdata(sender->endpoint, source, size, 5, 0, TAG)
                      : shape == SEND   ? fi_tsend(sender->endpoint, source, size, NULL, 0, TAG, source)
                                        : fi_tinject(sender->endpoint, source, size, 0, TAG);
        if (!status) return;
        if (status != -FI_EAGAIN) fail("a send", status);
    }
}

/* In a round, each sender passes one message or one burst. */
__attribute__((always_inline)) static inline void rounds(enum shape shape, size_t size, long count) {
    const int sender_count = shape == SIX_PEERS ? MOST_SENDERS : 1;
    const int messages = shape == BURST ? BURST_MESSAGES : sender_count;
    for (; count > 0; count -= messages) {
        for (int i = 0; i < messages; i++) {
            struct station *sender = &senders[shape == BURST ? 0 : i];
            fi_addr_t from = shape == DIRECTED ? (fi_addr_t)i : FI_ADDR_UNSPEC;
            if (shape == UNEXPECTED) {
                send_from(sender, shape, size);
                completions(&receiver);
            }
            CHECK(shape == UNTAGGED ? fi_recv(receiver.endpoint, targets[i], size, NULL, from, targets[i])
                                    : fi_trecv(receiver.endpoint, targets[i], size, NULL, from, TAG,
                                               shape == MASKED ? 0xff : 0, targets[i]));
            if (shape != UNEXPECTED) send_from(sender, shape, size);
        }
        for (long left = messages; (left -= completions(&receiver));)
            for (int i = 0; i < sender_count; i++) attend(&senders[i]);
        while (shape == SEND && !completions(&senders[0])) attend(&senders[0]);
    }
}

/* Each access is over before the next is posted. */
__attribute__((always_inline)) static inline void accesses(enum shape shape, size_t size, long count) {
    struct fid_ep *endpoint = senders[0].endpoint;
    const uint64_t one = 1;
    uint64_t fetched = 0;
    while (count--) {
        CHECK(shape == WRITE  ? fi_write(endpoint, source, size, NULL, 0, 0, KEY, source)
              : shape == READ ? fi_read(endpoint, source, size, NULL, 0, 0, KEY, source)
                              : fi_fetch_atomic(endpoint, &one, 1, NULL, &fetched, NULL, 0, 0, KEY, FI_UINT64, FI_SUM, source));
        do completions(&receiver);
        while (!completions(&senders[0]));
    }
    /* The region is one ahead of what was last fetched. */
    if (shape == ATOMIC) memcpy(source, &(uint64_t){fetched + 1}, sizeof one);
}

/* Each shape has a loop of its own, as the program that used it would. */
__attribute__((noipa)) static void pass(enum shape shape, size_t size, long count) {
    switch (shape) {
    case UNTAGGED: rounds(UNTAGGED, size, count); break;
    case DIRECTED: rounds(DIRECTED, size, count); break;
    case MASKED: rounds(MASKED, size, count); break;
    case DATA: rounds(DATA, size, count); break;
    case SEND: rounds(SEND, size, count); break;
    case UNEXPECTED: rounds(UNEXPECTED, size, count); break;
    case SIX_PEERS: rounds(SIX_PEERS, size, count); break;
    case BURST: rounds(BURST, size, count); break;
    case WRITE: accesses(WRITE, size, count); break;
    case READ: accesses(READ, size, count); break;
    case ATOMIC: accesses(ATOMIC, size, count); break;
    default: rounds(PLAIN, size, count);
    }
}

/* Callgrind counts the instructions inside this function, which it knows by name. */
__attribute__((noipa)) int counted_messages(enum shape shape, size_t size, long count) {
    pass(shape, size, count);
    return memcmp(source, targets[0], size);
}

int main(int argc, char **argv) {
    enum shape shape = PLAIN;
    while (argc == 4 && shape < SHAPES && strcmp(NAMES[shape], argv[1])) shape++;
    if (argc != 4 || shape == SHAPES || strtoul(argv[2], NULL, 10) > MOST_BYTES) fail("overhead SHAPE SIZE COUNT", -FI_EINVAL);
    size_t size = strtoul(argv[2], NULL, 10);
    open_all(shape, shape == SIX_PEERS ? MOST_SENDERS : 1);
    pass(shape, size, WARM_UP_MESSAGES);
    for (size_t place = 0; place < size; place++) source[place] = (char)(place % 251 + 1);
    if (counted_messages(shape, size, atol(argv[3]))) fail("the bytes that came", -FI_EIO);
    /* None could drain while the others are not polled. */
    _Exit(0);
}
