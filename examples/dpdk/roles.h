// What the program does with a domain. None of it knows which device is beneath.
#ifndef ROLES_H
#define ROLES_H

#include <cambric.h>

#define ROLES_USAGE "echo | ask IP:PORT TEXT | follow | lead IP:PORT SECONDS"

// How long a message waits for its peer.
#define PATIENCE_NS 30000000000

// The library's words for the error that a call, a completion or an event has just given.
cambric_error explain(cambric_domain domain, cambric_status status);
// Ends the program, with those words, if a call has failed.
cambric_status must(cambric_domain domain, cambric_status status);
// Polls until there is a completion, which must be a success.
cambric_completion next(cambric_domain domain);
// Drains and closes the domain. It returns 1 if something may not have arrived, and otherwise 0.
int leave(cambric_domain domain);

// Runs the role that the words name, and returns the program's status: 2 if they name none.
int play(cambric_domain domain, int count, char **words);

// Answers requests until SIGINT or SIGTERM. SIGUSR1 has it say how it is doing.
int serve(cambric_domain domain);

// The median, over batches, of the seconds that a round takes.
double time_rounds(void (*round)(void *), void *context, double seconds);

// The two ends of a measurement of latency and rate.
int lead(cambric_domain domain, const char *address, double seconds);
int follow(cambric_domain domain);

#endif
