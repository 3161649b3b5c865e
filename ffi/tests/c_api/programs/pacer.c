/* A pacer on the store that the argument names. */

#include "expect.h"

#include <poll.h>

static const tidegate_named_rate RATES[] = {{"requests", "1000/second"}, {"tokens", "1000/hour"}};

static tidegate_ticket *acquire(const tidegate_pacer *pacer, const char *key, uint64_t timeout_us) {
    tidegate_cost cost = {"tokens", 500};
    tidegate_call call = {KEY(key), &cost, 1, "acme", TIDEGATE_PRIORITY_HIGH};
    tidegate_ticket *ticket;
    OK(tidegate_pacer_acquire(pacer, &call, timeout_us, &ticket));
    return ticket;
}

static void fails_with(bool has_failed, const char *cause) {
    EXPECT(has_failed && strstr(tidegate_last_error(), cause));
}

static void misuse(const tidegate_pacer *pacer) {
    tidegate_ticket *ticket;
    tidegate_cost costs[] = {{"tokens", 1001}, {"pixels", 1}, {NULL, 1}};
    const char *causes[] = {"can never fit", "no rate named", "name is NULL"};
    for (int i = 0; i < 3; i++) {
        tidegate_call call = {.costs = &costs[i], .cost_count = 1};
        fails_with(tidegate_pacer_acquire(pacer, &call, 0, &ticket), causes[i]);
    }
    fails_with(tidegate_pacer_acquire(pacer, &(tidegate_call){.priority = 9}, 0, &ticket), "priority");
    fails_with(tidegate_pacer_acquire(NULL, NULL, 0, &ticket), "pacer is NULL");
    fails_with(tidegate_pacer_acquire(pacer, NULL, 0, NULL), "ticket is NULL");
    fails_with(tidegate_ticket_observe(NULL, 200, NULL, 0), "ticket is NULL");
    fails_with(!tidegate_pacer_new(NULL, 0, 0, NULL), "1 to 8 rates");
    tidegate_options options = shared("partner", "memory://", TIDEGATE_MODE_STRICT);
    fails_with(!tidegate_pacer_new(RATES, 2, 0, &options), "no option mode");
    tidegate_ticket_cancel(NULL);
    tidegate_ticket_free(NULL);
    tidegate_pacer_free(NULL);
}

int main(int argc, char **argv) {
    EXPECT(argc == 2);
    tidegate_options options = shared("partner", argv[1], TIDEGATE_MODE_DEFAULT);
    tidegate_pacer *pacer = tidegate_pacer_new(RATES, 2, 1, &options);
    EXPECT(pacer);
    misuse(pacer);

    tidegate_ticket *ticket = acquire(pacer, "a", 0);
    EXPECT(ticket && !acquire(pacer, "a", 0));
    tidegate_ticket_cancel(ticket);
    EXPECT((ticket = acquire(pacer, "a", PATIENCE)));
    OK(tidegate_ticket_settle(ticket, &(tidegate_cost){"tokens", 0}, 1));

    /* Only the place in flight holds this one up. */
    tidegate_ticket *next;
    tidegate_pending *waiting;
    tidegate_call call = {.key = "a", .key_len = 1};
    EXPECT(tidegate_pacer_acquire_async(pacer, &call, PATIENCE, &next, &waiting) == TIDEGATE_PENDING);
    tidegate_ticket_free(ticket);
    struct pollfd watched = {tidegate_pending_fd(waiting), POLLIN, 0};
    while (tidegate_pending_poll(waiting, NULL) == TIDEGATE_PENDING)
        EXPECT(poll(&watched, 1, 60000) == 1);
    OK(tidegate_pending_ticket(waiting, &next));
    tidegate_pending_free(waiting);

    tidegate_response_header header = {KEY("Retry-After"), KEY("600")};
    OK(tidegate_ticket_observe(next, 429, &header, 1));
    tidegate_ticket_free(next);
    OK(tidegate_pacer_flush(pacer, PATIENCE));
    EXPECT(!acquire(pacer, "a", 20 * TIDEGATE_MILLISECOND));
    EXPECT((ticket = acquire(pacer, "b", 0)));
    tidegate_pacer_free(pacer);
    tidegate_ticket_free(ticket);
}
