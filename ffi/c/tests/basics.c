// Messages, remote access and the handling of mistakes.
#include "suite.h"

static void messages_arrive_whole(void) {
    exchange(0);
    for (size_t len = 1; len <= LONGEST; len *= 4) exchange(len);
}

static void options_and_masks_are_honoured(void) {
    cambric_options options = CAMBRIC_INIT(cambric_options);
    options.context = 42;
    OK(cambric_receive(bob.domain, anyone, 0x100, 0xff, target, 8, &options, NULL));
    options.flags = CAMBRIC_WITH_DATA | CAMBRIC_MORE;
    options.data = 7;
    OK(cambric_inject(alice.domain, alice.other, 0x200, "other", 5, NULL));
    OK(cambric_inject(alice.domain, alice.other, 0x1ab, "hello", 5, &options));
    cambric_completion done = finish(&bob, CAMBRIC_KIND_RECEIVE);
    CHECK(done.context == 42 && done.tag == 0x1ab && same(target, "hello", 5));
    CHECK(done.flags == CAMBRIC_WITH_DATA && done.data == 7);

    options.flags = 1u << 31;
    EXPECT(CAMBRIC_UNSUPPORTED, cambric_inject(alice.domain, alice.other, 0, "", 0, &options));
}

static void a_delivered_send_waits_for_its_receive_and_a_fence_for_that(void) {
    cambric_options options = {.size = sizeof options, .flags = CAMBRIC_DELIVERED | CAMBRIC_QUIET};
    exchange(8);
    OK(cambric_send(alice.domain, alice.other, 1, source, 8, &options, NULL));
    options.flags = CAMBRIC_FENCE, options.context = 2;
    OK(cambric_send(alice.domain, alice.other, 2, source, 8, &options, NULL));
    expect_quiet(&alice);

    OK(cambric_receive(bob.domain, anyone, 1, 0, target, 8, NULL, NULL));
    CHECK(finish(&alice, CAMBRIC_KIND_SEND).context == 2);
    expect_quiet(&alice);
}

static void a_truncated_message_gives_both_lengths(void) {
    OK(cambric_inject(alice.domain, alice.other, 1, "0123456789", 10, NULL));
    OK(cambric_receive(bob.domain, anyone, 1, 0, target, 4, NULL, NULL));
    cambric_completion done = next(&bob);
    CHECK(done.status == CAMBRIC_TRUNCATED && done.len == 4 && same(target, "0123", 4));
    const cambric_error error = last_error(&bob);
    CHECK(error.status == CAMBRIC_TRUNCATED && error.bytes == 10);
}

static void completions_come_in_batches_and_a_failure_alone(void) {
    for (uint64_t tag = 0; tag < 4; tag++) {
        OK(cambric_receive(bob.domain, anyone, tag, 0, target + 8 * tag, tag == 3 ? 4 : 8, NULL, NULL));
        OK(cambric_inject(alice.domain, alice.other, tag, source, 8, NULL));
    }
    size_t count;
    for (OK(cambric_list_pending(bob.domain, NULL, 0, &count)); count; poll_both())
        OK(cambric_list_pending(bob.domain, NULL, 0, &count));

    cambric_completion list[3] = {CAMBRIC_INIT(cambric_completion)};
    EXPECT(CAMBRIC_NOT_YET, cambric_next_completions(bob.domain, NULL, 0, &count));
    EXPECT(CAMBRIC_INVALID, cambric_next_completions(bob.domain, list, 3, NULL));
    OK(cambric_next_completions(bob.domain, list, 2, &count));
    CHECK(count == 2 && list[0].tag == 0 && list[1].tag == 1 && list[1].len == 8 && list[2].size == 0);
    OK(cambric_next_completions(bob.domain, list, 3, &count));
    CHECK(count == 1 && list[0].tag == 2 && list[0].status == CAMBRIC_OK);
    OK(cambric_next_completions(bob.domain, list, 3, &count));
    CHECK(count == 1 && list[0].status == CAMBRIC_TRUNCATED && last_error(&bob).bytes == 8);
    EXPECT(CAMBRIC_NOT_YET, cambric_next_completions(bob.domain, list, 3, &count));
    CHECK(count == 0);
}

