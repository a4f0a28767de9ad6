// Windows, paged writes and counters.
#include "suite.h"

enum { PAGE = 4096 };

static cambric_fault write_from_alice(const cambric_remote_region *place, uint64_t offset, size_t len) {
    const cambric_status status = cambric_write(alice.domain, alice.other, place, offset, source, len, NULL, NULL);
    if (status == CAMBRIC_ACCESS_REFUSED) return last_error(&alice).fault;
    OK(status);
    const cambric_completion done = next(&alice);
    EXPECT(done.fault ? CAMBRIC_ACCESS_REFUSED : CAMBRIC_OK, done.status);
    return done.fault;
}

static void a_window_lends_part_of_a_closed_region(void) {
    cambric_region_options options = CAMBRIC_INIT(cambric_region_options);
    cambric_region region, window;
    cambric_remote_region whole, part;
    OK(cambric_register_with(bob.domain, target, 3 * PAGE, &options, &region, &whole));
    options.rights = CAMBRIC_WRITABLE;
    EXPECT(CAMBRIC_INVALID, cambric_open_window(bob.domain, region, PAGE, SIZE_MAX, &options, &window, &part));
    OK(cambric_open_window(bob.domain, region, PAGE, PAGE, &options, &window, &part));
    refill(PAGE);
    EXPECT(CAMBRIC_FAULT_NONE, write_from_alice(&part, 0, PAGE));
    CHECK(same(source, target + PAGE, PAGE));
    EXPECT(CAMBRIC_FAULT_RANGE, write_from_alice(&part, 1, PAGE));
    EXPECT(CAMBRIC_FAULT_RIGHTS, write_from_alice(&whole, 0, 8));

    EXPECT(CAMBRIC_IN_USE, cambric_revoke(bob.domain, region));
    OK(cambric_revoke(bob.domain, window));
    EXPECT(CAMBRIC_FAULT_NO_REGION, write_from_alice(&part, 0, 8));
    const cambric_options fence = {.size = sizeof fence, .flags = CAMBRIC_FENCE};
    OK(cambric_write(alice.domain, alice.other, &part, 0, source, 8, NULL, NULL));
    OK(cambric_send(alice.domain, alice.other, 1, source, 8, &fence, NULL));
    EXPECT(CAMBRIC_ACCESS_REFUSED, next(&alice).status);
    EXPECT(CAMBRIC_CANCELLED, next(&alice).status);
    OK(cambric_revoke(bob.domain, region));
}

static void pages_land_in_their_places_and_are_tallied(void) {
    const cambric_policy policy = {.size = sizeof policy, .flags = CAMBRIC_TALLY_IMMEDIATES};
    EXPECT(CAMBRIC_INVALID, cambric_expect_immediates(bob.domain, anyone, 5, 3, NULL, NULL));
    OK(cambric_set_policy(bob.domain, &policy));
    OK(cambric_expect_immediates(bob.domain, bob.other, 5, 3, NULL, NULL));
    cambric_region region;
    cambric_remote_region place;
    OK(cambric_register(bob.domain, target, 8 * PAGE, CAMBRIC_WRITABLE, &region, &place));

    const uint32_t from[] = {0, 3, 1}, to[] = {6, 0, 2};
    cambric_pages pages = {sizeof pages, 3, PAGE, from, to};
    const cambric_options options = {.size = sizeof options, .flags = CAMBRIC_WITH_DATA, .data = 5};
    refill(4 * PAGE);
    OK(cambric_write_pages(alice.domain, alice.other, &place, 1, &pages, source, 4 * PAGE, &options, NULL));
    CHECK(finish(&bob, CAMBRIC_KIND_TALLY).len == 3 * PAGE);
    for (int at = 0; at < 3; at++) CHECK(same(source + from[at] * PAGE, target + 1 + to[at] * PAGE, PAGE));
    CHECK(finish(&alice, CAMBRIC_KIND_WRITE).len == 3 * PAGE);

    CHECK(cambric_write_pages(alice.domain, alice.other, &place, 0, &pages, source, 3 * PAGE, NULL, NULL) < 0);
    pages.to = (const uint32_t *)((uintptr_t)to + 1);
    EXPECT(CAMBRIC_INVALID, cambric_write_pages(alice.domain, alice.other, &place, 0, &pages, source, 4 * PAGE, NULL, NULL));
    CHECK(last_error_says(&alice, "aligned"));
}

