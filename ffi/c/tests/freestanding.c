// The suite between two cards on a lossy cable, in virtual time, and the calls that only the
// freestanding library has.
#include "suite.h"

enum { DEPTH = 64, LOSE_ONE_IN = 100, TICK_NS = 5000 };
static const uint64_t PATIENCE_NS = 60000000000;

// The frames that wait for one domain.
static struct card {
    uint8_t frames[DEPTH][1514];
    uint32_t lens[DEPTH], sent, taken, foreign, partial;
} cards[2];

static uint8_t blocks[2][48 << 20];
static uint64_t clock_ns, deadline_ns;
static cambric_profile profile;
// If it is set, a callback tries to use this domain.
static cambric_domain *reentered;

static uint64_t now(void *context) {
    (void)context;
    return clock_ns += TICK_NS;
}

static uint8_t *reserve(void *context, uint32_t len, uint32_t flags) {
    static uint8_t lost[1514];
    static uint32_t count;
    struct card *to = &cards[context == &cards[0]];
    CHECK(len >= 60 && len <= sizeof lost);
    if (++count % LOSE_ONE_IN == 0 || to->sent - to->taken == DEPTH) return lost;
    if (count % 37 == 0) return NULL;
    to->partial += flags == CAMBRIC_FRAME_PARTIAL;
    to->lens[to->sent % DEPTH] = len;
    return to->frames[to->sent++ % DEPTH];
}

static void flush(void *context) {
    (void)context;
    if (reentered) {
        EXPECT(CAMBRIC_IN_USE, cambric_poll(*reentered));
        EXPECT(CAMBRIC_IN_USE, cambric_close(*reentered));
        reentered = NULL;
    }
}

static uint32_t receive(void *context, cambric_frame *frames, uint32_t most) {
    struct card *card = context;
    uint32_t count = 0, flags = card->partial ? CAMBRIC_FRAME_VERIFIED : 0;
    for (; count < most && card->taken + count != card->sent; count++) {
        uint32_t at = (card->taken + count) % DEPTH;
        frames[count] = (cambric_frame){card->frames[at], card, card->lens[at], flags};
    }
    return count;
}

static void release(void *context, const cambric_frame *frames, uint32_t count) {
    struct card *card = context;
    for (uint32_t at = 0; at < count; at++, card->taken++) {
        CHECK(frames[at].handle == card);
        card->foreign += (frames[at].flags & CAMBRIC_FRAME_FOREIGN) != 0;
    }
}

static void fatal(const char *text) {
    fail(__FILE__, __LINE__, text);
}

static cambric_driver driver_of(int index) {
    return (cambric_driver){sizeof(cambric_driver), &cards[index], now, reserve, flush, receive, release, fatal, NULL, NULL, NULL, 0};
}

static cambric_frames_config config_of(int index) {
    static uint8_t boots;
    return (cambric_frames_config){
        .size = sizeof(cambric_frames_config),
        .profile = profile,
        .receive_depth = DEPTH,
        .seed = {++boots, 1},
        .mac = {2, 0, 0, 0, 0, 1 + index},
        .ip = {192, 0, 2, 1 + index},
        .port = 7000,
        .prefix_len = 24,
    };
}

// Each block is exactly as large as it must be, at every alignment in turn.
static cambric_domain open_with(int index, const cambric_frames_config *config) {
    static size_t offset;
    const cambric_driver driver = driver_of(index);
    cambric_domain domain;
    size_t size;
    OK(cambric_block_size(config, &size));
    CHECK(size + 64 <= sizeof blocks[index]);
    cards[index] = (struct card){0};
    OK(cambric_open_frames(config, &driver, blocks[index] + offset++ % 64, size, &domain, NULL));
    deadline_ns = clock_ns + PATIENCE_NS;
    return domain;
}

cambric_domain open_limited(int index, const cambric_limits *limits) {
    cambric_frames_config config = config_of(index);
    config.limits = limits;
    return open_with(index, &config);
}

int is_late(void) {
    return clock_ns > deadline_ns;
}

static void open_both(cambric_frames_config first, cambric_frames_config second) {
    cambric_close(alice.domain), cambric_close(bob.domain);
    alice.domain = open_with(0, &first), bob.domain = open_with(1, &second);
    introduce();
}

static void refused(cambric_frames_config config, cambric_driver driver, const char *why) {
    cambric_error error = CAMBRIC_INIT(cambric_error);
    cambric_domain domain;
    CHECK(cambric_open_frames(&config, &driver, blocks[0], sizeof blocks[0], &domain, &error) < 0);
    CHECK(contains(error.text, why));
}

