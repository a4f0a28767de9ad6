/* Shared contexts and scalable endpoints. */
#include "rig.h"

enum { CONTEXTS = 3, CONTEXT_BITS = 2 };

static struct fid_ep *shared, *members[CONTEXTS], *senders[CONTEXTS], *receivers[CONTEXTS];
static struct fid_cq *queues[CONTEXTS];
static struct fid_cntr *counters[CONTEXTS];

static void enable_receiver(struct fid_ep *endpoint, int index) {
    queues[index] = open_queue(&b, FI_CQ_FORMAT_TAGGED);
    counters[index] = open_counter(&b);
    OK(fi_ep_bind(endpoint, &queues[index]->fid, FI_RECV));
    OK(fi_ep_bind(endpoint, &counters[index]->fid, FI_RECV));
    OK(fi_enable(endpoint));
}

/* `b` gets endpoints that share both contexts. `a` knows each by its index. */
static void open_members_as(uint32_t address_format) {
    struct fi_info *hints = hints_for(FI_EP_RDM);
    struct fid_stx *transmit;
    hints->addr_format = address_format;
    prepare(&a, info_for(hints), FI_CQ_FORMAT_TAGGED);
    OK(fi_enable(a.endpoint));
    hints->ep_attr->tx_ctx_cnt = hints->ep_attr->rx_ctx_cnt = FI_SHARED_CONTEXT;
    open_domain(&b, info_for(hints));
    OK(fi_av_open(b.domain, &(struct fi_av_attr){0}, &b.addresses, NULL));
    OK(fi_stx_context(b.domain, b.info->tx_attr, &transmit, NULL));
    OK(fi_srx_context(b.domain, b.info->rx_attr, &shared, NULL));
    for (int i = 0; i < CONTEXTS; i++) {
        OK(fi_endpoint(b.domain, b.info, &members[i], NULL));
        OK(fi_ep_bind(members[i], &b.addresses->fid, 0));
        OK(fi_ep_bind(members[i], &transmit->fid, 0));
        OK(fi_ep_bind(members[i], &shared->fid, 0));
        enable_receiver(members[i], i);
        RETURNS(i, tell(&a, members[i]));
    }
    b.queue = queues[0];
    OK(tell(&b, a.endpoint));
    RETURNS(-FI_EBUSY, fi_close(&transmit->fid));
    RETURNS(-FI_EBUSY, fi_close(&shared->fid));
}

static void open_members(void) { open_members_as(FI_FORMAT_UNSPEC); }

TEST(a_shared_receive_goes_to_whichever_endpoint_a_message_comes_to) {
    static char out[100000] = "long", in[CONTEXTS][sizeof out];
    open_members();
    for (int i = 0; i < CONTEXTS; i++) OK(fi_recv(shared, in[i], sizeof out, NULL, FI_ADDR_UNSPEC, in[i]));
    for (int i = 0; i < CONTEXTS; i++) {
        int member = CONTEXTS - 1 - i;
        size_t len = i == 1 ? sizeof out : 5;
        POST(fi_send(a.endpoint, out, len, NULL, member, NULL));
        struct fi_cq_tagged_entry entry = next_in(queues[member]);
        EXPECT(entry.op_context == in[i] && entry.len == len && !strcmp(in[i], "long"));
        EXPECT(fi_cntr_read(counters[member]) == 1);
    }
    OK(fi_close(&members[2]->fid));
}

