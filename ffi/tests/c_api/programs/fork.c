#include "expect.h"

#include <inttypes.h>
#include <pthread.h>

#define LIMIT UINT64_C(4000000000)
#define RATE "4000000000/366 days"

enum { KEYS = 64, THREADS = 2, CHILDREN_AT_ONCE = 4 };

static tidegate_limiter *limiter;
static bool stopping;

static void unsent(tidegate_options options) {
    options.sync_interval_us = 3600 * TIDEGATE_SECOND;
    limiter = make(RATE, options);
    for (int i = 0; i < 3; i++) EXPECT(tidegate_allow(limiter, KEY("k")));
    EXPECT(stats_of(limiter).unsent == 3);
    for (int i = 0; i < 4; i++) {
        if (fork() == 0) {
            EXPECT(tidegate_allow(limiter, KEY("k")));
            exit(0);
        }
    }
    for (int i = 0; i < 4; i++) reap_child();
}

static void *keep_checking(void *admitted) {
    for (int turn = 0; !__atomic_load_n(&stopping, __ATOMIC_RELAXED); turn++) {
        int key = turn % KEYS;
        *(uint64_t *)admitted += tidegate_allow(limiter, &key, sizeof key);
        if (turn % 256 == 0) OK(tidegate_flush(limiter, PATIENCE));
        if (turn % 16 == 0) stats_of(limiter);
    }
    return NULL;
}

/* Children start and end in every way that is promised to keep their count. */
static void be_child(int number) {
    int key = number % KEYS;
    if (number % 2) OK(tidegate_after_fork(limiter));
    EXPECT(tidegate_allow(limiter, &key, sizeof key));
    if (number % 3 == 0) exit(0);
    if (number % 3 == 1)
        OK(tidegate_close(limiter));
    else
        tidegate_limiter_free(limiter);
    _exit(0);
}

static void storm(tidegate_options options, int forks) {
    options.sync_interval_us = TIDEGATE_MILLISECOND;
    /* A starved sync thread must not turn into refusals. */
    if (options.mode != TIDEGATE_MODE_EVENTUAL) options.sync_interval_us = 10 * TIDEGATE_SECOND;
    limiter = make(RATE, options);
    pthread_t threads[THREADS];
    uint64_t admitted[THREADS] = {0}, total = (uint64_t)forks;
    for (int i = 0; i < THREADS; i++)
        EXPECT(pthread_create(&threads[i], NULL, keep_checking, &admitted[i]) == 0);

    for (int i = 0; i < forks + CHILDREN_AT_ONCE; i++) {
        if (i >= CHILDREN_AT_ONCE) reap_child();
        if (i < forks && fork() == 0) be_child(i);
    }

    __atomic_store_n(&stopping, true, __ATOMIC_RELAXED);
    for (int i = 0; i < THREADS; i++) {
        EXPECT(pthread_join(threads[i], NULL) == 0);
        total += admitted[i];
    }
    OK(tidegate_flush(limiter, PATIENCE));
    OK(tidegate_close(limiter));
    printf("%" PRIu64 "\n", total);
}

static void print_used(tidegate_options options) {
    limiter = make(RATE, options);
    uint64_t used = 0;
    for (int key = 0; key < KEYS; key++) {
        tidegate_decision decision;
        OK(tidegate_peek(limiter, &key, sizeof key, 1, &decision));
        used += LIMIT - decision.remaining;
    }
    printf("%" PRIu64 "\n", used);
}

int main(int argc, char **argv) {
    EXPECT(argc >= 3);
    tidegate_options options = shared("fork", argv[2], TIDEGATE_MODE_EVENTUAL);
    if (strcmp(argv[1], "unsent") == 0) {
        unsent(options);
    } else if (strcmp(argv[1], "used") == 0) {
        print_used(options);
    } else {
        EXPECT(argc == 5);
        if (strcmp(argv[3], "leased") == 0) options.mode = TIDEGATE_MODE_LEASED;
        if (strcmp(argv[3], "strict") == 0) options.mode = TIDEGATE_MODE_STRICT;
        storm(options, atoi(argv[4]));
    }
}