static void what_cannot_work_is_refused_by_name(void) {
    const cambric_frames_config good = config_of(0);
    cambric_frames_config config;
    cambric_driver driver = driver_of(0);
    config = good, config.seed[0] = config.seed[1] = 0, refused(config, driver, "seed");
    config = good, config.profile = 2, refused(config, driver, "profile");
    config = good, config.flags = 1u << 31, refused(config, driver, "flags");
    config = good, config.port = 0, refused(config, driver, "port");
    config = good, config.prefix_len = 256 + 24, refused(config, driver, "prefix");
    config = good, config.mac[0] = 1, refused(config, driver, "hardware address");
    config = good, config.peers = UINT32_MAX, refused(config, driver, "memory");
    config = good, config.traffic_class = 256, refused(config, driver, "traffic_class");
    driver.receive = NULL, refused(good, driver, "receive");
}

static void a_small_block_is_refused_with_the_size_needed(void) {
    const cambric_frames_config config = config_of(0);
    const cambric_driver driver = driver_of(0);
    cambric_error error = CAMBRIC_INIT(cambric_error);
    cambric_domain domain;
    size_t size;
    OK(cambric_block_size(&config, &size));
    EXPECT(CAMBRIC_NO_MEMORY, cambric_open_frames(&config, &driver, blocks[0], size - 1, &domain, &error));
    CHECK(error.bytes == size && size <= CAMBRIC_SMALL_BLOCK_SIZE);
    EXPECT(CAMBRIC_INVALID, cambric_open_frames(&config, &driver, NULL, size, &domain, NULL));
    EXPECT(CAMBRIC_INVALID, cambric_open_frames(&config, NULL, blocks[0], size, &domain, NULL));
    EXPECT(CAMBRIC_INVALID, cambric_open_frames(NULL, &driver, blocks[0], size, &domain, NULL));
    EXPECT(CAMBRIC_INVALID, cambric_block_size(&config, NULL));
}

static void arp_goes_back_to_the_application_and_a_supplied_neighbour_needs_none(void) {
    open_both(config_of(0), config_of(1));
    exchange(8);
    CHECK(cards[0].foreign > 0);

    cambric_frames_config first = config_of(0), second = config_of(1);
    first.flags = second.flags = CAMBRIC_NO_ARP_ANSWERS | CAMBRIC_OFFLOAD_CHECKSUMS;
    open_both(first, second);
    EXPECT(CAMBRIC_INVALID, cambric_set_neighbour(alice.domain, NULL, second.mac));
    OK(cambric_set_neighbour(alice.domain, second.ip, second.mac));
    exchange(5000);
    CHECK(cards[0].foreign + cards[1].foreign == 0 && cards[1].partial > 0);
}

static void a_damaged_frame_is_counted(void) {
    open_both(config_of(0), config_of(1));
    exchange(8);
    struct card *card = &cards[1];
    uint32_t last = card->sent - 1, next = card->sent++ % DEPTH;
    while (card->frames[last % DEPTH][13] != 0) last--; // Past any ARP
    card->lens[next] = card->lens[last % DEPTH];
    for (uint32_t at = 0; at < card->lens[next]; at++) card->frames[next][at] = card->frames[last % DEPTH][at];
    card->frames[next][50] ^= 1;
    OK(cambric_poll(bob.domain));
    cambric_drops drops = CAMBRIC_INIT(cambric_drops);
    OK(cambric_get_drops(bob.domain, &drops));
    CHECK(drops.bad_checksum == 1 && drops.truncated == 0);
    EXPECT(CAMBRIC_INVALID, cambric_get_drops(bob.domain, NULL));
}

static uint32_t unfinished;

static uint8_t *gather(void *context, uint32_t len, uint32_t flags, const uint8_t *payload, uint32_t payload_len) {
    CHECK((payload >= source && payload + payload_len <= source + sizeof source) ||
          (payload >= blocks[0] && payload + payload_len <= blocks[1]));
    uint8_t *frame = reserve(context, len + payload_len, flags);
    if (frame) unfinished++, __builtin_memcpy(frame + len, payload, payload_len);
    return frame;
}

static uint32_t gathering(void *context) {
    (void)context;
    return unfinished;
}

static void a_send_waits_for_a_card_that_gathers_from_its_buffer(void) {
    const cambric_frames_config config = config_of(0);
    cambric_completion done = CAMBRIC_INIT(cambric_completion);
    cambric_driver driver = driver_of(0);
    open_both(config_of(0), config_of(1));
    cambric_close(alice.domain);
    driver.gather = gather, refused(config, driver, "gathering");
    driver.gathering = gathering;
    OK(cambric_open_frames(&config, &driver, blocks[0], sizeof blocks[0], &alice.domain, NULL));
    introduce();
    refill(sizeof source);
    OK(cambric_receive(bob.domain, anyone, 0, 0, target, sizeof target, NULL, NULL));
    OK(cambric_send(alice.domain, alice.other, 0, source, sizeof source, NULL, NULL));
    CHECK(finish(&bob, CAMBRIC_KIND_RECEIVE).len == sizeof source && same(source, target, sizeof source));
    for (int round = 0; round < 1000; round++) poll_both();
    EXPECT(CAMBRIC_NOT_YET, cambric_next_completion(alice.domain, &done));
    unfinished = 0;
    finish(&alice, CAMBRIC_KIND_SEND);
}

