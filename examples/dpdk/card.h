// DPDK's first port, with a queue for each lcore.
#ifndef CARD_H
#define CARD_H

#include "queue.h"

// Starts the port with `config`'s MTU, unless that is 0, and tells `config` what the port is and can
// do. It ends the program if it cannot.
void start_card(struct card *card, cambric_frames_config *config);
void stop_card(struct card *card);

#endif
