/* The floor for shared memory: a ring each way, with a message and its number in one cache line. */
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>

#include "bare.h"

enum { SLOTS = 256 };

struct slot {
    _Alignas(64) _Atomic uint64_t number;
    uint64_t len;
    char payload[48];
};

struct ring {
    struct bare bare;
    struct slot *out, *in;
    uint64_t sent, received;
};

static struct slot *shared;

void link_prepare(void) {
    shared = mmap(NULL, 2 * SLOTS * sizeof *shared, PROT_READ | PROT_WRITE,
                  MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (shared == MAP_FAILED) fail("mmap: %m");
}

struct link *link_open(int end, bool remote_access, struct blob *address) {
    (void)remote_access, (void)address;
    struct ring *ring = allocate(sizeof *ring);
    ring->out = shared + end * SLOTS;
    ring->in = shared + !end * SLOTS;
    return &ring->bare.link;
}

void link_connect(struct link *link, const struct blob *address) {
    (void)link, (void)address;
}

static inline void copy(void *to, const void *from, size_t len) {
    if (len == 8) memcpy(to, from, 8);
    else memcpy(to, from, len);
}

void link_send(struct link *link, const void *buffer, size_t len, uint64_t tag) {
    (void)tag;
    struct ring *ring = (struct ring *)link;
    struct slot *slot = &ring->out[ring->sent++ % SLOTS];
    if (len > sizeof slot->payload) fail("the bare ring carries at most 48 bytes");
    slot->len = len;
    copy(slot->payload, buffer, len);
    atomic_store_explicit(&slot->number, ring->sent, memory_order_release);
}

void link_poll(struct link *link) {
    struct ring *ring = (struct ring *)link;
    struct slot *slot = &ring->in[ring->received % SLOTS];
    if (!link->receiving) return;
    if (atomic_load_explicit(&slot->number, memory_order_acquire) != ring->received + 1) return;
    copy(ring->bare.buffer, slot->payload, slot->len);
    ring->received++;
    link->receiving--;
    link->received_bytes += slot->len;
}
