/* Messages, completions, remote access, counters and triggers. */
#include "rig.h"

static void check_format(enum fi_cq_format format, size_t size) {
    char bytes[2], entries[3 * sizeof(struct fi_cq_tagged_entry)];
    struct fi_cq_tagged_entry wanted = {&bytes[1], FI_RECV | FI_TAGGED | FI_REMOTE_CQ_DATA, 1, NULL, 77, 5};
    fi_addr_t sources[2] = {9, 9};
    prepare_both(FI_THREAD_DOMAIN, format);
    introduce();
    for (int i = 0; i < 2; i++) OK(fi_trecv(b.endpoint, &bytes[i], 1, NULL, 0, 4, 1, &bytes[i]));
    for (int i = 0; i < 2; i++) {
        struct iovec part = {"x", 1};
        struct fi_msg_tagged message = {&part, NULL, 1, 0, 5, 0, NULL, 77};
        ssize_t read;
        POST(fi_tsendmsg(a.endpoint, &message, FI_REMOTE_CQ_DATA | FI_MATCH_COMPLETE));
        RETRY(read, fi_cq_read(a.queue, entries, 1));
        RETURNS(1, read);
    }
    memset(entries, 0x55, sizeof entries);
    RETURNS(2, fi_cq_readfrom(b.queue, entries, 2, sources));
    EXPECT(!memcmp(entries + size, &wanted, size) && entries[2 * size] == 0x55);
    EXPECT(sources[0] == 0 && sources[1] == 0);
}

TEST(every_completion_format_is_filled_to_its_size) {
    check_format(FI_CQ_FORMAT_CONTEXT, sizeof(struct fi_cq_entry));
    check_format(FI_CQ_FORMAT_MSG, sizeof(struct fi_cq_msg_entry));
    check_format(FI_CQ_FORMAT_DATA, sizeof(struct fi_cq_data_entry));
    check_format(FI_CQ_FORMAT_TAGGED, sizeof(struct fi_cq_tagged_entry));
}

TEST(an_error_entry_can_be_reused_and_is_not_overrun) {
    struct {
        struct fi_cq_err_entry error;
        uint64_t guard;
    } out = {.guard = 42};
    char bytes[4], text[100];
    open_both();
    for (int round = 0; round < 3; round++) {
        ssize_t read;
        OK(fi_recv(b.endpoint, bytes, 4, NULL, FI_ADDR_UNSPEC, bytes));
        POST(fi_inject(a.endpoint, "0123456789", 10, 0));
        RETRY(read, fi_cq_readerr(b.queue, &out.error, 0));
        EXPECT(read == 1 && out.error.err == FI_ETRUNC && out.error.op_context == bytes);
        EXPECT(out.error.len == 4 && out.error.olen == 6);
        EXPECT(out.error.err_data_size == 0 && out.guard == 42);
    }
    fi_cq_strerror(b.queue, out.error.prov_errno, out.error.err_data, text, sizeof text);
    EXPECT(strstr(text, "10"));
}

TEST(a_null_buffer_has_no_room) {
    open_both();
    OK(fi_recv(b.endpoint, NULL, 100, NULL, 0, NULL));
    POST(fi_inject(a.endpoint, "x", 1, 0));
    EXPECT(next_error(&b).olen == 1);
}

TEST(a_cancel_finds_its_receive_by_context) {
    char bytes[2] = {0};
    open_both();
    for (int i = 0; i < 2; i++) OK(fi_recv(b.endpoint, &bytes[i], 1, NULL, 0, &bytes[i]));
    OK(fi_cancel(&b.endpoint->fid, &bytes[0]));
    struct fi_cq_err_entry error = next_error(&b);
    EXPECT(error.err == FI_ECANCELED && error.op_context == &bytes[0]);
    POST(fi_inject(a.endpoint, "x", 1, 0));
    EXPECT(next_completion(&b).op_context == &bytes[1] && bytes[0] == 0 && bytes[1] == 'x');
}

TEST(a_message_can_be_peeked_claimed_and_discarded) {
    struct fi_context context;
    char bytes[8];
    struct iovec part = {bytes, sizeof bytes};
    struct fi_msg_tagged wanted = {&part, NULL, 1, FI_ADDR_UNSPEC, 1, 0, &context, 0};
    open_both();
    OK(fi_trecv(b.endpoint, NULL, 0, NULL, 0, 2, 0, NULL));
    POST(fi_tinject(a.endpoint, "first", 6, 0, 1));
    POST(fi_tinject(a.endpoint, "second!", 8, 0, 1));
    POST(fi_tinject(a.endpoint, NULL, 0, 0, 2));
    EXPECT(next_completion(&b).tag == 2);

    OK(fi_trecvmsg(b.endpoint, &wanted, FI_PEEK | FI_CLAIM));
    EXPECT(next_completion(&b).len == 6);
    OK(fi_trecvmsg(b.endpoint, &wanted, FI_PEEK | FI_DISCARD));
    EXPECT(next_completion(&b).len == 8);
    OK(fi_trecvmsg(b.endpoint, &wanted, FI_PEEK));
    EXPECT(next_error(&b).err == FI_ENOMSG);
    OK(fi_trecvmsg(b.endpoint, &wanted, FI_CLAIM));
    EXPECT(next_completion(&b).len == 6 && !strcmp(bytes, "first"));
}

