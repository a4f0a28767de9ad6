// The suite on shared memory, UDP and TCP, and the calls that only the hosted library has.
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "suite.h"

enum { PATIENCE_SECONDS = 60 };

static const char *transport;
static time_t deadline;

_Noreturn void fail(const char *file, int line, const char *what) {
    fprintf(stderr, "%s:%d: with %s, this does not hold: %s\n", file, line, transport, what);
    exit(1);
}

cambric_domain open_domain(int index) {
    (void)index;
    cambric_domain domain;
    OK(cambric_open((const char *[]){transport, "bind=127.0.0.1", NULL}, &domain, NULL));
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
    CHECK(error.status == CAMBRIC_INVALID && contains(error.text, "transport"));
    EXPECT(CAMBRIC_INVALID, cambric_open((const char *[]){"udp", NULL}, &domain, &error));
    CHECK(contains(error.text, "NAME=VALUE"));
    EXPECT(CAMBRIC_INVALID, cambric_open((const char *[]){transport, NULL}, NULL, NULL));
}

static void a_sleeper_is_woken_by_a_message(void) {
    alice.domain = open_domain(0), bob.domain = open_domain(1);
    introduce();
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

int main(void) {
    const char *transports[] = {"transport=shm", "transport=udp", "transport=tcp"};
    for (int at = 0; at < 3; at++) {
        transport = transports[at];
        run_suite();
        a_sleeper_is_woken_by_a_message();
    }
    wrong_settings_are_named();
    puts("hosted: passed");
}
