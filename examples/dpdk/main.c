// Cambric on DPDK's first port. Each lcore has a queue, a domain and a UDP port of its own, and all
// share one IP address.
#include <rte_malloc.h>
#include <sys/random.h>

#include "queue.h"
#include "roles.h"

static const char USAGE[] = "usage: cambric-dpdk EAL-OPTIONS -- IP/PREFIX:PORT " ROLES_USAGE "\n";

static struct card card;
static cambric_frames_config shared = {
    .size = sizeof shared, .profile = CAMBRIC_PROFILE_LARGE, .receive_depth = QUEUE_DEPTH};
static char **role;
static int role_count;

static void check(int result, const char *what) {
    if (result < 0) rte_exit(1, "%s: %s\n", what, rte_strerror(-result));
}

static void *present(void *made, const char *what) {
    if (!made) rte_exit(1, "there is no memory for %s\n", what);
    return made;
}

static int parse_place(const char *text) {
    unsigned parts[6];
    char rest;
    if (sscanf(text, "%3u.%3u.%3u.%3u/%2u:%5u%c", &parts[0], &parts[1], &parts[2], &parts[3], &parts[4],
               &parts[5], &rest) != 6) return 0;
    for (int at = 0; at < 4; at++) shared.ip[at] = parts[at];
    shared.prefix_len = parts[4], card.first_udp_port = parts[5];
    return (parts[0] | parts[1] | parts[2] | parts[3]) <= UINT8_MAX && parts[5] + rte_lcore_count() <= 1 << 16;
}

static void set_up_queue(uint16_t index) {
    char name[RTE_RING_NAMESIZE];
    snprintf(name, sizeof name, "forwarded %u", index);
    struct rte_ring *ring = present(rte_ring_create(name, QUEUE_DEPTH, SOCKET_ID_ANY, 0), "a ring");
    card.queues[index] = (struct queue){.card = &card, .index = index, .forwarded = ring};
    int socket = rte_socket_id();
    check(rte_eth_rx_queue_setup(card.port, index, QUEUE_DEPTH, socket, NULL, card.pool), "a receive queue");
    check(rte_eth_tx_queue_setup(card.port, index, QUEUE_DEPTH, socket, NULL), "a send queue");
}

static void start_card(void) {
    card.port = rte_eth_find_next(0), card.queue_count = rte_lcore_count();
    if (card.queue_count > MAX_QUEUES) rte_exit(1, "there are more than %d lcores\n", MAX_QUEUES);
    struct rte_eth_dev_info info;
    check(rte_eth_dev_info_get(card.port, &info), "finding a port");

    struct rte_eth_conf conf = {
        .rxmode.offloads = info.rx_offload_capa & RTE_ETH_RX_OFFLOAD_UDP_CKSUM,
        .txmode.offloads = info.tx_offload_capa & RTE_ETH_TX_OFFLOAD_UDP_CKSUM,
        .rx_adv_conf.rss_conf.rss_hf = info.flow_type_rss_offloads & RTE_ETH_RSS_UDP,
    };
    if (conf.rx_adv_conf.rss_conf.rss_hf) conf.rxmode.mq_mode = RTE_ETH_MQ_RX_RSS;
    if (conf.txmode.offloads) shared.flags |= CAMBRIC_OFFLOAD_CHECKSUMS;
    check(rte_eth_dev_configure(card.port, card.queue_count, card.queue_count, &conf), "a queue for each lcore");

    unsigned mbufs = 4 * QUEUE_DEPTH * card.queue_count;
    card.pool = rte_pktmbuf_pool_create("frames", mbufs, 256, 0, RTE_MBUF_DEFAULT_BUF_SIZE, rte_socket_id());
    present(card.pool, "the mbufs");
    for (uint16_t index = 0; index < card.queue_count; index++) set_up_queue(index);
    check(rte_eth_dev_start(card.port), "starting the port");

    struct rte_ether_addr mac;
    check(rte_eth_macaddr_get(card.port, &mac), "the port's address");
    memcpy(shared.mac, mac.addr_bytes, sizeof shared.mac);
}

static int run_lcore(void *unused) {
    (void)unused;
    struct queue *queue = &card.queues[rte_lcore_index(-1)];
    cambric_frames_config config = shared;
    config.port = card.first_udp_port + queue->index;
    config.secret = getenv("CAMBRIC_KEY");
    if (queue->index > 0) config.flags |= CAMBRIC_NO_ARP_ANSWERS;
    if (getentropy(config.seed, sizeof config.seed) < 0) check(-errno, "drawing a seed");

    const cambric_driver driver = queue_driver(queue);
    cambric_error error = CAMBRIC_INIT(cambric_error);
    cambric_domain domain;
    size_t size = 0;
    cambric_block_size(&config, &size);
    void *block = present(rte_malloc(NULL, size, 0), "a domain");
    if (cambric_open_frames(&config, &driver, block, size, &domain, &error) < 0) rte_exit(1, "%s\n", error.text);
    return play(domain, role_count, role);
}

int main(int count, char **words) {
    int used = rte_eal_init(count, words);
    if (used < 0 || count - used < 3 || !parse_place(words[used + 1])) {
        fputs(USAGE, stderr);
        return 2;
    }
    role = words + used + 2, role_count = count - used - 2;
    start_card();
    rte_eal_mp_remote_launch(run_lcore, NULL, SKIP_MAIN);
    int status = run_lcore(NULL);
    rte_eal_mp_wait_lcore();
    return status;
}
