#include "card.h"

#include <rte_cycles.h>

enum { QUEUE_DEPTH = 1024, POOL_CACHE = 256, LINK_PATIENCE_MS = 10000, LINK_POLL_MS = 10 };

static void check(int result, const char *what) {
    if (result < 0) rte_exit(1, "%s: %s\n", what, rte_strerror(-result));
}

static void *present(void *made, const char *what) {
    if (!made) rte_exit(1, "%s: %s\n", what, rte_strerror(rte_errno));
    return made;
}

static void configure(const struct card *card, cambric_frames_config *config) {
    struct rte_eth_dev_info info;
    check(rte_eth_dev_info_get(card->port, &info), "finding a port");
    struct rte_eth_conf conf = {
        .rxmode.mtu = config->mtu,
        .rxmode.offloads = info.rx_offload_capa & RTE_ETH_RX_OFFLOAD_UDP_CKSUM,
        .txmode.offloads = info.tx_offload_capa & RTE_ETH_TX_OFFLOAD_UDP_CKSUM,
        .rx_adv_conf.rss_conf.rss_hf = info.flow_type_rss_offloads & RTE_ETH_RSS_UDP,
    };
    if (conf.rx_adv_conf.rss_conf.rss_hf) conf.rxmode.mq_mode = RTE_ETH_MQ_RX_RSS;
    if (conf.txmode.offloads) config->flags |= CAMBRIC_OFFLOAD_CHECKSUMS;
    check(rte_eth_dev_configure(card->port, card->queue_count, card->queue_count, &conf),
          "setting the MTU, and a queue for each lcore");
    check(rte_eth_dev_get_mtu(card->port, &config->mtu), "the port's MTU");
}

static void set_up_queues(struct card *card, cambric_frames_config *config) {
    uint16_t receive_depth = QUEUE_DEPTH, send_depth = QUEUE_DEPTH;
    check(rte_eth_dev_adjust_nb_rx_tx_desc(card->port, &receive_depth, &send_depth), "the queues' depths");
    config->receive_depth = RTE_MIN(receive_depth, QUEUE_DEPTH);

    // One mbuf holds any frame. Some cards round its room down to whole KiB.
    const int socket = rte_eth_dev_socket_id(card->port);
    const unsigned frame = config->mtu + RTE_ETHER_HDR_LEN + 2 * RTE_VLAN_HLEN + RTE_ETHER_CRC_LEN;
    const unsigned room = RTE_PKTMBUF_HEADROOM + RTE_MAX(RTE_ALIGN(frame, 1024), 2048u);
    if (room > UINT16_MAX) rte_exit(1, "an mbuf cannot hold a frame of this MTU\n");
    const unsigned mbufs = card->queue_count * (receive_depth + send_depth + QUEUE_DEPTH + 2 * POOL_CACHE);
    card->pool = present(rte_pktmbuf_pool_create("frames", mbufs, POOL_CACHE, 0, room, socket), "the mbufs");

    for (uint16_t index = 0; index < card->queue_count; index++) {
        char name[RTE_RING_NAMESIZE];
        snprintf(name, sizeof name, "forwarded %u", index);
        struct rte_ring *ring = present(rte_ring_create(name, QUEUE_DEPTH, socket, 0), "a ring");
        card->queues[index] = (struct queue){.card = card, .index = index, .forwarded = ring};
        check(rte_eth_rx_queue_setup(card->port, index, receive_depth, socket, NULL, card->pool), "a receive queue");
        check(rte_eth_tx_queue_setup(card->port, index, send_depth, socket, NULL), "a send queue");
    }
}

// A card takes seconds to negotiate, and would lose the domain's first frames meanwhile.
static void await_link(const struct card *card) {
    for (int waited_ms = 0; waited_ms < LINK_PATIENCE_MS; waited_ms += LINK_POLL_MS) {
        struct rte_eth_link link;
        const int result = rte_eth_link_get_nowait(card->port, &link);
        if (result == -ENOTSUP) return;
        check(result, "the port's link");
        if (link.link_status == RTE_ETH_LINK_UP) return;
        rte_delay_us_sleep(1000 * LINK_POLL_MS);
    }
    fputs("the port's link is still down; starting without it\n", stderr);
}

void start_card(struct card *card, cambric_frames_config *config) {
    if (rte_lcore_count() > MAX_QUEUES) rte_exit(1, "there are more than %d lcores\n", MAX_QUEUES);
    card->port = rte_eth_find_next(0);
    card->queue_count = rte_lcore_count();
    card->first_udp_port = config->port;
    configure(card, config);
    set_up_queues(card, config);
    check(rte_eth_dev_start(card->port), "starting the port");

    struct rte_ether_addr mac;
    check(rte_eth_macaddr_get(card->port, &mac), "the port's address");
    memcpy(config->mac, mac.addr_bytes, sizeof config->mac);
    await_link(card);
}

void stop_card(struct card *card) {
    check(rte_eth_dev_stop(card->port), "stopping the port");
    check(rte_eth_dev_close(card->port), "closing the port");
}
