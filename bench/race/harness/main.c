/* Starts the two ends of a peer's benchmark. It takes the flags of `cambric bench`, and prints the
 * fields of its JSON that the race reads. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <getopt.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "method.h"

static const char *const TESTS[TEST_COUNT] = {
    "latency", "rate",     "bandwidth", "put",   "get",        "atomic",
    "match",   "overhead", "quiet",     "burst", "unexpected", "fan-in",
};

struct options {
    struct workload workload;
    int cpus[2];
    const char *follower_network; /* The network namespace that the follower moves to. */
};

void fail(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    fputc('\n', stderr);
    _exit(1);
}

static bool one_cpu;

void make_room(struct link *link) {
    if (one_cpu) sched_yield();
    link_poll(link);
    if (link->neighbour) link_poll(link->neighbour);
}

void *allocate(size_t len) {
    void *memory = malloc(len ? len : 1);
    if (!memory) fail("no memory for %zu bytes", len);
    explicit_bzero(memory, len);
    return memory;
}

static struct options parse(int argc, char **argv) {
    static const struct option flags[] = {
        {"size", required_argument, NULL, 's'},    {"seconds", required_argument, NULL, 't'},
        {"count", required_argument, NULL, 'n'},   {"cpus", required_argument, NULL, 'c'},
        {"network", required_argument, NULL, 'w'}, {"mapped", no_argument, NULL, 'm'},
        {"masked", no_argument, NULL, 'k'},        {"both-ways", no_argument, NULL, 'b'},
        {"cold", no_argument, NULL, 'o'},          {0},
    };
    struct options options = {{.size = 8, .seconds = 1, .count = 1}, {0, 1}, NULL};
    struct workload *workload = &options.workload;
    for (int flag; (flag = getopt_long(argc, argv, "", flags, NULL)) != -1;) {
        if (flag == 's') workload->size = strtoull(optarg, NULL, 10);
        else if (flag == 't') workload->seconds = atof(optarg);
        else if (flag == 'n') workload->count = strtoull(optarg, NULL, 10);
        else if (flag == 'w') options.follower_network = optarg;
        else if (flag == 'm') workload->mapped = true;
        else if (flag == 'k') workload->masked = true;
        else if (flag == 'b') workload->both_ways = true;
        else if (flag == 'o') workload->cold = true;
        else if (flag != 'c' || sscanf(optarg, "%d,%d", &options.cpus[0], &options.cpus[1]) != 2)
            fail("bad flags");
    }
    if (optind != argc - 1) fail("name one test");
    while (strcmp(TESTS[workload->test], argv[optind]))
        if (++workload->test == TEST_COUNT) fail("there is no test named %s", argv[optind]);
    one_cpu = workload->one_cpu = options.cpus[0] == options.cpus[1];
    return options;
}

static void pin(int cpu) {
    cpu_set_t set;
    CPU_ZERO(&set);
    CPU_SET(cpu, &set);
    if (sched_setaffinity(0, sizeof set, &set)) fail("cannot run on CPU %d: %m", cpu);
}

/* Swaps blobs with the other end, polling meanwhile in case it still needs this one. */
static void swap(struct link *link, int socket, struct blob *blob) {
    if (send(socket, blob, sizeof *blob, 0) != sizeof *blob) fail("the other end is gone");
    while (poll(&(struct pollfd){socket, POLLIN, 0}, 1, 0) < 1) link_poll(link), sched_yield();
    if (recv(socket, blob, sizeof *blob, 0) != sizeof *blob) fail("the other end is gone");
}

static struct timing run_end(int end, int socket, const struct options *options) {
    struct blob address = {0};
    struct timing timing = {0};
    pin(options->cpus[end]);
    struct link *link = link_open(end, is_remote_access(options->workload.test), &address);
    swap(link, socket, &address);
    link_connect(link, &address);
    struct link *crowd[SENDERS];
    for (int i = 0; i < SENDERS && end == 0 && options->workload.test == FAN_IN; i++) {
        crowd[i] = link_open(end, false, &(struct blob){0});
        link_connect(crowd[i], &address);
    }
    swap(link, socket, &address);
    if (end == 0) timing = lead(link, crowd, &options->workload);
    else follow(link, &options->workload);
    swap(link, socket, &address);
    return timing;
}

static void on_child_exit(int signal) {
    int status;
    (void)signal;
    if (waitpid(-1, &status, WNOHANG) > 0 && status) _exit(1);
}

static struct timing run_two_processes(const struct options *options) {
    int sockets[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets)) fail("socketpair: %m");
    signal(SIGCHLD, on_child_exit);
    pid_t child = fork();
    if (child < 0) fail("fork: %m");
    if (child) return run_end(0, sockets[0], options);

    prctl(PR_SET_PDEATHSIG, SIGKILL);
    const char *network = options->follower_network;
    if (network && setns(open(network, O_RDONLY), CLONE_NEWNET)) fail("%s: %m", network);
    run_end(1, sockets[1], options);
    _exit(0);
}

static struct timing run_one_thread(const struct options *options) {
    struct blob addresses[2];
    struct link *from = link_open(0, false, &addresses[0]);
    struct link *to = link_open(1, false, &addresses[1]);
    link_connect(from, &addresses[1]);
    link_connect(to, &addresses[0]);
    return (struct timing){overhead(from, to, &options->workload), 0};
}

/* Converts seconds a round into the test's unit. */
static double value_of(const struct workload *workload, double seconds) {
    double messages = (double)window_of(workload) * (1 + workload->both_ways);
    switch (workload->test) {
    case LATENCY:
        return seconds * 1e6 / 2;
    case RATE:
    case UNEXPECTED:
    case FAN_IN:
        return messages / seconds / 1e6;
    case BANDWIDTH:
        return messages * (double)workload->size / seconds / 1e9;
    case MATCH:
    case OVERHEAD:
        return seconds * 1e9 / messages;
    default:
        return seconds * 1e6;
    }
}

int main(int argc, char **argv) {
    struct options options = parse(argc, argv);
    const struct workload *workload = &options.workload;
    link_prepare();
    struct timing timing =
        workload->test == OVERHEAD ? run_one_thread(&options) : run_two_processes(&options);
    printf("{\"version\":1,\"results\":[{\"value\":%g", value_of(workload, timing.median));
    if (timing.p99 > 0) printf(",\"p99\":%g", value_of(workload, timing.p99));
    puts("}]}");
    fflush(stdout);
    /* Nothing was closed, so the libraries' exit handlers would complain. */
    _exit(0);
}
