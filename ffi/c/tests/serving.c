// What a server needs: claims, multi-receive, watching, limits, statistics and an end in good order.
#include "suite.h"

static cambric_message claim_from_alice(uint64_t tag, cambric_claim *claim) {
    cambric_message message = CAMBRIC_INIT(cambric_message);
    UNTIL_DONE(cambric_claim_message(bob.domain, bob.other, tag, 0, &message, claim));
    return message;
}

static void a_message_is_awaited_peeked_at_claimed_and_received(void) {
    cambric_message message = CAMBRIC_INIT(cambric_message);
    cambric_options options = {.size = sizeof options, .context = 3, .data = 9};
    EXPECT(CAMBRIC_NOT_YET, cambric_peek(bob.domain, anyone, 0, UINT64_MAX, &message));
    OK(cambric_await_message(bob.domain, anyone, 0, UINT64_MAX, &options, NULL));
    refill(LONGEST);
    options.flags = CAMBRIC_WITH_DATA;
    OK(cambric_send(alice.domain, alice.other, 7, source, LONGEST, &options, NULL));
    CHECK(finish(&bob, CAMBRIC_KIND_AWAITED).context == 3);

    EXPECT(CAMBRIC_NOT_YET, cambric_peek(bob.domain, anyone, 6, 0, &message));
    OK(cambric_peek(bob.domain, anyone, 6, 1, &message));
    CHECK(message.peer.bits == bob.other.bits && message.tag == 7 && message.len == LONGEST);
    CHECK(message.flags == CAMBRIC_WITH_DATA && message.data == 9);

    cambric_claim claim;
    CHECK(claim_from_alice(7, &claim).len == LONGEST);
    EXPECT(CAMBRIC_NOT_YET, cambric_peek(bob.domain, anyone, 7, 0, &message));
    EXPECT(CAMBRIC_INVALID, cambric_receive_claimed(bob.domain, claim, NULL, LONGEST, NULL, NULL));
    cambric_operation operation;
    OK(cambric_receive_claimed(bob.domain, claim, target, LONGEST, NULL, &operation));
    CHECK(finish(&bob, CAMBRIC_KIND_RECEIVE).operation.bits == operation.bits);
    CHECK(same(source, target, LONGEST));
    EXPECT(CAMBRIC_STALE, cambric_discard(bob.domain, claim));
    finish(&alice, CAMBRIC_KIND_SEND);
}

static void a_discarded_message_frees_its_sender(void) {
    cambric_claim claim;
    OK(cambric_send(alice.domain, alice.other, 7, source, LONGEST, NULL, NULL));
    claim_from_alice(7, &claim);
    expect_quiet(&alice);
    OK(cambric_discard(bob.domain, claim));
    finish(&alice, CAMBRIC_KIND_SEND);
    expect_quiet(&bob);
}

static void many_messages_fill_one_room(void) {
    cambric_operation operation;
    OK(cambric_receive_many(bob.domain, anyone, 0, UINT64_MAX, target, 20, 6, NULL, &operation));
    for (uint64_t tag = 0; tag < 3; tag++) {
        OK(cambric_inject(alice.domain, alice.other, tag, &"abcdefg"[tag], 5, NULL));
        const cambric_completion done = finish(&bob, CAMBRIC_KIND_RECEIVE);
        CHECK(done.tag == tag && done.offset == 5 * tag && done.len == 5);
        CHECK(done.operation.bits == operation.bits);
    }
    CHECK(finish(&bob, CAMBRIC_KIND_ROOM_RELEASED).len == 15 && same(target, "abcdebcdefcdefg", 15));
}

static void a_transmitted_send_needs_no_receive_unless_it_is_to_be_delivered_too(void) {
    cambric_options options = {.size = sizeof options, .flags = CAMBRIC_TRANSMITTED};
    exchange(8);
    OK(cambric_send(alice.domain, alice.other, 1, source, 8, &options, NULL));
    finish(&alice, CAMBRIC_KIND_SEND);

    options.flags |= CAMBRIC_DELIVERED;
    OK(cambric_send(alice.domain, alice.other, 2, source, 8, &options, NULL));
    expect_quiet(&alice);
    OK(cambric_receive(bob.domain, anyone, 2, 0, target, 8, NULL, NULL));
    finish(&alice, CAMBRIC_KIND_SEND);
}

