// The two ends of a measurement of the card alone, to compare with.
#ifndef BARE_H
#define BARE_H

#include "queue.h"

#define BARE_USAGE "follow-bare | lead-bare SECONDS"

int lead_bare(struct queue *queue, double seconds);
int follow_bare(struct queue *queue);

#endif