TEST(a_shared_context_matches_tags_and_sources_and_can_peek_and_cancel) {
    struct fi_context context;
    char bytes[8] = "";
    struct iovec part = {bytes, sizeof bytes};
    struct fi_msg_tagged wanted = {&part, NULL, 1, 0, 2, 0, &context, 0};
    open_members();
    OK(fi_trecv(shared, NULL, 0, NULL, tell(&b, members[0]), 0, ~0ull, &part));
    OK(fi_trecv(shared, NULL, 0, NULL, 0, 8, 1, NULL));
    POST(fi_tinject(a.endpoint, "one", 4, 1, 1));
    POST(fi_tinject(a.endpoint, "two", 4, 1, 2));
    POST(fi_tinject(a.endpoint, NULL, 0, 1, 9));
    EXPECT(next_in(queues[1]).tag == 9);

    OK(fi_trecvmsg(shared, &wanted, FI_PEEK | FI_CLAIM));
    EXPECT(next_in(queues[1]).tag == 2);
    OK(fi_trecvmsg(shared, &wanted, FI_PEEK));
    EXPECT(next_error(&b).err == FI_ENOMSG);
    OK(fi_trecvmsg(shared, &wanted, FI_CLAIM));
    EXPECT(next_in(queues[1]).len == 4 && !strcmp(bytes, "two"));
    OK(fi_trecv(shared, bytes, sizeof bytes, NULL, FI_ADDR_UNSPEC, 0, ~0ull, NULL));
    EXPECT(next_in(queues[1]).tag == 1 && !strcmp(bytes, "one"));

    OK(fi_cancel(&shared->fid, &part));
    struct fi_cq_err_entry error = next_error(&b);
    EXPECT(error.err == FI_ECANCELED && error.op_context == &part);
}

/* Sends a byte with tag 0 to a member, and waits until it is there. */
static void deliver(struct end *from, char byte, fi_addr_t member) {
    struct fi_msg_tagged message = {&(struct iovec){&byte, 1}, NULL, 1, member, 0, 0, NULL, 0};
    POST(fi_tsendmsg(from->endpoint, &message, FI_DELIVERY_COMPLETE));
    next_completion(from);
    progress();
}

TEST(a_shared_context_loses_no_message_at_the_limit_on_receives) {
    char bytes[6] = "";
    setenv("FI_CAMBRIC_MAX_RECEIVES", "2", 1);
    open_members();
    for (int i = 0; i < 6; i++) deliver(&a, "abcdef"[i], 0);
    for (int i = 0; i < 2; i++) OK(fi_trecv(shared, &bytes[i], 1, NULL, FI_ADDR_UNSPEC, 0, 0, NULL));
    for (int i = 2; i < 5; i++) POST(fi_trecv(shared, &bytes[i], 1, NULL, FI_ADDR_UNSPEC, 0, 0, NULL));
    for (int i = 0; i < 5; i++) next_completion(&b);
    EXPECT(!strcmp(bytes, "abcde"));
}

static char receive_shared(fi_addr_t from) {
    char byte = 0;
    OK(fi_trecv(shared, &byte, 1, NULL, from, 0, 0, NULL));
    next_completion(&b);
    return byte;
}

TEST(a_shared_context_knows_a_sender_by_its_present_number) {
    char byte = 0;
    open_members();
    deliver(&a, '1', 0);
    OK(fi_av_remove(b.addresses, &(fi_addr_t){0}, 1, 0));
    deliver(&a, '2', 0);
    OK(tell(&b, members[1]));
    OK(fi_trecv(shared, &byte, 1, NULL, 0, 0, 0, NULL));
    EXPECT(stays_empty(b.queue));
    RETURNS(1, tell(&b, a.endpoint));
    EXPECT(receive_shared(1) == '1' && receive_shared(1) == '2');
}

TEST(a_shared_receive_from_a_name_gets_what_came_before_the_name_was_inserted) {
    if (!has_ip()) return;
    setenv("FI_CAMBRIC_ADMIT", "anyone", 1);
    open_members_as(FI_SOCKADDR_IN);
    OK(fi_av_remove(b.addresses, &(fi_addr_t){0}, 1, 0));
    deliver(&a, '1', 0);
    EXPECT(receive_shared(tell(&b, a.endpoint)) == '1');
}

TEST(a_shared_receive_fails_with_its_peer_or_its_address) {
    char byte;
    open_members();
    OK(fi_trecv(shared, &byte, 1, NULL, 0, 0, 0, &byte));
    OK(fi_av_remove(b.addresses, &(fi_addr_t){0}, 1, 0));
    OK(tell(&b, a.endpoint));
    EXPECT(next_error(&b).op_context == &byte);

    OK(fi_recv(shared, NULL, 0, NULL, 0, &shared));
    deliver(&a, '1', 1);
    serve(&b);
    close_end(&a);
    stop_serving();
    struct fi_cq_err_entry error = next_error(&b);
    EXPECT(error.op_context == &shared && error.err != FI_ECANCELED);
    OK(fi_trecv(shared, &byte, 1, NULL, 0, 0, 0, NULL));
    EXPECT(next_in(queues[1]).len == 1 && byte == '1');
}