static void receives_are_cancelled_or_time_out(void) {
    cambric_operation operation;
    OK(cambric_receive(bob.domain, anyone, 1, 0, target, 4, NULL, &operation));
    OK(cambric_cancel(bob.domain, operation));
    uint64_t sleep_ns;
    OK(cambric_prepare_wait(bob.domain, &sleep_ns));
    CHECK(sleep_ns == 0 && next(&bob).status == CAMBRIC_CANCELLED);
    EXPECT(CAMBRIC_STALE, cambric_cancel(bob.domain, operation));

    cambric_options options = CAMBRIC_INIT(cambric_options);
    options.timeout_ns = UINT64_MAX;
    OK(cambric_receive(bob.domain, anyone, 1, 0, target, 4, &options, NULL));
    options.context = options.timeout_ns = 1000000;
    OK(cambric_receive(bob.domain, anyone, 2, 0, target, 4, &options, NULL));
    cambric_completion done = next(&bob);
    CHECK(done.status == CAMBRIC_TIMED_OUT && done.context == 1000000);
}

static void regions_are_written_read_and_revoked(void) {
    static uint8_t memory[100000];
    const size_t len = sizeof memory - 3;
    cambric_region region;
    cambric_remote_region place;
    OK(cambric_register(bob.domain, memory, sizeof memory, CAMBRIC_READABLE | CAMBRIC_WRITABLE,
                        &region, &place));
    cambric_options options = {.size = sizeof options, .flags = CAMBRIC_WITH_DATA, .data = 9};
    refill(len);
    OK(cambric_write(alice.domain, alice.other, &place, 3, source, len, &options, NULL));
    finish(&alice, CAMBRIC_KIND_WRITE);
    CHECK(finish(&bob, CAMBRIC_KIND_IMMEDIATE).data == 9 && same(source, memory + 3, len));
    OK(cambric_read(alice.domain, alice.other, &place, 3, target, len, NULL, NULL));
    CHECK(finish(&alice, CAMBRIC_KIND_READ).len == len && same(source, target, len));

    OK(cambric_revoke(bob.domain, region));
    EXPECT(CAMBRIC_STALE, cambric_revoke(bob.domain, region));
    OK(cambric_read(alice.domain, alice.other, &place, 0, target, 8, NULL, NULL));
    CHECK(next(&alice).status == CAMBRIC_ACCESS_REFUSED && last_error_says(&alice, "no region"));
    EXPECT(CAMBRIC_INVALID, cambric_register(bob.domain, memory, 8, 4, &region, &place));
}

static void atomics_change_and_fetch(void) {
    static uint32_t words[2];
    words[0] = words[1] = 0;
    const uint32_t operands[] = {5, 6}, compares[] = {10, 0};
    uint32_t old[2];
    cambric_region region;
    cambric_remote_region place;
    OK(cambric_register(bob.domain, words, sizeof words, CAMBRIC_READABLE | CAMBRIC_WRITABLE,
                        &region, &place));
    cambric_atomic_request request = CAMBRIC_INIT(cambric_atomic_request);
    request.op = CAMBRIC_SUM, request.datatype = CAMBRIC_U32;
    request.count = 2, request.operands = operands;
    OK(cambric_atomic(alice.domain, alice.other, &place, 0, &request, NULL, NULL));
    finish(&alice, CAMBRIC_KIND_ATOMIC);

    request.results = old;
    OK(cambric_atomic(alice.domain, alice.other, &place, 0, &request, NULL, NULL));
    finish(&alice, CAMBRIC_KIND_ATOMIC);
    CHECK(old[0] == 5 && old[1] == 6);

    request.op = CAMBRIC_SWAP_IF_EQUAL, request.compares = compares;
    OK(cambric_atomic(alice.domain, alice.other, &place, 0, &request, NULL, NULL));
    finish(&alice, CAMBRIC_KIND_ATOMIC);
    CHECK(old[0] == 10 && old[1] == 12 && words[0] == 5 && words[1] == 12);

    request.op = 99;
    EXPECT(CAMBRIC_INVALID, cambric_atomic(alice.domain, alice.other, &place, 0, &request, NULL, NULL));
}