static cambric_count read_counter(const struct side *side, cambric_counter counter) {
    cambric_count count;
    OK(cambric_read_counter(side->domain, counter, &count));
    return count;
}

static void counted_writes_start_a_send_that_waits_for_them(void) {
    cambric_region_options counted = {.size = sizeof counted, .rights = CAMBRIC_WRITABLE, .counter = {77}};
    cambric_region region;
    cambric_remote_region place;
    EXPECT(CAMBRIC_STALE, cambric_register_with(bob.domain, target, 16, &counted, &region, &place));
    OK(cambric_open_counter(bob.domain, &counted.counter));
    OK(cambric_register_with(bob.domain, target, 16, &counted, &region, &place));
    const cambric_options options = {.size = sizeof options, .after = counted.counter, .threshold = 2};
    OK(cambric_send(bob.domain, bob.other, 1, "both", 4, &options, NULL));
    OK(cambric_receive(alice.domain, anyone, 1, 0, target + 16, 4, NULL, NULL));

    EXPECT(CAMBRIC_FAULT_NONE, write_from_alice(&place, 0, 8));
    expect_quiet(&alice);
    CHECK(read_counter(&bob, counted.counter).successes == 1);
    cambric_pending pending = CAMBRIC_INIT(cambric_pending);
    size_t count;
    OK(cambric_list_pending(bob.domain, &pending, 1, &count));
    CHECK(count == 1 && pending.awaits == CAMBRIC_AWAITS_THRESHOLD && pending.amount == 2);

    const cambric_options quiet = {.size = sizeof quiet, .flags = CAMBRIC_QUIET};
    OK(cambric_write(alice.domain, alice.other, &place, 8, source, 8, &quiet, NULL));
    CHECK(finish(&alice, CAMBRIC_KIND_RECEIVE).len == 4 && same(target + 16, "both", 4));
    EXPECT(CAMBRIC_IN_USE, cambric_close_counter(bob.domain, counted.counter));
    OK(cambric_revoke(bob.domain, region));
    OK(cambric_close_counter(bob.domain, counted.counter));
}

static void a_counter_counts_its_kinds_of_operation_from_when_it_is_told_to(void) {
    cambric_counter sent, received;
    exchange(8);
    OK(cambric_open_counter(alice.domain, &sent));
    OK(cambric_open_counter(bob.domain, &received));
    EXPECT(CAMBRIC_UNSUPPORTED, cambric_count_operations(alice.domain, sent, 16));
    OK(cambric_count_operations(alice.domain, sent, CAMBRIC_COUNT_SENDS | CAMBRIC_COUNT_WRITES));
    EXPECT(CAMBRIC_INVALID, cambric_count_operations(alice.domain, sent, CAMBRIC_COUNT_SENDS));
    OK(cambric_count_operations(bob.domain, received, CAMBRIC_COUNT_RECEIVES));
    exchange(8);
    OK(cambric_inject(alice.domain, alice.other, 1, "too long", 8, NULL));
    OK(cambric_receive(bob.domain, anyone, 1, 0, target, 1, NULL, NULL));
    CHECK(next(&bob).status == CAMBRIC_TRUNCATED);
    expect_quiet(&alice);
    CHECK(read_counter(&alice, sent).successes == 2 && read_counter(&alice, sent).errors == 0);
    CHECK(read_counter(&bob, received).successes == 1 && read_counter(&bob, received).errors == 1);
}

static void a_counter_is_set_and_added_to(void) {
    cambric_counter counter;
    OK(cambric_open_counter(bob.domain, &counter));
    OK(cambric_add_to_counter(bob.domain, counter, (cambric_count){100, 100}));
    OK(cambric_set_counter(bob.domain, counter, (cambric_count){5, 1}));
    OK(cambric_add_to_counter(bob.domain, counter, (cambric_count){2, 3}));
    const cambric_count count = read_counter(&bob, counter);
    CHECK(count.successes == 7 && count.errors == 4);
}

void run_regions(void) {
    static test_case *const cases[] = {
        a_window_lends_part_of_a_closed_region,
        pages_land_in_their_places_and_are_tallied,
        counted_writes_start_a_send_that_waits_for_them,
        a_counter_counts_its_kinds_of_operation_from_when_it_is_told_to,
        a_counter_is_set_and_added_to,
        NULL,
    };
    run_cases(NULL, cases);
}