TEST(a_shared_receive_outlasts_a_peer_that_is_not_watched) {
    setenv("FI_CAMBRIC_WATCH", "off", 1);
    open_members();
    OK(fi_recv(shared, NULL, 0, NULL, 0, NULL));
    deliver(&a, '1', 0);
    serve(&b);
    close_end(&a);
    stop_serving();
    EXPECT(stays_empty(b.queue));
}

TEST(a_shared_context_refuses_a_source_that_it_does_not_know) {
    struct fid_ep *unused;
    open_members();
    RETURNS(-FI_EINVAL, fi_recv(shared, NULL, 0, NULL, 1, NULL));
    RETURNS(-FI_EINVAL, fi_trecvmsg(shared, &(struct fi_msg_tagged){.addr = 1}, FI_PEEK));
    OK(fi_srx_context(b.domain, b.info->rx_attr, &unused, NULL));
    RETURNS(-FI_EOPBADSTATE, fi_recv(unused, NULL, 0, NULL, 0, NULL));
    OK(fi_recv(unused, NULL, 0, NULL, FI_ADDR_UNSPEC, NULL));
}

/* Whether a peek finds a message with this tag. The answer comes to `b.queue`. */
static bool has_message(struct fid_ep *receiver, uint64_t tag) {
    progress();
    OK(fi_trecvmsg(receiver, &(struct fi_msg_tagged){.tag = tag}, FI_PEEK));
    if (fi_cq_readerr(b.queue, &(struct fi_cq_err_entry){0}, 0) == 1) return false;
    RETURNS(1, fi_cq_read(b.queue, &(struct fi_cq_tagged_entry){0}, 1));
    return true;
}

TEST(a_shared_context_forgets_the_sends_that_are_cancelled) {
    enum { MORE_THAN_IT_STORES = 40 };
    static char out[2 << 20];
    setenv("FI_CAMBRIC_MAX_UNEXPECTED_MESSAGES", "32", 1);
    open_members();
    for (int i = 0; i < MORE_THAN_IT_STORES; i++) {
        POST(fi_tsend(a.endpoint, out, sizeof out, NULL, 0, 0, out));
        while (!has_message(shared, 0)) {}
        OK(fi_cancel(&a.endpoint->fid, out));
        EXPECT(next_error(&a).err == FI_ECANCELED);
        while (has_message(shared, 0)) {}
    }
    deliver(&a, '1', 0);
    EXPECT(receive_shared(0) == '1');
}

TEST(a_shared_receive_is_cancelled_if_its_endpoint_closes_in_mid_message) {
    static char out[2 << 20], in[sizeof out];
    if (!runs_on("udp")) return;
    setenv("FI_CAMBRIC_TIMEOUT", "600", 1);
    open_members();
    POST(fi_tsend(a.endpoint, out, sizeof out, NULL, 0, 7, NULL));
    while (!has_message(shared, 7)) {}
    OK(fi_trecv(shared, in, sizeof in, NULL, 0, 7, 0, in));
    OK(fi_close(&members[0]->fid));
    struct fi_cq_err_entry error = {0};
    RETURNS(1, fi_cq_readerr(b.queue, &error, 0));
    EXPECT(error.op_context == in && error.err == FI_ECANCELED && stays_empty(b.queue));
    EXPECT(fi_cntr_readerr(counters[0]) == 1);
}

static void open_scalable(struct end *end, struct fi_info *info) {
    open_domain(end, info);
    OK(fi_av_open(end->domain, &(struct fi_av_attr){.rx_ctx_bits = CONTEXT_BITS}, &end->addresses, NULL));
    OK(fi_scalable_ep(end->domain, info, &end->endpoint, NULL));
    OK(fi_scalable_ep_bind(end->endpoint, &end->addresses->fid, 0));
}

