// The floor for latency: one frame, as long as that of an 8-byte message, goes to and fro with no
// protocol. It carries its number, which is 0 for the last.
#include "bare.h"

#include "roles.h"

enum { FRAME_LEN = 110 };

struct bouncer {
    struct queue *queue;
    struct rte_mbuf *frame;
    uint64_t number;
};

static uint64_t *number_in(struct rte_mbuf *frame) {
    return rte_pktmbuf_mtod_offset(frame, uint64_t *, 2 * sizeof(uint64_t));
}

static struct rte_mbuf *take(const struct queue *queue) {
    struct rte_mbuf *frames[BURST];
    while (!rte_eth_rx_burst(queue->card->port, queue->index, frames, BURST)) continue;
    return frames[0];
}

static void give(const struct queue *queue, struct rte_mbuf *frame) {
    while (!rte_eth_tx_burst(queue->card->port, queue->index, &frame, 1)) continue;
}

static void bounce(void *context) {
    struct bouncer *bouncer = context;
    *number_in(bouncer->frame) = ++bouncer->number;
    give(bouncer->queue, bouncer->frame);
    bouncer->frame = take(bouncer->queue);
    if (*number_in(bouncer->frame) != bouncer->number) rte_exit(1, "a frame was lost or changed\n");
}

int follow_bare(struct queue *queue) {
    for (uint64_t number = 1; number;) {
        struct rte_mbuf *frame = take(queue);
        number = *number_in(frame);
        give(queue, frame);
    }
    return 0;
}

int lead_bare(struct queue *queue, double seconds) {
    struct bouncer bouncer = {.queue = queue, .frame = rte_pktmbuf_alloc(queue->card->pool)};
    if (!bouncer.frame) rte_exit(1, "there is no mbuf\n");
    memset(rte_pktmbuf_append(bouncer.frame, FRAME_LEN), 0, FRAME_LEN);
    printf("latency %.3f us\n", time_rounds(bounce, &bouncer, seconds) / 2 * 1e6);
    *number_in(bouncer.frame) = 0;
    give(queue, bouncer.frame);
    return 0;
}
