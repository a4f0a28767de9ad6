#include "method.h"

#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { PLAN_TAG = 1, REPLY_TAG = 2, KEY_TAG = 3, DATA_TAG = 256 };
enum { MATCH_DEPTH = 10000, MAX_SAMPLES = 1 << 20, COLD_BYTES = 64 << 20, CACHE_LINE = 64 };
enum { SENDS_EACH = 8, BURST_LEN = 3, POLLS_PER_YIELD = 64 };
static const double BATCH_SECONDS = 0.004, QUIET_SECONDS = 0.025, BURST_WORK_SECONDS = 0.001;

/* The leader announces each batch. No rounds means that the test is over. */
struct plan {
    uint64_t rounds, seed;
};

/* Buffers that are used in turn. */
struct buffers {
    uint8_t **all;
    size_t count, turn;
};

struct end {
    struct link *link, **crowd;
    struct workload workload;
    size_t window;
    struct buffers sources; /* Equal copies of the bytes to send: one, unless they are cold. */
    struct buffers targets; /* At least one for each receive of a window. */
    uint8_t *source, *target; /* The first of each. */
    uint8_t *exposed;
    uint64_t fetched; /* The value that the next fetch-add must return. */
    uint64_t reply;
};

struct samples {
    double *values;
    size_t count;
};

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

/* Keeps the CPU busy, away from the library. */
static void compute(double seconds) {
    for (double stop = now() + seconds; now() < stop;) {}
}

/* How long the leader computes, untimed, before each round. If it does, it only asks, and the
 * follower sends the data. */
static double pause_of(enum test test) {
    return test == QUIET ? QUIET_SECONDS : test == BURST ? 1.5 * BURST_WORK_SECONDS : 0;
}

static void record(struct samples *samples, double value) {
    if (samples->count < MAX_SAMPLES) samples->values[samples->count++] = value;
}

