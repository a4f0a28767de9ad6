/* Regions, the order of accesses, and device memory. */
#include "rig.h"

TEST(all_of_memory_can_be_one_region) {
    uint64_t on_stack = 1, *on_heap = calloc(1, sizeof *on_heap), old;
    open_both();
    struct fid_mr *region = expose(NULL, SIZE_MAX, 3);
    POST(fi_write(a.endpoint, &(uint64_t){7}, 8, NULL, 0, (uintptr_t)on_heap, 3, NULL));
    POST(fi_fetch_atomic(a.endpoint, &(uint64_t){2}, 1, NULL, &old, NULL, 0, (uintptr_t)&on_stack, 3,
                         FI_UINT64, FI_SUM, NULL));
    for (int i = 0; i < 2; i++) next_completion(&a);
    EXPECT(*on_heap == 7 && on_stack == 3 && old == 1);
    POST(fi_read(a.endpoint, &old, 8, NULL, 0, 0, 3, NULL));
    EXPECT(next_error(&a).err == FI_EACCES);
    OK(fi_close(&region->fid));
}

TEST(a_region_has_a_raw_key_and_refuses_what_it_cannot_honour) {
    uint8_t raw[8], byte;
    uint64_t base = 1, key;
    size_t len = 1;
    open_both();
    struct fid_mr *region = expose(&byte, 1, 0x1122334455);
    RETURNS(-FI_ETOOSMALL, fi_mr_raw_attr(region, &base, raw, &len, 0));
    OK(fi_mr_raw_attr(region, &base, raw, &len, 0));
    OK(fi_mr_map_raw(a.domain, base, raw, len, &key, 0));
    EXPECT(base == 0 && key == 0x1122334455);
    OK(fi_mr_unmap_key(a.domain, key));
    OK(fi_mr_refresh(region, NULL, 0, 0));

    struct fi_mr_attr wanted = {&(struct iovec){&byte, 1}, 1, FI_REMOTE_READ, .offset = 1};
    RETURNS(-FI_EINVAL, fi_mr_regattr(b.domain, &wanted, 0, &region));
    wanted = (struct fi_mr_attr){wanted.mr_iov, 1, FI_REMOTE_READ, .auth_key = raw, .auth_key_size = 8};
    RETURNS(-FI_EOPNOTSUPP, fi_mr_regattr(b.domain, &wanted, 0, &region));
    const uint64_t dmabuf = 1ULL << 40; /* FI_MR_DMABUF, which needs a description that this call has no room for. */
    RETURNS(-FI_EBADFLAGS, fi_mr_reg(b.domain, &byte, 1, FI_REMOTE_READ, 0, 2, dmabuf, &region, NULL));
}

TEST(accesses_keep_the_order_that_was_asked_for) {
    enum { LONG = 1 << 20 };
    static char memory[LONG], ones[LONG], in[LONG];
    struct fi_info *hints = hints_for(FI_EP_RDM);
    hints->tx_attr->msg_order = FI_ORDER_WAW | FI_ORDER_RAW | FI_ORDER_WAR | FI_ORDER_SAW;
    prepare_with(hints);
    introduce();
    EXPECT(a.info->ep_attr->max_order_waw_size >= LONG);
    expose(memory, LONG, 1);
    memset(ones, 1, LONG);
    OK(fi_recv(b.endpoint, NULL, 0, NULL, 0, NULL));
    POST(fi_write(a.endpoint, ones, LONG, NULL, 0, 0, 1, NULL));
    POST(fi_inject_write(a.endpoint, "2", 1, 0, LONG - 1, 1));
    POST(fi_read(a.endpoint, in, LONG, NULL, 0, 0, 1, NULL));
    POST(fi_write(a.endpoint, ones, LONG, NULL, 0, 0, 1, NULL));
    POST(fi_inject(a.endpoint, NULL, 0, 0));
    next_completion(&b);
    EXPECT(in[0] == 1 && in[LONG - 1] == '2' && !memcmp(memory, ones, LONG));
    for (int i = 0; i < 3; i++) next_completion(&a);
    EXPECT(stays_empty(a.queue));
}

