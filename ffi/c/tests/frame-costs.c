// core/examples/frame_costs.rs in C: the same cards and the same calls, for tests/bare/count-frames
// to compare. Its arguments are SIZE BURST ROUNDS.
#include <cambric.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { DEPTH = 512, FRAME = 1514, POLL_NS = 250, MAX_BURST = 64 };

static struct ring {
    struct {
        uint32_t len;
        uint8_t bytes[FRAME];
    } frames[DEPTH];
    size_t written, read;
} rings[2];

static struct port {
    struct ring *to, *from;
} ports[2] = {{&rings[0], &rings[1]}, {&rings[1], &rings[0]}};

static uint64_t clock_ns;

static void must(cambric_status status) {
    if (status == CAMBRIC_OK) return;
    fprintf(stderr, "frame-costs: %s\n", cambric_status_text(status));
    exit(1);
}

static uint64_t now(void *context) {
    (void)context;
    return clock_ns;
}

static uint8_t *reserve(void *context, uint32_t len, uint32_t flags) {
    (void)flags;
    struct ring *ring = ((struct port *)context)->to;
    if (ring->written - ring->read == DEPTH) return NULL;
    const size_t at = ring->written++ % DEPTH;
    ring->frames[at].len = len;
    return ring->frames[at].bytes;
}

static void flush(void *context) {
    (void)context;
}

static uint32_t receive(void *context, cambric_frame *frames, uint32_t most) {
    struct ring *ring = ((struct port *)context)->from;
    uint32_t count = 0;
    for (; ring->read != ring->written && count < most; count++) {
        const size_t at = ring->read++ % DEPTH;
        frames[count] = (cambric_frame){ring->frames[at].bytes, NULL, ring->frames[at].len, CAMBRIC_FRAME_VERIFIED};
    }
    return count;
}

static cambric_domain open_end(uint8_t index) {
    const cambric_driver driver = {
        .size = sizeof driver, .context = &ports[index], .now = now, .reserve = reserve, .flush = flush, .receive = receive};
    const cambric_frames_config config = {
        .size = sizeof config,
        .profile = CAMBRIC_PROFILE_LARGE,
        .flags = CAMBRIC_OFFLOAD_CHECKSUMS,
        .receive_depth = DEPTH,
        .seed = {1 + index},
        .mac = {2, 0, 0, 0, 0, 1 + index},
        .ip = {192, 0, 2, 1 + index},
        .port = 7000,
        .prefix_len = 24,
    };
    cambric_domain domain;
    size_t size;
    must(cambric_block_size(&config, &size));
    must(cambric_open_frames(&config, &driver, malloc(size), size, &domain, NULL));
    return domain;
}

struct pair {
    cambric_domain sender, receiver;
    cambric_peer peer;
    size_t size, burst;
    uint8_t *message, *rooms;
};

static inline size_t take(cambric_domain domain, cambric_completion *done, size_t most) {
    size_t count = 1;
    const cambric_status status =
        most == 1 ? cambric_next_completion(domain, done) : cambric_next_completions(domain, done, most, &count);
    if (status != CAMBRIC_OK) return 0;
    for (size_t at = 0; at < count; at++) must(done[at].status);
    return count;
}

static __attribute__((noipa)) void rounds(const struct pair pair, size_t count) {
    const cambric_peer anyone = {0};
    cambric_completion done[MAX_BURST];
    done[0].size = sizeof *done;
    while (count--) {
        for (size_t at = 0; at < pair.burst; at++) {
            must(cambric_receive(pair.receiver, anyone, 1, 0, pair.rooms + at * pair.size, pair.size, NULL, NULL));
            must(pair.size <= 64 ? cambric_inject(pair.sender, pair.peer, 1, pair.message, pair.size, NULL)
                                 : cambric_send(pair.sender, pair.peer, 1, pair.message, pair.size, NULL, NULL));
        }
        for (size_t left = pair.burst; left;) {
            clock_ns += POLL_NS;
            cambric_poll(pair.sender);
            cambric_poll(pair.receiver);
            for (size_t taken; left && (taken = take(pair.receiver, done, left));) left -= taken;
            while (pair.size > 64 && take(pair.sender, done, pair.burst)) continue;
        }
    }
}

// Callgrind counts the instructions inside this function, which it knows by name.
__attribute__((noipa)) void counted_rounds(const struct pair *pair, size_t count) {
    rounds(*pair, count);
    // This keeps it a call, rather than a jump that callgrind would not see the end of.
    __asm__ volatile("");
}

int main(int count, char **arguments) {
    if (count != 4 || atol(arguments[2]) > MAX_BURST) must(CAMBRIC_INVALID);
    struct pair pair = {.sender = open_end(0), .receiver = open_end(1), .size = atol(arguments[1]), .burst = atol(arguments[2])};
    char address[CAMBRIC_ADDRESS_SIZE];
    must(cambric_address(pair.receiver, (cambric_peer){0}, address, sizeof address));
    must(cambric_insert_peer(pair.sender, address, &pair.peer));
    pair.message = malloc(pair.size);
    pair.rooms = calloc(pair.burst, pair.size);
    for (size_t at = 0; at < pair.size; at++) pair.message[at] = at % 251;
    rounds(pair, atol(arguments[3]));
    counted_rounds(&pair, atol(arguments[3]));
    for (size_t at = 0; at < pair.burst; at++) {
        if (memcmp(pair.rooms + at * pair.size, pair.message, pair.size) != 0) must(CAMBRIC_INTERNAL);
    }
}
