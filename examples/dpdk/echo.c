// The service of examples/unikernel/echo, in C. Each buffer takes a message, carries it back, and
// takes the next.
#include <endian.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "roles.h"

enum { CLIENTS = 4, LONGEST = 1 << 20, REGION_SIZE = 64 + CLIENTS * LONGEST };
// A message with this tag is answered with a description.
enum { DESCRIBE = 0 };

struct description {
    cambric_remote_region region;
    uint64_t longest;
};

static void listen_on(cambric_domain domain, void *buffer) {
    const cambric_peer anyone = {0};
    const cambric_options options = {.size = sizeof options, .context = (uintptr_t)buffer};
    must(domain, cambric_receive(domain, anyone, 0, UINT64_MAX, buffer, LONGEST, &options, NULL));
}

static void answer(cambric_domain domain, cambric_completion done, const struct description *own) {
    void *buffer = (void *)(uintptr_t)done.context;
    if (done.status == CAMBRIC_OK && done.kind == CAMBRIC_KIND_RECEIVE) {
        if (done.tag == DESCRIBE) memcpy(buffer, own, done.len = sizeof *own);
        const cambric_options options = {.size = sizeof options, .context = done.context};
        done.status = cambric_send(domain, done.peer, done.tag, buffer, done.len, &options, NULL);
        if (done.status == CAMBRIC_OK) return;
    }
    if (done.status < 0) printf("a message failed: %s\n", cambric_status_text(done.status));
    // A peer's write with immediate data completes here too, and brings no buffer.
    if (buffer) listen_on(domain, buffer);
}

_Noreturn void echo(cambric_domain domain) {
    uint8_t *memory = calloc(1, REGION_SIZE + CLIENTS * LONGEST);
    struct description own = {.longest = htole64(LONGEST)};
    cambric_region region;
    must(domain, cambric_register(domain, memory, REGION_SIZE, CAMBRIC_READABLE | CAMBRIC_WRITABLE,
                                  &region, &own.region));
    for (int at = 0; at < CLIENTS; at++) listen_on(domain, memory + REGION_SIZE + at * LONGEST);

    cambric_completion done = CAMBRIC_INIT(cambric_completion);
    cambric_event event = CAMBRIC_INIT(cambric_event);
    for (;;) {
        must(domain, cambric_poll(domain));
        while (cambric_next_completion(domain, &done) == CAMBRIC_OK) answer(domain, done, &own);
        while (cambric_next_event(domain, &event) == CAMBRIC_OK) {
            if (event.kind == CAMBRIC_EVENT_PEER_DOWN) puts("a client left");
        }
    }
}
