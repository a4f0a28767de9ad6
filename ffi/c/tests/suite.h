// The cases that both libraries must pass, and what they need of a platform. None uses libc.
#ifndef SUITE_H
#define SUITE_H

#include <cambric.h>

#define CHECK(holds) ((holds) ? (void)0 : fail(__FILE__, __LINE__, #holds))
#define EXPECT(status, call) CHECK((call) == (status))
#define OK(call) EXPECT(CAMBRIC_OK, call)

// The platform defines these three.
_Noreturn void fail(const char *file, int line, const char *what);
// Opens one of two domains that reach each other. `index` is 0 or 1.
cambric_domain open_domain(int index);
// Whether the time that one case may take is up.
int is_late(void);

struct side {
    cambric_domain domain;
    cambric_peer other;
};
extern struct side alice, bob;

// Makes each side a peer of the other.
void introduce(void);
// Polls both sides until this one has a completion.
cambric_completion next(const struct side *side);
// Sends `len` bytes from Alice to Bob, and checks them.
void exchange(size_t len);
int contains(const char *text, const char *part);
void run_suite(void);

#endif