// The long frame that the card has yet to cut up.
static uint8_t uncut[20000];
static uint32_t uncut_len, uncut_segment, segmented;

static void cut_up(void *context) {
    for (uint32_t at = 42; at < uncut_len; at += uncut_segment) {
        const uint32_t len = uncut_len - at < uncut_segment ? uncut_len - at : uncut_segment;
        uint8_t *frame = reserve(context, 42 + len, CAMBRIC_FRAME_PARTIAL);
        if (!frame) continue;
        __builtin_memcpy(frame, uncut, 42), __builtin_memcpy(frame + 42, uncut + at, len);
        frame[16] = (28 + len) >> 8, frame[17] = 28 + len, frame[38] = (8 + len) >> 8, frame[39] = 8 + len;
    }
    uncut_len = 0;
}

static uint8_t *reserve_segmented(void *context, uint32_t len, uint32_t segment) {
    CHECK(len <= sizeof uncut);
    cut_up(context);
    uncut_len = len, uncut_segment = segment, segmented++;
    return uncut;
}

static uint8_t *reserve_in_order(void *context, uint32_t len, uint32_t flags) {
    cut_up(context);
    return reserve(context, len, flags);
}

static void a_card_cuts_long_frames_up(void) {
    cambric_frames_config config = config_of(0);
    cambric_driver driver = driver_of(0);
    open_both(config_of(0), config_of(1));
    cambric_close(alice.domain);
    driver.reserve = reserve_in_order, driver.flush = cut_up, config.flags |= CAMBRIC_OFFLOAD_CHECKSUMS;
    driver.reserve_segmented = reserve_segmented, refused(config, driver, "max_segmented");
    driver.max_segmented = sizeof uncut;
    OK(cambric_open_frames(&config, &driver, blocks[0], sizeof blocks[0], &alice.domain, NULL));
    introduce();
    exchange(sizeof source);
    CHECK(segmented > 0);
}

static void frames_have_the_tag_the_class_and_the_ports_that_were_asked_for(void) {
    cambric_frames_config first = config_of(0), second = config_of(1);
    first.vlan = second.vlan = 5, first.traffic_class = 46 << 2, first.spread = 1;
    open_both(first, second);
    exchange(sizeof source);
    unsigned ports = 0;
    for (int at = 0; at < DEPTH; at++) {
        const uint8_t *frame = cards[1].frames[at];
        CHECK(frame[12] == 0x81 && frame[15] == 5);
        if (frame[17] != 0) continue;
        CHECK(frame[19] == 46 << 2);
        ports |= 1u << ((frame[38] << 8 | frame[39]) - 7000);
    }
    CHECK(ports == 3);
}

static void only_peers_with_the_same_secret_talk(void) {
    cambric_frames_config first = config_of(0), second = config_of(1);
    first.secret = second.secret = "ours";
    open_both(first, second);
    exchange(8);

    second.secret = "theirs";
    open_both(first, second);
    OK(cambric_send(alice.domain, alice.other, 0, "", 0, NULL, NULL));
    CHECK(next(&alice).status == CAMBRIC_PEER_FAILED);
}

static void a_watched_peer_that_falls_silent_is_down_after_the_timeout(void) {
    const cambric_policy policy = {.size = sizeof policy, .silence_timeout_ns = 1000000000};
    open_both(config_of(0), config_of(1));
    OK(cambric_set_policy(alice.domain, &policy));
    OK(cambric_watch(alice.domain, alice.other, 1));
    UNTIL_DONE(cambric_reach(alice.domain, alice.other));
    cambric_close(bob.domain);
    const uint64_t start_ns = clock_ns;
    const cambric_event event = next_event(&alice);
    CHECK(event.kind == CAMBRIC_EVENT_PEER_DOWN && event.fault == CAMBRIC_FAULT_SILENT);
    CHECK(clock_ns - start_ns > 900000000 && clock_ns - start_ns < 5000000000);
}

static void a_transmitted_send_waits_for_the_peer_to_have_it(void) {
    const cambric_options options = {.size = sizeof options, .flags = CAMBRIC_TRANSMITTED};
    cambric_completion done = CAMBRIC_INIT(cambric_completion);
    open_both(config_of(0), config_of(1));
    exchange(8);
    OK(cambric_send(alice.domain, alice.other, 1, source, 8, &options, NULL));
    for (int round = 0; round < 100; round++) OK(cambric_poll(alice.domain));
    EXPECT(CAMBRIC_NOT_YET, cambric_next_completion(alice.domain, &done));
    finish(&alice, CAMBRIC_KIND_SEND);
}

