/* What the provider does with an EFA card. These need the software one. */
#include <dlfcn.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "rig.h"

enum { PROVIDER_KEYS = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY };
enum { LOCAL = FI_SEND | FI_RECV | FI_READ | FI_WRITE, REMOTE = FI_REMOTE_READ | FI_REMOTE_WRITE };
/* From libfabric 2's fi_ext.h and fi_domain.h. */
enum {
    EMULATED_READ = -(0xefa << 16) + 1,
    EMULATED_WRITE,
    EMULATED_ATOMICS,
    USE_DEVICE_RDMA,
    MESSAGES_IN_ORDER,
    WRITES_IN_ORDER,
    USE_UNSOLICITED_WRITE_RECV = WRITES_IN_ORDER + 2,
};
#define DMABUF (1ull << 40)
struct dmabuf {
    int fd;
    uint64_t offset;
    size_t len;
    void *base;
};

static struct fi_info *efa_hints(void) {
    struct fi_info *hints = hints_for(FI_EP_RDM);
    setenv("FI_CAMBRIC_TRANSPORT", "efa", 1);
    hints->caps = FI_MSG | FI_RMA;
    hints->domain_attr->mr_mode = PROVIDER_KEYS;
    return hints;
}

static uint64_t meter(const char *name) {
    uint64_t (*count)(const char *) = dlsym(RTLD_DEFAULT, "soft_efa_count");
    return count(name);
}

/* From now on, this thread's system calls kill the process, except to read the clock or exit. */
static void forbid_system_calls(void) {
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_exit_group, 2, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_clock_gettime, 1, 0),
        BPF_STMT(BPF_RET, SECCOMP_RET_KILL_PROCESS),
        BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
    };
    OK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    OK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){5, steps}));
}

/* Takes so many completions from the two ends, and never gives way. */
static void finish(int left) {
    struct fi_cq_tagged_entry entry;
    for (int turn = 0; left; turn++) {
        ssize_t read = fi_cq_read(turn % 2 ? a.queue : b.queue, &entry, 1);
        EXPECT(read == 1 || read == -FI_EAGAIN);
        left -= read == 1;
    }
}

struct memory {
    char *start;
    struct fid_mr *region;
};

static struct memory registered(struct end *end, size_t len, uint64_t access) {
    struct memory it = {calloc(1, len), NULL};
    OK(fi_mr_reg(end->domain, it.start, len, access, 0, 0, 0, &it.region, NULL));
    if (access & REMOTE && end->info->domain_attr->mr_mode & FI_MR_ENDPOINT) {
        OK(fi_mr_bind(it.region, &end->endpoint->fid, 0));
        OK(fi_mr_enable(it.region));
    }
    return it;
}

/* Sends, writes and reads once. */
static void exchange(struct memory near, struct memory far, size_t len) {
    void *descriptor = near.region ? fi_mr_desc(near.region) : NULL;
    uint64_t address = (uintptr_t)far.start, key = fi_mr_key(far.region);
    OK(fi_recv(b.endpoint, far.start, len, fi_mr_desc(far.region), 0, NULL));
    POST(fi_send(a.endpoint, near.start, len, descriptor, 0, NULL));
    finish(2);
    POST(fi_write(a.endpoint, near.start, len, descriptor, 0, address, key, NULL));
    finish(1);
    POST(fi_read(a.endpoint, near.start, len, descriptor, 0, address, key, NULL));
    finish(1);
}

static void *idle(void *nothing) {
    for (;;) pause();
    return nothing;
}

