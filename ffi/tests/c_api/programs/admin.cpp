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

static void controls(const tidegate::Admin &admin, const tidegate::Limiter &limiter) {
    const std::string key("a\0b", 3);
    EXPECT(!limiter.check(key, 6) && !limiter.check(key, 6));
    WAIT_UNTIL(admin.top("api", 1)->key_count == 1 && admin.top(1)->keys[0].key_len == 3);
    auto top = admin.top(1);
    EXPECT(std::string(top->keys[0].key, 3) == key && top->limiters[0].refused >= 2);
    tidegate::Digest digest(top->keys[0].digest);

    auto block = admin.block("api", digest, 1h);
    SAME(block->items[0].kind, "block");
    EXPECT(block->items[0].digest == digest.digits && strstr(block->items[0].description, "until"));
    WAIT_UNTIL(limiter.peek(key).reason == TIDEGATE_REASON_BLOCKED);
    EXPECT(admin.status("api", digest)->blocked_for_us > 0);

    SAME(admin.override_rate("api", "vip", "1/366 days")->items[0].rate, "1/366 days");
    EXPECT(admin.set_rate("api", "2/366 days")->items[0].left_us > 86000 * TIDEGATE_SECOND);
    EXPECT(admin.set_dry_run("api", true, 1h)->items[0].dry_run);
    WAIT_UNTIL(limiter.peek("vip").limit == 1 && limiter.peek("new").limit == 2 && limiter.peek(key));
    EXPECT(admin.controls("api")->count == 4 && admin.controls("api", key)->count == 3);
    EXPECT(admin.unset("api")->count == 2 && admin.unset("api", digest)->count == 1);
    WAIT_UNTIL(!limiter.peek(key).reason);

    EXPECT(!tidegate_admin_override(admin.get(), "api", KEY("k"), "5/second", TIDEGATE_SECOND));
    EXPECT(!tidegate_admin_block(admin.get(), "api", "xyz", TIDEGATE_DIGEST, TIDEGATE_SECOND));
    EXPECT(failed(TIDEGATE_INVALID, "is not a digest"));
    EXPECT(!tidegate_admin_set_rate(admin.get(), "api", NULL, 1) && failed(TIDEGATE_INVALID, "rate"));
    tidegate_controls_free(NULL);
    tidegate_top_free(NULL);
}

int main(int argc, char **argv) {
    EXPECT(argc == 2);
    tidegate::Admin admin(argv[1], 60s);
    EXPECT(admin.list()->count == 0);

    auto options = tidegate::Options().name("api").store(argv[1]).timeout(60s).reveal_keys();
    tidegate::Limiter limiter("7/100 days burst 5; 9/366 days", options);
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
    // Only a peek is not counted as a refusal, which `top` would rank.
    WAIT_UNTIL(limiter.peek("k"));
    EXPECT(limiter.allow("k"));
    misuse(admin.get(), argv[1]);
    controls(admin, limiter);
}