TEST(a_multi_receive_buffer_is_released_when_it_runs_low) {
    char bytes[25];
    struct iovec part = {bytes, sizeof bytes};
    open_both();
    OK(fi_setopt(&b.endpoint->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &(size_t){10}, sizeof(size_t)));
    OK(fi_recvmsg(b.endpoint, &(struct fi_msg){&part, NULL, 1, FI_ADDR_UNSPEC, bytes, 0}, FI_MULTI_RECV));
    for (int i = 0; i < 2; i++) {
        POST(fi_inject(a.endpoint, "ten bytes", 10, 0));
        struct fi_cq_tagged_entry piece = next_completion(&b);
        EXPECT(piece.buf == bytes + 10 * i && piece.len == 10 && !strcmp(piece.buf, "ten bytes"));
    }
    EXPECT(next_completion(&b).flags == FI_MULTI_RECV);
}

TEST(regions_have_chosen_keys_and_are_addressed_by_offset) {
    static char memory[300000], out[200000], in[200000];
    struct fid_mr *other;
    open_both();
    struct fid_mr *region = expose(memory, sizeof memory, 7);
    RETURNS(-FI_ENOKEY, fi_mr_reg(b.domain, in, 1, FI_REMOTE_READ, 0, 7, 0, &other, NULL));
    memset(out, 3, sizeof out);
    POST(fi_writedata(a.endpoint, out, sizeof out, NULL, 99, 0, 100, 7, NULL));
    EXPECT(next_completion(&a).flags == (FI_RMA | FI_WRITE) && next_completion(&b).data == 99);
    EXPECT(memory[99] == 0 && !memcmp(memory + 100, out, sizeof out));
    POST(fi_read(a.endpoint, in, sizeof in, NULL, 0, 100, 7, NULL));
    EXPECT(next_completion(&a).flags == (FI_RMA | FI_READ) && !memcmp(in, out, sizeof in));

    POST(fi_write(a.endpoint, out, 2, NULL, 0, sizeof memory - 1, 7, NULL));
    EXPECT(next_error(&a).err == FI_EACCES);
    OK(fi_close(&region->fid));
    POST(fi_read(a.endpoint, in, 1, NULL, 0, 0, 7, NULL));
    EXPECT(next_error(&a).err == FI_EKEYREJECTED);
}

TEST(atomics_apply_in_order_up_to_their_advertised_count) {
    static uint64_t words[1024], ones[1024], old[1024];
    size_t most;
    open_both();
    expose(words, sizeof words, 1);
    RETURNS(-FI_EOPNOTSUPP, fi_atomicvalid(a.endpoint, FI_DOUBLE, FI_BXOR, &most));
    OK(fi_fetch_atomicvalid(a.endpoint, FI_UINT64, FI_SUM, &most));
    for (size_t i = 0; i < most; i++) ones[i] = 1;
    RETURNS(-FI_EMSGSIZE, fi_atomic(a.endpoint, ones, most + 1, NULL, 0, 0, 1, FI_UINT64, FI_SUM, NULL));
    POST(fi_inject_atomic(a.endpoint, ones, most, 0, 0, 1, FI_UINT64, FI_SUM));
    POST(fi_fetch_atomic(a.endpoint, ones, most, NULL, old, NULL, 0, 0, 1, FI_UINT64, FI_SUM, NULL));
    EXPECT(next_completion(&a).flags == (FI_ATOMIC | FI_READ) && old[most - 1] == 1);
    POST(fi_compare_atomic(a.endpoint, &(uint64_t){9}, 1, NULL, &(uint64_t){2}, NULL, old, NULL, 0,
                           8, 1, FI_UINT64, FI_CSWAP, NULL));
    next_completion(&a);
    EXPECT(old[0] == 2 && words[0] == 2 && words[1] == 9 && words[most] == 0);
}

/* A small MPI_Send is an inject, after which the sender may compute for as long as it likes. */
TEST(an_inject_that_was_accepted_needs_no_further_call) {
    int sent = 0, received;
    open_both();
    POST(fi_inject(a.endpoint, &sent, sizeof sent, 0));
    for (sent++; fi_inject(a.endpoint, &sent, sizeof sent, 0) == 0;) sent++;
    a.queue = NULL;
    for (int number = 0; number < sent; number++) {
        OK(fi_recv(b.endpoint, &received, sizeof received, NULL, 0, NULL));
        EXPECT(next_completion(&b).len == sizeof received && received == number);
    }
}

