#include "expect.h"

#include <arpa/inet.h>
#include <sys/un.h>

static tidegate_response response;

/* The response's headers, each followed by a bar. */
static const char *headers(const tidegate_limiter *limiter, tidegate_decision decision,
                           tidegate_header_style style) {
    static char text[4096];
    OK(tidegate_http_response(limiter, &decision, style, &response));
    char *end = text;
    *end = '\0';
    for (size_t i = 0; i < response.header_count; i++)
        end += sprintf(end, "%s: %s|", response.headers[i].name, response.headers[i].value);
    return text;
}

static void responses(void) {
    tidegate_options options = TIDEGATE_OPTIONS_INIT;
    tidegate_clock *clock = tidegate_clock_new(0);
    options.name = "a\"\r\nb";
    options.clock = clock;
    tidegate_limiter *limiter = make("1/10 seconds", options);

    tidegate_decision decision = check(limiter, "k", 1);
    SAME(headers(limiter, decision, TIDEGATE_HEADERS_X_RATELIMIT),
         "X-RateLimit-Limit: 1|X-RateLimit-Remaining: 0|X-RateLimit-Reset: 10|");
    EXPECT(response.status == 200 && !response.message[0]);
    SAME(headers(limiter, decision, TIDEGATE_HEADERS_IETF_DRAFT_10),
         "RateLimit: \"a%22%0D%0Ab\";r=0;t=10|RateLimit-Policy: \"a%22%0D%0Ab\";q=1;w=10|");

    OK(tidegate_clock_advance(clock, 400 * TIDEGATE_MILLISECOND));
    EXPECT(strstr(headers(limiter, check(limiter, "k", 1), TIDEGATE_HEADERS_X_RATELIMIT),
                  "|Retry-After: 10|"));
    OK(tidegate_clock_advance(clock, 9500 * TIDEGATE_MILLISECOND));
    decision = check(limiter, "k", 1);
    SAME(headers(limiter, decision, TIDEGATE_HEADERS_NONE), "Retry-After: 1|");
    EXPECT(response.status == 429);
    SAME(response.message, "Too many requests. The limit `a\"\\r\\nb` is 1/10 seconds.");

    decision.reason = TIDEGATE_REASON_BLOCKED;
    decision.retry_after_us = 3000 * TIDEGATE_SECOND;
    SAME(headers(limiter, decision, TIDEGATE_HEADERS_NONE), "Retry-After: 3000|");
    EXPECT(response.status == 429 && strstr(response.message, "blocked"));

    decision.retry_after_us = 0;
    decision.reason = TIDEGATE_REASON_STORE_UNREACHABLE;
    SAME(headers(limiter, decision, TIDEGATE_HEADERS_X_RATELIMIT), "Retry-After: 1|");
    EXPECT(response.status == 503);

    EXPECT(tidegate_http_response(limiter, &decision, 3, &response) == TIDEGATE_INVALID);
    EXPECT(strstr(tidegate_last_error(), "unknown style 3"));
    EXPECT(tidegate_http_response(limiter, NULL, 0, &response) == TIDEGATE_INVALID);
    EXPECT(tidegate_http_response(limiter, &decision, 0, NULL) == TIDEGATE_INVALID);
    tidegate_clock_free(clock);
    tidegate_limiter_free(limiter);
}

static const tidegate_bytes FORWARDED[] = {{"1.1.1.1", 7}, {"198.51.100.1, 10.2.2.2 and more", 22}};

static const char *key_of(const tidegate_proxies *proxies, const void *peer, size_t peer_len) {
    static tidegate_client_key key;
    OK(tidegate_http_client_key(proxies, peer, peer_len, FORWARDED, 2, &key));
    EXPECT(key.len == strlen(key.text));
    return key.text;
}

static const char *key_of_ip(const tidegate_proxies *proxies, const char *address) {
    struct sockaddr_in v4 = {.sin_family = AF_INET};
    struct sockaddr_in6 v6 = {.sin6_family = AF_INET6};
    if (inet_pton(AF_INET, address, &v4.sin_addr)) return key_of(proxies, &v4, sizeof v4);
    EXPECT(inet_pton(AF_INET6, address, &v6.sin6_addr));
    return key_of(proxies, &v6, sizeof v6);
}

static void count_warning(void *count, const char *message) {
    EXPECT(strstr(message, "X-Forwarded-For from 192.168.0.1"));
    ++*(int *)count;
}