static void null_pointers_are_errors(void) {
    const cambric_domain domain = alice.domain;
    cambric_peer peer = alice.other;
    cambric_region region;
    cambric_remote_region place;
    OK(cambric_register(bob.domain, target, 8, CAMBRIC_WRITABLE, &region, &place));
    EXPECT(CAMBRIC_INVALID, cambric_address(domain, anyone, NULL, CAMBRIC_ADDRESS_SIZE));
    EXPECT(CAMBRIC_INVALID, cambric_insert_peer(domain, NULL, &peer));
    EXPECT(CAMBRIC_INVALID, cambric_insert_peer(domain, "127.0.0.1:7000", NULL));
    EXPECT(CAMBRIC_INVALID, cambric_prepare_wait(domain, NULL));
    EXPECT(CAMBRIC_INVALID, cambric_last_error(domain, NULL));
    EXPECT(CAMBRIC_INVALID, cambric_send(domain, peer, 0, NULL, 1, NULL, NULL));
    EXPECT(CAMBRIC_INVALID, cambric_inject(domain, peer, 0, NULL, 1, NULL));
    EXPECT(CAMBRIC_INVALID, cambric_receive(domain, peer, 0, 0, NULL, 1, NULL, NULL));
    EXPECT(CAMBRIC_INVALID, cambric_next_completion(domain, NULL));
    EXPECT(CAMBRIC_INVALID, cambric_next_event(domain, NULL));
    EXPECT(CAMBRIC_INVALID, cambric_register(domain, NULL, 8, CAMBRIC_READABLE, &region, &place));
    EXPECT(CAMBRIC_INVALID, cambric_register(domain, target, 8, CAMBRIC_READABLE, NULL, &place));
    EXPECT(CAMBRIC_INVALID, cambric_register(domain, target, 8, CAMBRIC_READABLE, &region, NULL));
    EXPECT(CAMBRIC_INVALID, cambric_write(domain, peer, NULL, 0, source, 1, NULL, NULL));
    EXPECT(CAMBRIC_INVALID, cambric_write(domain, peer, &place, 0, NULL, 1, NULL, NULL));
    EXPECT(CAMBRIC_INVALID, cambric_read(domain, peer, &place, 0, NULL, 1, NULL, NULL));
    EXPECT(CAMBRIC_INVALID, cambric_atomic(domain, peer, &place, 0, NULL, NULL, NULL));
    cambric_message message = CAMBRIC_INIT(cambric_message);
    size_t count;
    EXPECT(CAMBRIC_INVALID, cambric_peek(domain, peer, 0, 0, NULL));
    EXPECT(CAMBRIC_INVALID, cambric_claim_message(domain, peer, 0, 0, &message, NULL));
    EXPECT(CAMBRIC_INVALID, cambric_receive_many(domain, peer, 0, 0, NULL, 8, 1, NULL, NULL));
    EXPECT(CAMBRIC_INVALID, cambric_register_with(domain, target, 8, NULL, &region, &place));
    EXPECT(CAMBRIC_INVALID, cambric_open_window(bob.domain, region, 0, 8, NULL, &region, &place));
    EXPECT(CAMBRIC_INVALID, cambric_write_pages(domain, peer, &place, 0, NULL, source, 8, NULL, NULL));
    EXPECT(CAMBRIC_INVALID, cambric_open_counter(domain, NULL));
    EXPECT(CAMBRIC_INVALID, cambric_get_limits(domain, NULL));
    EXPECT(CAMBRIC_INVALID, cambric_get_policy(domain, NULL));
    EXPECT(CAMBRIC_INVALID, cambric_set_policy(domain, NULL));
    EXPECT(CAMBRIC_INVALID, cambric_get_stats(domain, NULL));
    EXPECT(CAMBRIC_INVALID, cambric_list_pending(domain, NULL, 1, &count));
    EXPECT(CAMBRIC_INVALID, cambric_list_pending(domain, NULL, 0, NULL));
    CHECK(last_error_says(&alice, "null"));
    EXPECT(CAMBRIC_INVALID, cambric_send(domain, peer, 0, source, SIZE_MAX, NULL, NULL));
    EXPECT(CAMBRIC_INVALID, cambric_send(domain, peer, 0, (void *)(SIZE_MAX - 7), 8, NULL, NULL));
    exchange(8);
}

