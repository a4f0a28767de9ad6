/* Passive and connected endpoints. */
#include <sched.h>
#include <unistd.h>

#include "rig.h"

static struct fid_eq *server_events, *client_events;
static struct fid_pep *listener;

struct event {
    struct fid *fid;
    struct fi_info *info;
    char data[256];
};

/* Returns the event's kind, or the read's error. */
static ssize_t next_event(struct fid_eq *queue, struct event *event) {
    struct fid_eq *other = queue == server_events ? client_events : server_events;
    uint32_t kind;
    ssize_t read;
    while ((read = fi_eq_read(queue, &kind, event, sizeof *event, 0)) == -FI_EAGAIN) {
        fi_eq_read(other, &kind, event, sizeof *event, FI_PEEK);
        sched_yield();
    }
    return read < 0 ? read : kind;
}

/* Has `a` dial a listener, and returns the request. */
static struct fi_info *dial(void) {
    struct fi_info *hints = hints_for(FI_EP_MSG), *info;
    struct fi_eq_attr attributes = {.wait_obj = FI_WAIT_UNSPEC};
    struct fid_fabric *fabric;
    struct event event;
    char name[FI_NAME_MAX];
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    OK(fi_getinfo(INTERFACE, NULL, NULL, 0, hints, &info));
    OK(fi_fabric(info->fabric_attr, &fabric, NULL));
    OK(fi_eq_open(fabric, &attributes, &server_events, NULL));
    OK(fi_eq_open(fabric, &attributes, &client_events, NULL));
    OK(fi_passive_ep(fabric, info, &listener, NULL));
    OK(fi_pep_bind(listener, &server_events->fid, 0));
    OK(fi_listen(listener));
    OK(fi_getname(&listener->fid, name, &(size_t){sizeof name}));

    prepare(&a, info, FI_CQ_FORMAT_TAGGED);
    OK(fi_ep_bind(a.endpoint, &client_events->fid, 0));
    OK(fi_connect(a.endpoint, name, "hello", 6));
    RETURNS(FI_CONNREQ, next_event(server_events, &event));
    EXPECT(event.fid == &listener->fid && !strcmp(event.data, "hello"));
    return event.info;
}

TEST(a_rejection_carries_its_data) {
    struct fi_eq_err_entry error = {0};
    struct event event;
    struct fi_info *request = dial();
    OK(fi_reject(listener, request->handle, "no", 3));
    RETURNS(-FI_EAVAIL, next_event(client_events, &event));
    for (int look = 0; look < 2; look++) {
        RETURNS(sizeof error, fi_eq_readerr(client_events, &error, FI_PEEK));
        EXPECT(error.err == FI_ECONNREFUSED && error.context == &a);
        EXPECT(error.err_data_size == 3 && !strcmp(error.err_data, "no"));
    }
}

static void *await_shutdown(void *unused) {
    struct event event;
    uint32_t kind;
    while (fi_eq_read(server_events, &kind, &event, sizeof event, 0) == -FI_EAGAIN) usleep(100);
    EXPECT(kind == FI_SHUTDOWN && event.fid == &b.endpoint->fid);
    return unused;
}

/* Connects `b`, which has been prepared from the request. */
static void accept_call(void) {
    struct event event;
    OK(fi_ep_bind(b.endpoint, &server_events->fid, 0));
    OK(fi_accept(b.endpoint, "welcome", 8));
    RETURNS(FI_CONNECTED, next_event(client_events, &event));
    EXPECT(event.fid == &a.endpoint->fid && !strcmp(event.data, "welcome"));
    RETURNS(FI_CONNECTED, next_event(server_events, &event));
}

TEST(another_thread_reads_events_while_a_connection_carries_data) {
    prepare(&b, dial(), FI_CQ_FORMAT_TAGGED);
    accept_call();
    pthread_t reader = start(await_shutdown, NULL);
    for (uint64_t number = 0, received; number < 2000; number++) {
        OK(fi_recv(b.endpoint, &received, 8, NULL, 0, NULL));
        POST(fi_inject(a.endpoint, &number, 8, 0));
        EXPECT(next_completion(&b).len == 8 && received == number);
    }
    OK(fi_shutdown(a.endpoint, 0));
    while (pthread_tryjoin_np(reader, NULL)) progress();
}

