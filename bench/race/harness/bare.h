/* What the two bare loops share. They have no protocol: a message goes to the one posted receive,
 * whatever its tag, so they run only the latency test. */
#ifndef BARE_H
#define BARE_H

#include "link.h"

struct bare {
    struct link link;
    void *buffer;
    size_t len;
};

void link_receive(struct link *link, void *buffer, size_t len, uint64_t tag, uint64_t ignore) {
    (void)tag, (void)ignore;
    if (link->receiving++) fail("a bare loop takes one receive at a time");
    ((struct bare *)link)->buffer = buffer;
    ((struct bare *)link)->len = len;
}

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wunused-parameter"
#define NO_REMOTE_ACCESS { fail("a bare loop has no remote access"); }
void *link_expose(struct link *link, size_t len, bool mapped, struct blob *key) NO_REMOTE_ACCESS
void link_import(struct link *link, const struct blob *key) NO_REMOTE_ACCESS
void link_put(struct link *link, const void *buffer, size_t len) NO_REMOTE_ACCESS
void link_get(struct link *link, void *buffer, size_t len) NO_REMOTE_ACCESS
void link_fetch_add(struct link *link, const uint64_t *addend, uint64_t *old) NO_REMOTE_ACCESS
#pragma GCC diagnostic pop

#endif