static void text_that_does_not_fit_is_cut_and_ended(void) {
    char text[] = "xxxxx";
    EXPECT(CAMBRIC_NO_MEMORY, cambric_address(alice.domain, alice.other, text, 4));
    CHECK(text[3] == 0 && text[4] == 'x');
    for (int status = CAMBRIC_INTERNAL - 1; status <= CAMBRIC_NOT_YET; status++) {
        CHECK(contains(cambric_status_text(status), "unknown") == (status < CAMBRIC_INTERNAL));
    }
}

static void stale_and_invented_handles_are_errors(void) {
    cambric_region region;
    cambric_remote_region place;
    OK(cambric_receive(alice.domain, anyone, 0, 0, NULL, 0, NULL, NULL));
    OK(cambric_register(alice.domain, target, 8, CAMBRIC_READABLE, &region, &place));
    const uint64_t invented[] = {0, 2, 1ull << 32 | 77, UINT64_MAX - 1, UINT64_MAX};
    for (size_t at = 0; at < sizeof invented / sizeof *invented; at++) {
        const cambric_peer peer = {invented[at]};
        EXPECT(CAMBRIC_STALE, cambric_poll((cambric_domain){invented[at]}));
        EXPECT(CAMBRIC_STALE, cambric_inject(alice.domain, peer, 0, "", 0, NULL));
        EXPECT(CAMBRIC_STALE, cambric_revoke(alice.domain, (cambric_region){invented[at]}));
        EXPECT(CAMBRIC_STALE, cambric_cancel(alice.domain, (cambric_operation){invented[at]}));
        EXPECT(CAMBRIC_STALE, cambric_watch(alice.domain, peer, 1));
        EXPECT(CAMBRIC_STALE, cambric_discard(alice.domain, (cambric_claim){invented[at]}));
        EXPECT(CAMBRIC_STALE, cambric_close_counter(alice.domain, (cambric_counter){invented[at]}));
        if (!peer.bits) continue;
        const cambric_options options = {.size = sizeof options, .after = {invented[at]}};
        EXPECT(CAMBRIC_STALE, cambric_send(alice.domain, alice.other, 0, "", 0, &options, NULL));
        EXPECT(CAMBRIC_STALE, cambric_receive(alice.domain, peer, 0, 0, NULL, 0, NULL, NULL));
        EXPECT(CAMBRIC_STALE, cambric_await_message(alice.domain, peer, 0, 0, NULL, NULL));
    }
    OK(cambric_remove_peer(alice.domain, alice.other));
    EXPECT(CAMBRIC_STALE, cambric_send(alice.domain, alice.other, 0, "", 0, NULL, NULL));

    const cambric_domain closed = alice.domain;
    OK(cambric_close(closed));
    alice.domain = open_domain(0);
    EXPECT(CAMBRIC_STALE, cambric_poll(closed));
    EXPECT(CAMBRIC_STALE, cambric_close(closed));
}

