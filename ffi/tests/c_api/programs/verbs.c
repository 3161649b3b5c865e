#include "expect.h"

static tidegate_clock *manual;

static tidegate_options on_clock(void) {
    tidegate_options options = TIDEGATE_OPTIONS_INIT;
    options.clock = manual;
    return options;
}

static void decisions(void) {
    tidegate_limiter *limiter = make("6/minute", on_clock());
    tidegate_decision decision = check(limiter, "k", 5);
    EXPECT(decision.allowed && decision.reason == TIDEGATE_REASON_NONE);
    EXPECT(decision.limit == 6 && decision.remaining == 1 && decision.retry_after_us == 0);
    EXPECT(decision.window_us == 60 * TIDEGATE_SECOND);
    EXPECT((decision.reset_after_us + 50000) / 100000 == 500);
    EXPECT(tidegate_allow(limiter, KEY("k")) && !tidegate_allow(limiter, KEY("k")));

    decision = check(limiter, "k", 1);
    EXPECT(!decision.allowed && (decision.retry_after_us + 50000) / 100000 == 100);
    SAME(tidegate_reason_name(decision.reason), "over_limit");
    OK(tidegate_clock_advance(manual, decision.retry_after_us));
    OK(tidegate_try_check(limiter, KEY("k"), 1, &decision));
    EXPECT(decision.allowed);
    SAME(tidegate_reason_name(check(limiter, "other", 7).reason), "never_fits");

    /* A key is its bytes, whatever they are. */
    EXPECT(tidegate_allow(limiter, "k\0\xff", 3) && tidegate_allow(limiter, "", 0));
    EXPECT(!tidegate_allow(limiter, "key", 1));

    uint64_t before, after;
    OK(tidegate_clock_now(manual, &before));
    OK(tidegate_wait(limiter, KEY("k"), 1, TIDEGATE_SECOND, &decision));
    EXPECT(!decision.allowed);
    OK(tidegate_wait(limiter, KEY("k"), 1, UINT64_MAX, &decision));
    OK(tidegate_clock_now(manual, &after));
    EXPECT(decision.allowed && (after - before + 50000) / 100000 == 100);
    tidegate_limiter_free(limiter);
}

static void quotas(void) {
    tidegate_limiter *budget = make("1000/day", on_clock());
    EXPECT(check(budget, "k", 500).allowed);
    OK(tidegate_refund(budget, KEY("k"), 380));
    EXPECT(left(budget, "k") == 880);
    OK(tidegate_set_rate(budget, "2000/day"));
    EXPECT(left(budget, "k") == 1880);
    OK(tidegate_charge(budget, KEY("k"), 5000));
    EXPECT(left(budget, "k") == 0);
    OK(tidegate_reset(budget, KEY("k")));
    EXPECT(left(budget, "k") == 2000);
    OK(tidegate_flush(budget, UINT64_MAX));
    OK(tidegate_after_fork(budget));
    OK(tidegate_close(budget));
    tidegate_limiter_free(budget);
}

static void together(void) {
    tidegate_limiter *group = make("10/day", on_clock()), *route = make("3/day", on_clock());
    tidegate_request both[] = {{group, KEY("acme"), 1}, {route, KEY("acme /export"), 1}};
    tidegate_decision decision;
    for (int i = 0; i < 5; i++) {
        OK(tidegate_check_all(both, 2, &decision));
        EXPECT(decision.allowed == (i < 3) && decision.limit == 3);
    }
    EXPECT(left(group, "acme") == 7);
    OK(tidegate_check_all(NULL, 0, &decision));
    EXPECT(decision.allowed && decision.limit == UINT64_MAX);
    tidegate_limiter_free(group);
    tidegate_limiter_free(route);
}

static void options_and_reports(void) {
    tidegate_limiter_settings settings;
    tidegate_limiter *limiter = tidegate_limiter_new("1000/day; 10/s burst 20", NULL);
    OK(tidegate_settings(limiter, &settings, sizeof settings));
    EXPECT(!settings.name && !settings.store && !settings.dry_run && !settings.may_wait);
    EXPECT(settings.mode == TIDEGATE_MODE_EVENTUAL &&
           settings.on_outage == TIDEGATE_ON_OUTAGE_LOCAL);
    EXPECT(settings.timeout_us == 250 * TIDEGATE_MILLISECOND && settings.rate_count == 2);
    EXPECT(settings.rates[0].limit == 10 && settings.rates[0].burst == 20);
    EXPECT(settings.rates[0].window_us == TIDEGATE_SECOND);
    EXPECT(settings.rates[0].algorithm == TIDEGATE_ALGORITHM_TOKEN_BUCKET);
    EXPECT(settings.rates[1].algorithm == TIDEGATE_ALGORITHM_FIXED_WINDOW);
    SAME(settings.rate, "10/second burst 20; 1000/day");
    tidegate_limiter_free(limiter);

    tidegate_options options = shared("trial", "memory://", TIDEGATE_MODE_STRICT);
    options.algorithm = TIDEGATE_ALGORITHM_SLIDING_WINDOW;
    options.on_outage = TIDEGATE_ON_OUTAGE_DIVIDE;
    options.max_keys = 10;
    options.dry_run = 1;
    options.clock = manual;
    limiter = make("1/hour", options);
    OK(tidegate_settings(limiter, &settings, sizeof settings));
    SAME(settings.name, "trial");
    SAME(settings.store, "memory://");
    EXPECT(settings.mode == options.mode && settings.on_outage == options.on_outage);
    EXPECT(settings.rates[0].algorithm == options.algorithm);
    EXPECT(settings.dry_run && settings.timeout_us == PATIENCE);

    EXPECT(tidegate_allow(limiter, KEY("k")));
    tidegate_decision decision = check(limiter, "k", 1);
    EXPECT(decision.allowed && decision.reason == TIDEGATE_REASON_OVER_LIMIT);
    tidegate_limiter_stats stats = stats_of(limiter);
    EXPECT(stats.keys == 1 && stats.would_refuse == 1 && stats.connected && stats.nodes == 1);
    EXPECT(stats.evictions == 0 && stats.last_sync_age_us == UINT64_MAX && !stats.last_error[0]);
    for (int key = 0; key < 1000; key++) EXPECT(tidegate_allow(limiter, &key, sizeof key));
    EXPECT(stats_of(limiter).evictions > 0);
    tidegate_limiter_free(limiter);
}

int main(void) {
    manual = tidegate_clock_new(0);
    decisions();
    quotas();
    together();
    options_and_reports();
    tidegate_clock_free(manual);
    EXPECT(strchr(tidegate_version(), '.'));
    SAME(tidegate_last_error(), "");
}
