#include "expect.h"

#include <tidegate.hpp>

using namespace std::chrono_literals;

static void plans() {
    tidegate::ManualClock clock;
    tidegate::Limiter api("unlimited/minute; 2/10 seconds",
                          tidegate::Options().clock(clock).bans({1min, 10min}));
    for (uint64_t seconds : {60, 600, 600}) {
        EXPECT(api.check("k", 2) && !api.allow("k"));
        EXPECT(api.known_usage("k")->blocked_for_us == seconds * TIDEGATE_SECOND);
        clock.advance(1h);
    }
    auto lifted = api.with_rate("unlimited/10 seconds");
    EXPECT(lifted.check("k", 50).limit >= TIDEGATE_UNLIMITED);
    auto usage = api.known_usage("k");
    EXPECT(usage->items[0].used == 2 && usage->items[1].rate.limit == TIDEGATE_UNLIMITED);
}

int main(int argc, char **argv) {
    EXPECT(argc == 2);
    plans();
    auto options = tidegate::Options().store(argv[1]).timeout(60s);
    tidegate::Limiter api("1000000/366 days", options.name("api"));
    tidegate::Limiter login("1000/366 days", options.name("login"));
    tidegate::Admin admin(argv[1], 60s);

    tidegate_rank_options asked = {};
    asked.admitted = true;
    asked.group = 24;
    EXPECT(admin.rank(asked)->count == 0);
    WAIT_UNTIL(api.allow("198.51.100.7") && (api.flush(60s), admin.rank(asked)->count == 1));
    auto ranking = admin.rank(asked);
    SAME(ranking->items[0].network, "198.51.100.0/24");
    EXPECT(ranking->limiters[0].count > 0 && ranking->sampled_for_us > 0 && !ranking->items[0].digest);

    auto blocks = admin.because("case 42").block_many(TIDEGATE_ALL_LIMITERS, {"198.51.100.0/24", "k"});
    EXPECT(blocks->count == 4 && !blocks->places[1].network && blocks->items[1].digest);
    SAME(blocks->places[2].name, "login");
    SAME(blocks->places[2].network, "198.51.100.0/24");
    SAME(admin.exempt("api", "198.51.100.5")->items[0].kind, "exempt");
    EXPECT(admin.exempt_many("api", {"partner"})->count == 1);
    SAME(admin.set_at_most("api", "5/366 days")->items[0].kind, "at_most");
    WAIT_UNTIL(api.peek("new").limit == 5 && !login.peek("198.51.100.5"));
    EXPECT(!api.allow("198.51.100.7") && api.check("198.51.100.5", 2000));

    auto log = admin.log();
    EXPECT(log->count == 5 && !log->items[1].name && !log->items[2].reason && log->items[1].user[0]);
    SAME(log->items[1].reason, "case 42");
    EXPECT(admin.unset_many(TIDEGATE_ALL_LIMITERS, {"198.51.100.0/24", "k"})->count == 4);
    EXPECT(admin.unset(TIDEGATE_ALL_LIMITERS)->count == 1);
    WAIT_UNTIL(api.peek("198.51.100.7").limit == 1000000 && api.allow("198.51.100.7"));

    EXPECT(!tidegate_admin_block(admin.get(), "api", KEY("10.0.0.0/40"), TIDEGATE_SECOND));
    EXPECT(strstr(tidegate_last_error(), "`10.0.0.0/40` is not a network"));
    EXPECT(!tidegate_admin_block_many(admin.get(), "api", NULL, 1, TIDEGATE_SECOND));
    EXPECT(!tidegate_admin_rank(admin.get(), NULL) && !tidegate_admin_because(admin.get(), NULL));
    tidegate_changes_free(NULL);
    tidegate_ranking_free(NULL);
}