static void a_later_header_works_until_it_asks_for_something_new(void) {
    struct {
        cambric_options known;
        uint64_t added;
    } options = {.known = {.size = sizeof options, .context = 5}};
    struct {
        cambric_completion known;
        uint64_t added;
    } done = {.known.size = sizeof done, .added = 77};
    OK(cambric_send(alice.domain, alice.other, 0, "", 0, &options.known, NULL));
    while (cambric_next_completion(alice.domain, &done.known) == CAMBRIC_NOT_YET) poll_both();
    CHECK(done.known.context == 5 && done.known.size == sizeof done && done.added == 77);

    options.added = 1;
    EXPECT(CAMBRIC_UNSUPPORTED, cambric_send(alice.domain, alice.other, 0, "", 0, &options.known, NULL));
    options.known.size = 0;
    EXPECT(CAMBRIC_INVALID, cambric_send(alice.domain, alice.other, 0, "", 0, &options.known, NULL));
}

static void version_1_0_structures_are_neither_read_nor_written_past_their_end(void) {
    const cambric_options options = {.size = 32, .context = 5, .after = {77}, .memory = {77}};
    cambric_completion done = {.size = 56, .operation = {77}};
    OK(cambric_send(alice.domain, alice.other, 0, "", 0, &options, NULL));
    UNTIL_DONE(cambric_next_completion(alice.domain, &done));
    CHECK(done.status == CAMBRIC_OK && done.context == 5 && done.operation.bits == 77);

    cambric_event event = {.size = 16, .status = 77};
    cambric_error error = {.size = 256, .fault = 77};
    close_side(&bob);
    UNTIL_DONE(cambric_next_event(alice.domain, &event));
    OK(cambric_last_error(alice.domain, &error));
    CHECK(event.peer.bits == alice.other.bits && event.status == 77);
    CHECK(error.status == CAMBRIC_PEER_FAILED && error.fault == 77);
    bob.domain = open_domain(1);
}

static void a_peer_that_leaves_is_an_event_and_fails_its_operations(void) {
    exchange(8);
    OK(cambric_receive(alice.domain, alice.other, 1, 0, target, 8, NULL, NULL));
    UNTIL_DONE(cambric_drain(bob.domain));
    OK(cambric_close(bob.domain));
    const cambric_completion done = next(&alice);
    CHECK(done.status == CAMBRIC_PEER_FAILED && done.fault == CAMBRIC_FAULT_CLOSED);
    cambric_event event = CAMBRIC_INIT(cambric_event);
    OK(cambric_next_event(alice.domain, &event));
    CHECK(event.kind == CAMBRIC_EVENT_PEER_DOWN && event.peer.bits == alice.other.bits);
    CHECK(last_error_says(&alice, "the peer closed") && last_error(&alice).fault == CAMBRIC_FAULT_CLOSED);
    EXPECT(CAMBRIC_NOT_YET, cambric_next_event(alice.domain, &event));
    bob.domain = open_domain(1);
}

void run_basics(void) {
    static test_case *const cases[] = {
        messages_arrive_whole,
        options_and_masks_are_honoured,
        a_delivered_send_waits_for_its_receive_and_a_fence_for_that,
        a_truncated_message_gives_both_lengths,
        completions_come_in_batches_and_a_failure_alone,
        receives_are_cancelled_or_time_out,
        regions_are_written_read_and_revoked,
        atomics_change_and_fetch,
        null_pointers_are_errors,
        text_that_does_not_fit_is_cut_and_ended,
        stale_and_invented_handles_are_errors,
        a_later_header_works_until_it_asks_for_something_new,
        version_1_0_structures_are_neither_read_nor_written_past_their_end,
        a_peer_that_leaves_is_an_event_and_fails_its_operations,
        NULL,
    };
    run_cases(NULL, cases);
}
