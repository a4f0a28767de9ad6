/* libfabric on the software EFA. The card catches up before each poll, outside the count, which
 * would otherwise be of polls that wait for its thread. */
#include "link.h"

#define link_poll poll_queue
static void poll_queue(struct link *link);
#include "libfabric.c"
#undef link_poll

extern void soft_efa_settle(void) __attribute__((weak));

void link_poll(struct link *link) {
    soft_efa_settle();
    poll_queue(link);
}
