/* The measurements. `cambric bench` follows the same steps: see docs/performance.md. */
#ifndef METHOD_H
#define METHOD_H

#include "link.h"

enum test { LATENCY, RATE, BANDWIDTH, PUT, GET, ATOMIC, MATCH, OVERHEAD,
            QUIET, BURST, UNEXPECTED, FAN_IN, TEST_COUNT };
enum { SENDERS = 24 }; /* Of the fan-in. */

struct workload {
    enum test test;
    size_t size;
    double seconds;
    bool mapped;    /* Remote access goes to the library's own memory. */
    bool masked;    /* Matching ignores some bits of the tag. */
    bool both_ways; /* Each end sends windows to the other. */
    bool cold;      /* Buffers take turns, so that none is in a cache when it is used. */
    bool one_cpu;   /* The two ends share a CPU, so each yields while it waits. */
    uint64_t count; /* The messages in the overhead test. */
};

/* Seconds for one round: a round trip, a window or a remote access. */
struct timing {
    double median; /* Over batches. */
    double p99;    /* Over single rounds. */
};

static inline bool is_remote_access(enum test test) {
    return test == PUT || test == GET || test == ATOMIC;
}

/* The messages that an end sends in one round. */
size_t window_of(const struct workload *workload);
/* `crowd` has the senders of the fan-in. */
struct timing lead(struct link *link, struct link **crowd, const struct workload *workload);
void follow(struct link *link, const struct workload *workload);
/* Seconds for one message between two links of this thread. */
double overhead(struct link *from, struct link *to, const struct workload *workload);

#endif
