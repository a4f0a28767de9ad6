// The suite on shared memory, UDP and TCP, and the calls that only the hosted library has.
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "suite.h"

enum { PATIENCE_SECONDS = 60 };

static const char *transport;
static time_t deadline;

_Noreturn void fail(const char *file, int line, const char *what) {
    fprintf(stderr, "%s:%d: with %s, this does not hold: %s\n", file, line, transport, what);
    exit(1);
}

cambric_domain open_limited(int index, const cambric_limits *limits) {
    (void)index;
    cambric_domain domain;
    const char *settings[] = {transport, contains(transport, "shm") ? NULL : "bind=127.0.0.1", NULL};
    OK(cambric_open_with_limits(settings, limits, &domain, NULL));
    deadline = time(NULL) + PATIENCE_SECONDS;
    return domain;
}

int is_late(void) {
    return time(NULL) > deadline;
}

static void wrong_settings_are_named(void) {
    cambric_error error = CAMBRIC_INIT(cambric_error);
    cambric_domain domain;
    EXPECT(CAMBRIC_INVALID, cambric_open((const char *[]){"transport=pigeon", NULL}, &domain, &error));
    CHECK(error.status == CAMBRIC_INVALID && contains(error.text, "transport") && !contains(error.text, "transport: "));
    EXPECT(CAMBRIC_INVALID, cambric_open((const char *[]){transport, "kee=hush", NULL}, &domain, &error));
    CHECK(contains(error.text, "kee") && !contains(error.text, "hush"));
    EXPECT(CAMBRIC_INVALID, cambric_open((const char *[]){"udp", NULL}, &domain, &error));
    CHECK(contains(error.text, "NAME=VALUE"));
    EXPECT(CAMBRIC_INVALID, cambric_open((const char *[]){transport, NULL}, NULL, NULL));
    const cambric_limits limits = {.size = sizeof limits, .sends = UINT32_MAX};
    EXPECT(CAMBRIC_INVALID, cambric_open_with_limits((const char *[]){transport, NULL}, &limits, &domain, &error));
    CHECK(contains(error.text, "limit"));
}

static void a_sleeper_is_woken_by_a_message(void) {
    exchange(8);
    OK(cambric_receive(bob.domain, bob.other, 1, 0, NULL, 0, NULL, NULL));
    EXPECT(CAMBRIC_NOT_YET, cambric_wait(bob.domain, 1000000));

    struct pollfd watch = {.events = POLLIN};
    OK(cambric_wait_descriptor(bob.domain, &watch.fd));
    for (uint64_t sleep_ns = 0; sleep_ns == 0; CHECK(!is_late())) {
        OK(cambric_poll(bob.domain));
        OK(cambric_prepare_wait(bob.domain, &sleep_ns));
    }
    OK(cambric_inject(alice.domain, alice.other, 1, NULL, 0, NULL));
    OK(cambric_poll(alice.domain));
    CHECK(poll(&watch, 1, 1000 * PATIENCE_SECONDS) == 1);
    OK(cambric_wait(bob.domain, UINT64_MAX));
    CHECK(next(&bob).tag == 1);
}

static void a_sleeper_is_woken_by_a_counter(void) {
    cambric_region_options options = {.size = sizeof options, .rights = CAMBRIC_WRITABLE};
    cambric_region region;
    cambric_remote_region place;
    exchange(8);
    OK(cambric_open_counter(bob.domain, &options.counter));
    OK(cambric_register_with(bob.domain, target, 8, &options, &region, &place));
    EXPECT(CAMBRIC_NOT_YET, cambric_wait_counter(bob.domain, options.counter, 1, 1000000));
    OK(cambric_write(alice.domain, alice.other, &place, 0, "12345678", 8, NULL, NULL));
    OK(cambric_poll(alice.domain));
    OK(cambric_wait_counter(bob.domain, options.counter, 1, PATIENCE_SECONDS * 1000000000ull));
    CHECK(same(target, "12345678", 8));
}

static void a_sleeper_is_woken_by_the_end_of_draining_or_its_deadline(void) {
    const cambric_domain idle = open_domain(0);
    OK(cambric_drain(idle));
    OK(cambric_wait(idle, UINT64_MAX));
    OK(cambric_close(idle));

    exchange(8);
    OK(cambric_send(alice.domain, alice.other, 1, source, LONGEST, NULL, NULL));
    EXPECT(CAMBRIC_NOT_YET, cambric_drain_within(alice.domain, 20000000));
    EXPECT(CAMBRIC_NOT_YET, cambric_wait(alice.domain, UINT64_MAX));
    EXPECT(CAMBRIC_TIMED_OUT, cambric_drain(alice.domain));
}

static void a_forked_child_that_closes_hangs_up_on_nobody(void) {
    exchange(8);
    const pid_t child = fork();
    if (child == 0) _exit(cambric_close(alice.domain) != CAMBRIC_OK);
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    expect_quiet(&bob);
    cambric_event event = CAMBRIC_INIT(cambric_event);
    EXPECT(CAMBRIC_NOT_YET, cambric_next_event(bob.domain, &event));
    exchange(8);
}

static void a_dial_waits_for_a_late_starter_as_long_as_the_policy_says(void) {
    cambric_policy policy = {.size = sizeof policy, .connect_timeout_ns = UINT64_MAX};
    char name[64];
    snprintf(name, sizeof name, "shm:nobody-%d", getpid());
    OK(cambric_set_policy(alice.domain, &policy));
    OK(cambric_insert_peer(alice.domain, name, &alice.other));
    OK(cambric_send(alice.domain, alice.other, 0, "", 0, NULL, NULL));
    EXPECT(CAMBRIC_NOT_YET, cambric_wait(alice.domain, 50000000));
    policy.flags = CAMBRIC_FAIL_FAST;
    OK(cambric_set_policy(alice.domain, &policy));
    CHECK(next(&alice).fault == CAMBRIC_FAULT_UNREACHABLE);
}

int main(void) {
    static test_case *const cases[] = {
        a_sleeper_is_woken_by_a_message,
        a_sleeper_is_woken_by_a_counter,
        a_sleeper_is_woken_by_the_end_of_draining_or_its_deadline,
        a_forked_child_that_closes_hangs_up_on_nobody,
        NULL,
    };
    const char *transports[] = {"transport=shm", "transport=udp", "transport=tcp"};
    for (int at = 0; at < 3; at++) {
        transport = transports[at];
        run_suite();
        run_cases(NULL, cases);
    }
    transport = transports[0];
    run_cases(NULL, (test_case *[]){a_dial_waits_for_a_late_starter_as_long_as_the_policy_says, NULL});
    wrong_settings_are_named();
    kinds_run_out();
    puts("hosted: passed");
}
