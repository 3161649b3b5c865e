/* Reading tidegate_req_zone and tidegate_req. nginx ends each argument with a NUL. */

#include "ngx_http_tidegate.h"

/* A little more than a key takes in a table, and half of what it takes in limit_req's. */
#define BYTES_PER_KEY 64
#define SMALLEST_ZONE (32 * 1024)
#define LARGEST_BURST (UINT32_MAX - 1)

#define fail(cf, ...) (ngx_conf_log_error(NGX_LOG_EMERG, cf, 0, __VA_ARGS__), NGX_CONF_ERROR)

typedef struct {
    const char *words[3];
    uint32_t values[3];
} choices_t;

static const choices_t modes = {
    {"eventual", "leased", "strict"},
    {TIDEGATE_MODE_EVENTUAL, TIDEGATE_MODE_LEASED, TIDEGATE_MODE_STRICT},
};

static const choices_t outage_policies = {
    {"local", "divide", "deny"},
    {TIDEGATE_ON_OUTAGE_LOCAL, TIDEGATE_ON_OUTAGE_DIVIDE, TIDEGATE_ON_OUTAGE_DENY},
};

static const choices_t algorithms = {
    {"token_bucket", "fixed_window", "sliding_window"},
    {TIDEGATE_ALGORITHM_TOKEN_BUCKET, TIDEGATE_ALGORITHM_FIXED_WINDOW,
     TIDEGATE_ALGORITHM_SLIDING_WINDOW},
};

bool tg_parse_number(ngx_str_t text, uint64_t *number) {
    uint64_t sum = 0;
    for (size_t i = 0; i < text.len; i++) {
        unsigned digit = text.data[i] - '0';
        if (digit > 9) return false;
        sum = sum > (UINT64_MAX - digit) / 10 ? UINT64_MAX : sum * 10 + digit;
    }
    *number = sum;
    return text.len > 0;
}

/* Whether the argument is `prefix` and a value. */
static bool has_value(ngx_str_t argument, const char *prefix, ngx_str_t *value) {
    size_t length = ngx_strlen(prefix);
    if (ngx_strncmp(argument.data, prefix, length) != 0) return false;
    *value = (ngx_str_t){argument.len - length, argument.data + length};
    return true;
}

static bool is_like_url(ngx_str_t argument) {
    return ngx_strchr(argument.data, '@') || ngx_strstr(argument.data, ":/");
}

static char *unquoted_fault(ngx_conf_t *cf, ngx_uint_t number) {
    return fail(cf, "invalid parameter number %ui, which is not shown as it may hold a password; "
                    "write a store as \"store=URL\" on tidegate_req_zone, in quotes if it has a "
                    "space or a semicolon", number);
}

/*
 * Whether the semicolon that ended the directive stands inside a password. nginx would show the
 * rest of that as an unknown directive.
 */
static bool has_cut_password(ngx_conf_t *cf) {
    ngx_buf_t *unread = cf->conf_file->buffer;
    if (unread->pos < unread->last && *unread->pos == '#') return false;
    for (u_char *next = unread->pos; next < unread->last && !isspace(*next); next++) {
        if (*next == '@') return true;
    }
    return false;
}

static tg_place_t place_of(ngx_conf_t *cf) {
    return (tg_place_t){cf->conf_file->file.name.data, cf->conf_file->line};
}

/* A zone may be used before it is defined. */
static tg_zone_t *zone_named(ngx_conf_t *cf, ngx_str_t name) {
    tg_main_conf_t *conf = ngx_http_conf_get_module_main_conf(cf, ngx_http_tidegate_module);
    tg_zone_t **zones = conf->zones.elts;
    for (ngx_uint_t i = 0; i < conf->zones.nelts; i++) {
        if (ngx_memn2cmp(zones[i]->name.data, name.data, zones[i]->name.len, name.len) == 0)
            return zones[i];
    }
    tg_zone_t *zone = ngx_pcalloc(cf->pool, sizeof *zone), **slot = ngx_array_push(&conf->zones);
    u_char *text = ngx_pcalloc(cf->pool, name.len + 1);
    if (!zone || !slot || !text) return NULL;
    zone->name = (ngx_str_t){name.len, memcpy(text, name.data, name.len)};
    return *slot = zone;
}