static void a_stall_says_at_each_end_who_is_behind(void) {
    open_both(config_of(0), config_of(1));
    for (int round = 0; round < 1000; round++) {
        cambric_inject(alice.domain, alice.other, 1, "", 0, NULL);
        poll_both();
    }
    const cambric_event sender = next_event(&alice), receiver = next_event(&bob);
    CHECK(sender.kind == CAMBRIC_EVENT_PEER_STALLED && sender.fault == CAMBRIC_FAULT_NO_CREDIT);
    CHECK(receiver.kind == CAMBRIC_EVENT_PEER_STALLED && receiver.fault == CAMBRIC_FAULT_UNEXPECTED_FULL);
}

static void a_version_1_0_configuration_has_no_limits(void) {
    cambric_frames_config config = config_of(0);
    config.size = 72;
    config.limits = (const cambric_limits *)8;
    open_both(config, config_of(1));
    exchange(8);
}

static cambric_frames_config admitting_anyone(int index) {
    cambric_frames_config config = config_of(index);
    config.flags = CAMBRIC_ADMIT_ANYONE;
    return config;
}

// Bob's successor sends Alice a message.
static void restart_bob(void) {
    EXPECT(CAMBRIC_TIMED_OUT, cambric_close(bob.domain));
    const cambric_frames_config config = admitting_anyone(1);
    bob.domain = open_with(1, &config);
    OK(cambric_insert_peer(bob.domain, "192.0.2.1:7000", &bob.other));
    OK(cambric_send(bob.domain, bob.other, 0, "", 0, NULL, NULL));
    finish(&bob, CAMBRIC_KIND_SEND);
}

static void after_a_restart_a_full_address_is_down_and_its_successor_is_a_new_peer(void) {
    open_both(admitting_anyone(0), config_of(1));
    exchange(8);
    restart_bob();
    OK(cambric_receive(alice.domain, anyone, 0, 0, target, 8, NULL, NULL));
    const cambric_peer successor = finish(&alice, CAMBRIC_KIND_RECEIVE).peer;
    const cambric_event event = next_event(&alice);
    CHECK(event.kind == CAMBRIC_EVENT_PEER_DOWN && event.fault == CAMBRIC_FAULT_RESTARTED);
    CHECK(event.peer.bits == alice.other.bits && successor.bits != alice.other.bits);
    EXPECT(CAMBRIC_PEER_FAILED, cambric_send(alice.domain, alice.other, 0, "", 0, NULL, NULL));
    alice.other = successor;
    exchange(8);
}

static void a_bare_name_follows_a_restart_once_a_post_has_failed(void) {
    open_both(admitting_anyone(0), admitting_anyone(1));
    OK(cambric_remove_peer(alice.domain, alice.other));
    OK(cambric_insert_peer(alice.domain, "192.0.2.2:7000", &alice.other));
    exchange(8);
    OK(cambric_receive(alice.domain, alice.other, 1, 0, target, 8, NULL, NULL));
    restart_bob();
    CHECK(next(&alice).fault == CAMBRIC_FAULT_RESTARTED);
    CHECK(next_event(&alice).kind == CAMBRIC_EVENT_PEER_DOWN);
    exchange(8);
    const cambric_event event = next_event(&alice);
    CHECK(event.kind == CAMBRIC_EVENT_PEER_RESTARTED && event.peer.bits == alice.other.bits);
}

static void a_callback_cannot_call_back_in(void) {
    open_both(config_of(0), config_of(1));
    reentered = &alice.domain;
    OK(cambric_poll(alice.domain));
    CHECK(!reentered);
    exchange(8);
}

void run(void) {
    profile = CAMBRIC_PROFILE_LARGE, run_suite();
    profile = CAMBRIC_PROFILE_SMALL, run_suite();
    what_cannot_work_is_refused_by_name();
    a_small_block_is_refused_with_the_size_needed();
    arp_goes_back_to_the_application_and_a_supplied_neighbour_needs_none();
    a_damaged_frame_is_counted();
    only_peers_with_the_same_secret_talk();
    after_a_restart_a_full_address_is_down_and_its_successor_is_a_new_peer();
    a_bare_name_follows_a_restart_once_a_post_has_failed();
    a_watched_peer_that_falls_silent_is_down_after_the_timeout();
    a_transmitted_send_waits_for_the_peer_to_have_it();
    a_stall_says_at_each_end_who_is_behind();
    a_version_1_0_configuration_has_no_limits();
    a_callback_cannot_call_back_in();
    profile = CAMBRIC_PROFILE_LARGE;
    a_send_waits_for_a_card_that_gathers_from_its_buffer();
    a_card_cuts_long_frames_up();
    frames_have_the_tag_the_class_and_the_ports_that_were_asked_for();
}
