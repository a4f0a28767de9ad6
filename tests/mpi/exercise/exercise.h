/* What the parts of the MPI exercise share. MPI's own errors end the job. */
#ifndef EXERCISE_H
#define EXERCISE_H

#include <mpi.h>
#include <stdbool.h>
#include <stddef.h>

#define WORLD MPI_COMM_WORLD
#define EXPECT(claim) ((claim) ? (void)0 : refuted(__FILE__, __LINE__, #claim))

/* The ranks form a ring. */
extern int rank, ranks, left, right;

_Noreturn void refuted(const char *file, int line, const char *claim);

/* Heap memory whose bytes depend on their place and on `seed`. */
char *patterned(size_t len, int seed);
/* Checks bytes that came from another rank, and counts them as bytes that the network carried. */
void expect_pattern(const char *bytes, size_t len, int seed);

void sizes(void);
void wildcards(void);
void probes(void);
void cancels(void);
void absence(void);
void threads(void);
void crowd(void);
void stream(void);
void burst(void);
void collectives(void);
void one_sided(void);
void windows(void);

#endif