static char *compile(ngx_conf_t *cf, ngx_str_t *text, ngx_http_complex_value_t *value) {
    ngx_http_compile_complex_value_t job = {.cf = cf, .value = text, .complex_value = value};
    return value && ngx_http_compile_complex_value(&job) == NGX_OK ? NGX_CONF_OK : NGX_CONF_ERROR;
}

static char *read_choice(ngx_conf_t *cf, ngx_str_t *argument, ngx_str_t value,
                         const choices_t *choices, uint32_t *chosen) {
    const char *const *words = choices->words;
    for (size_t i = 0; i < 3; i++) {
        if (ngx_strcasecmp(value.data, (u_char *)words[i]) == 0) {
            *chosen = choices->values[i];
            return NGX_CONF_OK;
        }
    }
    return fail(cf, "invalid value \"%V\"; use %s, %s or %s", argument, words[0], words[1],
                words[2]);
}

static char *read_node(ngx_conf_t *cf, ngx_str_t *argument, ngx_str_t value,
                       tidegate_node_scope *node) {
    bool is_host = ngx_strcasecmp(value.data, (u_char *)"host") == 0;
    if (!is_host && ngx_strcasecmp(value.data, (u_char *)"process") != 0)
        return fail(cf, "invalid value \"%V\"; use host or process", argument);
    *node = is_host ? TIDEGATE_NODE_HOST : TIDEGATE_NODE_PROCESS;
    return NGX_CONF_OK;
}

static char *read_time(ngx_conf_t *cf, ngx_str_t *argument, ngx_str_t value, uint64_t *time_us) {
    ngx_int_t time = ngx_parse_time(&value, 0);
    if (time <= 0) return fail(cf, "invalid time \"%V\"; write it like 500ms or 2s", argument);
    /* The library refuses a time that is too long. */
    *time_us = ngx_min((uint64_t)time, UINT64_MAX / TIDEGATE_MILLISECOND) * TIDEGATE_MILLISECOND;
    return NGX_CONF_OK;
}

/* One time, or several with commas. */
static char *read_bans(ngx_conf_t *cf, ngx_str_t *argument, ngx_str_t value,
                       tidegate_options *options) {
    uint64_t *lengths = ngx_palloc(cf->pool, (value.len + 1) * sizeof *lengths);
    if (!lengths) return NGX_CONF_ERROR;
    options->bans_us = lengths;
    options->ban_count = 0;
    for (u_char *start = value.data, *end = start + value.len;;) {
        u_char *comma = ngx_strlchr(start, end, ',');
        ngx_str_t time = {(comma ? comma : end) - start, start};
        char *outcome = read_time(cf, argument, time, &lengths[options->ban_count++]);
        if (outcome != NGX_CONF_OK || !comma) return outcome;
        start = comma + 1;
    }
}

static char *read_name_and_size(ngx_conf_t *cf, ngx_str_t *argument, ngx_str_t value,
                                ngx_str_t *name, uint64_t *max_keys) {
    u_char *end = value.data + value.len, *colon = ngx_strlchr(value.data, end, ':');
    ssize_t size = colon ? ngx_parse_size(&(ngx_str_t){end - colon - 1, colon + 1}) : NGX_ERROR;
    if (size == NGX_ERROR)
        return fail(cf, "invalid zone size \"%V\"; write it like zone=api:10m", argument);
    if (size < SMALLEST_ZONE)
        return fail(cf, "zone \"%V\" is too small; the least is 32k", argument);
    *name = (ngx_str_t){colon - value.data, value.data};
    *max_keys = size / BYTES_PER_KEY;
    return NGX_CONF_OK;
}