static void costs_nothing(struct fi_info *hints, bool has_descriptor) {
    static const size_t sizes[] = {8, 4 << 10, 64 << 10, 1 << 20, 64 << 20};
    setenv("FI_CAMBRIC_YIELD", "off", 1);
    setenv("SOFT_EFA_MOVED", "16384", 1);
    /* With a second thread, as MPI has, a buffer that came without its descriptor would cost a call. */
    if (has_descriptor) OK(pthread_create(&(pthread_t){0}, NULL, idle, NULL));
    prepare_with(hints);
    introduce();
    struct memory near = has_descriptor ? registered(&a, 64 << 20, LOCAL) : (struct memory){calloc(1, 64 << 20), NULL};
    struct memory far = registered(&b, 64 << 20, LOCAL | REMOTE);
    for (int i = 0; i < 5 * 10; i++) exchange(near, far, sizes[i % 5]);
    uint64_t before = meter("registrations");
    forbid_system_calls();
    for (int i = 0; i < 5 * 100; i++) exchange(near, far, sizes[i / 100]);
    EXPECT(meter("registrations") == before);
}

TEST(a_descriptor_costs_no_registration_and_no_system_call) { costs_nothing(efa_hints(), true); }

TEST(neither_does_a_bare_pointer_of_the_only_thread) { costs_nothing(efa_hints(), false); }

TEST(a_descriptor_costs_nothing_on_four_rails) {
    setenv("SOFT_EFA_CARDS", "4", 1);
    setenv("FI_CAMBRIC_RAILS", "efa_0,efa_1,efa_2,efa_3", 1);
    struct fi_info *hints = efa_hints();
    hints->domain_attr->mr_mode |= FI_MR_ENDPOINT;
    costs_nothing(hints, true);
}

