// Cambric on DPDK's first port. Each lcore has a queue, a domain and a UDP port of its own, and all
// share one IP address.
#include <arpa/inet.h>
#include <rte_malloc.h>
#include <sys/random.h>

#include "bare.h"
#include "card.h"
#include "roles.h"

static struct card card;
static cambric_frames_config shared = {.size = sizeof shared, .profile = CAMBRIC_PROFILE_LARGE};
static char **role;
static int role_count;

static _Noreturn void refuse(const char *why) {
    fprintf(stderr, "%s\nusage: cambric-dpdk EAL-OPTIONS -- [--gateway IP] [--mtu BYTES] IP/PREFIX:PORT ROLE\n"
                    "roles: " ROLES_USAGE " | " BARE_USAGE "\n", why);
    exit(2);
}

static uint16_t parse_number(const char *text, long least, long most, const char *complaint) {
    char *end;
    const long number = strtol(text, &end, 10);
    if (end == text || *end || number < least || number > most) refuse(complaint);
    return number;
}

static void parse_ip(const char *text, uint8_t ip[4], const char *complaint) {
    if (inet_pton(AF_INET, text, ip) != 1) refuse(complaint);
}

static void parse_place(const char *text) {
    char ip[INET_ADDRSTRLEN], prefix[4];
    int port_at = 0;
    sscanf(text, "%15[^/]/%3[^:]:%n", ip, prefix, &port_at);
    if (!port_at) refuse("the place is not IP/PREFIX:PORT");
    parse_ip(ip, shared.ip, "the address is not an IPv4 one");
    shared.prefix_len = parse_number(prefix, 0, 32, "the prefix is not from 0 to 32");
    shared.port = parse_number(text + port_at, 1, 65536 - rte_lcore_count(), "some lcore's port is not from 1 to 65535");
}

static void parse(int count, char **words) {
    for (; count >= 2 && words[0][0] == '-'; count -= 2, words += 2) {
        if (!strcmp(words[0], "--gateway")) {
            parse_ip(words[1], shared.gateway, "the gateway is not an IPv4 address");
        } else if (!strcmp(words[0], "--mtu")) {
            shared.mtu = parse_number(words[1], 576, UINT16_MAX, "the MTU is not from 576 to 65535");
        } else {
            refuse("an option is neither --gateway nor --mtu");
        }
    }
    if (count < 2) refuse("a place and a role are needed");
    parse_place(words[0]);
    role = words + 1;
    role_count = count - 1;
}

static int run_lcore(void *unused) {
    (void)unused;
    struct queue *queue = &card.queues[rte_lcore_index(-1)];
    if (role_count == 1 && !strcmp(role[0], "follow-bare")) return follow_bare(queue);
    if (role_count == 2 && !strcmp(role[0], "lead-bare") && atof(role[1]) > 0) return lead_bare(queue, atof(role[1]));

    cambric_frames_config config = shared;
    config.port += queue->index;
    config.secret = getenv("CAMBRIC_KEY");
    if (queue->index > 0) config.flags |= CAMBRIC_NO_ARP_ANSWERS;
    if (getentropy(config.seed, sizeof config.seed) < 0) rte_exit(1, "drawing a seed: %s\n", strerror(errno));

    const cambric_driver driver = queue_driver(queue);
    cambric_error error = CAMBRIC_INIT(cambric_error);
    cambric_domain domain;
    size_t size = 1;
    // If this fails, opening says why.
    cambric_block_size(&config, &size);
    void *block = rte_malloc(NULL, size, 0);
    if (!block) rte_exit(1, "there is no memory for a domain of %zu bytes\n", size);
    if (cambric_open_frames(&config, &driver, block, size, &domain, &error) < 0) rte_exit(1, "%s\n", error.text);
    return play(domain, role_count, role);
}

int main(int count, char **words) {
    const int used = rte_eal_init(count, words);
    if (used < 0) refuse("DPDK did not start");
    parse(count - used - 1, words + used + 1);
    start_card(&card, &shared);
    rte_eal_mp_remote_launch(run_lcore, NULL, SKIP_MAIN);
    int status = run_lcore(NULL);
    unsigned lcore;
    RTE_LCORE_FOREACH_WORKER(lcore) status |= rte_eal_wait_lcore(lcore);
    stop_card(&card);
    return status;
}
