/*
 * The check of a request. Its handler runs again after each wait, and goes on from its stage:
 *
 *   JOINING     a new worker has yet to hear from a zone's store
 *   CHECKING    the library charges all the zones or none, and describes the tightest
 *   BLAMING     of several zones, peeks find the first that refuses
 *   DELAYING
 */

#include "ngx_http_tidegate.h"

#define JOINING_POLL_MS 2

typedef enum { JOINING, CHECKING, BLAMING, DELAYING, DONE } stage_t;

typedef struct {
    tg_limit_t *limit;
    ngx_str_t key;
    ngx_str_t rate;
    uint64_t cost;
} check_t;

typedef struct {
    /* The request or subrequest that is being checked. */
    ngx_http_request_t *request;
    stage_t stage;
    /* The value of $tidegate_req_status, once there is one. */
    const char *status;
    tg_wait_t *wait;
    tidegate_decision decision;
    /* Each check's own decision, if there are several and one may delay. */
    tidegate_decision *each;
    /* The zone that refuses or delays, and the request's place in it. */
    tg_zone_t *cause;
    tidegate_pacing pacing;
    /* The check that the stage has come to. */
    ngx_uint_t next;
    ngx_uint_t count;
    check_t checks[];
} state_t;

/* An internal redirect clears a module's context, so the state is a cleanup known by this. */
static void mark_state(void *state) {
    ((state_t *)state)->stage = DONE;
}

static state_t *state_of(ngx_http_request_t *r) {
    for (ngx_pool_cleanup_t *cleanup = r->pool->cleanup; cleanup; cleanup = cleanup->next) {
        if (cleanup->handler == mark_state) return cleanup->data;
    }
    return NULL;
}

ngx_int_t tg_status_variable(ngx_http_request_t *r, ngx_http_variable_value_t *value,
                             uintptr_t data) {
    state_t *state = state_of(r);
    if (state && state->status) {
        *value = (ngx_http_variable_value_t){
            .len = strlen(state->status), .valid = 1, .data = (u_char *)state->status};
    } else {
        value->not_found = 1;
    }
    return NGX_OK;
}

/* The client's address in binary is counted as its text, which operators can type and read. */
static ngx_str_t spell_address(ngx_connection_t *c, ngx_str_t key) {
    if (key.len == 4 && c->sockaddr->sa_family == AF_INET &&
        ngx_memcmp(key.data, &((struct sockaddr_in *)c->sockaddr)->sin_addr, 4) == 0)
        return c->addr_text;
#if (NGX_HAVE_INET6)
    struct in6_addr *address = &((struct sockaddr_in6 *)c->sockaddr)->sin6_addr;
    if (key.len == 16 && c->sockaddr->sa_family == AF_INET6 &&
        ngx_memcmp(key.data, address, 16) == 0) {
        size_t prefix = IN6_IS_ADDR_V4MAPPED(address) ? sizeof "::ffff:" - 1 : 0;
        return (ngx_str_t){c->addr_text.len - prefix, c->addr_text.data + prefix};
    }
#endif
    return key;
}

/* NGX_DECLINED if the key is empty. */
static ngx_int_t read_check(ngx_http_request_t *r, tg_limit_t *limit, check_t *check) {
    ngx_str_t key, cost = ngx_null_string;
    if (ngx_http_complex_value(r, &limit->zone->key, &key) != NGX_OK) return NGX_ERROR;
    if (!key.len) return NGX_DECLINED;

    *check = (check_t){.limit = limit, .key = spell_address(r->connection, key), .cost = 1};
    if ((limit->rate && ngx_http_complex_value(r, limit->rate, &check->rate) != NGX_OK) ||
        (limit->cost && ngx_http_complex_value(r, limit->cost, &cost) != NGX_OK))
        return NGX_ERROR;
    if (cost.len && !tg_parse_number(cost, &check->cost)) {
        ngx_log_error(NGX_LOG_ERR, r->connection->log, 0,
                      "tidegate zone \"%V\" takes a cost of 1: \"%V\" is not a whole number",
                      &limit->zone->name, &limit->cost->value);
    }
    return NGX_OK;
}

static bool may_delay(check_t *check) {
    return check->limit->undelayed != TG_NODELAY && check->limit->zone->bucket_window_us;
}