TEST(a_region_that_outlives_its_memory_gives_no_stale_bytes) {
    enum { LEN = 2 << 20 };
    struct fid_mr *stale, *fresh;
    prepare_with(efa_hints());
    introduce();
    struct memory far = registered(&b, LEN, LOCAL | REMOTE);
    char *start = mmap(NULL, LEN, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    OK(fi_mr_reg(a.domain, start, LEN, LOCAL, 0, 0, 0, &stale, NULL));
    for (int round = 0; round < 4; round++) {
        if (round) mmap(start, LEN, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
        if (round == 2) OK(fi_mr_reg(a.domain, start, LEN, LOCAL, 0, 0, 0, &fresh, NULL));
        if (round == 3) OK(fi_mr_refresh(fresh, NULL, 0, 0));
        void *descriptor = round == 1 ? NULL : fi_mr_desc(round ? fresh : stale);
        memset(start, 'a' + round, LEN);
        OK(fi_recv(b.endpoint, far.start, LEN, NULL, 0, NULL));
        POST(fi_send(a.endpoint, start, LEN, descriptor, 0, NULL));
        finish(2);
        EXPECT(!memcmp(far.start, start, LEN));
    }
}

TEST(the_low_latency_class_reaches_the_card) {
    struct fi_info *hints = efa_hints();
    prepare(&a, info_for(hints), FI_CQ_FORMAT_TAGGED);
    hints->tx_attr->tclass = FI_TC_LOW_LATENCY;
    prepare(&b, info_for(hints), FI_CQ_FORMAT_TAGGED);
    OK(fi_enable(a.endpoint));
    EXPECT(meter("fast_pairs") == 0);
    OK(fi_enable(b.endpoint));
    EXPECT(meter("fast_pairs") > 0);
}

/* Whether 300 messages arrive, though the peer's card is often not ready. */
static bool outlasts_refusals(enum fi_resource_mgmt management) {
    struct fi_info *hints = efa_hints();
    struct fi_cq_tagged_entry entry;
    setenv("SOFT_EFA_NOT_READY", "70", 1);
    hints->domain_attr->resource_mgmt = management;
    prepare_with(hints);
    introduce();
    for (int sent = 0; sent < 300; sent++) {
        ssize_t result;
        RETRY(result, fi_sendmsg(a.endpoint, &(struct fi_msg){0}, FI_COMPLETION | FI_TRANSMIT_COMPLETE));
        if (result) return false;
        RETRY(result, fi_cq_read(a.queue, &entry, 1));
        if (result != 1) return false;
    }
    return true;
}

TEST(a_receiver_that_is_not_ready_is_waited_for) { EXPECT(outlasts_refusals(FI_RM_ENABLED)); }

TEST(without_resource_management_it_is_an_error) { EXPECT(!outlasts_refusals(FI_RM_DISABLED)); }

TEST(it_is_an_error_under_auto_too) {
    struct fi_info *hints = efa_hints();
    struct fi_cq_tagged_entry entry;
    setenv("FI_CAMBRIC_TRANSPORT", "auto", 1);
    setenv("FI_CAMBRIC_SHM", "off", 1);
    setenv("CAMBRIC_EFA_RECEIVE_DEPTH", "32", 1);
    hints->domain_attr->resource_mgmt = FI_RM_DISABLED;
    prepare_with(hints);
    introduce();
    OK(fi_recv(b.endpoint, NULL, 0, NULL, 0, NULL));
    POST(fi_send(a.endpoint, NULL, 0, NULL, 0, NULL));
    finish(2);
    /* The receiver polls no more, so its card runs out of buffers. */
    ssize_t posted = 0;
    while ((!posted || posted == -FI_EAGAIN) && fi_cq_read(a.queue, &entry, 1) != -FI_EAVAIL)
        posted = fi_send(a.endpoint, NULL, 0, NULL, 0, NULL);
}

static int set_switch(struct end *end, int name, bool on) {
    return fi_setopt(&end->endpoint->fid, FI_OPT_ENDPOINT, name, &on, sizeof on);
}

static bool is_on(struct end *end, int name) {
    bool on;
    OK(fi_getopt(&end->endpoint->fid, FI_OPT_ENDPOINT, name, &on, &(size_t){sizeof on}));
    return on;
}

TEST(device_rdma_can_be_switched_off_until_the_endpoint_is_named) {
    prepare_with(efa_hints());
    EXPECT(is_on(&a, USE_DEVICE_RDMA) && is_on(&a, EMULATED_ATOMICS));
    EXPECT(!is_on(&a, EMULATED_READ) && !is_on(&a, EMULATED_WRITE));
    OK(set_switch(&a, USE_DEVICE_RDMA, false));
    EXPECT(is_on(&a, EMULATED_READ) && is_on(&a, EMULATED_WRITE));
    introduce();
    RETURNS(-FI_EOPBADSTATE, set_switch(&a, USE_DEVICE_RDMA, true));
    struct memory near = registered(&a, 1 << 20, LOCAL), far = registered(&b, 1 << 20, LOCAL | REMOTE);
    memset(near.start, 3, 1 << 20);
    exchange(near, far, 1 << 20);
    EXPECT(far.start[(1 << 20) - 1] == 3);
}

/* How many receives the card saves on one write with data. */
static uint64_t receives_saved(bool is_unsolicited) {
    uint64_t before = meter("unsolicited_writes");
    prepare_with(efa_hints());
    OK(set_switch(&a, USE_UNSOLICITED_WRITE_RECV, is_unsolicited));
    OK(set_switch(&b, USE_UNSOLICITED_WRITE_RECV, is_unsolicited));
    EXPECT(is_on(&b, USE_UNSOLICITED_WRITE_RECV) == is_unsolicited);
    introduce();
    struct memory near = registered(&a, 1 << 16, LOCAL), far = registered(&b, 1 << 16, LOCAL | REMOTE);
    exchange(near, far, 8);
    POST(fi_writedata(a.endpoint, near.start, 1 << 16, NULL, 5, 0, (uintptr_t)far.start, fi_mr_key(far.region), NULL));
    RETURNS(5, next_completion(&b).data);
    next_completion(&a);
    return meter("unsolicited_writes") - before;
}

TEST(unsolicited_writes_are_used_if_both_ends_ask) {
    setenv("SOFT_EFA_UNSOLICITED", "1", 1);
    prepare(&a, info_for(efa_hints()), FI_CQ_FORMAT_TAGGED);
    EXPECT(!is_on(&a, USE_UNSOLICITED_WRITE_RECV));
    RETURNS(0, receives_saved(false));
    RETURNS(1, receives_saved(true));
}

static struct fi_info *zero_copy_hints(void) {
    struct fi_info *hints = efa_hints();
    hints->mode = FI_MSG_PREFIX;
    hints->ep_attr->max_msg_size = 4096;
    return hints;
}

TEST(a_card_that_keeps_no_order_refuses_to_promise_it) {
    setenv("SOFT_EFA_IN_ORDER", "0", 1);
    prepare_with(zero_copy_hints());
    RETURNS(-FI_EOPNOTSUPP, set_switch(&a, WRITES_IN_ORDER, true));
    RETURNS(-FI_EOPNOTSUPP, set_switch(&a, MESSAGES_IN_ORDER, true));
    EXPECT(!is_on(&a, WRITES_IN_ORDER));
}

TEST(messages_are_promised_in_order_only_if_the_card_places_them) {
    setenv("SOFT_EFA_IN_ORDER", "1", 1);
    prepare(&a, info_for(efa_hints()), FI_CQ_FORMAT_TAGGED);
    prepare(&b, info_for(zero_copy_hints()), FI_CQ_FORMAT_TAGGED);
    OK(set_switch(&a, WRITES_IN_ORDER, true));
    RETURNS(-FI_EOPNOTSUPP, set_switch(&a, MESSAGES_IN_ORDER, true));
    OK(set_switch(&b, MESSAGES_IN_ORDER, true));
    EXPECT(is_on(&a, WRITES_IN_ORDER) && is_on(&b, MESSAGES_IN_ORDER));
}

TEST(an_endpoint_that_asks_for_little_has_the_card_fill_its_buffers) {
    prepare_with(zero_copy_hints());
    EXPECT(!a.info->mode && !a.info->ep_attr->msg_prefix_size && !(a.info->caps & FI_TAGGED));
    introduce();
    struct memory near = registered(&a, 4096, LOCAL), far = registered(&b, 4096, LOCAL | REMOTE);
    exchange(near, far, 4096);
    OK(fi_recv(b.endpoint, far.start, 4096, fi_mr_desc(far.region), 0, NULL));
    POST(fi_inject(a.endpoint, "no poll", 8, 0));
    while (strcmp(far.start, "no poll")) fi_cq_read(a.queue, NULL, 0);
    RETURNS(8, next_completion(&b).len);
}

TEST(with_udp_beside_the_card_the_limits_of_zero_copy_receive_are_not_reported) {
    setenv("CAMBRIC_INTERFACE", "lo", 1);
    EXPECT(info_for(zero_copy_hints())->tx_attr->msg_order & FI_ORDER_SAS);
}

TEST(a_prefix_is_kept_off_the_wire_with_zero_copy_receive_too) {
    struct fi_info *hints = zero_copy_hints();
    prepare(&a, info_for(hints), FI_CQ_FORMAT_TAGGED);
    hints->ep_attr->msg_prefix_size = 64;
    prepare(&b, info_for(hints), FI_CQ_FORMAT_TAGGED);
    introduce();
    struct memory far = registered(&b, 4096, LOCAL);
    OK(fi_recv(b.endpoint, far.start, 4096, fi_mr_desc(far.region), 0, NULL));
    POST(fi_inject(a.endpoint, "no prefix", 10, 0));
    RETURNS(64 + 10, next_completion(&b).len);
    EXPECT(!far.start[0] && !strcmp(far.start + 64, "no prefix"));
}

static ssize_t never_out(void *, size_t, enum fi_hmem_iface, uint64_t, const struct iovec *, size_t, uint64_t) {
    abort();
}

static ssize_t never_in(enum fi_hmem_iface, uint64_t, const struct iovec *, size_t, uint64_t, const void *, size_t) {
    abort();
}

enum { HALF = 300000 };

/* One half of a file that stands for a dmabuf, at addresses that the CPU cannot follow. */
static struct memory on_device(struct end *end, int file, int half) {
    struct fi_hmem_override_ops hooks = {sizeof hooks, never_out, never_in};
    struct dmabuf part = {dup(file), half * HALF, HALF, (void *)(1ull << 54)};
    struct fi_mr_attr wanted = {(void *)&part, 1, LOCAL | REMOTE, .iface = FI_HMEM_CUDA};
    struct memory it = {(char *)part.base + part.offset, NULL};
    OK(fi_set_ops(&end->domain->fid, FI_SET_OPS_HMEM_OVERRIDE, 0, &hooks, NULL));
    OK(fi_mr_regattr(end->domain, &wanted, DMABUF, &it.region));
    close(part.fd);
    return it;
}

TEST(the_card_moves_bytes_from_dmabuf_to_dmabuf_when_that_is_required) {
    struct fi_info *hints = efa_hints();
    int file = memfd_create("dmabuf", 0), required = FI_HMEM_P2P_REQUIRED;
    OK(ftruncate(file, 2 * HALF));
    char *bytes = mmap(NULL, 2 * HALF, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    setenv("FI_CAMBRIC_HMEM", "on", 1);
    hints->caps |= FI_HMEM;
    hints->domain_attr->mr_mode |= FI_MR_HMEM;
    prepare_with(hints);
    OK(fi_setopt(&a.endpoint->fid, FI_OPT_ENDPOINT, FI_OPT_FI_HMEM_P2P, &required, sizeof required));
    OK(fi_setopt(&b.endpoint->fid, FI_OPT_ENDPOINT, FI_OPT_FI_HMEM_P2P, &required, sizeof required));
    introduce();
    struct memory near = on_device(&a, file, 0), far = on_device(&b, file, 1);
    for (size_t len = 3; len <= HALF; len *= 10) {
        memset(bytes, len % 251, len);
        exchange(near, far, len);
        EXPECT(bytes[0] == (char)(len % 251) && !memcmp(bytes, bytes + HALF, len));
    }
}

/* Device memory that only these functions can reach: its addresses are offsets into `hidden`. */
#define SHOWN ((char *)(1ull << 54))
static char hidden[2 * HALF];

static ssize_t copy_out(void *to, size_t len, enum fi_hmem_iface, uint64_t, const struct iovec *from, size_t, uint64_t at) {
    memcpy(to, hidden + ((char *)from->iov_base - SHOWN) + at, len);
    return len;
}

static ssize_t copy_in(enum fi_hmem_iface, uint64_t, const struct iovec *to, size_t, uint64_t at, const void *from, size_t len) {
    memcpy(hidden + ((char *)to->iov_base - SHOWN) + at, from, len);
    return len;
}

static struct memory behind_hooks(struct end *end, int half) {
    struct fi_hmem_override_ops hooks = {sizeof hooks, copy_out, copy_in};
    struct memory it = {SHOWN + half * HALF, NULL};
    struct fi_mr_attr wanted = {&(struct iovec){it.start, HALF}, 1, LOCAL | REMOTE, .iface = FI_HMEM_CUDA};
    OK(fi_set_ops(&end->domain->fid, FI_SET_OPS_HMEM_OVERRIDE, 0, &hooks, NULL));
    OK(fi_mr_regattr(end->domain, &wanted, 0, &it.region));
    return it;
}

TEST(device_memory_without_a_dmabuf_is_written_and_read_through_the_hooks) {
    struct fi_info *hints = efa_hints();
    setenv("FI_CAMBRIC_HMEM", "on", 1);
    hints->caps |= FI_HMEM;
    hints->domain_attr->mr_mode |= FI_MR_HMEM;
    prepare_with(hints);
    introduce();
    struct memory near = behind_hooks(&a, 0), far = behind_hooks(&b, 1);
    uint64_t address = (uintptr_t)far.start, key = fi_mr_key(far.region);
    for (size_t len = 3; len <= HALF; len *= 10) {
        memset(hidden, len % 251, len);
        POST(fi_write(a.endpoint, near.start, len, fi_mr_desc(near.region), 0, address, key, NULL));
        finish(1);
        memset(hidden, 0, len);
        POST(fi_read(a.endpoint, near.start, len, fi_mr_desc(near.region), 0, address, key, NULL));
        finish(1);
        EXPECT(hidden[len - 1] == (char)(len % 251) && !memcmp(hidden, hidden + HALF, len));
    }
}
