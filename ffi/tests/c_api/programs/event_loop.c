#include "expect.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/resource.h>

static tidegate_decision decision;

static bool readable(tidegate_pending *pending) {
    struct pollfd watched = {tidegate_pending_fd(pending), POLLIN, 0};
    return poll(&watched, 1, 0) == 1;
}

/* Edge-triggered, where a missed wake-up would hang. Frees the handle. */
static tidegate_status finish(tidegate_pending *pending) {
    struct epoll_event event = {.events = EPOLLIN | EPOLLET};
    int loop = epoll_create1(0), fd = tidegate_pending_fd(pending), wakes = 0;
    EXPECT(epoll_ctl(loop, EPOLL_CTL_ADD, fd, &event) == 0);
    tidegate_status status;
    do {
        int ready;
        do ready = epoll_wait(loop, &event, 1, 60000);
        while (ready == -1 && errno == EINTR);
        EXPECT(ready == 1);
        EXPECT(++wakes < 20);
    } while ((status = tidegate_pending_poll(pending, &decision)) == TIDEGATE_PENDING);
    EXPECT(tidegate_pending_poll(pending, &decision) == status);
    tidegate_pending_free(pending);
    close(loop);
    return status;
}

static tidegate_pending *started;

/* Takes the status of a call that was given `&started`, which may have ended at once. */
static tidegate_status conclude(tidegate_status status) {
    return status == TIDEGATE_PENDING ? finish(started) : started ? TIDEGATE_INVALID : status;
}

static void pacing(void) {
    tidegate_limiter *fast = tidegate_limiter_new("10/s burst 1", NULL);
    started = (tidegate_pending *)&decision;
    OK(tidegate_check_async(fast, KEY("k"), 1, &decision, &started));
    EXPECT(decision.allowed && !started);
    for (int i = 0; i < 3; i++) {
        decision.allowed = false;
        OK(conclude(tidegate_wait_async(fast, KEY("k"), 1, PATIENCE, &decision, &started)));
        EXPECT(decision.allowed);
    }
    tidegate_limiter_free(fast);

    tidegate_options options = TIDEGATE_OPTIONS_INIT;
    options.algorithm = TIDEGATE_ALGORITHM_TOKEN_BUCKET;
    tidegate_limiter *slow = make("1/day", options);
    tidegate_pending *abandoned, *pending;
    EXPECT(tidegate_allow(slow, KEY("k")));
    EXPECT(tidegate_wait_async(slow, KEY("k"), 1, UINT64_MAX, &decision, &abandoned) ==
           TIDEGATE_PENDING);
    EXPECT(tidegate_wait_async(slow, KEY("k"), 1, UINT64_MAX, &decision, &pending) ==
           TIDEGATE_PENDING);
    int fd = tidegate_pending_fd(abandoned);
    EXPECT(fcntl(fd, F_GETFD) == FD_CLOEXEC);
    tidegate_pending_free(abandoned);
    EXPECT(fcntl(fd, F_GETFD) == -1);

    /* With no descriptor to be had, the call goes on. */
    struct rlimit files;
    EXPECT(getrlimit(RLIMIT_NOFILE, &files) == 0);
    EXPECT(setrlimit(RLIMIT_NOFILE, &(struct rlimit){0, files.rlim_max}) == 0);
    EXPECT(tidegate_pending_fd(pending) == -1 && strstr(tidegate_last_error(), "open files"));
    EXPECT(tidegate_pending_poll(pending, &decision) == TIDEGATE_PENDING);
    EXPECT(setrlimit(RLIMIT_NOFILE, &files) == 0);
    EXPECT(tidegate_pending_poll(pending, NULL) == TIDEGATE_INVALID);

    if (fork() == 0) {
        EXPECT(tidegate_pending_poll(pending, &decision) == TIDEGATE_INVALID);
        tidegate_pending_free(pending);
        exit(0);
    }
    reap_child();

    /* The call outlives the limiter's handle. */
    OK(tidegate_reset(slow, KEY("k")));
    tidegate_limiter_free(slow);
    OK(finish(pending));
    EXPECT(decision.allowed);
}

