#include "queue.h"

#include <rte_cycles.h>
#include <rte_ip.h>
#include <rte_udp.h>

static uint64_t now(void *context) {
    (void)context;
    // In units of 2^-32, so that no poll divides.
    static _Thread_local uint64_t nanos_per_cycle;
    if (!nanos_per_cycle) nanos_per_cycle = (1000000000ull << 32) / rte_get_tsc_hz();
    return (unsigned __int128)rte_rdtsc() * nanos_per_cycle >> 32;
}

static void take_out(struct queue *queue, uint16_t first, uint16_t count) {
    queue->unsent_count -= count;
    memmove(queue->unsent + first, queue->unsent + first + count, (queue->unsent_count - first) * sizeof(void *));
}

// Lets the card's driver mend what its offloads need. A frame that it refuses is as one that is lost.
static void prepare(struct queue *queue) {
    for (;;) {
        queue->prepared_count += rte_eth_tx_prepare(queue->card->port, queue->index, queue->unsent + queue->prepared_count,
                                                    queue->unsent_count - queue->prepared_count);
        if (queue->prepared_count == queue->unsent_count) return;
        if (!queue->has_complained) fprintf(stderr, "the port refuses a frame: %s\n", rte_strerror(rte_errno));
        queue->has_complained = 1;
        rte_pktmbuf_free(queue->unsent[queue->prepared_count]);
        take_out(queue, queue->prepared_count, 1);
    }
}

static void flush(void *context) {
    struct queue *queue = context;
    if (!queue->unsent_count) return;
    prepare(queue);
    take_out(queue, 0, rte_eth_tx_burst(queue->card->port, queue->index, queue->unsent, queue->unsent_count));
    queue->prepared_count = queue->unsent_count;
}

static uint8_t *reserve(void *context, uint32_t len, uint32_t flags) {
    struct queue *queue = context;
    if (queue->unsent_count == BURST) flush(queue);
    struct rte_mbuf *mbuf = queue->unsent_count < BURST ? rte_pktmbuf_alloc(queue->card->pool) : NULL;
    if (!mbuf) return NULL;
    if (flags & CAMBRIC_FRAME_PARTIAL) {
        mbuf->ol_flags = RTE_MBUF_F_TX_IPV4 | RTE_MBUF_F_TX_UDP_CKSUM;
        mbuf->l2_len = sizeof(struct rte_ether_hdr);
        mbuf->l3_len = sizeof(struct rte_ipv4_hdr);
    }
    queue->unsent[queue->unsent_count++] = mbuf;
    return (uint8_t *)rte_pktmbuf_append(mbuf, len);
}

// NONE means that the bytes are sound though the sum was never finished, as in a frame from the
// hypervisor of a virtio card.
static int is_verified(const struct rte_mbuf *mbuf) {
    const uint64_t checksum = mbuf->ol_flags & RTE_MBUF_F_RX_L4_CKSUM_MASK;
    return checksum == RTE_MBUF_F_RX_L4_CKSUM_GOOD || checksum == RTE_MBUF_F_RX_L4_CKSUM_NONE;
}

static uint32_t receive(void *context, cambric_frame *frames, uint32_t most) {
    struct queue *queue = context;
    struct rte_mbuf *mbufs[BURST];
    most = RTE_MIN(most, (uint32_t)BURST);
    // Half at most, so that the card's own queue is never starved.
    uint32_t count = rte_ring_sc_dequeue_burst(queue->forwarded, (void **)mbufs, most / 2, NULL);
    queue->lent_forwarded = count;
    count += rte_eth_rx_burst(queue->card->port, queue->index, mbufs + count, most - count);
    for (uint32_t at = 0; at < count; at++) {
        struct rte_mbuf *mbuf = mbufs[at];
        frames[at] = (cambric_frame){rte_pktmbuf_mtod(mbuf, uint8_t *), mbuf, mbuf->data_len,
                                     is_verified(mbuf) ? CAMBRIC_FRAME_VERIFIED : 0};
    }
    return count;
}

// The destination port of a plain UDP frame, or else -1.
static int udp_port_of(const cambric_frame *frame) {
    const struct rte_ether_hdr *ethernet = (const void *)frame->bytes;
    const struct rte_ipv4_hdr *ip = (const void *)(ethernet + 1);
    const struct rte_udp_hdr *udp = (const void *)(ip + 1);
    int is_udp = frame->len >= sizeof *ethernet + sizeof *ip + sizeof *udp &&
                 ethernet->ether_type == RTE_BE16(RTE_ETHER_TYPE_IPV4) &&
                 ip->version_ihl == RTE_IPV4_VHL_DEF && ip->next_proto_id == IPPROTO_UDP;
    return is_udp ? rte_be_to_cpu_16(udp->dst_port) : -1;
}

// The card picks a queue by a hash, so UDP goes on to the queue with its port. ARP and ICMP may
// concern any. An application with traffic of its own would take it here.
static void forward(struct queue *from, const cambric_frame *frame) {
    struct card *card = from->card;
    int port = udp_port_of(frame);
    for (struct queue *to = card->queues; to < card->queues + card->queue_count; to++) {
        if (to == from || (port >= 0 && port != card->first_udp_port + to->index)) continue;
        rte_mbuf_refcnt_update(frame->handle, 1);
        if (rte_ring_mp_enqueue(to->forwarded, frame->handle) != 0) rte_pktmbuf_free(frame->handle);
    }
}

static void release(void *context, const cambric_frame *frames, uint32_t count) {
    struct queue *queue = context;
    for (uint32_t at = 0; at < count; at++) {
        if (frames[at].flags & CAMBRIC_FRAME_FOREIGN && at >= queue->lent_forwarded) forward(queue, &frames[at]);
        rte_pktmbuf_free(frames[at].handle);
    }
}

static void fatal(const char *text) {
    rte_panic("%s\n", text);
}

cambric_driver queue_driver(struct queue *queue) {
    return (cambric_driver){
        .size = sizeof(cambric_driver),
        .context = queue,
        .now = now,
        .reserve = reserve,
        .flush = flush,
        .receive = receive,
        .release = release,
        .fatal = fatal,
    };
}