TEST(a_shutdown_returns_once_its_sends_are_complete) {
    static char out[2 << 20] = {[sizeof out - 1] = 1}, in[sizeof out];
    struct fi_cq_tagged_entry entry;
    prepare(&b, dial(), FI_CQ_FORMAT_TAGGED);
    accept_call();
    OK(fi_recv(b.endpoint, in, sizeof in, NULL, 0, NULL));
    OK(fi_send(a.endpoint, out, sizeof out, NULL, 0, NULL));
    serve(&b);
    OK(fi_shutdown(a.endpoint, 0));
    memset(out, 0, sizeof out);
    RETURNS(1, fi_cq_read(a.queue, &entry, 1));
    stop_serving();
    EXPECT(next_completion(&b).len == sizeof in && in[sizeof in - 1] == 1);
}

TEST(a_shutdown_ends_what_a_stalled_peer_leaves_unfinished) {
    static char out[2 << 20], in[sizeof out];
    struct fi_cq_err_entry error = {0};
    if (!runs_on("udp")) return;
    setenv("FI_CAMBRIC_TIMEOUT", "600", 1);
    prepare(&b, dial(), FI_CQ_FORMAT_TAGGED);
    accept_call();
    OK(fi_send(b.endpoint, out, sizeof out, NULL, 0, NULL));
    POST(fi_tinject(b.endpoint, NULL, 0, 0, 1));
    OK(fi_trecv(a.endpoint, NULL, 0, NULL, 0, 1, 0, NULL));
    next_completion(&a);
    OK(fi_recv(a.endpoint, in, sizeof in, NULL, 0, in));
    OK(fi_send(a.endpoint, out, sizeof out, NULL, 0, out));
    OK(fi_shutdown(a.endpoint, 0));
    RETURNS(1, fi_cq_readerr(a.queue, &error, 0));
    EXPECT(error.op_context == out && error.err == FI_ECANCELED);
    RETURNS(1, fi_cq_readerr(a.queue, &error, 0));
    EXPECT(error.op_context == in);
}

/* Connects `b`, and returns the shared context that takes its receives. */
static struct fid_ep *accept_with_shared_context(void) {
    struct fid_ep *shared;
    prepare(&b, dial(), FI_CQ_FORMAT_TAGGED);
    OK(fi_srx_context(b.domain, b.info->rx_attr, &shared, NULL));
    OK(fi_ep_bind(b.endpoint, &shared->fid, 0));
    accept_call();
    return shared;
}

TEST(a_shared_receive_on_connections_ignores_its_source) {
    char byte = 0;
    struct fid_ep *shared = accept_with_shared_context();
    OK(fi_recv(shared, &byte, 1, NULL, 0, NULL));
    POST(fi_inject(a.endpoint, "1", 1, 0));
    EXPECT(next_completion(&b).len == 1 && byte == '1');
}

TEST(a_shutdown_takes_its_messages_out_of_a_shared_context) {
    struct fid_ep *shared = accept_with_shared_context();
    OK(fi_sendmsg(a.endpoint, &(struct fi_msg){0}, FI_DELIVERY_COMPLETE));
    next_completion(&a);
    EXPECT(stays_empty(b.queue));
    OK(fi_shutdown(b.endpoint, 0));
    OK(fi_recv(shared, NULL, 0, NULL, FI_ADDR_UNSPEC, &shared));
    EXPECT(stays_empty(b.queue));
    OK(fi_cancel(&shared->fid, &shared));
    EXPECT(next_error(&b).err == FI_ECANCELED);
}

TEST(connection_data_that_is_too_long_is_cut) {
    char data[1000] = "no";
    struct fi_eq_err_entry error = {0};
    struct event event;
    struct fi_info *request = dial();
    OK(fi_reject(listener, request->handle, data, sizeof data));
    RETURNS(-FI_EAVAIL, next_event(client_events, &event));
    RETURNS(sizeof error, fi_eq_readerr(client_events, &error, 0));
    EXPECT(error.err_data_size == sizeof event.data && !strcmp(error.err_data, "no"));
}
