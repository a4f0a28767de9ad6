/* What the tests of the provider's calls share. The first expectation that fails ends the process. */
#ifndef RIG_H
#define RIG_H

#include <pthread.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_collective.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <rdma/fi_trigger.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#define INTERFACE FI_VERSION(1, 17)
#define EXPECT(claim) ((claim) ? (void)0 : refuted(__FILE__, __LINE__, #claim, 0))
#define RETURNS(wanted, call)                                                       \
    do {                                                                            \
        long returned = (call);                                                     \
        if (returned != (long)(wanted)) refuted(__FILE__, __LINE__, #call, returned); \
    } while (0)
#define OK(call) RETURNS(0, call)
/* Repeats a call while it returns -FI_EAGAIN, and leaves its result in `result`. */
#define RETRY(result, call) \
    while (((result) = (call)) == -FI_EAGAIN) progress()
#define POST(call)                                                \
    do {                                                          \
        long posted;                                              \
        RETRY(posted, call);                                      \
        if (posted) refuted(__FILE__, __LINE__, #call, posted);   \
    } while (0)

/* Defines a test, which `main` finds by itself. */
#define TEST(name)                                                                  \
    static void name(void);                                                         \
    __attribute__((constructor)) static void list_##name(void) { list(#name, name); } \
    static void name(void)

/* An endpoint in a domain of its own. Its peer has address 0. */
struct end {
    struct fi_info *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *addresses;
    struct fid_cq *queue;
    struct fid_ep *endpoint;
};

/* The two ends that `progress` polls. */
extern struct end a, b;

void list(const char *name, void (*test)(void));
_Noreturn void refuted(const char *file, int line, const char *claim, long returned);

struct fi_info *hints_for(enum fi_ep_type type);
struct fi_info *info_for(struct fi_info *hints);
bool has_ip(void);
bool runs_on(const char *transport);
void open_domain(struct end *end, struct fi_info *info);
struct fid_cq *open_queue(struct end *end, enum fi_cq_format format);
struct fid_cntr *open_counter(struct end *end);
/* Opens everything but leaves the endpoint disabled. */
void prepare(struct end *end, struct fi_info *info, enum fi_cq_format format);
/* Prepares `a` and `b` as reliable endpoints. */
void prepare_both(enum fi_threading threading, enum fi_cq_format format);
void prepare_with(struct fi_info *hints);
/* Inserts an endpoint's name in the end's address vector. */
fi_addr_t tell(struct end *end, struct fid_ep *about);
/* Enables `a` and `b`, and gives each the other's address. */
void introduce(void);
void open_both(void);
void close_end(struct end *end);

/* Opens memory of `b` to its peers. */
struct fid_mr *expose(void *start, size_t len, uint64_t key);

pthread_t start(void *(*run)(void *), void *argument);
/* Has another thread poll an end, which this one must leave alone until `stop_serving`. */
void serve(struct end *end);
void stop_serving(void);

void progress(void);
struct fi_cq_tagged_entry next_in(struct fid_cq *queue);
/* Whether a queue has nothing after both ends have polled for a while. */
bool stays_empty(struct fid_cq *queue);
struct fi_cq_tagged_entry next_completion(struct end *end);
struct fi_cq_err_entry next_error(struct end *end);

#endif