/* As in limit_req_zone, a bare number is per second. */
static char *read_rate(ngx_conf_t *cf, ngx_str_t value, const char **rate) {
    uint64_t number;
    bool is_bare = tg_parse_number(value, &number);
    u_char *text = ngx_pnalloc(cf->pool, value.len + sizeof "r/s");
    if (!text) return NGX_CONF_ERROR;
    ngx_sprintf(text, "%V%s%Z", &value, is_bare ? "r/s" : "");
    *rate = (const char *)text;
    return NGX_CONF_OK;
}

char *tg_read_zone(ngx_conf_t *cf, ngx_command_t *command, void *conf) {
    ngx_str_t *arguments = cf->args->elts, name = ngx_null_string, value;
    tidegate_options options = TIDEGATE_OPTIONS_INIT;
    const char *rate = "1r/s";

    if (has_value(arguments[1], "zone=", &value))
        return fail(cf, "\"%V\" must start with a key, like $binary_remote_addr", &command->name);

    for (ngx_uint_t i = 2; i < cf->args->nelts; i++) {
        ngx_str_t *argument = &arguments[i];
        char *outcome = NGX_CONF_OK;
        if (has_value(*argument, "store=", &value)) {
            options.store = (const char *)value.data;
            if (i + 1 == cf->args->nelts && has_cut_password(cf)) outcome = unquoted_fault(cf, i);
        } else if (is_like_url(*argument)) {
            outcome = unquoted_fault(cf, i);
        } else if (has_value(*argument, "zone=", &value)) {
            outcome = read_name_and_size(cf, argument, value, &name, &options.max_keys);
        } else if (has_value(*argument, "rate=", &value)) {
            outcome = read_rate(cf, value, &rate);
        } else if (has_value(*argument, "mode=", &value)) {
            outcome = read_choice(cf, argument, value, &modes, &options.mode);
        } else if (has_value(*argument, "on_outage=", &value)) {
            outcome = read_choice(cf, argument, value, &outage_policies, &options.on_outage);
        } else if (has_value(*argument, "algorithm=", &value)) {
            outcome = read_choice(cf, argument, value, &algorithms, &options.algorithm);
        } else if (has_value(*argument, "node=", &value)) {
            outcome = read_node(cf, argument, value, &options.node);
        } else if (has_value(*argument, "time_zone=", &value)) {
            options.time_zone = (const char *)value.data;
        } else if (has_value(*argument, "timeout=", &value)) {
            outcome = read_time(cf, argument, value, &options.timeout_us);
        } else if (has_value(*argument, "sync_interval=", &value)) {
            outcome = read_time(cf, argument, value, &options.sync_interval_us);
        } else if (has_value(*argument, "ban=", &value)) {
            outcome = read_bans(cf, argument, value, &options);
        } else if (ngx_strcmp(argument->data, "reveal_keys") == 0) {
            options.reveal_keys = 1;
        } else if (options.store && !ngx_strchr(argument->data, '=')) {
            /* It may be the rest of a password that has a space. */
            outcome = unquoted_fault(cf, i);
        } else {
            /* Only up to its value, which may be a secret under a wrong name. */
            size_t shown = strcspn((const char *)argument->data, "=");
            outcome = fail(cf, "invalid parameter \"%*s\"", shown, argument->data);
        }
        if (outcome != NGX_CONF_OK) return outcome;
    }
    if (!name.len) return fail(cf, "\"%V\" must have \"zone\" parameter", &command->name);

    tg_zone_t *zone = zone_named(cf, name);
    if (!zone) return NGX_CONF_ERROR;
    if (zone->defined.file) return fail(cf, "duplicate zone \"%V\"", &name);
    zone->defined = place_of(cf);
    zone->rate = rate;
    zone->options = options;
    zone->options.name = (const char *)zone->name.data;
    if (options.store && tg_keep_environment(cf, options.store) != NGX_OK) return NGX_CONF_ERROR;
    return compile(cf, &arguments[1], &zone->key);
}

