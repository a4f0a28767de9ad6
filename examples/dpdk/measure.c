// Latency and rate of 8-byte messages. Each carries its number, which the follower checks, and the
// last of each round is answered.
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "roles.h"

enum { WINDOW = 64, ROUNDS_PER_BATCH = 64, MAX_BATCHES = 1 << 16 };
enum tag { COUNT, ANSWER, STOP };

struct leader {
    cambric_domain domain;
    cambric_peer follower;
    uint64_t sent;
};

static double seconds_now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static void verify(uint64_t number, uint64_t expected) {
    if (number == expected) return;
    fputs("a message was lost, repeated or changed\n", stderr);
    exit(1);
}

static void tell(cambric_domain domain, cambric_peer to, enum tag tag, uint64_t number) {
    static const cambric_options more = {.size = sizeof more, .flags = CAMBRIC_MORE};
    const cambric_options *options = tag == COUNT ? &more : NULL;
    cambric_status status;
    while ((status = cambric_inject(domain, to, tag, &number, sizeof number, options)) == CAMBRIC_BUSY) {
        cambric_poll(domain);
    }
    must(domain, status);
}

static void expect(cambric_domain domain, cambric_peer from, uint64_t *room) {
    const cambric_options options = {.size = sizeof options, .context = (uintptr_t)room};
    must(domain, cambric_receive(domain, from, 0, UINT64_MAX, room, sizeof *room, &options, NULL));
}

int follow(cambric_domain domain) {
    static _Thread_local uint64_t rooms[2 * WINDOW];
    const cambric_peer anyone = {0};
    for (int at = 0; at < 2 * WINDOW; at++) expect(domain, anyone, &rooms[at]);
    cambric_completion list[WINDOW] = {CAMBRIC_INIT(cambric_completion)};
    for (uint64_t number = 0;;) {
        size_t count;
        while (must(domain, cambric_next_completions(domain, list, WINDOW, &count)) == CAMBRIC_NOT_YET) cambric_poll(domain);
        for (const cambric_completion *done = list; done < list + count; done++) {
            must(domain, done->status);
            uint64_t *room = (uint64_t *)(uintptr_t)done->context;
            verify(*room, ++number);
            if (done->tag != COUNT) tell(domain, done->peer, ANSWER, number);
            if (done->tag == STOP) return leave(domain);
            expect(domain, anyone, room);
        }
    }
}

static void run_round(struct leader *leader, int messages, enum tag last) {
    uint64_t answer;
    expect(leader->domain, leader->follower, &answer);
    while (messages--) tell(leader->domain, leader->follower, messages ? COUNT : last, ++leader->sent);
    next(leader->domain);
    verify(answer, leader->sent);
}

static int compare(const void *left, const void *right) {
    double difference = *(const double *)left - *(const double *)right;
    return (difference > 0) - (difference < 0);
}

static void run_one(void *leader) {
    run_round(leader, 1, ANSWER);
}

static void run_window(void *leader) {
    run_round(leader, WINDOW, ANSWER);
}

double time_rounds(void (*round)(void *), void *context, double seconds) {
    static _Thread_local double times[MAX_BATCHES];
    int batches = 0;
    double start = seconds_now(), end = start + seconds;
    do {
        for (int count = 0; count < ROUNDS_PER_BATCH; count++) round(context);
        double now = seconds_now();
        times[batches++] = (now - start) / ROUNDS_PER_BATCH;
        start = now;
    } while (start < end && batches < MAX_BATCHES);
    qsort(times, batches, sizeof *times, compare);
    return times[batches / 2];
}

int lead(cambric_domain domain, const char *address, double seconds) {
    struct leader leader = {.domain = domain};
    must(domain, cambric_insert_peer(domain, address, &leader.follower));
    run_round(&leader, WINDOW, ANSWER);
    double latency = time_rounds(run_one, &leader, seconds) / 2;
    double rate = WINDOW / time_rounds(run_window, &leader, seconds);
    run_round(&leader, 1, STOP);
    printf("latency %.3f us, rate %.2f Mmsg/s\n", latency * 1e6, rate / 1e6);
    return leave(domain);
}
