/* calls [NAME]: runs the tests whose names contain NAME, each in a process of its own. */
#include "rig.h"

#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MOST_TESTS = 128, SECONDS_FOR_EACH = 60 };

static struct {
    const char *name;
    void (*run)(void);
} tests[MOST_TESTS];
static int test_count;

struct end a, b;

void list(const char *name, void (*test)(void)) {
    EXPECT(test_count < MOST_TESTS);
    tests[test_count].name = name;
    tests[test_count++].run = test;
}

void refuted(const char *file, int line, const char *claim, long returned) {
    fprintf(stderr, "%s:%d: %s gave %ld\n", file, line, claim, returned);
    _exit(1);
}

struct fi_info *hints_for(enum fi_ep_type type) {
    struct fi_info *hints = fi_allocinfo();
    hints->caps = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_DIRECTED_RECV | FI_SOURCE;
    hints->ep_attr->type = type;
    hints->fabric_attr->prov_name = strdup("cambric");
    return hints;
}

struct fi_info *info_for(struct fi_info *hints) {
    struct fi_info *info;
    OK(fi_getinfo(INTERFACE, NULL, NULL, 0, hints, &info));
    return info;
}

bool runs_on(const char *transport) { return !strcmp(getenv("FI_CAMBRIC_TRANSPORT"), transport); }

bool has_ip(void) { return !runs_on("shm"); }

void open_domain(struct end *end, struct fi_info *info) {
    end->info = info;
    OK(fi_fabric(info->fabric_attr, &end->fabric, NULL));
    OK(fi_domain(end->fabric, info, &end->domain, NULL));
}

struct fid_cq *open_queue(struct end *end, enum fi_cq_format format) {
    struct fid_cq *queue;
    OK(fi_cq_open(end->domain, &(struct fi_cq_attr){.format = format, .wait_obj = FI_WAIT_FD}, &queue, NULL));
    return queue;
}

struct fid_cntr *open_counter(struct end *end) {
    struct fid_cntr *counter;
    OK(fi_cntr_open(end->domain, &(struct fi_cntr_attr){.wait_obj = FI_WAIT_UNSPEC}, &counter, NULL));
    return counter;
}

void prepare(struct end *end, struct fi_info *info, enum fi_cq_format format) {
    open_domain(end, info);
    end->queue = open_queue(end, format);
    OK(fi_endpoint(end->domain, info, &end->endpoint, end));
    OK(fi_ep_bind(end->endpoint, &end->queue->fid, FI_TRANSMIT | FI_RECV));
    if (info->ep_attr->type == FI_EP_MSG) return;
    OK(fi_av_open(end->domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &end->addresses, NULL));
    OK(fi_ep_bind(end->endpoint, &end->addresses->fid, 0));
}

void prepare_both(enum fi_threading threading, enum fi_cq_format format) {
    struct fi_info *hints = hints_for(FI_EP_RDM);
    hints->domain_attr->threading = threading;
    prepare(&a, info_for(hints), format);
    prepare(&b, a.info, format);
}

void prepare_with(struct fi_info *hints) {
    prepare(&a, info_for(hints), FI_CQ_FORMAT_TAGGED);
    prepare(&b, a.info, FI_CQ_FORMAT_TAGGED);
}

fi_addr_t tell(struct end *end, struct fid_ep *about) {
    char name[FI_NAME_MAX];
    size_t len = sizeof name;
    fi_addr_t number;
    OK(fi_getname(&about->fid, name, &len));
    RETURNS(1, fi_av_insert(end->addresses, name, 1, &number, 0, NULL));
    return number;
}

void introduce(void) {
    OK(fi_enable(a.endpoint));
    OK(fi_enable(b.endpoint));
    OK(tell(&a, b.endpoint));
    OK(tell(&b, a.endpoint));
}

void open_both(void) {
    prepare_both(FI_THREAD_DOMAIN, FI_CQ_FORMAT_TAGGED);
    introduce();
}

void close_end(struct end *end) {
    OK(fi_close(&end->endpoint->fid));
    if (end->addresses) OK(fi_close(&end->addresses->fid));
    OK(fi_close(&end->queue->fid));
    OK(fi_close(&end->domain->fid));
    OK(fi_close(&end->fabric->fid));
    *end = (struct end){0};
}

pthread_t start(void *(*run)(void *), void *argument) {
    pthread_t thread;
    OK(pthread_create(&thread, NULL, run, argument));
    return thread;
}

static pthread_t server;
static atomic_bool is_serving;

static void *keep_polling(void *queue) {
    while (is_serving) fi_cq_read(queue, NULL, 0);
    return NULL;
}

void serve(struct end *end) {
    is_serving = true;
    server = start(keep_polling, end->queue);
}

void stop_serving(void) {
    is_serving = false;
    OK(pthread_join(server, NULL));
}

void progress(void) {
    if (a.queue) fi_cq_read(a.queue, NULL, 0);
    if (b.queue) fi_cq_read(b.queue, NULL, 0);
    sched_yield();
}

struct fid_mr *expose(void *start, size_t len, uint64_t key) {
    struct fid_mr *region;
    OK(fi_mr_reg(b.domain, start, len, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, key, 0, &region, NULL));
    EXPECT(fi_mr_key(region) == key);
    return region;
}

struct fi_cq_tagged_entry next_in(struct fid_cq *queue) {
    struct fi_cq_tagged_entry entry;
    ssize_t read;
    RETRY(read, fi_cq_read(queue, &entry, 1));
    RETURNS(1, read);
    return entry;
}

struct fi_cq_tagged_entry next_completion(struct end *end) { return next_in(end->queue); }

bool stays_empty(struct fid_cq *queue) {
    for (int i = 0; i < 20; i++) {
        progress();
        usleep(500);
    }
    return fi_cq_read(queue, NULL, 0) == -FI_EAGAIN;
}

struct fi_cq_err_entry next_error(struct end *end) {
    struct fi_cq_tagged_entry entry;
    struct fi_cq_err_entry error = {0};
    ssize_t read;
    RETRY(read, fi_cq_read(end->queue, &entry, 1));
    RETURNS(-FI_EAVAIL, read);
    RETURNS(1, fi_cq_readerr(end->queue, &error, 0));
    return error;
}

static bool passes(void (*test)(void)) {
    int status;
    pid_t child = fork();
    if (child == 0) {
        alarm(SECONDS_FOR_EACH);
        test();
        _exit(0);
    }
    return waitpid(child, &status, 0) == child && status == 0;
}

int main(int argc, char **argv) {
    int run = 0, failed = 0;
    /* Loading libfabric's providers is slow, so it is done before the forks. That would start the
     * software card's thread, which a child lacks. */
    struct fi_param *settings;
    if (!getenv("SOFT_EFA_FABRIC")) OK(fi_getparams(&settings, &(int){0}));
    for (int i = 0; i < test_count; i++) {
        if (argc > 1 && !strstr(tests[i].name, argv[1])) continue;
        run++;
        if (passes(tests[i].run)) continue;
        fprintf(stderr, "FAILED %s\n", tests[i].name);
        failed++;
    }
    uint32_t version = fi_version();
    printf("%d of %d passed on libfabric %u.%u\n", run - failed, run, FI_MAJOR(version),
           FI_MINOR(version));
    return failed || !run;
}
