#include "expect.h"

bool other_library_catches_a_panic(void);

int main(void) {
    tidegate_limiter *limiter = tidegate_limiter_new("1/366 days", NULL);
    EXPECT(tidegate_allow(limiter, KEY("k")) && !tidegate_allow(limiter, KEY("k")));
    EXPECT(other_library_catches_a_panic());
    tidegate_limiter_free(limiter);
}
