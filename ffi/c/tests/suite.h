// The cases that both libraries must pass, and what they need of a platform. None uses libc.
#ifndef SUITE_H
#define SUITE_H

#include <cambric.h>

#define CHECK(holds) ((holds) ? (void)0 : fail(__FILE__, __LINE__, #holds))
#define EXPECT(status, call) CHECK((call) == (status))
#define OK(call) EXPECT(CAMBRIC_OK, call)
// Polls both sides for as long as a call is CAMBRIC_NOT_YET, and then wants success.
#define UNTIL_DONE(call) \
    for (cambric_status now; (now = (call)) != CAMBRIC_OK; poll_both()) \
        if (now != CAMBRIC_NOT_YET) fail(__FILE__, __LINE__, #call)

// The platform defines these three.
_Noreturn void fail(const char *file, int line, const char *what);
// Opens one of two domains that reach each other. `index` is 0 or 1, and `limits` may be null.
cambric_domain open_limited(int index, const cambric_limits *limits);
// Whether the time that one case may take is up.
int is_late(void);

enum { LONGEST = 1 << 20 };

struct side {
    cambric_domain domain;
    cambric_peer other;
};
extern struct side alice, bob;
extern const cambric_peer anyone;
extern uint8_t source[LONGEST], target[LONGEST];

cambric_domain open_domain(int index);
// Makes each side a peer of the other.
void introduce(void);
void open_pair(const cambric_limits *limits);
// Drains and closes a side. Both must give the same verdict.
void close_side(const struct side *side);

void poll_both(void);
// These poll both sides until this one has a completion or an event. `finish` wants success.
cambric_completion next(const struct side *side);
cambric_completion finish(const struct side *side, cambric_kind kind);
cambric_event next_event(const struct side *side);
// Polls both sides for a while, and wants no completion on this one.
void expect_quiet(const struct side *side);
cambric_error last_error(const struct side *side);
int last_error_says(const struct side *side, const char *part);

// Puts new bytes at the start of `source`.
void refill(size_t len);
// Sends `len` bytes from Alice to Bob, and checks them.
void exchange(size_t len);
int same(const void *left, const void *right, size_t len);
int contains(const char *text, const char *part);

// Runs each of a list that ends in null, on a pair of its own.
typedef void test_case(void);
void run_cases(const cambric_limits *limits, test_case *const *cases);
void run_basics(void), run_serving(void), run_regions(void), run_kinds(void), run_suite(void);
// No kind can be defined after this.
void kinds_run_out(void);

#endif
