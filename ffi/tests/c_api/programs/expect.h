/* What the test programs share. Include it first. */

#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include <tidegate.h>

#define PATIENCE (60 * TIDEGATE_SECOND)
#define KEY(text) text, strlen(text)

#define EXPECT(condition) expect(!!(condition), #condition, __FILE__, __LINE__)
#define OK(call) EXPECT((call) == TIDEGATE_OK)
#define SAME(text, expected) EXPECT(strcmp(text, expected) == 0)

#define WAIT_UNTIL(condition)                                                                      \
    for (time_t start = time(NULL); !(condition); usleep(2000))                                    \
    expect(time(NULL) - start < 60, "in time: " #condition, __FILE__, __LINE__)

static inline void expect(bool holds, const char *what, const char *file, int line) {
    if (holds) return;
    fprintf(stderr, "%s:%d: expected %s; last error: %s\n", file, line, what,
            tidegate_last_error());
    _exit(1);
}

/* Has the test do something, such as freeze Redis, and waits until it has. */
static inline void ask(const char *request) {
    puts(request);
    fflush(stdout);
    EXPECT(getchar() == '\n');
}

static inline void reap_child(void) {
    int status;
    EXPECT(wait(&status) > 0 && status == 0);
}

static inline tidegate_options shared(const char *name, const char *store, tidegate_mode mode) {
    tidegate_options options = TIDEGATE_OPTIONS_INIT;
    options.name = name;
    options.store = store;
    options.mode = mode;
    options.timeout_us = PATIENCE;
    return options;
}

static inline tidegate_limiter *make(const char *rate, tidegate_options options) {
    tidegate_limiter *limiter = tidegate_limiter_new(rate, &options);
    EXPECT(limiter);
    return limiter;
}

static inline tidegate_decision check(const tidegate_limiter *limiter, const char *key,
                                      uint64_t cost) {
    tidegate_decision decision;
    OK(tidegate_check(limiter, KEY(key), cost, &decision));
    return decision;
}

static inline uint64_t left(const tidegate_limiter *limiter, const char *key) {
    tidegate_decision decision;
    OK(tidegate_peek(limiter, KEY(key), 1, &decision));
    return decision.remaining;
}

static inline tidegate_limiter_stats stats_of(const tidegate_limiter *limiter) {
    tidegate_limiter_stats stats;
    OK(tidegate_stats(limiter, &stats, sizeof stats));
    return stats;
}
