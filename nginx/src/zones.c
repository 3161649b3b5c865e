/*
 * Checking and opening the zones, in the master.
 *
 * A table on this host is opened here and inherited, as nginx's own zones are. A remote store is
 * only tried: the master must not stay a node of the fleet, or keep threads that talk to it.
 */

#include "ngx_http_tidegate.h"

#include <grp.h>

/* The master handles no signal while it tries a store. */
#define LONGEST_TRIAL (2 * TIDEGATE_SECOND)

/* In the form of nginx's own errors. */
static void report(ngx_uint_t level, ngx_cycle_t *cycle, tg_zone_t *zone, tg_place_t place,
                   const char *text) {
    ngx_log_error(level, cycle->log, 0, "tidegate zone \"%V\": %s in %s:%ui", &zone->name, text,
                  place.file, place.line);
}

static ngx_int_t fail(ngx_cycle_t *cycle, tg_zone_t *zone, tg_place_t place, const char *cause) {
    report(NGX_LOG_EMERG, cycle, zone, place, cause);
    return NGX_ERROR;
}

static ngx_int_t fail_in_library(ngx_cycle_t *cycle, tg_zone_t *zone) {
    return fail(cycle, zone, zone->defined, tidegate_last_error());
}

static void free_limiter(void *zone) {
    tidegate_limiter_free(((tg_zone_t *)zone)->limiter);
}

/* Replaces the zone's limiter. A `store` of NULL is memory. */
static ngx_int_t open_on(ngx_cycle_t *cycle, tg_zone_t *zone, const char *store) {
    tidegate_options options = zone->options;
    options.store = store ? store : "memory://";
    tidegate_limiter_free(zone->limiter);
    zone->limiter = tidegate_limiter_new(zone->rate, &options);
    return zone->limiter ? NGX_OK : fail_in_library(cycle, zone);
}

/* As in the library, a long window is a bucket if it has a burst. Here the locations give that. */
static ngx_int_t require_bucket(ngx_cycle_t *cycle, tg_zone_t *zone, const tidegate_rate *rate) {
    if (zone->options.algorithm || rate->billing_day) {
        return fail(cycle, zone, zone->used_with_burst,
                    "a burst needs a token bucket, and the zone counts in windows");
    }
    if (zone->used_without_burst.file) {
        return fail(cycle, zone, zone->used_without_burst,
                    "a burst elsewhere makes the zone a token bucket, so give one here too, or "
                    "give the zone algorithm=token_bucket");
    }
    return NGX_OK;
}

/* Credit counts as use, so under leases a client that keeps to its rate would be delayed. */
static void avoid_leases_with_delays(ngx_cycle_t *cycle, tg_zone_t *zone) {
    if (zone->options.mode != TIDEGATE_MODE_LEASED || !zone->used_with_delay.file) return;
    zone->options.mode = TIDEGATE_MODE_STRICT;
    report(NGX_LOG_WARN, cycle, zone, zone->used_with_delay,
           "it runs as mode=strict, since mode=leased needs nodelay");
}

/* Checks all but the store, and leaves the zone with a limiter in memory. */
static ngx_int_t check_zone(ngx_cycle_t *cycle, tg_zone_t *zone) {
    if (!zone->defined.file) {
        tg_place_t used = zone->largest_burst ? zone->used_with_burst : zone->used_without_burst;
        return fail(cycle, zone, used, "no tidegate_req_zone defines it");
    }
    ngx_pool_cleanup_t *cleanup = ngx_pool_cleanup_add(cycle->pool, 0);
    if (!cleanup) return NGX_ERROR;
    cleanup->handler = free_limiter;
    cleanup->data = zone;
    if (open_on(cycle, zone, NULL) != NGX_OK) return NGX_ERROR;

    tidegate_limiter_settings settings;
    if (tidegate_settings(zone->limiter, &settings, sizeof settings) != TIDEGATE_OK)
        return fail_in_library(cycle, zone);
    const tidegate_rate *shortest = &settings.rates[0];
    if (!shortest->limit) return fail(cycle, zone, zone->defined, "invalid rate: it is zero");
    zone->denies_in_outage = settings.on_outage == TIDEGATE_ON_OUTAGE_DENY;

    if (shortest->algorithm != TIDEGATE_ALGORITHM_TOKEN_BUCKET) {
        if (!zone->largest_burst) return NGX_OK;
        if (require_bucket(cycle, zone, shortest) != NGX_OK) return NGX_ERROR;
    } else if (tg_names_burst(zone->rate)) {
        zone->rate_has_burst = 1;
    }
    zone->bucket_window_us = shortest->window_us;
    avoid_leases_with_delays(cycle, zone);
    if (zone->rate_has_burst) return NGX_OK;

    /* The store then shows operators a burst that some location has. */
    char *rate = ngx_pnalloc(cycle->pool, TG_RATE_SIZE);
    if (!rate) return NGX_ERROR;
    tg_write_with_burst(rate, &settings, zone->largest_burst);
    zone->rate = rate;
    return open_on(cycle, zone, NULL);
}

