#include "expect.h"

#include <tidegate.hpp>

using namespace std::chrono_literals;

static bool failed(tidegate_status status, const char *cause) {
    return tidegate_last_status() == status && strstr(tidegate_last_error(), cause);
}

static void misuse(const tidegate_admin *admin, const char *store) {
    EXPECT(!tidegate_admin_new(NULL, PATIENCE) && failed(TIDEGATE_INVALID, "store is NULL"));
    EXPECT(!tidegate_admin_new("memory://", PATIENCE) && failed(TIDEGATE_INVALID, "inside"));
    EXPECT(!tidegate_admin_new(store, 0) && failed(TIDEGATE_INVALID, "timeout must be"));
    EXPECT(!tidegate_admin_list(NULL) && failed(TIDEGATE_INVALID, "admin is NULL"));
    EXPECT(!tidegate_admin_status(admin, NULL, KEY("k")) && failed(TIDEGATE_INVALID, "name is"));
    EXPECT(!tidegate_admin_status(admin, "apl", KEY("k")) && failed(TIDEGATE_INVALID, "`api`"));
    EXPECT(tidegate_admin_reset(admin, "api", NULL, 1) && failed(TIDEGATE_INVALID, "key is NULL"));
    tidegate_listings_free(NULL);
    tidegate_usages_free(NULL);
    tidegate_admin_free(NULL);
}

int main(int argc, char **argv) {
    EXPECT(argc == 2);
    tidegate::Admin admin(argv[1], 60s);
    EXPECT(admin.list()->count == 0);

    tidegate::Limiter limiter("7/100 days burst 5; 9/366 days",
                              tidegate::Options().name("api").store(argv[1]).timeout(60s));
    EXPECT(limiter.check("k", 5));
    limiter.flush(60s);

    WAIT_UNTIL(admin.list()->count == 1 && admin.list()->items[0].node_count == 1);
    auto listings = admin.list();
    const tidegate_listing &api = listings->items[0];
    SAME(api.name, "api");
    EXPECT(!api.dry_run && api.rate_count == 2 && api.rates[0].burst == 5);
    EXPECT(api.nodes[0].pid == static_cast<uint32_t>(getpid()) && api.nodes[0].host[0]);
    EXPECT(api.nodes[0].rate_count == 2 && api.nodes[0].rates[1].limit == 9);

    auto usages = admin.status("api", "k");
    EXPECT(usages->count == 2 && usages->items[0].retry_after_us > 0);
    const tidegate_usage &year = usages->items[1];
    EXPECT(year.rate.algorithm == TIDEGATE_ALGORITHM_FIXED_WINDOW && year.reset_after_us > 0);
    EXPECT(year.used == 5 && year.remaining == 4 && year.retry_after_us == 0);

    admin.reset("api", "k");
    EXPECT(admin.status("api", "k")->items[1].used == 0);
    WAIT_UNTIL(limiter.allow("k"));
    misuse(admin.get(), argv[1]);
}