/* NGX_DECLINED if every key is empty, which leaves the request to be checked after a redirect. */
static ngx_int_t new_state(ngx_http_request_t *r, ngx_array_t *limits, state_t **made) {
    size_t size = sizeof(state_t) + limits->nelts * sizeof(check_t);
    ngx_pool_cleanup_t *cleanup = ngx_pool_cleanup_add(r->pool, size);
    if (!cleanup) return NGX_ERROR;
    state_t *state = cleanup->data;
    *state = (state_t){.request = r};
    tg_limit_t *each = limits->elts;
    for (ngx_uint_t i = 0; i < limits->nelts; i++) {
        ngx_int_t read = read_check(r, &each[i], &state->checks[state->count]);
        if (read == NGX_ERROR) return NGX_ERROR;
        state->count += read == NGX_OK;
    }
    if (!state->count) return NGX_DECLINED;
    for (ngx_uint_t i = 0; state->count > 1 && i < state->count && !state->each; i++) {
        if (!may_delay(&state->checks[i])) continue;
        state->each = ngx_pcalloc(r->pool, state->count * sizeof *state->each);
        if (!state->each) return NGX_ERROR;
    }
    cleanup->handler = mark_state;
    *made = state;
    return NGX_OK;
}

static tg_wait_t *wait_of(state_t *state) {
    return state->wait ? state->wait : (state->wait = tg_new_wait(state->request));
}

static ngx_int_t await_joining(state_t *state) {
    for (ngx_uint_t i = 0; i < state->count; i++) {
        tg_zone_t *zone = state->checks[i].limit->zone;
        tg_join_state_t joining = zone->join ? tg_finish_joining(zone) : TG_JOINED;
        if (joining == TG_JOINING) {
            if (!wait_of(state)) return NGX_ERROR;
            ngx_add_timer(&state->wait->wake, JOINING_POLL_MS);
            return NGX_AGAIN;
        }
        if (joining == TG_CANNOT_JOIN && zone->denies_in_outage) state->cause = zone;
    }
    /* A write event may have come before the timer. */
    if (state->wait && state->wait->wake.timer_set) ngx_del_timer(&state->wait->wake);
    return NGX_OK;
}

static const tidegate_limiter *limiter_of(state_t *state, check_t *check) {
    const tidegate_limiter *limiter = tg_limiter_for(check->limit, check->rate);
    if (limiter || !check->rate.len) return limiter;
    ngx_log_error(NGX_LOG_ERR, state->request->connection->log, 0,
                  "tidegate zone \"%V\" keeps its own rate: %s", &check->limit->zone->name,
                  tidegate_last_error());
    check->rate.len = 0;
    return tg_limiter_for(check->limit, check->rate);
}

static tidegate_status start_check(state_t *state, tidegate_decision *decision,
                                   tidegate_pending **pending) {
    tidegate_request requests[state->count], *only = requests;
    for (ngx_uint_t i = 0; i < state->count; i++) {
        check_t *check = &state->checks[i];
        requests[i] = (tidegate_request){limiter_of(state, check), check->key.data, check->key.len,
                                         check->cost};
    }
    if (state->each)
        return tidegate_check_each_async(requests, state->count, decision, state->each, pending);
    if (state->count > 1)
        return tidegate_check_all_async(requests, state->count, decision, pending);
    /* This call is the quicker, and most checks need no other. */
    tidegate_status status =
        tidegate_try_check(only->limiter, only->key, only->key_len, only->cost, decision);
    if (status != TIDEGATE_WOULD_WAIT) return status;
    return tidegate_check_async(only->limiter, only->key, only->key_len, only->cost, decision,
                                pending);
}

static bool is_refused(const tidegate_decision *decision) {
    return decision->reason != TIDEGATE_REASON_NONE;
}

static tidegate_status start_peek(state_t *state, tidegate_decision *decision,
                                  tidegate_pending **pending) {
    check_t *check = &state->checks[state->next];
    return tidegate_peek_async(limiter_of(state, check), check->key.data, check->key.len,
                               check->cost, decision, pending);
}

