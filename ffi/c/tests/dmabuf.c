// The peer-to-peer choice, on the software EFA. A file stands for the dmabuf.
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "suite.h"

// The address of the file's first byte. It is in no process's space, so any access faults.
static uint8_t *const BASE = (uint8_t *)(1ull << 54);
static int file, copies, lookups;
static time_t deadline;
static cambric_options on_card = CAMBRIC_INIT(cambric_options);

_Noreturn void fail(const char *name, int line, const char *what) {
    fprintf(stderr, "%s:%d: this does not hold: %s\n", name, line, what);
    exit(1);
}

cambric_domain open_limited(int index, const cambric_limits *limits) {
    (void)index;
    cambric_domain domain;
    OK(cambric_open_with_limits((const char *[]){"transport=efa", NULL}, limits, &domain, NULL));
    deadline = time(NULL) + 60;
    return domain;
}

int is_late(void) {
    return time(NULL) > deadline;
}

static int copy_to_host(void *context, void *to, const void *from, size_t len) {
    copies++;
    return pread(*(int *)context, to, len, (const uint8_t *)from - BASE) != (ssize_t)len;
}

static int copy_from_host(void *context, void *to, const void *from, size_t len) {
    copies++;
    return pwrite(*(int *)context, from, len, (uint8_t *)to - BASE) != (ssize_t)len;
}

static int dmabuf(void *context, const void *start, size_t len, uint64_t *offset) {
    lookups++;
    *offset = (const uint8_t *)start - BASE;
    CHECK(*offset + len <= 3 * LONGEST);
    return *(int *)context;
}

// Writes the file's first third to its second, and sends that to its last.
static void move_bytes(cambric_peer_to_peer choice) {
    const cambric_policy policy = {.size = sizeof policy, .peer_to_peer = choice};
    const cambric_region_options options = {.size = sizeof options, .rights = CAMBRIC_WRITABLE, .memory = on_card.memory};
    cambric_region region;
    cambric_remote_region place;
    copies = lookups = 0;
    refill(LONGEST);
    CHECK(pwrite(file, source, LONGEST, 0) == LONGEST);
    OK(cambric_set_policy(alice.domain, &policy));
    OK(cambric_set_policy(bob.domain, &policy));
    OK(cambric_register_with(bob.domain, BASE + LONGEST, LONGEST, &options, &region, &place));
    OK(cambric_write(alice.domain, alice.other, &place, 0, BASE, LONGEST, &on_card, NULL));
    finish(&alice, CAMBRIC_KIND_WRITE);
    OK(cambric_receive(alice.domain, anyone, 1, 0, BASE + 2 * LONGEST, LONGEST, &on_card, NULL));
    OK(cambric_send(bob.domain, bob.other, 1, BASE + LONGEST, LONGEST, &on_card, NULL));
    finish(&alice, CAMBRIC_KIND_RECEIVE);
    finish(&bob, CAMBRIC_KIND_SEND);
    CHECK(pread(file, target, LONGEST, 2 * LONGEST) == LONGEST && same(source, target, LONGEST));
}

static void where_it_is_required_nothing_is_copied(void) {
    move_bytes(CAMBRIC_P2P_REQUIRED);
    CHECK(copies == 0 && lookups > 0);
}

static void where_it_is_disabled_the_card_is_shown_nothing(void) {
    move_bytes(CAMBRIC_P2P_DISABLED);
    CHECK(copies > 0 && lookups == 0);
}

int main(void) {
    const cambric_memory_hooks hooks = {sizeof hooks, &file, copy_to_host, copy_from_host, dmabuf};
    file = memfd_create("dmabuf", 0);
    CHECK(ftruncate(file, 3 * LONGEST) == 0);
    OK(cambric_define_memory(&hooks, &on_card.memory, NULL));
    run_cases(NULL, (test_case *[]){where_it_is_required_nothing_is_copied, where_it_is_disabled_the_card_is_shown_nothing, NULL});
    puts("dmabuf: passed");
}