static void a_watched_peer_that_leaves_is_an_event_with_its_cause(void) {
    OK(cambric_watch(alice.domain, alice.other, 1));
    UNTIL_DONE(cambric_reach(alice.domain, alice.other));
    UNTIL_DONE(cambric_reach(bob.domain, bob.other));
    close_side(&bob);
    const cambric_event event = next_event(&alice);
    CHECK(event.kind == CAMBRIC_EVENT_PEER_DOWN && event.peer.bits == alice.other.bits);
    CHECK(event.status == CAMBRIC_PEER_FAILED && event.fault == CAMBRIC_FAULT_CLOSED);
    OK(cambric_watch(alice.domain, alice.other, 0));
    bob.domain = open_domain(1);
}

static void a_drain_and_a_close_that_could_not_deliver_say_so(void) {
    exchange(8);
    OK(cambric_send(alice.domain, alice.other, 1, source, LONGEST, NULL, NULL));
    EXPECT(CAMBRIC_NOT_YET, cambric_drain_within(alice.domain, 20000000));
    EXPECT(CAMBRIC_INVALID, cambric_send(alice.domain, alice.other, 1, source, 8, NULL, NULL));
    uint64_t sleep_ns;
    OK(cambric_prepare_wait(alice.domain, &sleep_ns));
    CHECK(sleep_ns <= 20000000);
    while (cambric_drain_within(alice.domain, 20000000) == CAMBRIC_NOT_YET) poll_both();
    EXPECT(CAMBRIC_TIMED_OUT, cambric_drain(alice.domain));
    EXPECT(CAMBRIC_TIMED_OUT, cambric_close(alice.domain));
    EXPECT(CAMBRIC_STALE, cambric_poll(alice.domain));

    // Nobody told Bob, who would wait for Alice in vain.
    cambric_drain_within(bob.domain, 0);
    cambric_close(bob.domain);
    open_pair(NULL);
}

static void a_drain_in_time_delivers_everything(void) {
    refill(LONGEST);
    OK(cambric_send(alice.domain, alice.other, 1, source, LONGEST, NULL, NULL));
    OK(cambric_receive(bob.domain, anyone, 1, 0, target, LONGEST, NULL, NULL));
    UNTIL_DONE(cambric_drain_within(alice.domain, 60000000000));
    OK(cambric_close(alice.domain));
    CHECK(finish(&bob, CAMBRIC_KIND_RECEIVE).len == LONGEST && same(source, target, LONGEST));
    alice.domain = open_domain(0);
}

static void a_policy_reads_back_and_zero_is_the_default(void) {
    cambric_policy usual = CAMBRIC_INIT(cambric_policy), found = usual;
    cambric_policy policy = {
        .size = sizeof policy,
        .flags = CAMBRIC_FAIL_FAST | CAMBRIC_KEEP_RECEIVES,
        .peer_to_peer = CAMBRIC_P2P_DISABLED,
        .silence_timeout_ns = UINT64_MAX,
        .connect_timeout_ns = UINT64_MAX,
        .retry_after_ns = 5,
    };
    OK(cambric_get_policy(alice.domain, &usual));
    OK(cambric_set_policy(alice.domain, &policy));
    OK(cambric_get_policy(alice.domain, &found));
    CHECK(same(&found, &policy, sizeof policy));
    exchange(8);

    policy = (cambric_policy)CAMBRIC_INIT(cambric_policy);
    OK(cambric_set_policy(alice.domain, &policy));
    OK(cambric_get_policy(alice.domain, &found));
    CHECK(same(&found, &usual, sizeof usual) && usual.flags == 0 && usual.silence_timeout_ns > 0);
    policy.peer_to_peer = 3;
    EXPECT(CAMBRIC_INVALID, cambric_set_policy(alice.domain, &policy));
    policy.flags = 1u << 31;
    EXPECT(CAMBRIC_UNSUPPORTED, cambric_set_policy(alice.domain, &policy));
}