TEST(a_card_serves_a_region_while_its_owner_does_not_poll) {
    enum { LEN = 100000, DEVICE_MODE = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT };
    static char memory[LEN], out[LEN] = "written", in[LEN];
    struct fi_info *hints = hints_for(FI_EP_RDM);
    struct fid_mr *region;
    hints->domain_attr->mr_mode = DEVICE_MODE;
    prepare_with(hints);
    RETURNS(getenv("SOFT_EFA_FABRIC") ? DEVICE_MODE : 0, a.info->domain_attr->mr_mode);
    if (!a.info->domain_attr->mr_mode) return;
    introduce();
    OK(fi_mr_reg(b.domain, memory, LEN, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, 0, 0, &region, NULL));
    OK(fi_mr_bind(region, &b.endpoint->fid, 0));
    OK(fi_mr_enable(region));
    for (int round = 0; round < 2; round++) {
        out[LEN - 1] = 1 + round;
        POST(fi_write(a.endpoint, out, LEN, NULL, 0, (uintptr_t)memory, fi_mr_key(region), NULL));
        next_completion(&a);
        POST(fi_read(a.endpoint, in, LEN, NULL, 0, (uintptr_t)memory, fi_mr_key(region), NULL));
        next_completion(&a);
        EXPECT(!memcmp(in, out, LEN) && !memcmp(memory, out, LEN));
        /* The first round has shaken hands. Within a host the owner's polls do the work. */
        if (getenv("FI_CAMBRIC_SHM")) b.queue = NULL;
    }
}

/* A stand-in for a device, whose addresses the CPU cannot follow. */
enum { DEVICE_BYTES = 300000, DEVICE_NUMBER = 5 };
static char device[2 * DEVICE_BYTES], *const DEVICE_START = (char *)(1ull << 50);

static char *behind(enum fi_hmem_iface kind, uint64_t number, const struct iovec *part, uint64_t offset) {
    EXPECT(kind == FI_HMEM_CUDA && number == DEVICE_NUMBER);
    return device + ((char *)part->iov_base - DEVICE_START) + offset;
}

static ssize_t copy_out(void *to, size_t len, enum fi_hmem_iface kind, uint64_t number,
                        const struct iovec *parts, size_t count, uint64_t offset) {
    memcpy(to, behind(kind, number, parts, offset), len);
    return count == 1 ? (ssize_t)len : -FI_EINVAL;
}

static ssize_t copy_in(enum fi_hmem_iface kind, uint64_t number, const struct iovec *parts,
                       size_t count, uint64_t offset, const void *from, size_t len) {
    memcpy(behind(kind, number, parts, offset), from, len);
    return count == 1 ? (ssize_t)len : -FI_EINVAL;
}

static void *descriptor_of(struct end *end, char *start) {
    struct fi_hmem_override_ops hooks = {sizeof hooks, copy_out, copy_in};
    struct fi_mr_attr wanted = {&(struct iovec){start, DEVICE_BYTES}, 1, FI_REMOTE_WRITE, .requested_key = 1,
                                .iface = FI_HMEM_CUDA, .device.reserved = DEVICE_NUMBER};
    struct fid_mr *region;
    RETURNS(-FI_ENOSYS, fi_mr_regattr(end->domain, &wanted, 0, &region));
    OK(fi_set_ops(&end->domain->fid, FI_SET_OPS_HMEM_OVERRIDE, 0, &hooks, NULL));
    OK(fi_mr_regattr(end->domain, &wanted, 0, &region));
    return fi_mr_desc(region);
}

TEST(device_memory_goes_through_the_callers_copy_functions) {
    struct fi_info *hints = hints_for(FI_EP_RDM);
    char *from = DEVICE_START, *to = DEVICE_START + DEVICE_BYTES;
    hints->caps = FI_MSG | FI_RMA | FI_HMEM;
    hints->domain_attr->mr_mode = FI_MR_HMEM;
    setenv("FI_CAMBRIC_HMEM", "on", 1);
    prepare_with(hints);
    introduce();
    void *source = descriptor_of(&a, from), *target = descriptor_of(&b, to);
    for (size_t len = 3; len <= DEVICE_BYTES; len *= 10) {
        memset(device, len % 251, len);
        OK(fi_recv(b.endpoint, to, len, target, 0, NULL));
        POST(fi_send(a.endpoint, from, len, source, 0, NULL));
        next_completion(&a);
        EXPECT(next_completion(&b).len == len && !memcmp(device, device + DEVICE_BYTES, len));
    }
    POST(fi_write(a.endpoint, "host", 5, NULL, 0, 0, 1, NULL));
    next_completion(&a);
    EXPECT(!strcmp(device + DEVICE_BYTES, "host"));
    RETURNS(-FI_EBADFLAGS, fi_sendmsg(a.endpoint, &(struct fi_msg){&(struct iovec){from, 1}, &source, 1, 0, NULL, 0}, FI_INJECT));
}