static void taking_turns(void) {
    tidegate_limiter *limiter = tidegate_limiter_new("10/366 days burst 10", NULL);
    EXPECT(check(limiter, "k", 8).allowed);
    tidegate_pending *large, *small;
    EXPECT(tidegate_wait_async(limiter, KEY("k"), 5, UINT64_MAX, &decision, &large) ==
           TIDEGATE_PENDING);
    EXPECT(tidegate_wait_async(limiter, KEY("k"), 1, UINT64_MAX, &decision, &small) ==
           TIDEGATE_PENDING);
    OK(tidegate_wait(limiter, KEY("k"), 1, TIDEGATE_MILLISECOND, &decision));
    EXPECT(!decision.allowed && left(limiter, "k") == 2);
    EXPECT(!tidegate_pending_usage(large) && strstr(tidegate_last_error(), "has not returned"));
    tidegate_pending_free(large);
    OK(finish(small));
    EXPECT(decision.allowed && decision.remaining == 1);
    tidegate_limiter_free(limiter);
}

static void strict(const char *store) {
    tidegate_options options = shared("strict", store, TIDEGATE_MODE_STRICT);
    tidegate_limiter *exact = make("50/366 days", options);
    tidegate_limiter *quick = make("5/366 days", shared("quick", store, TIDEGATE_MODE_EVENTUAL));
    EXPECT(tidegate_try_check(exact, KEY("k"), 1, &decision) == TIDEGATE_WOULD_WAIT);

    tidegate_pending *calls[80];
    int admitted = 0;
    for (int i = 0; i < 80; i++) {
        EXPECT(tidegate_check_async(exact, KEY("many"), 1, &decision, &calls[i]) !=
               TIDEGATE_INVALID);
        /* Redis can answer before the call returns. */
        if (!calls[i]) admitted += decision.allowed;
    }
    for (int i = 0; i < 80; i++) {
        if (!calls[i]) continue;
        OK(finish(calls[i]));
        admitted += decision.allowed;
    }
    EXPECT(admitted == 50);

    tidegate_request both[] = {{exact, KEY("k"), 10}, {quick, KEY("k"), 1}};
    OK(conclude(tidegate_check_all_async(both, 2, &decision, &started)));
    EXPECT(decision.allowed && decision.remaining == 4);
    OK(conclude(tidegate_peek_async(exact, KEY("k"), 1, &decision, &started)));
    EXPECT(decision.remaining == 40);
    OK(conclude(tidegate_reset_async(exact, KEY("k"), &started)));
    OK(conclude(tidegate_flush_async(quick, PATIENCE, &started)));

    ask("freeze");
    tidegate_pending *held;
    EXPECT(tidegate_check_async(exact, KEY("k"), 3, &decision, &held) == TIDEGATE_PENDING);
    OK(tidegate_check_async(quick, KEY("k"), 1, &decision, &started));
    EXPECT(decision.allowed && !started && !readable(held));
    ask("thaw");
    OK(finish(held));
    EXPECT(decision.allowed && decision.remaining == 47);

    options.timeout_us = 100 * TIDEGATE_MILLISECOND;
    tidegate_limiter *impatient = make("50/366 days", options);
    ask("freeze");
    OK(conclude(tidegate_check_async(impatient, KEY("k"), 1, &decision, &started)));
    EXPECT(!decision.allowed && decision.reason == TIDEGATE_REASON_STORE_UNREACHABLE);
    EXPECT(tidegate_allow(quick, KEY("k")));
    EXPECT(conclude(tidegate_flush_async(quick, 1000, &started)) == TIDEGATE_STORE_ERROR);
    ask("thaw");
}

int main(int argc, char **argv) {
    EXPECT(argc == 3);
    if (strcmp(argv[1], "pacing") == 0) {
        pacing();
        taking_turns();
    } else {
        strict(argv[2]);
    }
}
