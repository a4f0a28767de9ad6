// A kind of memory whose addresses fault, so that only its hooks can reach it.
#include "suite.h"

// An address with this bit is in no process's space. Without it, it is that of a bank.
static const uintptr_t OPAQUE = 1ull << 54;
static uint8_t banks[2][LONGEST];
// What the copy hooks return.
static int result;
static cambric_options on_card = CAMBRIC_INIT(cambric_options);

static void *flip(const void *address) {
    return (void *)((uintptr_t)address ^ OPAQUE);
}

static int copy_to_host(void *context, void *to, const void *from, size_t len) {
    __builtin_memcpy(to, flip(from), len);
    return *(int *)context;
}

static int copy_from_host(void *context, void *to, const void *from, size_t len) {
    __builtin_memcpy(flip(to), from, len);
    return *(int *)context;
}

static const cambric_memory_hooks HOOKS = {sizeof HOOKS, &result, copy_to_host, copy_from_host, NULL};

static void refill_first_bank(size_t len) {
    refill(len);
    __builtin_memcpy(banks[0], source, len);
}

static void messages_go_from_card_to_card(void) {
    for (size_t len = 1; len <= LONGEST; len *= 32) {
        refill_first_bank(len);
        OK(cambric_send(alice.domain, alice.other, 1, flip(banks[0]), len, &on_card, NULL));
        OK(cambric_receive(bob.domain, anyone, 1, 0, flip(banks[1]), LONGEST, &on_card, NULL));
        CHECK(finish(&bob, CAMBRIC_KIND_RECEIVE).len == len && same(source, banks[1], len));
        finish(&alice, CAMBRIC_KIND_SEND);
    }
}

static void a_region_on_the_card_is_written_and_read(void) {
    const size_t len = 100000;
    const cambric_region_options options = {
        .size = sizeof options, .rights = CAMBRIC_READABLE | CAMBRIC_WRITABLE, .memory = on_card.memory};
    cambric_region region;
    cambric_remote_region place;
    OK(cambric_register_with(bob.domain, flip(banks[1]), LONGEST, &options, &region, &place));
    refill_first_bank(len);
    OK(cambric_write(alice.domain, alice.other, &place, 3, flip(banks[0]), len, &on_card, NULL));
    CHECK(finish(&alice, CAMBRIC_KIND_WRITE).len == len && same(source, banks[1] + 3, len));
    OK(cambric_read(alice.domain, alice.other, &place, 3, flip(banks[0] + len), len, &on_card, NULL));
    CHECK(finish(&alice, CAMBRIC_KIND_READ).len == len && same(source, banks[0] + len, len));

    const uint32_t from = 1, to = 0;
    const cambric_pages pages = {sizeof pages, 1, 4096, &from, &to};
    OK(cambric_write_pages(alice.domain, alice.other, &place, 0, &pages, flip(banks[0]), len, &on_card, NULL));
    CHECK(finish(&alice, CAMBRIC_KIND_WRITE).len == 4096 && same(source + 4096, banks[1], 4096));
}

static void a_hook_that_fails_fails_its_operation(void) {
    result = 42;
    OK(cambric_inject(alice.domain, alice.other, 1, "weights", 7, NULL));
    OK(cambric_receive(bob.domain, anyone, 1, 0, flip(banks[1]), 7, &on_card, NULL));
    CHECK(next(&bob).status == CAMBRIC_DEVICE_FAILED && last_error(&bob).code == 42);
    result = 0;
    exchange(8);
}

static void peer_to_peer_cannot_be_required_of_a_device_without_it(void) {
    const cambric_policy policy = {.size = sizeof policy, .peer_to_peer = CAMBRIC_P2P_REQUIRED};
    OK(cambric_set_policy(alice.domain, &policy));
    cambric_status status = cambric_send(alice.domain, alice.other, 1, flip(banks[0]), 8, &on_card, NULL);
    if (status == CAMBRIC_OK) status = next(&alice).status;
    CHECK(status == CAMBRIC_UNSUPPORTED && last_error_says(&alice, "peer-to-peer"));
}

static void what_needs_the_cpu_refuses_the_card(void) {
    void *memory = flip(banks[0]);
    cambric_region region;
    cambric_remote_region place;
    const cambric_atomic_request request = {sizeof request, CAMBRIC_SUM, CAMBRIC_U64, 1, memory, NULL, NULL};
    OK(cambric_register(bob.domain, target, 8, CAMBRIC_WRITABLE, &region, &place));
    EXPECT(CAMBRIC_INVALID, cambric_inject(alice.domain, alice.other, 1, memory, 8, &on_card));
    EXPECT(CAMBRIC_INVALID, cambric_atomic(alice.domain, alice.other, &place, 0, &request, &on_card, NULL));
    EXPECT(CAMBRIC_INVALID, cambric_receive_many(alice.domain, anyone, 1, 0, memory, 8, 1, &on_card, NULL));

    cambric_options options = on_card;
    options.memory.bits++;
    EXPECT(CAMBRIC_STALE, cambric_send(alice.domain, alice.other, 1, memory, 8, &options, NULL));
    options.memory.bits = UINT64_MAX;
    EXPECT(CAMBRIC_STALE, cambric_send(alice.domain, alice.other, 1, memory, 8, &options, NULL));
}

void run_kinds(void) {
    static test_case *const cases[] = {
        messages_go_from_card_to_card,
        a_region_on_the_card_is_written_and_read,
        a_hook_that_fails_fails_its_operation,
        peer_to_peer_cannot_be_required_of_a_device_without_it,
        what_needs_the_cpu_refuses_the_card,
        NULL,
    };
    const cambric_memory_hooks lacking = {.size = sizeof lacking, .copy_to_host = copy_to_host};
    EXPECT(CAMBRIC_INVALID, cambric_define_memory(&lacking, &on_card.memory, NULL));
    OK(cambric_define_memory(&HOOKS, &on_card.memory, NULL));
    const cambric_limits limits = {.size = sizeof limits, .bounce_bytes = 64 << 10};
    run_cases(&limits, cases);
}

void kinds_run_out(void) {
    cambric_error error = CAMBRIC_INIT(cambric_error);
    cambric_memory_kind kind;
    for (int count = 0; cambric_define_memory(&HOOKS, &kind, &error) == CAMBRIC_OK; count++) CHECK(count < 64);
    CHECK(error.status == CAMBRIC_LIMIT_REACHED && contains(error.text, "memory kinds"));
}
