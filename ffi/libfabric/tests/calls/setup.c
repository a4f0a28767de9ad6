/* fi_getinfo, and calls that must be refused. */
#include <arpa/inet.h>

#include "rig.h"

TEST(no_mode_bit_is_demanded_and_no_capability_is_added) {
    struct fi_info *hints = hints_for(FI_EP_UNSPEC), *info;
    unsigned types = 0;
    hints->caps = FI_TAGGED;
    hints->mode = FI_CONTEXT | FI_CONTEXT2;
    hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_PROV_KEY;
    OK(fi_getinfo(INTERFACE, NULL, NULL, 0, hints, &info));
    for (; info; info = info->next) {
        EXPECT(info->mode == 0 && info->domain_attr->mr_mode == 0);
        EXPECT((info->caps & (FI_MSG | FI_TAGGED | FI_RMA | FI_DIRECTED_RECV)) == FI_TAGGED);
        EXPECT(!strcmp(fi_dupinfo(info)->nic->device_attr->name, info->domain_attr->name));
        EXPECT((int)info->ep_attr->protocol > 0 && info->domain_attr->max_ep_rx_ctx == 1);
        types |= 1u << info->ep_attr->type;
    }
    EXPECT(types == (1u << FI_EP_RDM | 1u << FI_EP_MSG | 1u << FI_EP_DGRAM));
}

#define REFUSES(change)                                                            \
    do {                                                                           \
        struct fi_info *hints = hints_for(FI_EP_RDM), *info;                       \
        hints->change;                                                             \
        RETURNS(-FI_ENODATA, fi_getinfo(INTERFACE, NULL, NULL, 0, hints, &info));  \
    } while (0)

TEST(hints_that_cannot_be_met_find_nothing) {
    REFUSES(caps |= FI_HMEM);
    REFUSES(caps |= FI_COLLECTIVE);
    REFUSES(addr_format = FI_ADDR_PSMX2);
    REFUSES(tx_attr->inject_size = 1 << 20);
    REFUSES(tx_attr->msg_order = FI_ORDER_WAS);
    REFUSES(tx_attr->op_flags = FI_COMMIT_COMPLETE);
    REFUSES(ep_attr->tx_ctx_cnt = 129);
    REFUSES(ep_attr->auth_key_size = 257);
    REFUSES(domain_attr->name = strdup("no-such-nic"));
}

TEST(a_node_and_a_service_become_addresses) {
    struct fi_info *hints = hints_for(FI_EP_RDM), *info;
    hints->addr_format = FI_SOCKADDR_IN;
    RETURNS(-FI_ENODATA, fi_getinfo(INTERFACE, "127.0.0.1", "65536", 0, hints, &info));
    RETURNS(-FI_ENODATA, fi_getinfo(INTERFACE, "localhost", "7000", FI_NUMERICHOST, hints, &info));
    RETURNS(has_ip() ? 0 : -FI_ENODATA, fi_getinfo(INTERFACE, "127.0.0.1", "7000", 0, hints, &info));
    if (!has_ip()) return;
    struct sockaddr_in *peer = info->dest_addr, own;
    EXPECT(ntohs(peer->sin_port) == 7000 && ntohl(peer->sin_addr.s_addr) == INADDR_LOOPBACK);

    OK(fi_getinfo(INTERFACE, "127.0.0.1", "7000", FI_SOURCE, hints, &info));
    prepare(&a, info, FI_CQ_FORMAT_TAGGED);
    OK(fi_enable(a.endpoint));
    OK(fi_getname(&a.endpoint->fid, &own, &(size_t){sizeof own}));
    EXPECT(!memcmp(&own, peer, sizeof own));
    prepare(&b, info, FI_CQ_FORMAT_TAGGED);
    RETURNS(-FI_EADDRINUSE, fi_enable(b.endpoint));
}

