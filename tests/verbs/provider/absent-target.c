/* With no setting, the card serves a region whose owner is blocked in a system call. */
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "rig.h"

enum { LEN = 2 << 20, PROVIDER_KEYS = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY };

static char memory[LEN], in[LEN];

struct card {
    char name[FI_NAME_MAX];
    uint64_t key;
};

/* With another boot id, the process is on another host as far as shared memory can tell. */
static void leave_this_host(void) {
    OK(unshare(CLONE_NEWNS));
    OK(mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL));
    OK(mount("/proc/sys/kernel/random/uuid", "/proc/sys/kernel/random/boot_id", NULL, MS_BIND, NULL));
}

static double seconds(void) {
    struct timespec now;
    OK(clock_gettime(CLOCK_MONOTONIC, &now));
    return now.tv_sec + now.tv_nsec / 1e9;
}

/* Opens `a` with a region, and returns the key of the other process's. */
static uint64_t meet(int other, int mode) {
    struct fi_info *hints = hints_for(FI_EP_RDM);
    struct fid_mr *region;
    struct card card = {0};
    hints->domain_attr->mr_mode = mode;
    prepare(&a, info_for(hints), FI_CQ_FORMAT_TAGGED);
    RETURNS(mode, a.info->domain_attr->mr_mode);
    OK(fi_mr_reg(a.domain, memory, LEN, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, 0, 0, &region, NULL));
    OK(fi_enable(a.endpoint));
    if (mode & FI_MR_ENDPOINT) {
        OK(fi_mr_bind(region, &a.endpoint->fid, 0));
        OK(fi_mr_enable(region));
    }
    card.key = fi_mr_key(region);
    OK(fi_getname(&a.endpoint->fid, card.name, &(size_t){sizeof card.name}));
    /* The other may dial as soon as it has this. */
    double start = seconds();
    RETURNS(sizeof card, write(other, &card, sizeof card));
    RETURNS(sizeof card, read(other, &card, sizeof card));
    RETURNS(1, fi_av_insert(a.addresses, card.name, 1, NULL, 0, NULL));

    /* First contact needs both to poll. If it is slow it falls back to UDP, and moves later. */
    OK(fi_recv(a.endpoint, NULL, 0, NULL, 0, NULL));
    POST(fi_send(a.endpoint, NULL, 0, NULL, 0, NULL));
    for (int i = 0; i < 2; i++) next_completion(&a);
    for (double end = seconds(); end > start + 0.4 && seconds() < end + 8;) progress();
    return card.key;
}

static _Noreturn void be_target(int initiator, int mode) {
    char last;
    alarm(60);
    leave_this_host();
    meet(initiator, mode);
    RETURNS(1, write(initiator, "", 1));
    RETURNS(1, read(initiator, &last, 1));
    EXPECT(memory[0] == last && !memcmp(memory, memory + 1, LEN - 9));
    _exit(0);
}

static void write_and_read(int mode) {
    int ends[2], status;
    char fill = 0;
    OK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends));
    pid_t target = fork();
    close(ends[target == 0]);
    if (target == 0) be_target(ends[0], mode);

    uint64_t key = meet(ends[1], mode), start = (uintptr_t)memory;
    while (recv(ends[1], &fill, 1, MSG_DONTWAIT) < 0) progress();
    for (size_t len = 8; len <= LEN; len *= 64) {
        memset(memory, ++fill, len);
        POST(fi_write(a.endpoint, memory, len, NULL, 0, start, key, NULL));
        next_completion(&a);
        POST(fi_read(a.endpoint, in, len, NULL, 0, start, key, NULL));
        next_completion(&a);
        EXPECT(!memcmp(in, memory, len));
    }
    POST(fi_inject_write(a.endpoint, "injected", 8, 0, start + LEN - 8, key));
    while (memcmp(in, "injected", 8)) {
        POST(fi_read(a.endpoint, in, 8, NULL, 0, start + LEN - 8, key, NULL));
        next_completion(&a);
    }
    RETURNS(1, write(ends[1], &fill, 1));
    EXPECT(waitpid(target, &status, 0) == target && status == 0);
}

TEST(a_write_and_a_read_finish_while_their_target_does_not_poll) {
    write_and_read(PROVIDER_KEYS | FI_MR_ENDPOINT);
}

TEST(so_they_do_if_their_target_binds_no_region_to_its_endpoint) { write_and_read(PROVIDER_KEYS); }

TEST(so_they_do_if_their_target_has_the_basic_mode) { write_and_read(FI_MR_BASIC); }

/* Gives this process the file in which EC2 names its instance. */
static void become_instance(const char *name) {
    leave_this_host();
    OK(chdir(getenv("SYSFS_PATH")));
    OK(mount("tmpfs", "devices/virtual/dmi/id", "tmpfs", 0, NULL));
    RETURNS(strlen(name), write(creat("devices/virtual/dmi/id/board_asset_tag", 0644), name, strlen(name)));
}

TEST(the_log_and_the_error_name_the_instance_of_an_efa_peer_that_dies) {
    static const char name[] = "i-0123456789abcdef0";
    int ends[2], log = memfd_create("log", 0), errors = dup(2);
    OK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends));
    pid_t peer = fork();
    close(ends[peer == 0]);
    if (peer == 0) {
        alarm(60);
        become_instance(name);
        meet(ends[0], PROVIDER_KEYS);
        for (;;) progress();
    }
    setenv("FI_LOG_LEVEL", "warn", 1);
    dup2(log, 2);
    uint64_t key = meet(ends[1], PROVIDER_KEYS);
    OK(kill(peer, SIGKILL));
    RETURNS(peer, waitpid(peer, NULL, 0));
    POST(fi_read(a.endpoint, in, 8, NULL, 0, (uintptr_t)memory, key, NULL));
    struct fi_cq_err_entry error = next_error(&a);
    dup2(errors, 2);
    EXPECT(strstr(fi_cq_strerror(a.queue, error.prov_errno, error.err_data, NULL, 0), name));
    EXPECT(pread(log, in, LEN - 1, 0) > 0 && strstr(in, name));
}