static int ascending(const void *left, const void *right) {
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

static double quantile(struct samples *samples, double fraction) {
    qsort(samples->values, samples->count, sizeof(double), ascending);
    return samples->values[(size_t)(fraction * (double)(samples->count - 1) + 0.5)];
}

static uint8_t pattern(uint64_t seed, size_t at) {
    return (uint8_t)(seed + at + (at >> 8) * 3 + (at >> 16) * 5);
}

static void fill(uint8_t *bytes, size_t len, uint64_t seed) {
    for (size_t at = 0; at < len; at++) bytes[at] = pattern(seed, at);
}

static void verify(const struct end *end, const uint8_t *bytes) {
    if (memcmp(bytes, end->source, end->workload.size)) fail("the data is damaged");
}

/* Checks the buffers that were used last. */
static void verify_window(const struct end *end) {
    const struct buffers *targets = &end->targets;
    for (size_t i = 0; i < end->window; i++)
        verify(end, targets->all[(targets->turn + i) % targets->count]);
}

/* Changes the bytes to send, unless they are cold: writing them would warm them. */
static void renew(struct end *end, uint64_t seed) {
    if (!end->workload.cold) fill(end->source, end->workload.size, seed);
}

static struct buffers make_buffers(size_t count, size_t size) {
    struct buffers buffers = {allocate(count * sizeof(uint8_t *)), count, 0};
    for (size_t i = 0; i < count; i++) buffers.all[i] = allocate(size);
    return buffers;
}

static inline uint8_t *next_buffer(struct buffers *buffers) {
    buffers->turn = (buffers->turn ? buffers->turn : buffers->count) - 1;
    return buffers->all[buffers->turn];
}

size_t window_of(const struct workload *workload) {
    if (workload->test == MATCH) return MATCH_DEPTH;
    if (workload->test == BURST) return BURST_LEN;
    if (workload->test == FAN_IN) return SENDERS * SENDS_EACH;
    if (workload->test != RATE && workload->test != BANDWIDTH && workload->test != UNEXPECTED)
        return 1;
    return workload->size <= 64 << 10 ? 64 : workload->size <= 16 << 20 ? 16 : 4;
}

static struct end make_end(struct link *link, const struct workload *workload) {
    struct end end = {.link = link, .workload = *workload, .window = window_of(workload)};
    size_t size = workload->size, fitting = COLD_BYTES / (size > CACHE_LINE ? size : CACHE_LINE);
    size_t copies = !workload->cold ? 1 : fitting > 2 ? fitting : 2;
    end.sources = make_buffers(copies, size);
    end.targets = make_buffers(copies > end.window ? copies : end.window, size);
    end.source = end.sources.all[0];
    end.target = end.targets.all[0];
    fill(end.source, size, 0);
    for (size_t i = 1; i < copies; i++) memcpy(end.sources.all[i], end.source, size);
    return end;
}

static inline void poll_again(struct end *end, unsigned polls) {
    link_poll(end->link);
    if (end->workload.one_cpu && polls % POLLS_PER_YIELD == 0) sched_yield();
}

static void finish_sends(struct end *end) {
    for (unsigned polls = 1; end->link->sending; polls++) poll_again(end, polls);
}

static void finish_all(struct end *end) {
    struct link *link = end->link;
    for (unsigned polls = 1; link->receiving | link->sending; polls++) poll_again(end, polls);
}

static void send_reply(struct end *end) {
    link_send(end->link, &end->reply, sizeof end->reply, REPLY_TAG);
}

static void expect_reply(struct end *end) {
    link_receive(end->link, &end->reply, sizeof end->reply, REPLY_TAG, 0);
}

static uint64_t tag_of(const struct end *end, size_t index) {
    return end->workload.test == MATCH ? DATA_TAG * (index + 1) : DATA_TAG;
}

static void post_window(struct end *end) {
    uint64_t ignore = end->workload.masked ? DATA_TAG - 1 : 0;
    for (size_t i = 0; i < end->window; i++)
        link_receive(end->link, next_buffer(&end->targets), end->workload.size, tag_of(end, i),
                     ignore);
}

/* Sends in the reverse of the order in which the receives were posted. */
static inline void send_window(struct end *end) {
    for (size_t i = end->window; i--;)
        link_send(end->link, next_buffer(&end->sources), end->workload.size, tag_of(end, i));
}

/* The senders take turns, and are polled until the reply has come and their sends are over. */
static void send_from_crowd(struct end *end) {
    for (size_t i = 0; i < end->window; i++)
        link_send(end->crowd[i % SENDERS], end->source, end->workload.size, DATA_TAG);
    for (uint64_t sending = 1; sending | end->link->receiving; link_poll(end->link)) {
        sending = 0;
        for (int i = 0; i < SENDERS; i++) {
            link_poll(end->crowd[i]);
            sending |= end->crowd[i]->sending;
        }
    }
}

static inline void lead_round(struct end *end) {
    static const uint64_t one = 1;
    struct link *link = end->link;
    size_t size = end->workload.size;
    uint64_t old;
    switch (end->workload.test) {
    case LATENCY:
        post_window(end);
        send_window(end);
        break;
    case PUT:
        link_put(link, end->source, size);
        break;
    case GET:
        link_get(link, end->target, size);
        break;
    case ATOMIC:
        link_fetch_add(link, &one, &old);
        finish_sends(end);
        if (old != end->fetched++) fail("a fetch-add returned the wrong value");
        break;
    case QUIET:
    case BURST:
        post_window(end);
        send_reply(end);
        break;
    case UNEXPECTED:
        expect_reply(end);
        send_window(end);
        send_reply(end);
        break;
    case FAN_IN:
        expect_reply(end);
        send_from_crowd(end);
        break;
    default:
        if (end->workload.both_ways) post_window(end);
        else expect_reply(end);
        send_window(end);
    }
    finish_all(end);
}

/* Returns the seconds that a round took. The first and last rounds of a batch are not timed, since
 * they differ from the rest. With `each`, every round is timed by itself too. */
static double lead_batch(struct end *end, uint64_t rounds, uint64_t seed, struct samples *each) {
    struct plan plan = {rounds + 2, seed};
    enum test test = end->workload.test;
    renew(end, seed);
    expect_reply(end);
    link_send(end->link, &plan, sizeof plan, PLAN_TAG);
    finish_all(end);

    lead_round(end);
    double pause = pause_of(test), paused = 0, start = now(), last = start;
    for (uint64_t round = 0; round < rounds; round++) {
        if (pause) {
            double before = now();
            compute(pause);
            last = now();
            paused += last - before;
        }
        lead_round(end);
        if (each) {
            double time = now();
            record(each, time - last);
            last = time;
        }
    }
    double seconds = now() - start - paused;
    lead_round(end);

    if (is_remote_access(test)) send_reply(end);
    finish_sends(end);
    if (test == LATENCY || test == GET || end->workload.both_ways || pause) verify_window(end);
    return seconds / (double)rounds;
}

/* A test with pauses has too few rounds to warm a link up, so this one goes first. */
static struct workload warm_up_for(const struct workload *workload) {
    struct workload latency = *workload;
    latency.test = LATENCY;
    latency.seconds /= 10;
    return latency;
}

struct timing lead(struct link *link, struct link **crowd, const struct workload *workload) {
    struct workload warm_up = warm_up_for(workload);
    if (pause_of(workload->test)) lead(link, NULL, &warm_up);
    struct end end = make_end(link, workload);
    end.crowd = crowd;
    struct samples batches = {malloc(MAX_SAMPLES * sizeof(double)), 0};
    struct samples singles = {malloc(MAX_SAMPLES * sizeof(double)), 0};
    if (is_remote_access(workload->test)) {
        struct blob key;
        link_receive(link, &key, sizeof key, KEY_TAG, 0);
        finish_all(&end);
        link_import(link, &key);
    }

    uint64_t rounds = 1, seed = 0;
    for (double stop = now() + workload->seconds * 0.2; !seed || now() < stop;) {
        double fitting =
            BATCH_SECONDS / (lead_batch(&end, rounds, ++seed, NULL) + pause_of(workload->test));
        rounds = fitting < 1 ? 1 : fitting > 16.0 * (double)rounds ? 16 * rounds : (uint64_t)fitting;
    }
    for (double stop = now() + workload->seconds * 0.7; !batches.count || now() < stop;)
        record(&batches, lead_batch(&end, rounds, ++seed, NULL));
    for (double stop = now() + workload->seconds * 0.1; !singles.count || now() < stop;)
        lead_batch(&end, rounds, ++seed, &singles);

    struct plan over = {0, 0};
    link_send(link, &over, sizeof over, PLAN_TAG);
    finish_sends(&end);
    return (struct timing){quantile(&batches, 0.5), quantile(&singles, 0.99)};
}

static void follow_messages(struct end *end, uint64_t rounds) {
    struct link *link = end->link;
    uint64_t due = link->received_bytes + rounds * end->window * end->workload.size;
    if (!end->workload.both_ways && end->workload.test != UNEXPECTED) post_window(end);
    send_reply(end);
    while (rounds--) {
        if (end->workload.both_ways) {
            lead_round(end);
            continue;
        }
        if (end->workload.test == UNEXPECTED) {
            /* A note follows the window, and only then are its receives posted. */
            expect_reply(end);
            due += sizeof end->reply;
            finish_all(end);
            post_window(end);
            finish_all(end);
            send_reply(end);
            continue;
        }
        finish_all(end);
        if (end->workload.test == LATENCY) {
            /* The answer goes first: the next receive is posted while it travels. */
            send_window(end);
            if (rounds) post_window(end);
        } else if (end->workload.test == MATCH) {
            if (rounds) post_window(end);
            send_reply(end);
        } else {
            /* As in OSU's tests, the next receives are posted while the reply travels. */
            send_reply(end);
            if (rounds) post_window(end);
        }
    }
    finish_sends(end);
    if (link->received_bytes != due) fail("a message had the wrong length");
    verify_window(end);
}

static void follow_questions(struct end *end, uint64_t rounds) {
    send_reply(end);
    while (rounds--) {
        expect_reply(end);
        finish_all(end);
        send_window(end);
        if (end->workload.test == BURST) compute(BURST_WORK_SECONDS);
    }
    finish_sends(end);
}

static void follow_remote_access(struct end *end, uint64_t seed) {
    if (end->workload.test == GET) fill(end->exposed, end->workload.size, seed);
    expect_reply(end);
    send_reply(end);
    finish_all(end);
    if (end->workload.test == PUT) verify(end, end->exposed);
}

void follow(struct link *link, const struct workload *workload) {
    struct workload warm_up = warm_up_for(workload);
    if (pause_of(workload->test)) follow(link, &warm_up);
    struct end end = make_end(link, workload);
    if (is_remote_access(workload->test)) {
        struct blob key;
        end.exposed = link_expose(link, workload->size, workload->mapped, &key);
        link_send(link, &key, sizeof key, KEY_TAG);
        finish_sends(&end);
    }
    for (;;) {
        struct plan plan;
        link_receive(link, &plan, sizeof plan, PLAN_TAG, 0);
        finish_all(&end);
        if (!plan.rounds) return;
        renew(&end, plan.seed);
        if (end.exposed) follow_remote_access(&end, plan.seed);
        else if (pause_of(workload->test)) follow_questions(&end, plan.rounds);
        else follow_messages(&end, plan.rounds);
    }
}

static inline void pass_messages(struct end *from, struct end *to, uint64_t count) {
    while (count--) {
        link_receive(to->link, to->target, to->workload.size, DATA_TAG, 0);
        link_send(from->link, from->source, from->workload.size, DATA_TAG);
        link_poll(to->link);
        while (to->link->receiving | from->link->sending) {
            link_poll(from->link);
            link_poll(to->link);
        }
    }
}

/* Callgrind counts the instructions inside this function, which it knows by name. */
__attribute__((noipa)) void counted_messages(struct end *from, struct end *to, uint64_t count) {
    pass_messages(from, to, count);
}

double overhead(struct link *from, struct link *to, const struct workload *workload) {
    struct end sender = make_end(from, workload), receiver = make_end(to, workload);
    from->neighbour = to;
    for (int warm_up = 0; warm_up < 1000; warm_up++) {
        link_receive(to, receiver.target, workload->size, DATA_TAG, 0);
        link_send(from, sender.source, workload->size, DATA_TAG);
        while (to->receiving | from->sending) link_poll(from), link_poll(to);
    }
    /* A sender that is seldom polled puts off the ends of thousands of sends. The count must begin
     * with as many put off as it ends with. */
    pass_messages(&sender, &receiver, 10000);
    fill(sender.source, workload->size, 2);
    double start = now();
    counted_messages(&sender, &receiver, workload->count);
    double seconds = now() - start;
    verify(&sender, receiver.target);
    return seconds / (double)workload->count;
}