static char *read_count(ngx_conf_t *cf, ngx_str_t *argument, ngx_str_t value, uint64_t *count) {
    if (tg_parse_number(value, count) && *count >= 1 && *count <= LARGEST_BURST) return NGX_CONF_OK;
    return fail(cf, "invalid %*s value \"%V\"; it goes from 1 to %uL",
                argument->len - value.len - 1, argument->data, argument, (uint64_t)LARGEST_BURST);
}

static char *read_cost(ngx_conf_t *cf, ngx_str_t *argument, ngx_str_t value, tg_limit_t *limit) {
    uint64_t number;
    if (!ngx_strchr(value.data, '$') && !tg_parse_number(value, &number))
        return fail(cf, "invalid cost value \"%V\"; give a whole number or a variable", argument);
    limit->cost = ngx_palloc(cf->pool, sizeof *limit->cost);
    return compile(cf, &value, limit->cost);
}

static char *read_own_rate(ngx_conf_t *cf, ngx_str_t *argument, ngx_str_t value,
                           tg_limit_t *limit) {
    if (!ngx_strchr(value.data, '$'))
        return fail(cf, "\"%V\" must have a variable; a fixed rate belongs to the zone", argument);
    limit->rate = ngx_palloc(cf->pool, sizeof *limit->rate);
    return compile(cf, &value, limit->rate);
}

static char *add_limit(ngx_conf_t *cf, tg_loc_conf_t *conf, tg_limit_t limit) {
    if (!conf->limits && !(conf->limits = ngx_array_create(cf->pool, 1, sizeof limit)))
        return NGX_CONF_ERROR;
    for (ngx_uint_t i = 0; i < conf->limits->nelts; i++) {
        if (((tg_limit_t *)conf->limits->elts)[i].zone == limit.zone) return "is duplicate";
    }
    tg_limit_t *slot = ngx_array_push(conf->limits);
    if (!slot || tg_init_derived(cf, &limit) != NGX_OK) return NGX_CONF_ERROR;
    *slot = limit;

    tg_zone_t *zone = limit.zone;
    *(limit.burst ? &zone->used_with_burst : &zone->used_without_burst) = place_of(cf);
    if (limit.undelayed != TG_NODELAY) zone->used_with_delay = place_of(cf);
    zone->largest_burst = ngx_max(zone->largest_burst, limit.burst);
    return NGX_CONF_OK;
}

char *tg_read_limit(ngx_conf_t *cf, ngx_command_t *command, void *conf) {
    ngx_str_t *arguments = cf->args->elts, name = ngx_null_string, value;
    tg_limit_t limit = {0};

    for (ngx_uint_t i = 1; i < cf->args->nelts; i++) {
        ngx_str_t *argument = &arguments[i];
        char *outcome = NGX_CONF_OK;
        if (is_like_url(*argument)) {
            outcome = unquoted_fault(cf, i);
        } else if (has_value(*argument, "zone=", &value)) {
            name = value;
        } else if (has_value(*argument, "burst=", &value)) {
            outcome = read_count(cf, argument, value, &limit.burst);
        } else if (has_value(*argument, "delay=", &value)) {
            outcome = read_count(cf, argument, value, &limit.undelayed);
        } else if (ngx_strcmp(argument->data, "nodelay") == 0) {
            limit.undelayed = TG_NODELAY;
        } else if (has_value(*argument, "cost=", &value)) {
            outcome = read_cost(cf, argument, value, &limit);
        } else if (has_value(*argument, "rate=", &value)) {
            outcome = read_own_rate(cf, argument, value, &limit);
        } else {
            outcome = fail(cf, "invalid parameter \"%V\"", argument);
        }
        if (outcome != NGX_CONF_OK) return outcome;
    }
    if (!name.len) return fail(cf, "\"%V\" must have \"zone\" parameter", &command->name);
    limit.zone = zone_named(cf, name);
    return limit.zone ? add_limit(cf, conf, limit) : NGX_CONF_ERROR;
}