/* `a` gets transmit contexts, of which only the first reports to `a.queue`, and `b` receive ones. */
static void open_contexts(struct fid_cq **other_sends) {
    struct fi_info *hints = hints_for(FI_EP_RDM);
    hints->caps |= FI_NAMED_RX_CTX;
    hints->ep_attr->tx_ctx_cnt = hints->ep_attr->rx_ctx_cnt = CONTEXTS;
    open_scalable(&a, info_for(hints));
    open_scalable(&b, a.info);
    a.queue = open_queue(&a, FI_CQ_FORMAT_TAGGED);
    *other_sends = open_queue(&a, FI_CQ_FORMAT_TAGGED);
    for (int i = 0; i < CONTEXTS; i++) {
        OK(fi_tx_context(a.endpoint, i, NULL, &senders[i], NULL));
        OK(fi_ep_bind(senders[i], &(i ? *other_sends : a.queue)->fid, FI_TRANSMIT));
        OK(fi_enable(senders[i]));
        OK(fi_rx_context(b.endpoint, i, NULL, &receivers[i], NULL));
        enable_receiver(receivers[i], i);
    }
    b.queue = queues[0];
    introduce();
}

static fi_addr_t context_of_b(int index) { return fi_rx_addr(0, index, CONTEXT_BITS); }

TEST(each_context_of_a_scalable_endpoint_has_its_own_messages_and_queue) {
    struct fid_cq *other_sends;
    char plain[CONTEXTS], tagged[CONTEXTS];
    open_contexts(&other_sends);
    for (int i = 0; i < CONTEXTS; i++) {
        OK(fi_trecv(receivers[i], &tagged[i], 1, NULL, 0, ~0ull, ~0ull, NULL));
        OK(fi_recv(receivers[i], &plain[i], 1, NULL, FI_ADDR_UNSPEC, NULL));
    }
    for (int i = CONTEXTS - 1; i >= 0; i--) {
        POST(fi_send(senders[i], &"abc"[i], 1, NULL, context_of_b(i), &plain[i]));
        struct fi_cq_tagged_entry sent = next_in(i ? other_sends : a.queue);
        EXPECT(sent.op_context == &plain[i] && sent.flags == (FI_SEND | FI_MSG));
        EXPECT(next_in(queues[i]).flags == (FI_RECV | FI_MSG) && plain[i] == "abc"[i]);
        POST(fi_tinject(senders[0], &"xyz"[i], 1, context_of_b(i), 40 + i));
        EXPECT(next_in(queues[i]).tag == 40u + i && tagged[i] == "xyz"[i]);
        EXPECT(fi_cntr_read(counters[i]) == 2);
    }
    expose(plain, sizeof plain, 1);
    POST(fi_inject_writedata(senders[1], "w", 1, 77, context_of_b(2), 0, 1));
    EXPECT(next_in(queues[2]).data == 77 && plain[0] == 'w');
    EXPECT(stays_empty(a.queue) && stays_empty(other_sends) && stays_empty(queues[0]));
}

TEST(a_context_refuses_what_is_not_its_own_and_takes_its_receives_with_it) {
    struct fid_cq *other_sends;
    char old = 0, new = 0;
    open_contexts(&other_sends);
    EXPECT(a.info->ep_attr->mem_tag_format >> 56 == 0 && a.info->domain_attr->cq_data_size == 4);
    RETURNS(-FI_EINVAL, fi_tsend(senders[0], "x", 1, NULL, 0, 1ull << 56, NULL));
    RETURNS(-FI_EOPNOTSUPP, fi_recv(senders[0], &old, 1, NULL, 0, NULL));
    RETURNS(-FI_EOPNOTSUPP, fi_send(a.endpoint, "x", 1, NULL, 0, NULL));
    RETURNS(-FI_EINVAL, fi_rx_context(b.endpoint, CONTEXTS, NULL, &shared, NULL));
    RETURNS(-FI_EBUSY, fi_close(&b.endpoint->fid));

    OK(fi_recv(receivers[1], &old, 1, NULL, 0, NULL));
    OK(fi_close(&receivers[1]->fid));
    EXPECT(stays_empty(queues[1]));
    OK(fi_rx_context(b.endpoint, 1, NULL, &receivers[1], NULL));
    enable_receiver(receivers[1], 1);
    OK(fi_recv(receivers[1], &new, 1, NULL, 0, NULL));
    POST(fi_inject(senders[0], "x", 1, context_of_b(1)));
    EXPECT(next_in(queues[1]).len == 1 && new == 'x' && old == 0);
}

