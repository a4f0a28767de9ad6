/* fi_getinfo, and calls that must be refused. */
#include <arpa/inet.h>

#include "rig.h"

static bool has_ip(void) { return strcmp(getenv("FI_CAMBRIC_TRANSPORT"), "shm"); }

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
    REFUSES(tx_attr->msg_order = FI_ORDER_RAW);
    REFUSES(tx_attr->op_flags = FI_COMMIT_COMPLETE);
    REFUSES(ep_attr->tx_ctx_cnt = FI_SHARED_CONTEXT);
    REFUSES(domain_attr->data_progress = FI_PROGRESS_AUTO);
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

TEST(what_is_not_offered_says_so) {
    struct fid_ep *endpoint;
    open_both();
    RETURNS(-FI_ENOSYS, fi_scalable_ep(a.domain, a.info, &endpoint, NULL));
    RETURNS(-FI_ENOSYS, fi_srx_context(a.domain, a.info->rx_attr, &endpoint, NULL));
    RETURNS(-FI_ENOSYS, fi_stx_context(a.domain, a.info->tx_attr, &(struct fid_stx *){0}, NULL));
    RETURNS(-FI_ENOSYS, fi_poll_open(a.domain, &(struct fi_poll_attr){0}, &(struct fid_poll *){0}));
    RETURNS(-FI_ENOSYS, fi_wait_open(a.fabric, &(struct fi_wait_attr){0}, &(struct fid_wait *){0}));
    RETURNS(-FI_ENOSYS, fi_av_open(a.domain, &(struct fi_av_attr){.name = "x"}, &a.addresses, NULL));
    RETURNS(-FI_ENOSYS, fi_av_insertsym(a.addresses, "x", 1, "1", 1, NULL, 0, NULL));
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
    RETURNS(-FI_EMSGSIZE, fi_inject(a.endpoint, bytes, a.info->tx_attr->inject_size + 1, 0));
    RETURNS(-FI_EINVAL, fi_cq_read(a.queue, NULL, 1));
    RETURNS(-FI_ETOOSMALL, fi_getname(&a.endpoint->fid, bytes, &room));
    RETURNS(-FI_EBUSY, fi_close(&a.queue->fid));
    RETURNS(-FI_EBUSY, fi_close(&a.domain->fid));

    OK(fi_recv(b.endpoint, bytes, 8, NULL, 0, NULL));
    POST(fi_inject(a.endpoint, "fine", 5, 0));
    EXPECT(next_completion(&b).len == 5 && !strcmp(bytes, "fine"));
}

TEST(a_removed_address_is_refused_until_it_is_inserted_again) {
    char name[FI_NAME_MAX], byte;
    fi_addr_t number = 0;
    open_both();
    OK(fi_av_lookup(a.addresses, number, name, &(size_t){sizeof name}));
    OK(fi_av_remove(a.addresses, &number, 1, 0));
    RETURNS(-FI_EINVAL, fi_av_remove(a.addresses, &number, 1, 0));
    RETURNS(-FI_EINVAL, fi_inject(a.endpoint, "x", 1, number));
    RETURNS(-FI_EINVAL, fi_inject(a.endpoint, "x", 1, 1ull << 40));
    RETURNS(1, fi_av_insert(a.addresses, name, 1, &number, 0, NULL));
    OK(fi_recv(b.endpoint, &byte, 1, NULL, 0, NULL));
    POST(fi_inject(a.endpoint, "y", 1, number));
    EXPECT(next_completion(&b).len == 1 && byte == 'y');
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