static void keys(void) {
    static int warnings;
    OK(tidegate_set_log_handler(count_warning, &warnings));
    EXPECT(tidegate_set_log_handler(count_warning, NULL) == TIDEGATE_INVALID);

    tidegate_proxies *proxies = tidegate_proxies_new("10.0.0.0/8, unix\n");
    SAME(key_of_ip(proxies, "192.0.2.1"), "192.0.2.1");
    SAME(key_of_ip(NULL, "::ffff:192.0.2.1"), "192.0.2.1");
    SAME(key_of_ip(NULL, "2001:db8::1:2:3:4"), "2001:db8::/64");
    SAME(key_of_ip(proxies, "10.0.0.1"), "198.51.100.1");
    struct sockaddr_un unnamed = {.sun_family = AF_UNIX};
    SAME(key_of(proxies, &unnamed, sizeof unnamed.sun_family), "198.51.100.1");
    for (int i = 0; i < 2; i++) SAME(key_of_ip(proxies, "192.168.0.1"), "192.168.0.1");
    EXPECT(warnings == 1);

    OK(tidegate_proxies_set_ipv6_prefix(proxies, 48));
    EXPECT(tidegate_proxies_set_ipv6_prefix(proxies, 129) == TIDEGATE_INVALID);
    EXPECT(tidegate_proxies_set_ipv6_prefix(NULL, 48) == TIDEGATE_INVALID);
    SAME(key_of_ip(proxies, "2001:db8:1:2::3"), "2001:db8:1::/48");

    tidegate_client_key key;
    OK(tidegate_http_client_key_from_text(NULL, KEY("[2001:db8::7]:443"), NULL, 0, &key));
    SAME(key.text, "2001:db8::/64");

    struct sockaddr_in6 v6 = {.sin6_family = AF_INET6};
    tidegate_bytes nowhere = {NULL, 4};
    EXPECT(tidegate_http_client_key(NULL, &v6, sizeof(struct sockaddr), NULL, 0, &key));
    EXPECT(strstr(tidegate_last_error(), "too short"));
    EXPECT(tidegate_http_client_key(NULL, KEY("192.0.2.1"), NULL, 0, &key));
    EXPECT(strstr(tidegate_last_error(), "address family"));
    EXPECT(tidegate_http_client_key(NULL, NULL, 0, NULL, 0, &key) == TIDEGATE_INVALID);
    EXPECT(tidegate_http_client_key(NULL, &v6, sizeof v6, NULL, 1, &key) == TIDEGATE_INVALID);
    EXPECT(tidegate_http_client_key(NULL, &v6, sizeof v6, &nowhere, 1, &key) == TIDEGATE_INVALID);
    EXPECT(!tidegate_proxies_new("10.0.0.0/33") && strstr(tidegate_last_error(), "10.0.0.0/33"));
    EXPECT(!tidegate_proxies_new(NULL));
    tidegate_proxies_free(proxies);
}

static void preflights(void) {
    char key[3 + TIDEGATE_PREFLIGHT_EXTRA] = "ada";
    size_t len = 0;
    EXPECT(tidegate_http_preflight_key(key, 3, key, sizeof key - 1, &len) == TIDEGATE_INVALID);
    EXPECT(strstr(tidegate_last_error(), "needs 14") && len == 0 && strcmp(key, "ada") == 0);
    EXPECT(tidegate_http_preflight_key(NULL, 3, key, sizeof key, &len) == TIDEGATE_INVALID);
    EXPECT(tidegate_http_preflight_key(key, 3, NULL, sizeof key, &len) == TIDEGATE_INVALID);
    EXPECT(tidegate_http_preflight_key(key, 3, key, sizeof key, NULL) == TIDEGATE_INVALID);
    OK(tidegate_http_preflight_key(key, 3, key, sizeof key, &len));
    EXPECT(len == sizeof key && memcmp(key, "\377preflight:ada", len) == 0);
}

static ptrdiff_t find(const tidegate_routes *routes, const char *path, bool is_decoded) {
    ptrdiff_t place = 99;
    OK(tidegate_routes_find(routes, "HEAD", 4, path, strlen(path), is_decoded, &place));
    return place;
}

static void routes(void) {
    tidegate_route listed[] = {
        {"/static/*", true}, {"GET /export", false}, {"/items/{id}", false}, {"/items/{n}", true},
    };
    tidegate_routes *routes = tidegate_routes_new(listed, 3);
    EXPECT(find(routes, "/%65xport/", false) == 1 && find(routes, "/items/\377", true) == 2);
    EXPECT(find(routes, "/%65xport/", true) == TIDEGATE_ROUTE_UNLISTED);
    EXPECT(find(routes, "/static/a.css", false) == TIDEGATE_ROUTE_EXEMPT);
    const char *climbing = "/static/../export";
    EXPECT(find(routes, climbing, false) == 1);
    ptrdiff_t all[4];
    size_t count = 99;
    OK(tidegate_routes_find_all(routes, "GET", 3, climbing, strlen(climbing), true, all, 4, &count));
    EXPECT(count == 2 && all[0] == 1 && all[1] == TIDEGATE_ROUTE_UNLISTED);
    OK(tidegate_routes_find_all(routes, "GET", 3, "/static/a", 9, true, all, 4, &count));
    EXPECT(count == 0);
    EXPECT(tidegate_routes_find_all(routes, "GET", 3, climbing, strlen(climbing), true, all, 1,
                                    &count) == TIDEGATE_INVALID);
    ptrdiff_t place;
    EXPECT(tidegate_routes_find(NULL, "GET", 3, "/", 1, true, &place) == TIDEGATE_INVALID);
    EXPECT(tidegate_routes_find(routes, "GET", 3, NULL, 1, true, &place) == TIDEGATE_INVALID);
    EXPECT(tidegate_routes_find(routes, "GET", 3, "/", 1, true, NULL) == TIDEGATE_INVALID);
    tidegate_routes_free(routes);

    EXPECT(!tidegate_routes_new(listed, 4) && strstr(tidegate_last_error(), "`/items/{id}`"));
    listed[0].pattern = NULL;
    EXPECT(!tidegate_routes_new(listed, 1) && !tidegate_routes_new(NULL, 1));
}

int main(void) {
    routes();
    preflights();
    responses();
    keys();
}
