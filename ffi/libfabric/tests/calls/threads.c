/* Sleeping and threads. */
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <unistd.h>

#include "rig.h"

enum { THREADS = 4, MESSAGES = 500 };

/* It touches only `a`, so that `b` hears of the message by being woken. */
static void *send_later(void *unused) {
    struct fi_cq_tagged_entry entry;
    usleep(50000);
    OK(fi_send(a.endpoint, "x", 1, NULL, 0, NULL));
    RETURNS(1, fi_cq_sread(a.queue, &entry, 1, NULL, -1));
    return unused;
}

TEST(a_message_wakes_a_wait_descriptor) {
    struct pollfd watched = {.events = POLLIN};
    struct fi_cq_tagged_entry entry;
    char byte = 0;
    int naps = 0;
    open_both();
    OK(fi_control(&b.queue->fid, FI_GETWAIT, &watched.fd));
    OK(fi_recv(b.endpoint, &byte, 1, NULL, FI_ADDR_UNSPEC, NULL));
    pthread_t sender = start(send_later, NULL);
    while (fi_cq_read(b.queue, &entry, 1) != 1)
        if (fi_trywait(b.fabric, &(struct fid *){&b.queue->fid}, 1) == 0) naps += poll(&watched, 1, -1);
    EXPECT(byte == 'x' && naps < 200);
    pthread_join(sender, NULL);
}

static void *signal_later(void *unused) {
    usleep(50000);
    OK(fi_cq_signal(b.queue));
    return unused;
}

TEST(a_blocking_read_ends_at_its_timeout_or_a_signal) {
    struct fi_cq_tagged_entry entry;
    open_both();
    RETURNS(-FI_EAGAIN, fi_cq_sread(b.queue, &entry, 1, NULL, 10));
    start(signal_later, NULL);
    RETURNS(-FI_EAGAIN, fi_cq_sread(b.queue, &entry, 1, NULL, -1));
}

static atomic_int sleepers;

static void *read_until_woken(void *unused) {
    struct fi_cq_tagged_entry entry;
    sleepers++;
    RETURNS(-FI_EAGAIN, fi_cq_sread(b.queue, &entry, 1, NULL, -1));
    return unused;
}

TEST(fi_cq_signal_wakes_every_reader) {
    prepare_both(FI_THREAD_SAFE, FI_CQ_FORMAT_TAGGED);
    introduce();
    pthread_t readers[] = {start(read_until_woken, NULL), start(read_until_woken, NULL)};
    while (sleepers < 2) sched_yield();
    sleep(1);
    OK(fi_cq_signal(b.queue));
    for (int i = 0; i < 2; i++) pthread_join(readers[i], NULL);
}

static void ignore(int number) { (void)number; }

TEST(a_signal_handler_ends_a_blocking_read) {
    open_both();
    OK(sigaction(SIGTERM, &(struct sigaction){.sa_handler = ignore, .sa_flags = SA_RESTART}, NULL));
    pthread_t reader = start(read_until_woken, NULL);
    /* One that comes before the read has begun ends nothing. */
    while (pthread_tryjoin_np(reader, NULL)) {
        pthread_kill(reader, SIGTERM);
        usleep(10000);
    }
}

TEST(automatic_progress_serves_a_peer_while_the_caller_is_away) {
    struct fi_info *hints = hints_for(FI_EP_RDM);
    uint64_t word = 5, old = 0;
    prepare(&a, info_for(hints), FI_CQ_FORMAT_TAGGED);
    hints->domain_attr->data_progress = FI_PROGRESS_AUTO;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    prepare(&b, info_for(hints), FI_CQ_FORMAT_TAGGED);
    EXPECT(a.info->domain_attr->data_progress == FI_PROGRESS_MANUAL);
    introduce();
    struct fid_mr *region = expose(&word, sizeof word, 1);
    struct fid_cq *unpolled = b.queue;
    b.queue = NULL;
    for (uint64_t round = 0; round < 3; round++) {
        POST(fi_fetch_atomic(a.endpoint, &(uint64_t){1}, 1, NULL, &old, NULL, 0, 0, 1, FI_UINT64, FI_SUM, NULL));
        next_completion(&a);
        EXPECT(old == 5 + round);
        fi_cq_read(unpolled, NULL, 0);
    }
    b.queue = unpolled;
    OK(fi_close(&region->fid));
    close_end(&b);
}

/* Any thread may read any other's completion, so each waits on a flag. */
static void *exchange_on_tag(void *tag) {
    for (uint64_t number = 0; number < MESSAGES; number++) {
        atomic_bool has_come = false;
        uint64_t received;
        POST(fi_trecv(b.endpoint, &received, 8, NULL, 0, (uintptr_t)tag, 0, &has_come));
        POST(fi_tinject(a.endpoint, &number, 8, 0, (uintptr_t)tag));
        while (!has_come) {
            struct fi_cq_entry entry;
            if (fi_cq_read(b.queue, &entry, 1) == 1) *(atomic_bool *)entry.op_context = true;
            else progress();
        }
        EXPECT(received == number);
    }
    return NULL;
}

TEST(threads_share_a_thread_safe_domain) {
    pthread_t threads[THREADS];
    prepare_both(FI_THREAD_SAFE, FI_CQ_FORMAT_CONTEXT);
    introduce();
    for (uintptr_t tag = 0; tag < THREADS; tag++) threads[tag] = start(exchange_on_tag, (void *)tag);
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
}
