/* What the harness asks of a contender. Each back end is linked into a binary of its own, with
 * link-time optimisation, so that none pays for an indirect call. A failure ends the process. */
#ifndef LINK_H
#define LINK_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* An address or a remote key, as it travels between the two ends. */
struct blob {
    size_t len;
    char bytes[4096];
};

/* The first member of every back end's state. */
struct link {
    uint64_t receiving;      /* Receives that have not completed. */
    uint64_t sending;        /* Sends and remote accesses that have not completed. */
    uint64_t received_bytes; /* The total length of the completed receives. */
    struct link *neighbour;  /* A peer in this thread: poll it too while a post is refused. */
};

/* Runs once, before the two ends fork. */
void link_prepare(void);
/* Opens end 0 or 1. With `remote_access`, it must offer the calls after `link_poll` too. */
struct link *link_open(int end, bool remote_access, struct blob *address);
void link_connect(struct link *link, const struct blob *address);
void link_receive(struct link *link, void *buffer, size_t len, uint64_t tag, uint64_t ignore);
void link_send(struct link *link, const void *buffer, size_t len, uint64_t tag);
void link_poll(struct link *link);

/* Opens memory to the peer: from the heap or, if `mapped`, from the library's own allocator. */
void *link_expose(struct link *link, size_t len, bool mapped, struct blob *key);
void link_import(struct link *link, const struct blob *key);
/* Each of these completes once it has taken effect at the target. */
void link_put(struct link *link, const void *buffer, size_t len);
void link_get(struct link *link, void *buffer, size_t len);
void link_fetch_add(struct link *link, const uint64_t *addend, uint64_t *old);

_Noreturn void fail(const char *format, ...) __attribute__((format(printf, 1, 2)));
/* What a back end does before it repeats a post that was refused. */
void make_room(struct link *link);
/* Zeroed heap memory whose pages have been touched. */
void *allocate(size_t len);

#endif
