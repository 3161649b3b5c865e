/*
 * Holding a request on the event loop.
 *
 * The descriptors of pending answers go into an epoll set of the module's own, which nginx watches
 * as one connection. So a request that waits for the store takes none of `worker_connections`.
 */

#include "ngx_http_tidegate.h"

#include <sys/epoll.h>

/* A worker that is shutting down stays only while it has a timer, so every wait has one. */
#define WATCHED_POLL_MS 1000
/* For an answer that could get no descriptor. */
#define UNWATCHED_POLL_MS 2

static ngx_connection_t *answers;

static void wake_answered(ngx_event_t *event) {
    struct epoll_event ready[64];
    int most = sizeof ready / sizeof *ready, count;
    do {
        count = epoll_wait(answers->fd, ready, most, 0);
        /* Posted, because going on with one request can end another. */
        for (int i = 0; i < count; i++) {
            ngx_event_t *wake = ready[i].data.ptr;
            ngx_post_event(wake, &ngx_posted_events);
        }
    } while (count == most);
}

ngx_int_t tg_start_watching(ngx_cycle_t *cycle) {
    if (answers) return NGX_OK;
    int set = epoll_create1(EPOLL_CLOEXEC);
    if (set < 0) {
        ngx_log_error(NGX_LOG_EMERG, cycle->log, ngx_errno, "tidegate: epoll_create1() failed");
        return NGX_ERROR;
    }
    if (!(answers = ngx_get_connection(set, cycle->log))) return NGX_ERROR;
    answers->read->handler = wake_answered;
    answers->read->log = answers->write->log = cycle->log;
    return ngx_handle_read_event(answers->read, 0);
}

void tg_stop_watching(void) {
    if (answers) ngx_close_connection(answers);
    answers = NULL;
}

bool tg_watch(int fd, ngx_event_t *event) {
    struct epoll_event watched = {EPOLLIN | EPOLLET, {.ptr = event}};
    return epoll_ctl(answers->fd, EPOLL_CTL_ADD, fd, &watched) == 0;
}

static void run_phase_again(ngx_event_t *wake) {
    ngx_http_request_t *r = wake->data;
    ngx_connection_t *c = r->connection;
    ngx_http_set_log_request(c->log, r);
    ngx_http_core_run_phases(r);
    ngx_http_run_posted_requests(c);
}

static void cancel(void *data) {
    tg_wait_t *wait = data;
    ngx_event_t *wake = &wait->wake;
    if (wake->timer_set) ngx_del_timer(wake);
    if (wake->posted) {
        ngx_delete_posted_event(wake);
    }
    /* Closing would leave it in the set while a forked child or a reader of /proc holds it. */
    if (wait->is_watched)
        epoll_ctl(answers->fd, EPOLL_CTL_DEL, tidegate_pending_fd(wait->pending), NULL);
    wait->is_watched = false;
    tidegate_pending_free(wait->pending);
    wait->pending = NULL;
}

tg_wait_t *tg_new_wait(ngx_http_request_t *r) {
    ngx_http_cleanup_t *cleanup = ngx_http_cleanup_add(r, sizeof(tg_wait_t));
    if (!cleanup) return NULL;
    tg_wait_t *wait = cleanup->data;
    *wait = (tg_wait_t){.wake = {.handler = run_phase_again, .data = r, .log = r->connection->log}};
    cleanup->handler = cancel;
    r->write_event_handler = ngx_http_core_run_phases;
    return wait;
}

static void poll_later(tg_wait_t *wait) {
    ngx_add_timer(&wait->wake, wait->is_watched ? WATCHED_POLL_MS : UNWATCHED_POLL_MS);
}

void tg_await_answer(tg_wait_t *wait, tidegate_pending *pending) {
    int fd = tidegate_pending_fd(pending);
    wait->pending = pending;
    wait->is_watched = fd >= 0 && tg_watch(fd, &wait->wake);
    poll_later(wait);
}

tidegate_status tg_take_answer(tg_wait_t *wait, tidegate_decision *decision,
                               tidegate_decision *each, size_t count) {
    tidegate_status status = tidegate_pending_poll(wait->pending, decision);
    if (status == TIDEGATE_OK && each) status = tidegate_pending_each(wait->pending, each, count);
    if (status == TIDEGATE_PENDING) {
        poll_later(wait);
    } else {
        cancel(wait);
    }
    return status;
}

ngx_int_t tg_start_delay(tg_wait_t *wait, ngx_msec_t delay) {
    ngx_http_request_t *r = wait->wake.data;
    ngx_event_t *read = r->connection->read;
    ngx_add_timer(&wait->wake, delay);
    wait->read_handler = r->read_event_handler;
    /* What discards a body must go on reading, and sees for itself if the client leaves. */
    if (r->discard_body) return NGX_OK;

    r->read_event_handler = ngx_http_test_reading;
    if (!read->ready) return ngx_handle_read_event(read, 0);
    /* The client may have left already, and then no other event will come. */
    ngx_post_event(read, &ngx_posted_events);
    return NGX_OK;
}

ngx_int_t tg_end_delay(tg_wait_t *wait) {
    ngx_http_request_t *r = wait->wake.data;
    if (wait->wake.timer_set) return NGX_AGAIN;
    if (r->read_event_handler == ngx_http_test_reading) r->read_event_handler = wait->read_handler;
    return ngx_handle_read_event(r->connection->read, 0);
}
