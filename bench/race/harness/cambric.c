/* Cambric, through its C API, on the transport that RACE_SETTING names as `transport=NAME`. */
#include <cambric.h>
#include <stdlib.h>
#include <string.h>

#include "link.h"

struct cambric {
    struct link link;
    cambric_domain domain;
    cambric_peer peer;
    size_t inject_bytes;
    cambric_remote_region remote;
};

static inline void check(cambric_status status, const char *call) {
    if (status != CAMBRIC_OK) fail("%s: %s", call, cambric_status_text(status));
}

/* Repeats a post until the library has room for it. */
#define POST(link, call)                                           \
    do {                                                           \
        cambric_status status;                                     \
        while ((status = (call)) == CAMBRIC_BUSY) make_room(link); \
        check(status, #call);                                      \
    } while (0)

void link_prepare(void) {
    if (!getenv("RACE_SETTING")) fail("RACE_SETTING is not set");
}

struct link *link_open(int end, bool remote_access, struct blob *address) {
    (void)end, (void)remote_access;
    struct cambric *self = allocate(sizeof *self);
    cambric_limits limits = CAMBRIC_INIT(cambric_limits);
    const char *settings[] = {getenv("RACE_SETTING"), NULL};
    check(cambric_open(settings, &self->domain, NULL), "open");
    check(cambric_get_limits(self->domain, &limits), "limits");
    self->inject_bytes = limits.inject_bytes;
    cambric_peer own = {0};
    check(cambric_address(self->domain, own, address->bytes, sizeof address->bytes), "address");
    return &self->link;
}

void link_connect(struct link *link, const struct blob *address) {
    struct cambric *self = (struct cambric *)link;
    check(cambric_insert_peer(self->domain, address->bytes, &self->peer), "insert");
}

void link_receive(struct link *link, void *buffer, size_t len, uint64_t tag, uint64_t ignore) {
    struct cambric *self = (struct cambric *)link;
    cambric_peer anyone = {0};
    link->receiving++;
    POST(link, cambric_receive(self->domain, anyone, tag, ignore, buffer, len, NULL, NULL));
}

void link_send(struct link *link, const void *buffer, size_t len, uint64_t tag) {
    struct cambric *self = (struct cambric *)link;
    if (len <= self->inject_bytes) {
        POST(link, cambric_inject(self->domain, self->peer, tag, buffer, len, NULL));
    } else {
        link->sending++;
        POST(link, cambric_send(self->domain, self->peer, tag, buffer, len, NULL, NULL));
    }
}

void link_poll(struct link *link) {
    struct cambric *self = (struct cambric *)link;
    cambric_completion done;
    done.size = sizeof done;
    check(cambric_poll(self->domain), "poll");
    while (cambric_next_completion(self->domain, &done) == CAMBRIC_OK) {
        check(done.status, "an operation");
        if (done.kind == CAMBRIC_KIND_RECEIVE) {
            link->receiving--;
            link->received_bytes += done.len;
        } else {
            link->sending--;
        }
        if (!(link->receiving | link->sending)) return;
    }
}

/* The C API has no memory of its own to offer, so `mapped` changes nothing. */
void *link_expose(struct link *link, size_t len, bool mapped, struct blob *key) {
    (void)mapped;
    struct cambric *self = (struct cambric *)link;
    cambric_region region;
    cambric_remote_region remote;
    void *start = allocate(len);
    uint32_t rights = CAMBRIC_READABLE | CAMBRIC_WRITABLE;
    check(cambric_register(self->domain, start, len, rights, &region, &remote), "register");
    memcpy(key->bytes, &remote, key->len = sizeof remote);
    return start;
}

void link_import(struct link *link, const struct blob *key) {
    memcpy(&((struct cambric *)link)->remote, key->bytes, sizeof(cambric_remote_region));
}

void link_put(struct link *link, const void *buffer, size_t len) {
    struct cambric *self = (struct cambric *)link;
    link->sending++;
    POST(link, cambric_write(self->domain, self->peer, &self->remote, 0, buffer, len, NULL, NULL));
}

void link_get(struct link *link, void *buffer, size_t len) {
    struct cambric *self = (struct cambric *)link;
    link->sending++;
    POST(link, cambric_read(self->domain, self->peer, &self->remote, 0, buffer, len, NULL, NULL));
}

void link_fetch_add(struct link *link, const uint64_t *addend, uint64_t *old) {
    struct cambric *self = (struct cambric *)link;
    cambric_atomic_request add = {sizeof add, CAMBRIC_SUM, CAMBRIC_U64, 1, addend, NULL, old};
    link->sending++;
    POST(link, cambric_atomic(self->domain, self->peer, &self->remote, 0, &add, NULL, NULL));
}
