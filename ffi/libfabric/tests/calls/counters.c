/* Counters, triggers and deferred work. */
#include "rig.h"

static struct fid_cntr *sent, *trigger, *done;

static void open_counted(uint64_t caps) {
    struct fi_info *hints = hints_for(FI_EP_RDM);
    hints->caps |= caps;
    prepare_with(hints);
    sent = open_counter(&a);
    trigger = open_counter(&a);
    done = open_counter(&a);
    OK(fi_ep_bind(a.endpoint, &sent->fid, FI_SEND));
    introduce();
}

static void check_trigger(uint64_t caps) {
    char bytes[2];
    open_counted(caps);
    for (int i = 0; i < 2; i++) OK(fi_recv(b.endpoint, &bytes[i], 1, NULL, 0, NULL));

    struct fi_triggered_context after_one = {FI_TRIGGER_THRESHOLD, .trigger.threshold = {sent, 1}};
    char second = '2';
    OK(fi_sendmsg(a.endpoint, &(struct fi_msg){&(struct iovec){&second, 1}, NULL, 1, 0, &after_one, 0},
                  FI_TRIGGER | FI_INJECT));
    second = '?';
    RETURNS(-FI_ETIMEDOUT, fi_cntr_wait(sent, 1, 10));
    POST(fi_inject(a.endpoint, "1", 1, 0));
    next_completion(&b);
    next_completion(&b);
    OK(fi_cntr_wait(sent, 2, -1));
    EXPECT(!memcmp(bytes, "12", 2) && fi_cntr_read(sent) == 2 && fi_cntr_readerr(sent) == 0);
    EXPECT(next_completion(&a).op_context == &after_one);
}

TEST(a_counter_counts_sends_and_triggers_one) {
    check_trigger(0);
    check_trigger(FI_TRIGGER);
}

TEST(a_triggered_atomic_reads_its_operand_when_it_starts) {
    uint64_t word = 0, operand = 1;
    open_counted(FI_TRIGGER);
    expose(&word, sizeof word, 1);
    struct fi_triggered_context later = {FI_TRIGGER_THRESHOLD, .trigger.threshold = {trigger, 1}};
    struct fi_triggered_context never = {FI_TRIGGER_THRESHOLD, .trigger.threshold = {trigger, 2}};
    struct fi_msg_atomic sum = {
        &(struct fi_ioc){&operand, 1}, NULL, 1, 0, &(struct fi_rma_ioc){0, 1, 1}, 1, FI_UINT64, FI_SUM, &never, 0};
    OK(fi_atomicmsg(a.endpoint, &sum, FI_TRIGGER));
    sum.context = &later;
    OK(fi_atomicmsg(a.endpoint, &sum, FI_TRIGGER));
    operand = 42;
    OK(fi_cntr_add(trigger, 1));
    EXPECT(next_completion(&a).op_context == &later && word == 42);

    RETURNS(-FI_EBUSY, fi_close(&trigger->fid));
    OK(fi_cancel(&a.endpoint->fid, &never));
    struct fi_cq_err_entry error = next_error(&a);
    EXPECT(error.err == FI_ECANCELED && error.op_context == &never);
    OK(fi_close(&trigger->fid));
}

TEST(any_change_of_a_counters_errors_ends_a_wait) {
    open_counted(0);
    OK(fi_cntr_adderr(done, 1));
    RETURNS(-FI_EAVAIL, fi_cntr_wait(done, 1, -1));
    OK(fi_cntr_seterr(done, 0));
    RETURNS(-FI_ETIMEDOUT, fi_cntr_wait(done, 1, 1));
    OK(fi_cntr_adderr(done, 1));
    RETURNS(-FI_EAVAIL, fi_cntr_wait(done, 1, -1));
}

static int control(int command, struct fi_deferred_work *work) {
    return fi_control(&a.domain->fid, command, work);
}

