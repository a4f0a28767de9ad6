/* What a success promises, and who gets a message when peers come and go. */
#include <unistd.h>

#include "rig.h"

static void send_byte(char byte, fi_addr_t to, uint64_t flags) {
    POST(fi_sendmsg(a.endpoint, &(struct fi_msg){&(struct iovec){&byte, 1}, NULL, 1, to, NULL, 0}, flags | FI_INJECT));
}

static char receive_byte(struct end *end, fi_addr_t from) {
    char byte = 0;
    OK(fi_recv(end->endpoint, &byte, 1, NULL, from, NULL));
    next_completion(end);
    return byte;
}

TEST(a_delivery_completes_once_the_bytes_are_there_but_needs_no_receive) {
    char byte = 0;
    open_both();
    send_byte('1', 0, FI_DELIVERY_COMPLETE);
    next_completion(&a);
    EXPECT(receive_byte(&b, 0) == '1');

    OK(fi_recv(b.endpoint, &byte, 1, NULL, 0, NULL));
    struct fid_cq *asleep = b.queue;
    b.queue = NULL;
    send_byte('2', 0, FI_DELIVERY_COMPLETE);
    EXPECT(stays_empty(a.queue) || byte == '2');
    b.queue = asleep;
    next_completion(&a);
    EXPECT(byte == '2');
}

TEST(removing_a_senders_address_loses_none_of_its_messages) {
    open_both();
    for (int number = 0; number < 200; number++) {
        if (number == 1) OK(fi_av_remove(b.addresses, &(fi_addr_t){0}, 1, 0));
        POST(fi_inject(a.endpoint, &(char){number}, 1, 0));
        EXPECT(receive_byte(&b, FI_ADDR_UNSPEC) == (char)number);
    }
}

TEST(a_server_can_insert_answer_and_remove_for_each_call) {
    open_both();
    OK(fi_av_remove(b.addresses, &(fi_addr_t){0}, 1, 0));
    for (char call = 1; call < 20; call++) {
        POST(fi_inject(a.endpoint, &call, 1, 0));
        EXPECT(receive_byte(&b, FI_ADDR_UNSPEC) == call);
        fi_addr_t client = tell(&b, a.endpoint);
        POST(fi_inject(b.endpoint, &call, 1, client));
        OK(fi_av_remove(b.addresses, &client, 1, 0));
        EXPECT(receive_byte(&a, 0) == call);
    }
}

static void start_b_on_port(uint32_t format) {
    struct fi_info *hints = hints_for(FI_EP_RDM), *info;
    hints->addr_format = format;
    OK(fi_getinfo(INTERFACE, "127.0.0.1", "7100", FI_SOURCE, hints, &info));
    prepare(&b, info, FI_CQ_FORMAT_TAGGED);
    OK(fi_enable(b.endpoint));
}

/* Starts `a`, which passes a byte to a `b` that is then replaced by another on the same port. */
static void replace_b(uint32_t format) {
    struct fi_info *hints = hints_for(FI_EP_RDM), *info;
    hints->addr_format = format;
    OK(fi_getinfo(INTERFACE, "127.0.0.1", NULL, FI_SOURCE, hints, &info));
    prepare(&a, info, FI_CQ_FORMAT_TAGGED);
    OK(fi_enable(a.endpoint));
    start_b_on_port(format);
    OK(tell(&a, b.endpoint));
    POST(fi_inject(a.endpoint, "1", 1, 0));
    EXPECT(receive_byte(&b, FI_ADDR_UNSPEC) == '1');
    OK(fi_recv(a.endpoint, NULL, 0, NULL, 0, NULL));
    close_end(&b);
    next_error(&a);
    start_b_on_port(format);
}

TEST(a_successor_on_the_same_port_is_another_entry) {
    if (!has_ip()) return;
    replace_b(FI_FORMAT_UNSPEC);
    RETURNS(1, tell(&a, b.endpoint));
    OK(fi_av_remove(a.addresses, &(fi_addr_t){0}, 1, 0));
    POST(fi_inject(a.endpoint, "2", 1, 1));
    EXPECT(receive_byte(&b, FI_ADDR_UNSPEC) == '2');
}

TEST(a_failure_stays_until_the_address_is_inserted_again) {
    if (!has_ip()) return;
    setenv("FI_CAMBRIC_ADMIT", "anyone", 1);
    replace_b(FI_SOCKADDR_IN);
    /* The library by itself would dial again after a second. */
    for (int round = 0; round < 12; round++) {
        ssize_t posted;
        RETRY(posted, fi_inject(a.endpoint, "?", 1, 0));
        EXPECT(posted < 0);
        usleep(100000);
    }
    fi_addr_t again = tell(&a, b.endpoint);
    POST(fi_inject(a.endpoint, "2", 1, again));
    EXPECT(receive_byte(&b, FI_ADDR_UNSPEC) == '2');
}

TEST(a_fence_fails_after_a_failed_write) {
    open_both();
    OK(fi_recv(b.endpoint, NULL, 0, NULL, 0, NULL));
    POST(fi_write(a.endpoint, "x", 1, NULL, 0, 0, 404, NULL));
    OK(fi_sendmsg(a.endpoint, &(struct fi_msg){0}, FI_FENCE));
    for (int i = 0; i < 2; i++) next_error(&a);
    EXPECT(stays_empty(b.queue));
}

/* Another endpoint with the same queue and addresses. */
static struct fid_ep *open_second(struct end *end) {
    struct fid_ep *second;
    OK(fi_endpoint(end->domain, end->info, &second, NULL));
    OK(fi_ep_bind(second, &end->queue->fid, FI_TRANSMIT | FI_RECV));
    OK(fi_ep_bind(second, &end->addresses->fid, 0));
    OK(fi_enable(second));
    return second;
}

TEST(a_peers_closing_fails_a_spare_receive_only_behind_its_messages) {
    char spare, byte = 0;
    open_both();
    struct fid_ep *second = open_second(&b);
    fi_addr_t to_second = tell(&a, second);
    POST(fi_inject(a.endpoint, "0", 1, to_second));
    OK(fi_recv(second, &byte, 1, NULL, 0, &byte));
    next_completion(&b);
    POST(fi_inject(a.endpoint, "1", 1, 0));
    EXPECT(receive_byte(&b, 0) == '1' && stays_empty(a.queue));

    OK(fi_recv(b.endpoint, &spare, 1, NULL, 0, &spare));
    OK(fi_recv(second, &byte, 1, NULL, 0, &byte));
    OK(fi_inject(a.endpoint, "2", 1, to_second));
    close_end(&a);
    EXPECT(next_completion(&b).op_context == &byte && byte == '2');
    EXPECT(next_error(&b).op_context == &spare);
}

TEST(closing_an_endpoint_drops_only_its_own_cancellations) {
    static char out[2 << 20];
    open_both();
    struct fid_ep *second = open_second(&a);
    OK(fi_recv(second, NULL, 0, NULL, FI_ADDR_UNSPEC, NULL));
    POST(fi_inject(a.endpoint, "1", 1, 0));
    EXPECT(receive_byte(&b, 0) == '1');
    OK(fi_send(a.endpoint, out, sizeof out, NULL, 0, out));
    EXPECT(stays_empty(a.queue));
    OK(fi_cancel(&a.endpoint->fid, out));
    OK(fi_close(&second->fid));
    struct fi_cq_err_entry error = next_error(&a);
    EXPECT(error.err == FI_ECANCELED && error.op_context == out && stays_empty(a.queue));
}
