// One receive and send queue of a DPDK port, as the driver of a Cambric domain.
#ifndef QUEUE_H
#define QUEUE_H

#include <cambric.h>
#include <rte_ethdev.h>

enum { BURST = 32, MAX_QUEUES = 16 };

struct queue {
    struct card *card;
    uint16_t index;
    // Frames that arrived on a sibling, and are for this queue.
    struct rte_ring *forwarded;
    // How many of the frames that are now lent came from there.
    uint32_t lent_forwarded;
    // The first `prepared_count` of these are ready for the card, which had no room for them.
    struct rte_mbuf *unsent[BURST];
    uint16_t unsent_count, prepared_count;
    int has_complained;
} __rte_cache_aligned;

// Queue N serves UDP port `first_udp_port` + N.
struct card {
    uint16_t port, queue_count, first_udp_port;
    struct rte_mempool *pool;
    struct queue queues[MAX_QUEUES];
};

cambric_driver queue_driver(struct queue *queue);

#endif
