// What the program does with a domain. None of it knows which device is beneath.
#ifndef ROLES_H
#define ROLES_H

#include <cambric.h>

#define ROLES_USAGE "echo | follow | lead IP:PORT SECONDS"

// Ends the program, with the library's words for it, if a call has failed.
cambric_status must(cambric_domain domain, cambric_status status);

// Runs the role that the words name, in a poll loop. It returns 2 if they name none.
int play(cambric_domain domain, int count, char **words);

// Sends each tagged message back, and opens a region to reads, writes and atomics.
_Noreturn void echo(cambric_domain domain);

// The two ends of a measurement of latency and rate.
void lead(cambric_domain domain, const char *address, double seconds);
void follow(cambric_domain domain);

#endif
