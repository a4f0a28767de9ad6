/* The depths that the environment gives an MPI job reach the card, whichever kind it is. */
#include <dlfcn.h>
#include <stdio.h>

#include "rig.h"

static uint64_t locked_bytes(void) {
    uint64_t (*count)(const char *) = dlsym(RTLD_DEFAULT, "soft_efa_count");
    if (count) return count("locked");
    FILE *status = fopen("/proc/self/status", "r");
    unsigned long kibibytes = 0;
    for (char line[256]; fgets(line, sizeof line, status);) sscanf(line, "VmPin: %lu", &kibibytes);
    fclose(status);
    return kibibytes << 10;
}

static uint64_t locked_by(struct end *end) {
    uint64_t before = locked_bytes();
    prepare(end, info_for(hints_for(FI_EP_RDM)), FI_CQ_FORMAT_TAGGED);
    OK(fi_enable(end->endpoint));
    return locked_bytes() - before;
}

TEST(lower_depths_lock_less_memory) {
    uint64_t usual = locked_by(&a);
    setenv("CAMBRIC_EFA_SEND_DEPTH", "32", 1);
    setenv("CAMBRIC_EFA_RECEIVE_DEPTH", "32", 1);
    setenv("CAMBRIC_VERBS_SEND_DEPTH", "32", 1);
    setenv("CAMBRIC_VERBS_RECEIVE_DEPTH", "32", 1);
    uint64_t less = locked_by(&b);
    EXPECT(less > 0 && less < usual / 4);
}
