/*
 * An HTTP server on loopback whose worker processes share one limit for each client.
 *
 *     prefork_server PORT WORKERS RATE STORE [TRUSTED_PROXIES]
 *     prefork_server 8080 4 5/minute redis://127.0.0.1
 *
 * Port 0 takes any free port. SIGINT or SIGTERM stops it.
 */

#define _POSIX_C_SOURCE 200809L

#include <arpa/inet.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include <tidegate.h>

enum { MAX_HEAD = 8192 };

static const char FORWARDED_FOR[] = "\r\nX-Forwarded-For:";

static tidegate_limiter *limiter;
static tidegate_proxies *proxies;

static void fail(const char *what) {
    perror(what);
    exit(1);
}

/* Reads up to the blank line, and drops whatever follows the last header's line end. */
static bool read_head(int client, char head[MAX_HEAD]) {
    size_t length = 0;
    ssize_t got;
    while ((got = read(client, head + length, MAX_HEAD - 1 - length)) > 0) {
        length += (size_t)got;
        head[length] = '\0';
        char *end = strstr(head, "\r\n\r\n");
        if (end) {
            end[2] = '\0';
            return true;
        }
    }
    return false;
}

static size_t find_forwarded_for(const char *head, tidegate_bytes *lines) {
    size_t count = 0;
    for (const char *at = head; (at = strstr(at, "\r\n")); at += 2) {
        if (strncasecmp(at, FORWARDED_FOR, strlen(FORWARDED_FOR)) == 0) {
            const char *value = at + strlen(FORWARDED_FOR);
            lines[count++] = (tidegate_bytes){value, strcspn(value, "\r")};
        }
    }
    return count;
}

static void serve(int client, const struct sockaddr_storage *peer, socklen_t peer_len) {
    char head[MAX_HEAD];
    if (!read_head(client, head)) return;
    tidegate_bytes lines[MAX_HEAD / (sizeof FORWARDED_FOR - 1)];
    size_t count = find_forwarded_for(head, lines);

    tidegate_client_key key;
    tidegate_decision decision;
    tidegate_response response;
    if (tidegate_http_client_key(proxies, peer, peer_len, lines, count, &key) ||
        tidegate_check(limiter, key.text, key.len, 1, &decision) ||
        tidegate_http_response(limiter, &decision, TIDEGATE_HEADERS_X_RATELIMIT, &response)) {
        fprintf(stderr, "%s\n", tidegate_last_error());
        dprintf(client, "HTTP/1.1 500 \r\nConnection: close\r\n\r\n");
        return;
    }

    dprintf(client, "HTTP/1.1 %d \r\nConnection: close\r\n", response.status);
    for (size_t i = 0; i < response.header_count; i++)
        dprintf(client, "%s: %s\r\n", response.headers[i].name, response.headers[i].value);
    if (decision.allowed)
        dprintf(client, "\r\nHello, %s, from worker %ld.\n", key.text, (long)getpid());
    else
        dprintf(client, "\r\n%s\n", response.message);
}

/* Serves until the parent closes its end of `lifeline`. */
static void work(int listener, int lifeline) {
    /* Optional: without it the worker joins the store at its first check. */
    tidegate_after_fork(limiter);
    printf("worker %ld is ready\n", (long)getpid());

    struct pollfd watched[] = {{listener, POLLIN, 0}, {lifeline, POLLIN, 0}};
    while (poll(watched, 2, -1) > 0 && !watched[1].revents) {
        struct sockaddr_storage peer;
        socklen_t peer_len = sizeof peer;
        int client = accept(listener, (struct sockaddr *)&peer, &peer_len);
        if (client < 0) continue; /* Another worker took it. */
        struct timeval patience = {.tv_sec = 10};
        setsockopt(client, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
        serve(client, &peer, peer_len);
        close(client);
    }
}

static int listen_on(uint16_t port) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(port)};
    address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    socklen_t length = sizeof address;
    int listener = socket(AF_INET, SOCK_STREAM, 0), on = 1;
    if (listener < 0 || setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) ||
        bind(listener, (struct sockaddr *)&address, length) || listen(listener, SOMAXCONN) ||
        fcntl(listener, F_SETFL, O_NONBLOCK) ||
        getsockname(listener, (struct sockaddr *)&address, &length))
        fail("listen");
    printf("listening on 127.0.0.1:%d\n", ntohs(address.sin_port));
    return listener;
}

/* Freeing the limiter flushes its counts, which _exit would not. */
static int leave(int status) {
    tidegate_proxies_free(proxies);
    tidegate_limiter_free(limiter);
    return status;
}

static int number(const char *name, const char *text, long least, long most) {
    char *end;
    long value = strtol(text, &end, 10);
    if (end == text || *end || value < least || value > most) {
        fprintf(stderr, "%s must be from %ld to %ld, not `%s`\n", name, least, most, text);
        exit(2);
    }
    return (int)value;
}

int main(int argc, char **argv) {
    if (argc != 5 && argc != 6) {
        fprintf(stderr, "usage: %s PORT WORKERS RATE STORE [TRUSTED_PROXIES]\n", argv[0]);
        return 2;
    }
    int port = number("PORT", argv[1], 0, 65535), workers = number("WORKERS", argv[2], 1, 1000);
    setvbuf(stdout, NULL, _IOLBF, 0);

    tidegate_options options = TIDEGATE_OPTIONS_INIT;
    options.name = "prefork";
    options.store = argv[4];
    /* A check never waits in the default mode, so the start can afford to be patient. */
    options.timeout_us = 5 * TIDEGATE_SECOND;
    if (!(limiter = tidegate_limiter_new(argv[3], &options)) ||
        !(proxies = tidegate_proxies_new(argc == 6 ? argv[5] : ""))) {
        fprintf(stderr, "%s\n", tidegate_last_error());
        return leave(2);
    }

    sigset_t stop;
    sigemptyset(&stop);
    sigaddset(&stop, SIGINT);
    sigaddset(&stop, SIGTERM);
    sigprocmask(SIG_BLOCK, &stop, NULL);
    signal(SIGPIPE, SIG_IGN); /* For this program's own writes to clients that have left. */

    int listener = listen_on((uint16_t)port), lifeline[2];
    if (pipe(lifeline)) fail("pipe");
    for (int i = 0; i < workers; i++) {
        pid_t child = fork();
        if (child < 0) fail("fork");
        if (child == 0) {
            close(lifeline[1]);
            work(listener, lifeline[0]);
            _exit(leave(0));
        }
    }

    int received, status, failed = 0;
    sigwait(&stop, &received);
    close(lifeline[1]);
    while (wait(&status) > 0) failed |= status != 0;
    return leave(failed);
}