static bool has_socket_of_class(int wanted) {
    for (int descriptor = 0, class; descriptor < 100; descriptor++)
        if (!getsockopt(descriptor, IPPROTO_IP, IP_TOS, &class, &(socklen_t){sizeof class}) && class == wanted)
            return true;
    return false;
}

TEST(a_traffic_class_marks_packets_unless_the_site_has_chosen_one) {
    struct fi_info *hints = hints_for(FI_EP_RDM);
    if (!runs_on("udp")) return;
    hints->domain_attr->tclass = FI_TC_SCAVENGER;
    prepare(&a, info_for(hints), FI_CQ_FORMAT_TAGGED);
    hints->tx_attr->tclass = fi_tc_dscp_set(46);
    prepare(&b, info_for(hints), FI_CQ_FORMAT_TAGGED);
    introduce();
    EXPECT(has_socket_of_class(8 << 2) && has_socket_of_class(46 << 2));
    setenv("FI_CAMBRIC_TRAFFIC_CLASS", "104", 1);
    prepare_with(hints);
    introduce();
    EXPECT(has_socket_of_class(104));
}

TEST(what_is_not_offered_says_so) {
    struct fid_ep *endpoint;
    open_both();
    RETURNS(-FI_ENOSYS, fi_scalable_ep(a.domain, a.info, &endpoint, NULL));
    RETURNS(-FI_ENOSYS, fi_poll_open(a.domain, &(struct fi_poll_attr){0}, &(struct fid_poll *){0}));
    RETURNS(-FI_ENOSYS, fi_wait_open(a.fabric, &(struct fi_wait_attr){0}, &(struct fid_wait *){0}));
    RETURNS(-FI_ENOSYS, fi_av_open(a.domain, &(struct fi_av_attr){.flags = FI_EVENT}, &a.addresses, NULL));
    RETURNS(-FI_ENOSYS, fi_barrier(a.endpoint, 0, NULL));
    RETURNS(-FI_ENOSYS, fi_join(a.endpoint, NULL, 0, &(struct fid_mc *){0}, NULL));
    RETURNS(-FI_ENOSYS, fi_connect(a.endpoint, "", NULL, 0));
}

TEST(bad_calls_are_refused_and_do_no_harm) {
    static char bytes[8192];
    struct iovec parts[17] = {0};
    size_t room = 1;
    prepare_both(FI_THREAD_DOMAIN, FI_CQ_FORMAT_TAGGED);
    RETURNS(-FI_EOPBADSTATE, fi_send(a.endpoint, bytes, 1, NULL, 0, NULL));
    RETURNS(-FI_EOPBADSTATE, fi_inject(a.endpoint, bytes, 1, 0));
    RETURNS(-FI_EOPBADSTATE, fi_recv(a.endpoint, bytes, 1, NULL, FI_ADDR_UNSPEC, NULL));
    RETURNS(-FI_EDOMAIN, fi_ep_bind(a.endpoint, &b.queue->fid, FI_RECV));
    introduce();
    RETURNS(-FI_EOPBADSTATE, fi_ep_bind(a.endpoint, &a.queue->fid, FI_RECV));
    RETURNS(-FI_EINVAL, fi_send(a.endpoint, bytes, 1, NULL, 1, NULL));
    RETURNS(-FI_EINVAL, fi_send(a.endpoint, NULL, 1, NULL, 0, NULL));
    RETURNS(-FI_EINVAL, fi_sendv(a.endpoint, parts, NULL, 17, 0, NULL));
    RETURNS(-FI_EINVAL, fi_sendmsg(a.endpoint, NULL, 0));
    RETURNS(-FI_EBADFLAGS, fi_sendmsg(a.endpoint, &(struct fi_msg){0}, FI_MULTICAST));
    RETURNS(-FI_EBADFLAGS, fi_trecvmsg(a.endpoint, &(struct fi_msg_tagged){0}, FI_DISCARD));
    RETURNS(-FI_EMSGSIZE, fi_inject(a.endpoint, bytes, a.info->tx_attr->inject_size + 1, 0));
    RETURNS(-FI_EINVAL, fi_cq_read(a.queue, NULL, 1));
    RETURNS(-FI_ETOOSMALL, fi_getname(&a.endpoint->fid, bytes, &room));
    RETURNS(-FI_EBUSY, fi_close(&a.queue->fid));
    RETURNS(-FI_EBUSY, fi_close(&a.domain->fid));

    OK(fi_recv(b.endpoint, bytes, 8, NULL, 0, NULL));
    POST(fi_inject(a.endpoint, "fine", 5, 0));
    EXPECT(next_completion(&b).len == 5 && !strcmp(bytes, "fine"));
}

