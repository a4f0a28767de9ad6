/* The floor for UDP: one connected socket on the interface that RACE_INTERFACE names. */
#include <ifaddrs.h>
#include <netinet/in.h>
#include <stdlib.h>
#include <string.h>

#include "bare.h"

struct udp {
    struct bare bare;
    int socket;
};

void link_prepare(void) {
    if (!getenv("RACE_INTERFACE")) fail("RACE_INTERFACE is not set");
}

static const struct sockaddr *interface_address(const char *name) {
    struct ifaddrs *entry;
    if (getifaddrs(&entry)) fail("getifaddrs: %m");
    for (; entry; entry = entry->ifa_next)
        if (entry->ifa_addr && entry->ifa_addr->sa_family == AF_INET &&
            !strcmp(entry->ifa_name, name))
            return entry->ifa_addr;
    fail("%s has no IPv4 address", name);
}

struct link *link_open(int end, bool remote_access, struct blob *address) {
    (void)end, (void)remote_access;
    struct udp *udp = allocate(sizeof *udp);
    socklen_t len = sizeof(struct sockaddr_in);
    udp->socket = socket(AF_INET, SOCK_DGRAM | SOCK_NONBLOCK, 0);
    if (bind(udp->socket, interface_address(getenv("RACE_INTERFACE")), len)) fail("bind: %m");
    getsockname(udp->socket, (struct sockaddr *)address->bytes, &len);
    address->len = len;
    return &udp->bare.link;
}

void link_connect(struct link *link, const struct blob *address) {
    const struct sockaddr *peer = (const struct sockaddr *)address->bytes;
    if (connect(((struct udp *)link)->socket, peer, (socklen_t)address->len)) fail("connect: %m");
}

void link_send(struct link *link, const void *buffer, size_t len, uint64_t tag) {
    (void)tag;
    if (send(((struct udp *)link)->socket, buffer, len, 0) < 0) fail("send: %m");
}

void link_poll(struct link *link) {
    struct udp *udp = (struct udp *)link;
    if (!link->receiving) return;
    ssize_t len = recv(udp->socket, udp->bare.buffer, udp->bare.len, 0);
    if (len < 0) return;
    link->receiving--;
    link->received_bytes += (uint64_t)len;
}
