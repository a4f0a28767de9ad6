#include "suite.h"

struct side alice, bob;
const cambric_peer anyone = {0};
uint8_t source[LONGEST], target[LONGEST];

int same(const void *left, const void *right, size_t len) {
    return __builtin_memcmp(left, right, len) == 0;
}

int contains(const char *text, const char *part) {
    for (; *text; text++) {
        size_t at = 0;
        while (part[at] && text[at] == part[at]) at++;
        if (!part[at]) return 1;
    }
    return 0;
}

cambric_error last_error(const struct side *side) {
    cambric_error error = CAMBRIC_INIT(cambric_error);
    OK(cambric_last_error(side->domain, &error));
    return error;
}

int last_error_says(const struct side *side, const char *part) {
    const cambric_error error = last_error(side);
    return error.status < 0 && contains(error.text, part);
}

void poll_both(void) {
    CHECK(!is_late());
    // Either may have been closed.
    cambric_poll(alice.domain);
    cambric_poll(bob.domain);
}

cambric_completion next(const struct side *side) {
    cambric_completion done = CAMBRIC_INIT(cambric_completion);
    UNTIL_DONE(cambric_next_completion(side->domain, &done));
    return done;
}

cambric_event next_event(const struct side *side) {
    cambric_event event = CAMBRIC_INIT(cambric_event);
    UNTIL_DONE(cambric_next_event(side->domain, &event));
    return event;
}

void expect_quiet(const struct side *side) {
    cambric_completion done = CAMBRIC_INIT(cambric_completion);
    for (int round = 0; round < 1000; round++) poll_both();
    EXPECT(CAMBRIC_NOT_YET, cambric_next_completion(side->domain, &done));
}

cambric_completion finish(const struct side *side, cambric_kind kind) {
    cambric_completion done = next(side);
    CHECK(done.status == CAMBRIC_OK && done.kind == kind);
    return done;
}

static void insert(struct side *side, const struct side *other) {
    char address[CAMBRIC_ADDRESS_SIZE];
    OK(cambric_address(other->domain, anyone, address, sizeof address));
    OK(cambric_insert_peer(side->domain, address, &side->other));
}

void introduce(void) {
    insert(&alice, &bob);
    insert(&bob, &alice);
}

void refill(size_t len) {
    static uint32_t state = 1;
    for (size_t at = 0; at < len; at++) source[at] = (state = state * 1664525 + 1013904223) >> 24;
}

void exchange(size_t len) {
    refill(len);
    OK(cambric_send(alice.domain, alice.other, len, source, len, NULL, NULL));
    OK(cambric_receive(bob.domain, bob.other, len, 0, target, sizeof target, NULL, NULL));
    cambric_completion done = finish(&bob, CAMBRIC_KIND_RECEIVE);
    CHECK(done.len == len && done.tag == len && done.peer.bits == bob.other.bits);
    CHECK(same(source, target, len));
    finish(&alice, CAMBRIC_KIND_SEND);
}

cambric_domain open_domain(int index) {
    return open_limited(index, NULL);
}

void open_pair(const cambric_limits *limits) {
    alice.domain = open_limited(0, limits);
    bob.domain = open_limited(1, limits);
    introduce();
}

void close_side(const struct side *side) {
    cambric_status drained;
    while ((drained = cambric_drain(side->domain)) == CAMBRIC_NOT_YET) poll_both();
    EXPECT(drained, cambric_close(side->domain));
}

void run_cases(const cambric_limits *limits, test_case *const *cases) {
    for (; *cases; cases++) {
        open_pair(limits);
        (*cases)();
        close_side(&alice);
        close_side(&bob);
    }
}

void run_suite(void) {
    CHECK(cambric_abi_version() == CAMBRIC_ABI_VERSION);
    run_basics();
    run_serving();
    run_regions();
    run_kinds();
}