TEST(a_peer_that_has_gone_is_an_error) {
    ssize_t posted;
    open_both();
    close_end(&b);
    RETRY(posted, fi_inject(a.endpoint, "x", 1, 0));
    EXPECT(posted == -FI_EHOSTUNREACH || posted == -FI_ECONNRESET || posted == -FI_ETIMEDOUT);
    close_end(&a);
}

/* Open MPI would otherwise wait for ever for a peer that the network cannot reach. */
TEST(a_receive_from_a_peer_that_has_gone_fails) {
    char byte;
    open_both();
    OK(fi_recv(a.endpoint, &byte, 1, NULL, 0, &byte));
    close_end(&b);
    struct fi_cq_err_entry error = next_error(&a);
    EXPECT(error.op_context == &byte && error.err != FI_ECANCELED);
}

/* Whether a send and a receive that take their endpoints' default flags bring completions. */
static bool completes(struct fid_ep *from, struct fid_ep *to) {
    struct fi_cq_tagged_entry entry;
    volatile char byte = 0;
    OK(fi_trecv(to, (char *)&byte, 1, NULL, 0, 7, 0, NULL));
    POST(fi_tsend(from, "x", 1, NULL, 0, 7, NULL));
    while (!byte) progress();
    bool has_sent = !stays_empty(a.queue) && fi_cq_read(a.queue, &entry, 1) == 1;
    EXPECT(has_sent == (fi_cq_read(b.queue, &entry, 1) == 1));
    return has_sent;
}

TEST(default_flags_can_change_and_an_alias_has_its_own) {
    struct fid_ep *sender = NULL, *receiver = NULL;
    prepare_both(FI_THREAD_DOMAIN, FI_CQ_FORMAT_TAGGED);
    for (struct end *end = &a; end; end = end == &a ? &b : NULL) {
        OK(fi_close(&end->endpoint->fid));
        OK(fi_endpoint(end->domain, end->info, &end->endpoint, NULL));
        OK(fi_ep_bind(end->endpoint, &end->queue->fid, FI_TRANSMIT | FI_RECV | FI_SELECTIVE_COMPLETION));
        OK(fi_ep_bind(end->endpoint, &end->addresses->fid, 0));
    }
    introduce();
    OK(fi_ep_alias(a.endpoint, &sender, FI_TRANSMIT | FI_COMPLETION));
    OK(fi_ep_alias(b.endpoint, &receiver, FI_RECV | FI_COMPLETION));
    EXPECT(completes(sender, receiver) && !completes(a.endpoint, b.endpoint));
    OK(fi_control(&sender->fid, FI_SETOPSFLAG, &(uint64_t){FI_TRANSMIT}));
    OK(fi_control(&receiver->fid, FI_SETOPSFLAG, &(uint64_t){FI_RECV}));
    EXPECT(!completes(sender, receiver));
}

TEST(a_removed_address_takes_no_post) {
    char byte;
    open_both();
    OK(fi_av_remove(a.addresses, &(fi_addr_t){0}, 1, 0));
    RETURNS(-FI_EINVAL, fi_inject(a.endpoint, "x", 1, 0));
    RETURNS(-FI_EINVAL, fi_send(a.endpoint, "x", 1, NULL, 0, NULL));
    RETURNS(-FI_EINVAL, fi_recv(a.endpoint, &byte, 1, NULL, 0, NULL));
}