/* Starts the stage's call, or takes the answer of the one that was started. */
static ngx_int_t ask(state_t *state, tidegate_decision *decision) {
    tidegate_pending *pending = NULL;
    tidegate_status status;
    if (state->wait && state->wait->pending) {
        status = tg_take_answer(state->wait, decision, state->each, state->count);
    } else {
        status = (state->stage == CHECKING ? start_check : start_peek)(state, decision, &pending);
    }
    if (status == TIDEGATE_OK) return NGX_OK;
    if (status != TIDEGATE_PENDING) {
        ngx_log_error(NGX_LOG_ALERT, state->request->connection->log, 0, "tidegate: %s",
                      tidegate_last_error());
        return NGX_ERROR;
    }
    if (!pending) return NGX_AGAIN;
    if (!wait_of(state)) {
        tidegate_pending_free(pending);
        return NGX_ERROR;
    }
    tg_await_answer(state->wait, pending);
    return NGX_AGAIN;
}

/* Of a zone with several rates, a decision describes the tightest, which may be a window. */
static bool describes_bucket(check_t *check, const tidegate_decision *decision) {
    return decision->window_us == check->limit->zone->bucket_window_us &&
           decision->reason != TIDEGATE_REASON_STORE_UNREACHABLE;
}

static void note_refusal(state_t *state, check_t *check, const tidegate_decision *decision) {
    state->cause = check->limit->zone;
    if (decision->reason == TIDEGATE_REASON_BLOCKED) return;
    if (describes_bucket(check, decision)) {
        tidegate_pace(decision, 0, 0, &state->pacing);
    } else if (decision->limit > decision->remaining) {
        state->pacing.ahead_thousandths = (decision->limit - decision->remaining) * 1000;
    }
}

/* By an operator's `tidegate set --dry-run on`. */
static bool is_suspended(tg_zone_t *zone) {
    tidegate_limiter_settings settings;
    return tidegate_settings(zone->limiter, &settings, sizeof settings) == TIDEGATE_OK &&
           settings.dry_run;
}

static void note_delay(state_t *state, check_t *check, const tidegate_decision *decision) {
    tidegate_pacing pacing;
    if (may_delay(check) && describes_bucket(check, decision) &&
        tidegate_pace(decision, check->cost, check->limit->undelayed, &pacing) == TIDEGATE_OK &&
        pacing.delay_us > state->pacing.delay_us && !is_suspended(check->limit->zone)) {
        state->cause = check->limit->zone;
        state->pacing = pacing;
    }
}

static ngx_int_t find_refuser(state_t *state) {
    for (; !state->cause; state->next++) {
        check_t *check = &state->checks[state->next];
        tidegate_decision own = state->decision;
        if (state->next + 1 == state->count) {
            note_refusal(state, check, &own);
        } else if (own.reason == TIDEGATE_REASON_STORE_UNREACHABLE) {
            /* A peek would wait for the store once more. */
            if (check->limit->zone->denies_in_outage) state->cause = check->limit->zone;
        } else {
            ngx_int_t asked = ask(state, &own);
            if (asked != NGX_OK) return asked;
            if (is_refused(&own) && own.allowed == state->decision.allowed)
                note_refusal(state, check, &own);
        }
    }
    return NGX_OK;
}

static ngx_int_t add_headers(state_t *state, tg_loc_conf_t *conf) {
    if (!conf->headers || conf->dry_run) return NGX_OK;
    ngx_http_request_t *r = state->request;
    tidegate_response response;
    if (tidegate_http_response(state->checks[0].limit->zone->limiter, &state->decision,
                               TIDEGATE_HEADERS_X_RATELIMIT, &response) != TIDEGATE_OK)
        return NGX_ERROR;
    for (size_t i = 0; i < response.header_count; i++) {
        tidegate_header *given = &response.headers[i];
        ngx_str_t value = {strlen(given->value), (u_char *)given->value};
        if (!(value.data = ngx_pstrdup(r->pool, &value))) return NGX_ERROR;
        ngx_table_elt_t *header = ngx_list_push(&r->main->headers_out.headers);
        if (!header) return NGX_ERROR;
        *header = (ngx_table_elt_t){
            .hash = 1, .key = {strlen(given->name), (u_char *)given->name}, .value = value};
    }
    return NGX_OK;
}