TEST(a_contexts_multi_receive_reports_each_message_and_counts_only_those) {
    struct fid_cq *other_sends;
    char bytes[8];
    open_contexts(&other_sends);
    for (int i = 0; i < 2; i++) {
        struct fid_cq *queue = open_queue(&b, FI_CQ_FORMAT_TAGGED);
        OK(fi_close(&receivers[i]->fid));
        OK(fi_rx_context(b.endpoint, i, NULL, &receivers[i], NULL));
        OK(fi_ep_bind(receivers[i], &queue->fid, FI_RECV | FI_SELECTIVE_COMPLETION));
        OK(fi_ep_bind(receivers[i], &counters[i]->fid, FI_RECV));
        OK(fi_setopt(&receivers[i]->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &(size_t){4}, sizeof(size_t)));
        OK(fi_enable(receivers[i]));
        OK(fi_recvmsg(receivers[i], &(struct fi_msg){&(struct iovec){bytes, 8}, NULL, 1, 0, NULL, 0}, FI_MULTI_RECV));
        for (int sent = 0; sent < 2; sent++) POST(fi_inject(senders[0], "abc", 4, context_of_b(i)));
        for (int offset = 0; offset < 8; offset += 4) {
            struct fi_cq_tagged_entry piece = next_in(queue);
            EXPECT(piece.flags == (FI_RECV | FI_MSG) && piece.buf == bytes + offset);
        }
        EXPECT(next_in(queue).flags == FI_MULTI_RECV && fi_cntr_read(counters[i]) == 2);
    }
}

TEST(a_writes_data_waits_for_its_context_to_be_enabled) {
    struct fid_cq *other_sends;
    char byte = 0;
    open_contexts(&other_sends);
    expose(&byte, 1, 1);
    OK(fi_close(&receivers[1]->fid));
    POST(fi_writedata(senders[0], "w", 1, NULL, 77, context_of_b(1), 0, 1, NULL));
    next_completion(&a);
    EXPECT(stays_empty(queues[1]));
    OK(fi_rx_context(b.endpoint, 1, NULL, &receivers[1], NULL));
    enable_receiver(receivers[1], 1);
    EXPECT(next_in(queues[1]).data == 77 && byte == 'w');
}

/* Its message has been matched, and cannot arrive until `a` polls. */
static void begin_long_receive(char *in, size_t len) {
    struct fid_cq *other_sends;
    setenv("FI_CAMBRIC_TIMEOUT", "600", 1);
    open_contexts(&other_sends);
    POST(fi_tsend(senders[0], memset(malloc(len), 1, len), len, NULL, context_of_b(0), 7, NULL));
    while (!has_message(receivers[0], 7)) {}
    OK(fi_trecv(receivers[0], in, len, NULL, 0, 7, 0, NULL));
}

static void check_close_frees(char *in, size_t len) {
    serve(&a);
    OK(fi_close(&receivers[0]->fid));
    memset(in, 0, len);
    stop_serving();
    next_completion(&a);
    EXPECT(stays_empty(b.queue) && !memchr(in, 1, len));
}

TEST(a_closed_context_writes_to_no_buffer) {
    static char in[2 << 20];
    begin_long_receive(in, sizeof in);
    check_close_frees(in, sizeof in);
}

TEST(a_context_stays_open_while_a_stalled_message_has_its_buffer) {
    static char in[2 << 20];
    if (!runs_on("udp")) return;
    begin_long_receive(in, sizeof in);
    RETURNS(-FI_EBUSY, fi_close(&receivers[0]->fid));
    check_close_frees(in, sizeof in);
}

TEST(closing_a_context_loses_none_of_its_injects) {
    enum { INJECTS = 500 };
    struct fid_cq *other_sends;
    uint64_t word = 0;
    open_contexts(&other_sends);
    expose(&word, sizeof word, 1);
    for (int i = 0; i < INJECTS; i++) POST(fi_inject_atomic(senders[1], &(uint64_t){1}, 1, 0, 0, 1, FI_UINT64, FI_SUM));
    serve(&b);
    OK(fi_close(&senders[1]->fid));
    stop_serving();
    EXPECT(stays_empty(other_sends) && word == INJECTS);
}
