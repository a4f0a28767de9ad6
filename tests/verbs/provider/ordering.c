/* What verbs-relaxed-ordering asks of the card. Every registration of this program passes here. */
#include <dlfcn.h>
#include <stdatomic.h>

#include "rig.h"

enum { RELAXED_ORDERING = 1 << 20 };

/* How many registrations were strict, and how many relaxed. */
static atomic_int registrations[2];

void *ibv_reg_mr_iova2(void *domain, void *start, size_t len, uint64_t address, unsigned rights) {
    typeof(&ibv_reg_mr_iova2) next = dlsym(RTLD_NEXT, "ibv_reg_mr_iova2");
    registrations[!!(rights & RELAXED_ORDERING)]++;
    return next(domain, start, len, address, rights);
}

static void open_with(const char *setting) {
    setenv("CAMBRIC_VERBS_RELAXED_ORDERING", setting, 1);
    prepare(&a, info_for(hints_for(FI_EP_RDM)), FI_CQ_FORMAT_TAGGED);
    OK(fi_enable(a.endpoint));
}

TEST(relaxed_ordering_that_is_on_reaches_every_registration_except_on_efa) {
    bool is_relaxed = !getenv("SOFT_EFA_FABRIC");
    open_with("on");
    EXPECT(registrations[is_relaxed] && !registrations[!is_relaxed]);
}

TEST(relaxed_ordering_that_is_off_reaches_none) {
    open_with("off");
    EXPECT(registrations[false] && !registrations[true]);
}
