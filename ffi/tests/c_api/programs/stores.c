#include "expect.h"

#include <signal.h>

#define QUOTA "1000/366 days"

static const char *store, *second_store;

static void every_mode(void) {
    const char *names[] = {"eventual", "leased", "strict"};
    tidegate_mode modes[] = {TIDEGATE_MODE_EVENTUAL, TIDEGATE_MODE_LEASED, TIDEGATE_MODE_STRICT};
    for (int i = 0; i < 3; i++) {
        tidegate_options options = shared(names[i], store, modes[i]);
        /* Two missed syncs start an outage, in which a reset fails at once. */
        options.sync_interval_us = 10 * TIDEGATE_SECOND;
        tidegate_limiter *limiter = make(QUOTA, options);
        tidegate_limiter_settings settings;
        OK(tidegate_settings(limiter, &settings, sizeof settings));
        EXPECT(settings.mode == modes[i] && settings.may_wait == (i > 0));

        EXPECT(check(limiter, "k", 1000).allowed && !tidegate_allow(limiter, KEY("k")));
        OK(tidegate_reset(limiter, KEY("k")));
        EXPECT(check(limiter, "k", 500).allowed);
        OK(tidegate_refund(limiter, KEY("k"), 380));
        OK(tidegate_charge(limiter, KEY("k"), 30));
        OK(tidegate_flush(limiter, PATIENCE));
        EXPECT(left(limiter, "k") == 850);
        OK(tidegate_close(limiter));
        tidegate_limiter_free(limiter);
    }
}

static void check_and_exit(void) {
    tidegate_options options = shared("exit", store, TIDEGATE_MODE_DEFAULT);
    options.sync_interval_us = 3600 * TIDEGATE_SECOND;
    printf("%d\n", (int)check(make(QUOTA, options), "k", 1).remaining);
}

static void exit_while_frozen(void) {
    tidegate_options options = TIDEGATE_OPTIONS_INIT;
    options.name = "exit";
    options.store = store;
    tidegate_limiter *limiter = make(QUOTA, options);
    WAIT_UNTIL(stats_of(limiter).connected);
    ask("freeze");
    EXPECT(tidegate_allow(limiter, KEY("k")));
}

static void gossip(void) {
    tidegate_limiter *first = make(QUOTA, shared("gossip", store, TIDEGATE_MODE_DEFAULT));
    tidegate_limiter *second = make(QUOTA, shared("gossip", second_store, TIDEGATE_MODE_DEFAULT));
    EXPECT(check(first, "k", 300).allowed && check(second, "k", 200).allowed);
    WAIT_UNTIL(left(first, "k") == 500 && left(second, "k") == 500);
    EXPECT(tidegate_reset(first, KEY("k")) == TIDEGATE_INVALID);
    tidegate_limiter_settings settings;
    OK(tidegate_settings(first, &settings, sizeof settings));
    EXPECT(!strstr(settings.store, "hunter2"));
    tidegate_limiter_free(first);
    tidegate_limiter_free(second);
}

static void wrong_password(void) {
    tidegate_options options = shared("outage", store, TIDEGATE_MODE_DEFAULT);
    EXPECT(!tidegate_limiter_new(QUOTA, &options));
    EXPECT(tidegate_last_status() == TIDEGATE_STORE_ERROR);
    EXPECT(tidegate_last_error()[0] && !strstr(tidegate_last_error(), "hunter2"));
}

static void count_warning(void *count, const char *message) {
    EXPECT(!strstr(message, "hunter2"));
    __atomic_add_fetch((int *)count, 1, __ATOMIC_SEQ_CST);
}

static void outage(void) {
    static int warnings;
    OK(tidegate_set_log_handler(count_warning, &warnings));
    tidegate_options options = shared("outage", store, TIDEGATE_MODE_DEFAULT);
    options.timeout_us = 0;
    options.node = TIDEGATE_NODE_PROCESS;
    tidegate_limiter *limiter = make(QUOTA, options), *other = make("7/366 days", options);
    tidegate_limiter_settings settings;
    OK(tidegate_settings(limiter, &settings, sizeof settings));
    EXPECT(strstr(settings.store, "127.0.0.1") && !strstr(settings.store, "hunter2"));
    tidegate_limiter_stats stats;
    WAIT_UNTIL((stats = stats_of(limiter),
                stats.connected && stats.nodes == 2 && stats.disagreeing_nodes == 1));
    EXPECT(stats.last_sync_age_us < PATIENCE && stats.processes == 1);
    SAME(stats.alone_because, "node is set to process");
    tidegate_limiter_free(other);

    ask("freeze");
    EXPECT(check(limiter, "k", 3).allowed);
    EXPECT(tidegate_flush(limiter, 10 * TIDEGATE_MILLISECOND) == TIDEGATE_STORE_ERROR);
    EXPECT(!strstr(tidegate_last_error(), "hunter2"));
    WAIT_UNTIL((stats = stats_of(limiter), !stats.connected && stats.last_error[0]));
    EXPECT(stats.unsent == 3 && !strstr(stats.last_error, "hunter2"));
    WAIT_UNTIL(__atomic_load_n(&warnings, __ATOMIC_SEQ_CST) > 0);

    ask("thaw");
    OK(tidegate_flush(limiter, PATIENCE));
    WAIT_UNTIL((stats = stats_of(limiter), stats.connected && !stats.behind && stats.unsent == 0));
    EXPECT(stats.dropped == 0 && stats.overshoot == 0);
    tidegate_limiter_free(limiter);
}

static void broken_pipes(void) {
    signal(SIGPIPE, SIG_DFL);
    tidegate_options options = shared("pipes", store, TIDEGATE_MODE_STRICT);
    options.timeout_us = 0;
    tidegate_limiter *limiter = make(QUOTA, options);
    WAIT_UNTIL(tidegate_allow(limiter, KEY("k")));

    int ends[2];
    EXPECT(pipe(ends) == 0 && close(ends[0]) == 0 && dup2(ends[1], STDERR_FILENO) >= 0);
    ask("kill");
    for (int i = 0; i < 3; i++)
        EXPECT(check(limiter, "k", 1).reason == TIDEGATE_REASON_STORE_UNREACHABLE);
    /* This warns on the calling thread. */
    tidegate_client_key key;
    tidegate_bytes forwarded = {KEY("192.0.2.1")};
    OK(tidegate_http_client_key_from_text(NULL, KEY("10.0.0.1"), &forwarded, 1, &key));
    tidegate_limiter_free(limiter);
}

static void share(void) {
    tidegate_limiter *limiter = make("9/366 days", shared("shared", store, TIDEGATE_MODE_DEFAULT));
    for (int i = 0; i < 3; i++)
        EXPECT(tidegate_allow(limiter, KEY("cl\xc3\xa9")) && tidegate_allow(limiter, KEY("42")));
    ask("spent");
    EXPECT(left(limiter, "cl\xc3\xa9") == 0 && left(limiter, "42") == 0);
    SAME(stats_of(limiter).alone_because, "");
    tidegate_limiter_free(limiter);
}

#define SCENARIO(name)                                                                             \
    if (strcmp(argv[1], #name) == 0) return name(), 0

int main(int argc, char **argv) {
    EXPECT(argc >= 3);
    store = argv[2];
    second_store = argv[3];
    SCENARIO(every_mode);
    SCENARIO(check_and_exit);
    SCENARIO(exit_while_frozen);
    SCENARIO(gossip);
    SCENARIO(wrong_password);
    SCENARIO(outage);
    SCENARIO(broken_pipes);
    SCENARIO(share);
    return 2;
}