/* A store that is down is no failure, and is remembered so that it is waited for only once. */
static ngx_int_t try_remote(ngx_cycle_t *cycle, tg_zone_t *zone, ngx_array_t *down) {
    tidegate_options options = zone->options;
    for (ngx_uint_t i = 0; i < down->nelts; i++) {
        if (ngx_strcmp(((const char **)down->elts)[i], options.store) == 0) return NGX_OK;
    }
    /* The trial never joins the workers' table, so the library does not read this for it. */
    const char *node = options.node ? NULL : getenv("TIDEGATE_NODE");
    if (node && *node && strcasecmp(node, "host") && strcasecmp(node, "process"))
        return fail(cycle, zone, zone->defined, "TIDEGATE_NODE must be host or process");
    options.timeout_us = ngx_min(options.timeout_us, LONGEST_TRIAL);
    options.node = TIDEGATE_NODE_PROCESS;
    tidegate_limiter *trial = tidegate_limiter_new(zone->rate, &options);
    if (!trial) return fail_in_library(cycle, zone);
    tidegate_limiter_stats stats;
    bool is_down = tidegate_stats(trial, &stats, sizeof stats) == TIDEGATE_OK && !stats.connected;
    tidegate_limiter_free(trial);
    if (!is_down) return NGX_OK;

    report(NGX_LOG_WARN, cycle, zone, zone->defined,
           *stats.last_error ? stats.last_error : "the store has not answered");
    const char **url = ngx_array_push(down);
    if (!url) return NGX_ERROR;
    *url = options.store;
    return NGX_OK;
}

static bool has_scheme(const char *url, const char *scheme) {
    return strncasecmp(url, scheme, strlen(scheme)) == 0;
}

static ngx_int_t open_stores(ngx_cycle_t *cycle, ngx_array_t *all) {
    ngx_array_t down;
    if (ngx_array_init(&down, cycle->pool, 1, sizeof(char *)) != NGX_OK) return NGX_ERROR;
    const char *private_store = NULL;

    for (ngx_uint_t i = 0; i < all->nelts; i++) {
        tg_zone_t *zone = ((tg_zone_t **)all->elts)[i];
        const char *store = zone->options.store;
        if (!store) {
            if (ngx_test_config) continue;
            if (!private_store && !(private_store = tg_claim_folder(cycle))) return NGX_ERROR;
            store = private_store;
        }
        zone->is_remote = !has_scheme(store, "shm:") && !has_scheme(store, "memory:");
        if ((zone->is_remote ? try_remote(cycle, zone, &down) : open_on(cycle, zone, store)))
            return NGX_ERROR;
    }
    return NGX_OK;
}

/* So the workers own the tables' files, and a password file that they cannot read shows now. */
static ngx_int_t open_stores_as_worker(ngx_cycle_t *cycle, ngx_array_t *zones) {
    ngx_core_conf_t *core = (ngx_core_conf_t *)ngx_get_conf(cycle->conf_ctx, ngx_core_module);
    if (geteuid() != 0 || !core->master || core->user == 0) return open_stores(cycle, zones);

    gid_t own_group = getegid();
    int count = getgroups(0, NULL);
    gid_t *groups = ngx_palloc(cycle->pool, (ngx_max(count, 0) + 1) * sizeof *groups);
    if (!groups) return NGX_ERROR;
    /* nginx too goes on without the user's other groups, where it may not set them. */
    bool has_regrouped = getgroups(count, groups) >= 0 && !initgroups(core->username, core->group);

    ngx_int_t outcome = NGX_ERROR;
    if (setegid(core->group) == 0 && seteuid(core->user) == 0) {
        outcome = open_stores(cycle, zones);
    } else {
        ngx_log_error(NGX_LOG_EMERG, cycle->log, ngx_errno, "tidegate cannot act as user \"%s\"",
                      core->username);
    }
    if (seteuid(0) || setegid(own_group) || (has_regrouped && setgroups(count, groups))) {
        ngx_log_error(NGX_LOG_EMERG, cycle->log, ngx_errno, "tidegate cannot become root again");
        return NGX_ERROR;
    }
    return outcome;
}

ngx_int_t tg_open_zones(ngx_cycle_t *cycle, ngx_array_t *zones) {
    for (ngx_uint_t i = 0; i < zones->nelts; i++) {
        if (check_zone(cycle, ((tg_zone_t **)zones->elts)[i]) != NGX_OK) return NGX_ERROR;
    }
    /* `nginx -s` reads the configuration only to find the master. */
    if (ngx_process == NGX_PROCESS_SIGNALLER) return NGX_OK;

    tg_route_warnings();
    tg_log_this_thread_to(cycle->log);
    ngx_int_t outcome = open_stores_as_worker(cycle, zones);
    tg_log_this_thread_to(NULL);
    return outcome;
}