static void the_pending_list_says_what_each_operation_waits_for(void) {
    // As a later header would have them.
    static struct {
        cambric_pending known;
        uint64_t added;
    } list[3];
    list[0].known.size = sizeof list[0];
    list[2].known.context = list[0].added = 77;
    cambric_options options = {.size = sizeof options, .context = 1};
    size_t count;
    exchange(8);
    OK(cambric_receive(alice.domain, alice.other, 5, 0, target, 8, &options, NULL));
    options.context = 2;
    OK(cambric_send(alice.domain, alice.other, 6, source, LONGEST, &options, NULL));
    expect_quiet(&alice);
    OK(cambric_list_pending(alice.domain, NULL, 0, &count));
    CHECK(count == 2);
    OK(cambric_list_pending(alice.domain, &list[0].known, 3, &count));
    CHECK(count == 2 && list[0].added == 77 && list[2].known.context == 77);

    const int is_swapped = list[0].known.context == 2;
    const cambric_pending *receive = &list[is_swapped].known, *send = &list[!is_swapped].known;
    CHECK(receive->kind == CAMBRIC_KIND_RECEIVE && receive->awaits == CAMBRIC_AWAITS_MESSAGE);
    CHECK(receive->tag == 5 && receive->peer.bits == alice.other.bits);
    CHECK(send->kind == CAMBRIC_KIND_SEND && send->awaits == CAMBRIC_AWAITS_RECEIVE);
    CHECK(send->context == 2 && contains(send->text, "matching receive"));

    list[1].known.context = 77;
    OK(cambric_list_pending(alice.domain, &list[0].known, 1, &count));
    CHECK(count == 2 && list[1].known.context == 77);
    OK(cambric_receive(bob.domain, anyone, 6, 0, target, LONGEST, NULL, NULL));
    finish(&alice, CAMBRIC_KIND_SEND);
}

static const cambric_limits TIGHT = {.size = sizeof TIGHT, .receives = 2, .inject_bytes = 64, .counters = 1};

static void limits_hold_and_statistics_show_them(void) {
    cambric_limits limits = CAMBRIC_INIT(cambric_limits);
    OK(cambric_get_limits(bob.domain, &limits));
    CHECK(limits.receives == 2 && limits.inject_bytes == 64 && limits.sends >= 4);
    EXPECT(CAMBRIC_LIMIT_REACHED, cambric_inject(alice.domain, alice.other, 0, source, 65, NULL));
    cambric_counter counter;
    OK(cambric_open_counter(bob.domain, &counter));
    EXPECT(CAMBRIC_LIMIT_REACHED, cambric_open_counter(bob.domain, &counter));

    exchange(1000);
    cambric_operation operation;
    OK(cambric_receive(bob.domain, anyone, 1, 0, target, 8, NULL, NULL));
    OK(cambric_receive(bob.domain, anyone, 2, 0, target, 8, NULL, &operation));
    EXPECT(CAMBRIC_BUSY, cambric_receive(bob.domain, anyone, 3, 0, target, 8, NULL, NULL));
    OK(cambric_cancel(bob.domain, operation));
    CHECK(next(&bob).status == CAMBRIC_CANCELLED);

    cambric_stats stats = CAMBRIC_INIT(cambric_stats);
    OK(cambric_get_stats(bob.domain, &stats));
    CHECK(stats.receives.in_use == 1 && stats.receives.high_water == 2 && stats.receives.limit == 2);
    CHECK(stats.peers.in_use == 1 && stats.cancelled == 1 && stats.timed_out == 0);
    CHECK(stats.bytes_received >= 1000 && stats.bytes_sent < 1000 && stats.packets_received > 0);
}

void run_serving(void) {
    static test_case *const cases[] = {
        a_message_is_awaited_peeked_at_claimed_and_received,
        a_discarded_message_frees_its_sender,
        many_messages_fill_one_room,
        a_transmitted_send_needs_no_receive_unless_it_is_to_be_delivered_too,
        a_watched_peer_that_leaves_is_an_event_with_its_cause,
        a_drain_and_a_close_that_could_not_deliver_say_so,
        a_drain_in_time_delivers_everything,
        a_policy_reads_back_and_zero_is_the_default,
        the_pending_list_says_what_each_operation_waits_for,
        NULL,
    };
    run_cases(NULL, cases);
    run_cases(&TIGHT, (test_case *[]){limits_hold_and_statistics_show_them, NULL});
}
