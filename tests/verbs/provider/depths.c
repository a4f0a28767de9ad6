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

/* What an endpoint locks with these depths. An empty one is the default. */
static uint64_t locked_with(const char *sends, const char *receives) {
    uint64_t before = locked_bytes();
    setenv("CAMBRIC_EFA_SEND_DEPTH", sends, 1);
    setenv("CAMBRIC_EFA_RECEIVE_DEPTH", receives, 1);
    setenv("CAMBRIC_VERBS_SEND_DEPTH", sends, 1);
    setenv("CAMBRIC_VERBS_RECEIVE_DEPTH", receives, 1);
    prepare(&a, info_for(hints_for(FI_EP_RDM)), FI_CQ_FORMAT_TAGGED);
    OK(fi_enable(a.endpoint));
    return locked_bytes() - before;
}

TEST(each_lower_depth_locks_less_memory) {
    uint64_t usual = locked_with("", ""), least = locked_with("32", "32");
    uint64_t few_sends = locked_with("32", ""), few_receives = locked_with("", "32");
    EXPECT(least > 0 && least < usual / 4);
    EXPECT(least < few_sends && few_sends < usual);
    EXPECT(least < few_receives && few_receives < usual);
}