/* The log lines are limit_req's, so that what reads the log goes on working. */
static ngx_int_t refuse(state_t *state, tg_loc_conf_t *conf) {
    /* An admission that has a reason comes from a zone that an operator has suspended. */
    bool is_dry_run = conf->dry_run || state->decision.allowed;
    ngx_log_t *log = state->request->connection->log;
    const char *note = is_dry_run ? ", dry run" : "";
    uint64_t excess = state->pacing.ahead_thousandths;
    bool is_outage = state->decision.reason == TIDEGATE_REASON_STORE_UNREACHABLE;
    if (is_outage) {
        ngx_log_error(conf->log_level, log, 0,
                      "refusing request%s, the store of zone \"%V\" is unreachable", note,
                      &state->cause->name);
    } else {
        ngx_log_error(conf->log_level, log, 0,
                      "limiting requests%s, excess: %uL.%03uL by zone \"%V\"", note, excess / 1000,
                      excess % 1000, &state->cause->name);
    }
    state->status = is_dry_run ? "REJECTED_DRY_RUN" : "REJECTED";
    if (is_dry_run) return NGX_DECLINED;
    return is_outage ? NGX_HTTP_SERVICE_UNAVAILABLE : (ngx_int_t)conf->status;
}

static ngx_int_t admit(state_t *state, tg_loc_conf_t *conf) {
    for (ngx_uint_t i = 0; i < state->count; i++)
        note_delay(state, &state->checks[i], state->each ? &state->each[i] : &state->decision);
    bool is_dry_run = conf->dry_run;
    ngx_msec_t delay = state->pacing.delay_us / TIDEGATE_MILLISECOND;
    if (!delay) {
        if (!state->status) state->status = "PASSED";
        return NGX_DECLINED;
    }
    ngx_uint_t level = ngx_min(conf->log_level + 1, NGX_LOG_INFO);
    uint64_t excess = state->pacing.ahead_thousandths;
    ngx_log_error(level, state->request->connection->log, 0,
                  "delaying request%s, excess: %uL.%03uL, by zone \"%V\"",
                  is_dry_run ? ", dry run" : "", excess / 1000, excess % 1000, &state->cause->name);
    state->status = is_dry_run ? "DELAYED_DRY_RUN" : "DELAYED";
    if (is_dry_run) return NGX_DECLINED;

    state->stage = DELAYING;
    return wait_of(state) && tg_start_delay(state->wait, delay) == NGX_OK ? NGX_AGAIN : NGX_ERROR;
}

static ngx_int_t advance(state_t *state, tg_loc_conf_t *conf) {
    tidegate_decision *decision = &state->decision;
    ngx_int_t step;
    if (state->stage == JOINING) {
        if ((step = await_joining(state)) != NGX_OK) return step;
        if (state->cause) {
            decision->reason = TIDEGATE_REASON_STORE_UNREACHABLE;
            return add_headers(state, conf) == NGX_OK ? refuse(state, conf) : NGX_ERROR;
        }
        state->stage = CHECKING;
    }
    if (state->stage == CHECKING) {
        if ((step = ask(state, decision)) != NGX_OK) return step;
        bool is_only_reported = is_refused(decision) && decision->allowed;
        if (!is_only_reported && add_headers(state, conf) != NGX_OK) return NGX_ERROR;
        if (!is_refused(decision)) return admit(state, conf);
        state->stage = BLAMING;
    }
    if (state->stage == BLAMING) {
        if ((step = find_refuser(state)) != NGX_OK) return step;
        step = refuse(state, conf);
        /* Beside a zone that is suspended, the others have charged the request and may delay it. */
        if (!decision->allowed) return step;
        state->pacing = (tidegate_pacing){0};
        return admit(state, conf);
    }
    step = tg_end_delay(state->wait);
    return step == NGX_OK ? NGX_DECLINED : step;
}

ngx_int_t tg_check_request(ngx_http_request_t *r) {
    tg_loc_conf_t *conf = ngx_http_get_module_loc_conf(r, ngx_http_tidegate_module);
    if (!conf->limits) return NGX_DECLINED;

    state_t *state = state_of(r);
    if (state && (state->stage == DONE || state->request != r)) return NGX_DECLINED;
    ngx_int_t outcome = state ? NGX_OK : new_state(r, conf->limits, &state);
    if (outcome == NGX_OK) {
        outcome = advance(state, conf);
        if (outcome != NGX_AGAIN) state->stage = DONE;
    }
    return outcome == NGX_ERROR ? NGX_HTTP_INTERNAL_SERVER_ERROR : outcome;
}
