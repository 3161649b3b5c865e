/*
 * limit_req over libtidegate. The manual is docs/reference/nginx.md.
 *
 *   module.c      what nginx loads: the directives' table, inheritance and hooks
 *   directives.c  reading tidegate_req_zone and tidegate_req
 *   zones.c       checking and opening the zones, in the master
 *   environment.c the variables that a worker keeps
 *   folder.c      the shm:// folder of the zones that have no store
 *   joining.c     a worker's own limiters, for stores that other hosts share
 *   rates.c       the limiter that judges by a location's burst and rate
 *   request.c     the check of a request
 *   waiting.c     holding a request on the event loop
 *   log.c         the library's warnings
 */

#ifndef NGX_HTTP_TIDEGATE_H
#define NGX_HTTP_TIDEGATE_H

#include <ngx_config.h>
#include <ngx_core.h>
#include <ngx_http.h>

#include <tidegate.h>

extern ngx_module_t ngx_http_tidegate_module;

#pragma GCC visibility push(hidden)

/* Where a directive stands, for errors that show only once the whole configuration is read. */
typedef struct {
    u_char *file;
    ngx_uint_t line;
} tg_place_t;

typedef struct tg_join_s tg_join_t;

typedef struct {
    ngx_str_t name;
    ngx_http_complex_value_t key;
    const char *rate;
    tidegate_options options;

    /* A place has no file if there is no such directive. */
    tg_place_t defined;
    tg_place_t used_with_burst;
    tg_place_t used_without_burst;
    tg_place_t used_with_delay;
    uint64_t largest_burst;

    /* The window of the shortest rate if that is a bucket, which a burst and a delay need; or 0. */
    uint64_t bucket_window_us;
    unsigned rate_has_burst : 1;
    unsigned is_remote : 1;
    unsigned denies_in_outage : 1;

    /* For a remote store, a limiter in memory stands in here until the worker has its own. */
    tidegate_limiter *limiter;
    tg_join_t *join;
} tg_zone_t;

typedef struct tg_derived_s tg_derived_t;

/* One tidegate_req. */
typedef struct {
    tg_zone_t *zone;
    /* 0 if none was given. */
    uint64_t burst;
    /* The excess that is served at once. */
    uint64_t undelayed;
    ngx_http_complex_value_t *cost;
    ngx_http_complex_value_t *rate;
    tg_derived_t *derived;
} tg_limit_t;

#define TG_NODELAY UINT64_MAX

typedef struct {
    /* Of tg_zone_t pointers. */
    ngx_array_t zones;
} tg_main_conf_t;

typedef struct {
    /* Of tg_limit_t, or NULL. */
    ngx_array_t *limits;
    ngx_uint_t status;
    ngx_uint_t log_level;
    ngx_flag_t dry_run;
    ngx_flag_t headers;
} tg_loc_conf_t;

/* directives.c */

char *tg_read_zone(ngx_conf_t *cf, ngx_command_t *command, void *conf);
char *tg_read_limit(ngx_conf_t *cf, ngx_command_t *command, void *conf);
/* False unless the text is digits. A number past 64 bits gives the largest. */
bool tg_parse_number(ngx_str_t text, uint64_t *number);

/* zones.c */

ngx_int_t tg_open_zones(ngx_cycle_t *cycle, ngx_array_t *zones);

/* environment.c */

ngx_int_t tg_keep_environment(ngx_conf_t *cf, const char *store);

/* folder.c */

/* The URL of a folder that this nginx alone uses while the cycle lasts. NULL has been logged. */
const char *tg_claim_folder(ngx_cycle_t *cycle);

/* joining.c */

typedef enum { TG_JOINED, TG_JOINING, TG_CANNOT_JOIN } tg_join_state_t;

ngx_int_t tg_start_joining(ngx_cycle_t *cycle, tg_zone_t *zone);
/* For a zone with a `join`. Gives the zone the worker's own limiter if that is ready. */
tg_join_state_t tg_finish_joining(tg_zone_t *zone);

/* rates.c */

#define TG_RATE_SIZE (sizeof(((tidegate_limiter_settings *)0)->rate) + 3 * NGX_INT64_LEN)

bool tg_names_burst(const char *rate);
/* Writes the rates as text, with the shortest made a bucket that holds nginx's burst and one. */
void tg_write_with_burst(char rate[TG_RATE_SIZE], const tidegate_limiter_settings *settings,
                         uint64_t burst);
ngx_int_t tg_init_derived(ngx_conf_t *cf, tg_limit_t *limit);
/*
 * `rate` is the request's own, or empty. The result lasts until the next call for this limit. NULL
 * comes with tidegate_last_error.
 */
const tidegate_limiter *tg_limiter_for(tg_limit_t *limit, ngx_str_t rate);

/* request.c */

ngx_int_t tg_check_request(ngx_http_request_t *r);
ngx_int_t tg_status_variable(ngx_http_request_t *r, ngx_http_variable_value_t *value,
                             uintptr_t data);

/* waiting.c. Each wait ends by running the request's phase again, and so can any write event. */

typedef struct {
    ngx_event_t wake;
    tidegate_pending *pending;
    /* Whether the descriptor of `pending` wakes it. */
    bool is_watched;
    ngx_http_event_handler_pt read_handler;
} tg_wait_t;

ngx_int_t tg_start_watching(ngx_cycle_t *cycle);
void tg_stop_watching(void);
/* Posts the event each time that the descriptor becomes readable. */
bool tg_watch(int fd, ngx_event_t *event);
/* The wait is cancelled if the request ends. */
tg_wait_t *tg_new_wait(ngx_http_request_t *r);
/* Takes the handle. */
void tg_await_answer(tg_wait_t *wait, tidegate_pending *pending);
/* Goes on waiting if it returns TIDEGATE_PENDING. `each` is NULL, or for `count` zones' own. */
tidegate_status tg_take_answer(tg_wait_t *wait, tidegate_decision *decision,
                               tidegate_decision *each, size_t count);
/* Ends the request if its client leaves meanwhile. */
ngx_int_t tg_start_delay(tg_wait_t *wait, ngx_msec_t delay);
/* NGX_AGAIN while the delay lasts. */
ngx_int_t tg_end_delay(tg_wait_t *wait);

/* log.c */

void tg_route_warnings(void);
/* Until it is called with NULL, this thread's warnings go to `log`. */
void tg_log_this_thread_to(ngx_log_t *log);
/* From then on, the event loop logs the warnings of other threads. It needs tg_start_watching. */
ngx_int_t tg_start_queueing_warnings(ngx_cycle_t *cycle);
void tg_write_queued_warnings(void);
void tg_warn(const char *message);

#pragma GCC visibility pop

#endif
