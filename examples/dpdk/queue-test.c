// The driver against a card that does what no virtual device here does: it vouches for checksums,
// takes frames one at a time, and refuses some.
#include <assert.h>

#include "queue.h"

static const uint64_t CHECKSUMS[] = {RTE_MBUF_F_RX_L4_CKSUM_GOOD, RTE_MBUF_F_RX_L4_CKSUM_NONE,
                                     RTE_MBUF_F_RX_L4_CKSUM_UNKNOWN, RTE_MBUF_F_RX_L4_CKSUM_BAD};
enum { REFUSED = 'x' };

static struct card card = {.queue_count = 1};
static char sent[8];

static uint16_t receive_each_sort(void *queue __rte_unused, struct rte_mbuf **mbufs, uint16_t most) {
    assert(most >= RTE_DIM(CHECKSUMS) && rte_pktmbuf_alloc_bulk(card.pool, mbufs, RTE_DIM(CHECKSUMS)) == 0);
    for (size_t at = 0; at < RTE_DIM(CHECKSUMS); at++) mbufs[at]->ol_flags = CHECKSUMS[at];
    return RTE_DIM(CHECKSUMS);
}

// Each pass leaves its mark on a frame's first byte.
static uint16_t prepare(void *queue __rte_unused, struct rte_mbuf **mbufs, uint16_t count) {
    for (uint16_t at = 0; at < count; at++) {
        char *first = rte_pktmbuf_mtod(mbufs[at], char *);
        rte_errno = EINVAL;
        if (*first == REFUSED) return at;
        *first ^= 'a' ^ 'A';
    }
    return count;
}

static uint16_t send_one(void *queue __rte_unused, struct rte_mbuf **mbufs, uint16_t count) {
    if (!count) return 0;
    sent[strlen(sent)] = *rte_pktmbuf_mtod(mbufs[0], char *);
    rte_pktmbuf_free(mbufs[0]);
    return 1;
}

int main(int count, char **words) {
    static void *none[1];
    assert(rte_eal_init(count, words) >= 0);
    card.pool = rte_pktmbuf_pool_create("frames", 16, 0, 0, RTE_MBUF_DEFAULT_BUF_SIZE, SOCKET_ID_ANY);
    card.queues[0] = (struct queue){.card = &card, .forwarded = rte_ring_create("ring", 8, SOCKET_ID_ANY, 0)};
    rte_eth_fp_ops[0] = (struct rte_eth_fp_ops){.rx_pkt_burst = receive_each_sort, .tx_pkt_prepare = prepare,
                                                .tx_pkt_burst = send_one, .rxq = {none, none}, .txq = {none, none}};
    const cambric_driver driver = queue_driver(&card.queues[0]);

    cambric_frame frames[BURST];
    assert(driver.receive(driver.context, frames, BURST) == 4);
    assert(frames[0].flags == CAMBRIC_FRAME_VERIFIED && frames[1].flags == CAMBRIC_FRAME_VERIFIED);
    assert(frames[2].flags == 0 && frames[3].flags == 0);
    driver.release(driver.context, frames, 4);

    for (const char *first = "axbc"; *first; first++) *driver.reserve(driver.context, 60, 0) = *first;
    for (int round = 0; round < 4; round++) driver.flush(driver.context);
    assert(!strcmp(sent, "ABC") && rte_mempool_full(card.pool));
    puts("queue: passed");
}