TEST(a_multi_receive_buffer_is_released_even_if_it_asks_for_no_completion) {
    char bytes[4];
    open_both();
    OK(fi_close(&b.endpoint->fid));
    OK(fi_endpoint(b.domain, b.info, &b.endpoint, NULL));
    OK(fi_ep_bind(b.endpoint, &b.queue->fid, FI_RECV | FI_SELECTIVE_COMPLETION));
    OK(fi_ep_bind(b.endpoint, &b.addresses->fid, 0));
    OK(fi_enable(b.endpoint));
    OK(fi_recvmsg(b.endpoint, &(struct fi_msg){&(struct iovec){bytes, 4}, NULL, 1, 0, bytes, 0}, FI_MULTI_RECV));
    fi_addr_t to = tell(&a, b.endpoint);
    POST(fi_inject(a.endpoint, "abc", 4, to));
    while (next_completion(&b).flags != FI_MULTI_RECV) continue;
    EXPECT(!strcmp(bytes, "abc"));
}

TEST(only_what_came_in_has_a_source) {
    struct fi_cq_tagged_entry entry;
    fi_addr_t source = 0;
    ssize_t read;
    open_both();
    POST(fi_send(a.endpoint, "x", 1, NULL, 0, NULL));
    RETRY(read, fi_cq_readfrom(a.queue, &entry, 1, &source));
    EXPECT(read == 1 && source == FI_ADDR_NOTAVAIL);
}

TEST(limits_are_beyond_a_programs_needs_and_can_be_set) {
    open_both();
    for (int tag = 0; tag < 200000; tag++) OK(fi_trecv(b.endpoint, NULL, 0, NULL, 0, tag, 0, NULL));
    setenv("FI_CAMBRIC_MAX_RECEIVES", " 2\n", 1);
    open_both();
    EXPECT(b.info->rx_attr->size == 2);
    for (int i = 0; i < 3; i++) RETURNS(i < 2 ? 0 : -FI_EAGAIN, fi_recv(b.endpoint, NULL, 0, NULL, 0, NULL));
}

TEST(an_inject_to_a_peer_beyond_the_limit_must_wait) {
    struct end third = {0};
    setenv("FI_CAMBRIC_MAX_PEERS", "1", 1);
    open_both();
    prepare(&third, a.info, FI_CQ_FORMAT_TAGGED);
    OK(fi_enable(third.endpoint));
    RETURNS(-FI_EAGAIN, fi_inject(a.endpoint, "x", 1, 0));
    RETURNS(-FI_EAGAIN, fi_inject(a.endpoint, "x", 1, tell(&a, third.endpoint)));
}

TEST(a_prefix_is_given_at_the_size_asked_for_and_is_no_part_of_a_message) {
    struct fi_info *hints = hints_for(FI_EP_RDM), *none;
    hints->mode = FI_MSG_PREFIX;
    EXPECT(!info_for(hints)->mode);
    hints->ep_attr->msg_prefix_size = 7;
    RETURNS(-FI_ENODATA, fi_getinfo(INTERFACE, NULL, NULL, 0, hints, &none));
    hints->ep_attr->msg_prefix_size = 8;
    prepare_with(hints);
    EXPECT(a.info->tx_attr->mode == FI_MSG_PREFIX && a.info->ep_attr->msg_prefix_size == 8);
    introduce();
    char room[16] = "its own", prefix[8];
    struct iovec apart[] = {{prefix, 8}, {"listed", 7}};
    RETURNS(-FI_EINVAL, fi_tsend(a.endpoint, "short", 6, NULL, 0, 1, NULL));
    POST(fi_tinject(a.endpoint, "--------inject", 15, 0, 1));
    POST(fi_tsend(a.endpoint, "--------a send", 15, NULL, 0, 1, NULL));
    POST(fi_tsendv(a.endpoint, apart, NULL, 2, 0, 1, NULL));
    for (const char *const *text = (const char *[]){"inject", "a send", "listed", NULL}; *text; text++) {
        OK(fi_trecv(b.endpoint, room, sizeof room, NULL, 0, 1, 0, NULL));
        RETURNS(15, next_completion(&b).len);
        EXPECT(!strcmp(room, "its own") && !strcmp(room + 8, *text));
    }
}

TEST(a_discard_at_the_limit_on_receives_takes_one_message) {
    char byte = 0;
    setenv("FI_CAMBRIC_MAX_RECEIVES", "2", 1);
    open_both();
    POST(fi_tsendmsg(a.endpoint, &(struct fi_msg_tagged){0}, FI_MATCH_COMPLETE));
    POST(fi_tsendmsg(a.endpoint, &(struct fi_msg_tagged){&(struct iovec){"2", 1}, .iov_count = 1}, FI_DELIVERY_COMPLETE));
    next_completion(&a);
    for (int i = 0; i < 2; i++) OK(fi_recv(b.endpoint, NULL, 0, NULL, 0, &byte));
    OK(fi_trecvmsg(b.endpoint, &(struct fi_msg_tagged){0}, FI_PEEK | FI_DISCARD));
    EXPECT(next_completion(&b).len == 0);
    OK(fi_cancel(&b.endpoint->fid, &byte));
    next_error(&b);
    next_completion(&a);
    OK(fi_trecv(b.endpoint, &byte, 1, NULL, 0, 0, 0, NULL));
    EXPECT(next_completion(&b).len == 1 && byte == '2');
}