TEST(deferred_work_starts_in_order_and_tells_only_its_own_counter) {
    char out[2] = "??", in[2], fetched = 0, exposed = 'r';
    struct fi_op_tagged sends[2];
    struct fi_deferred_work works[2];
    open_counted(FI_TRIGGER);
    expose(&exposed, 1, 1);
    struct iovec parts[] = {{&out[0], 1}, {&out[1], 1}, {&fetched, 1}};
    for (int i = 1; i >= 0; i--) {
        OK(fi_trecv(b.endpoint, &in[1 - i], 1, NULL, 0, 7, 0, NULL));
        sends[i] = (struct fi_op_tagged){a.endpoint, {&parts[i], NULL, 1, 0, 7, 0, &works[i], 0}, i ? FI_COMPLETION : 0};
        works[i] = (struct fi_deferred_work){{}, 1 + i, trigger, done, FI_OP_TSEND, {.tagged = &sends[i]}};
        OK(control(FI_QUEUE_WORK, &works[i]));
    }
    struct fid_cntr *last = open_counter(&a);
    struct fi_op_cntr add = {trigger, 10};
    struct fi_op_rma read = {a.endpoint, {&parts[2], NULL, 1, 0, &(struct fi_rma_iov){0, 1, 1}, 1, NULL, 0}, 0};
    struct fi_deferred_work chain[] = {{{}, 2, done, NULL, FI_OP_CNTR_ADD, {.cntr = &add}},
                                       {{}, 12, trigger, last, FI_OP_READ, {.rma = &read}}};
    for (int i = 0; i < 2; i++) OK(control(FI_QUEUE_WORK, &chain[i]));
    EXPECT(stays_empty(b.queue));

    memcpy(out, "12", 2);
    OK(fi_cntr_add(trigger, 2));
    for (int i = 0; i < 2; i++) next_completion(&b);
    while (fi_cntr_read(last) == 0) progress();
    EXPECT(!memcmp(in, "12", 2) && fetched == 'r' && fi_cntr_read(done) == 2);
    EXPECT(fi_cntr_read(sent) == 1 && next_completion(&a).op_context == &works[1] && stays_empty(a.queue));
}

TEST(deferred_work_can_be_cancelled_and_flushed_and_reports_failure) {
    open_counted(FI_TRIGGER);
    struct fi_op_cntr add = {done, 1};
    struct fi_deferred_work works[4];
    for (int i = 0; i < 4; i++) {
        works[i] = (struct fi_deferred_work){{}, 1, i < 2 ? trigger : sent, NULL, FI_OP_CNTR_ADD, {.cntr = &add}};
        OK(control(FI_QUEUE_WORK, &works[i]));
    }
    OK(control(FI_CANCEL_WORK, &works[0]));
    RETURNS(-FI_ENOENT, control(FI_CANCEL_WORK, &works[0]));
    OK(control(FI_FLUSH_WORK, &works[2]));
    OK(fi_cntr_add(trigger, 1));
    OK(fi_cntr_add(sent, 1));
    EXPECT(fi_cntr_read(done) == 1);

    struct fi_op_msg to_nobody = {a.endpoint, {.addr = 9, .context = works}, 0};
    works[0] = (struct fi_deferred_work){{}, 1, trigger, done, FI_OP_SEND, {.msg = &to_nobody}};
    OK(control(FI_QUEUE_WORK, &works[0]));
    EXPECT(next_error(&a).op_context == works && fi_cntr_readerr(done) == 1);
}

TEST(a_counter_stays_open_until_the_work_that_it_counts_has_started) {
    open_counted(FI_TRIGGER);
    struct fi_op_msg send = {a.endpoint, {0}, 0};
    struct fi_deferred_work work = {{}, 1, trigger, done, FI_OP_SEND, {.msg = &send}};
    OK(control(FI_QUEUE_WORK, &work));
    RETURNS(-FI_EBUSY, fi_close(&done->fid));
    OK(fi_cntr_add(trigger, 1));
    OK(fi_close(&done->fid));
    OK(fi_recv(b.endpoint, NULL, 0, NULL, 0, NULL));
    next_completion(&b);
}

static int try_wait(struct fid_cntr *counter) { return fi_trywait(a.fabric, &(struct fid *){&counter->fid}, 1); }

TEST(reading_one_half_of_a_counter_hides_no_change_of_the_other) {
    open_counted(0);
    OK(fi_cntr_adderr(done, 1));
    EXPECT(fi_cntr_read(done) == 0);
    RETURNS(-FI_EAGAIN, try_wait(done));
    RETURNS(-FI_EAVAIL, fi_cntr_wait(done, 1, 0));
    OK(fi_cntr_add(done, 1));
    EXPECT(fi_cntr_readerr(done) == 1);
    RETURNS(-FI_EAGAIN, try_wait(done));
    EXPECT(fi_cntr_read(done) == 1);
    while (try_wait(done)) progress();
}

static void *add_and_read(void *unused) {
    for (uint64_t round = 0, last = 0; round < 50000; round++) {
        OK(fi_cntr_add(done, 1));
        uint64_t now = fi_cntr_read(done);
        EXPECT(now > last);
        last = now;
    }
    return unused;
}

TEST(a_counter_that_threads_share_never_goes_backwards) {
    pthread_t threads[4];
    prepare_both(FI_THREAD_SAFE, FI_CQ_FORMAT_TAGGED);
    done = open_counter(&a);
    for (int i = 0; i < 4; i++) threads[i] = start(add_and_read, NULL);
    for (int i = 0; i < 4; i++) pthread_join(threads[i], NULL);
}
