//! Limits by route and method, and refunds by status.

use std::io::Write;
use std::net::TcpStream;
use std::time::Duration;

use axum::extract::Path;
use axum::http::StatusCode;
use axum::{Router, routing};
use tidegate::tower::{RateLimitLayer, Route};
use tidegate::{Limiter, ManualClock};

use crate::layer::{layer, limiter, ok, run, start, text_of};
use crate::{get, header, passed, send};

fn daily(limit: u32) -> Limiter {
    limiter(&format!("{limit}/day"), &ManualClock::new())
}

/// The router behind a new layer, added in each way.
fn both_ways(layer: impl Fn() -> RateLimitLayer, app: Router) -> [String; 2] {
    let around = layer().around(app.clone());
    [start(app.layer(layer())), run(async |listener| axum::serve(listener, around).await)]
}

fn anything() -> Router {
    Router::new().fallback(async || "ok")
}

#[test]
fn a_route_applies_in_place_of_the_layers_limiter_however_it_is_spelled() {
    let routed = || {
        let by_user = Route::new(daily(6)).key(|request| text_of(request, "x-user")).cost(|_| 3);
        let routes = [
            ("GET /export", Some(daily(4).into())),
            ("/items/{id}", Some(by_user)),
            ("/static/*", None),
        ];
        layer("1/day").routes(routes).unwrap()
    };
    for url in both_ways(routed, anything()) {
        let passes = |method, path: &str| passed(1, |_| send(method, &format!("{url}{path}"), &[]));
        let spellings =
            [("GET", "/export?a"), ("HEAD", "/export"), ("GET", "/%65xport"), ("GET", "//export/")];
        for expected in [1, 0] {
            assert_eq!(spellings.map(|(method, path)| passes(method, path)), [expected; 4]);
        }
        let refused = get(&format!("{url}/export"), &[]);
        assert_eq!(refused.body(), "Too many requests. The limit `api` is 4/day.\n");
        for user in ["ada", "bo"] {
            assert_eq!(passed(3, |n| get(&format!("{url}/items/a%20{n}"), &[("x-user", user)])), 2);
        }
        let others = ["/static/a", "/export", "/static/a", "/other", "/static/%2e%2e/a"];
        assert_eq!(others.map(|path| passes("POST", path)), [1, 1, 1, 0, 0]);
    }
}

/// The client here would resolve `..` before it sent the path.
fn status_of_raw(url: &str, path: &str) -> u16 {
    let mut stream = TcpStream::connect(url.trim_start_matches("http://")).unwrap();
    write!(stream, "GET {path} HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n").unwrap();
    std::io::read_to_string(stream).unwrap()[9..12].parse().unwrap()
}

#[test]
fn a_path_that_can_be_read_in_two_ways_must_pass_both_limits() {
    // With `refund_if`, each check is a reservation, which takes the path of one that waits.
    for (big, files) in [(2, 9), (9, 2)] {
        for may_refund in [false, true] {
            let routed = || {
                let routes = [("/files/big/*", Some(daily(big))), ("/files/*", Some(daily(files)))];
                let layer = RateLimitLayer::without_limiter().routes(routes).unwrap();
                if may_refund { layer.refund_if(|status| status == 404) } else { layer }
            };
            for path in ["/files/x/../big/a", "/files/big/../a", "/files/big%2Fa"] {
                for url in both_ways(routed, anything()) {
                    assert_eq!([(); 3].map(|()| status_of_raw(&url, path)), [200, 200, 429]);
                }
            }
        }
    }
}

#[test]
fn two_readings_charge_one_limiter_once_and_each_refund_their_own() {
    let (shared, other) = (daily(5), daily(5));
    let routes = [("/a/*", &shared), ("/b/*", &shared), ("/c/*", &other)];
    let routes = routes.map(|(pattern, limiter)| (pattern, Some(limiter.clone())));
    let layer = RateLimitLayer::without_limiter().routes(routes).unwrap();
    let app = anything().route("/a/{x}/c/1", routing::get(async || StatusCode::IM_A_TEAPOT));
    let url = start(app.layer(layer.refund_if(|status| status == 418)));
    let paths = ["/a/../b/1", "/a/../c/1", "/a/../c/2"];
    assert_eq!(paths.map(|path| status_of_raw(&url, path)), [200, 418, 200]);
    assert_eq!([shared, other].map(|limiter| limiter.peek("127.0.0.1", 0).remaining), [3, 4]);
}

#[test]
fn per_route_counts_each_route_apart_and_unmatched_paths_together() {
    let items = Router::new().route("/{id}", ok());
    let app = anything().route("/a", ok()).route("/b", ok()).nest("/items", items);
    for url in both_ways(|| layer("2/day").per_route(true), app) {
        for path in ["a?", "b?", "items/", "missing"] {
            assert_eq!(passed(4, |n| get(&format!("{url}/{path}{n}"), &[])), 2, "{path}");
        }
    }
}

#[test]
fn a_reset_of_the_client_frees_its_routes_and_its_preflights() {
    let preflight = [("origin", "http://a.example"), ("access-control-request-method", "GET")];
    for is_per_route in [false, true] {
        let api = daily(2);
        let layer = || RateLimitLayer::new(api.clone()).unwrap().per_route(is_per_route);
        for url in both_ways(layer, Router::new().route("/a", routing::any(async || "ok"))) {
            assert_eq!(passed(3, |_| get(&format!("{url}/a"), &[])), 2);
            assert_eq!(passed(3, |_| send("OPTIONS", &format!("{url}/a"), &preflight)), 2);
            let status = api.usage("127.0.0.1").unwrap()[0];
            assert_eq!((status.route, status.used), (is_per_route.then_some("/a"), 2));
            api.reset("127.0.0.1").unwrap();
        }
    }
}

#[test]
fn other_methods_are_not_checked() {
    let searches = || [("GET /search", Some(daily(2)))];
    let writes = || layer("1/day").methods(["POST"]).unwrap().routes(searches()).unwrap();
    for url in both_ways(writes, anything()) {
        let requests = [("GET", ""), ("POST", ""), ("GET", "search")];
        let passes = |(method, path)| passed(3, |_| send(method, &format!("{url}/{path}"), &[]));
        assert_eq!(requests.map(passes), [3, 1, 2]);
    }
}

#[test]
fn refund_if_counts_only_failures() {
    let answer = async |Path(status): Path<u16>| StatusCode::from_u16(status).unwrap();
    let app = Router::new().route("/{status}", routing::get(answer));
    for url in both_ways(|| layer("2/day").refund_if(|status| status.is_success()), app) {
        for (asked, status, remaining) in
            [(200, 200, "2"), (401, 401, "1"), (200, 200, "1"), (401, 401, "0"), (200, 429, "0")]
        {
            let reply = get(&format!("{url}/{asked}"), &[]);
            assert_eq!(reply.status(), status);
            assert_eq!(header(&reply, "x-ratelimit-remaining"), Some(remaining));
        }
    }
}

#[test]
fn an_ipv6_prefix_groups_the_clients_behind_a_loopback_proxy() {
    let wide = || layer("1/day").trusted_proxies("loopback".parse().unwrap()).ipv6_prefix(48);
    for url in both_ways(|| wide().unwrap(), anything()) {
        let clients = ["2001:db8:1:1::1", "2001:db8:1:2::1", "2001:db8:2::1"];
        assert_eq!(
            clients.map(|it| get(&url, &[("x-forwarded-for", it)]).status()),
            [200, 429, 200]
        );
    }
}

#[test]
fn a_bad_option_is_an_error_at_set_up() {
    for (result, cause) in [
        (layer("1/s").routes([("/a/{x}", Some(daily(1))), ("/a/{y}", None)]), "`/a/{x}`"),
        (layer("1/s").routes([("/a", Some(Limiter::new("1/s").unwrap()))]), "no store"),
        (layer("1/s").methods(["PSOT"]), "`PSOT`"),
        (layer("1/s").ipv6_prefix(0), "from 1 to 128"),
    ] {
        assert!(result.unwrap_err().to_string().contains(cause), "{cause}");
    }
}

#[test]
fn a_refund_goes_to_the_window_that_was_charged() {
    let clock = ManualClock::new();
    let api = limiter("2/day", &clock);
    let (later, seen) = (api.clone(), api.clone());
    let past_midnight = async move || {
        clock.advance(Duration::from_secs(86_400));
        assert!(later.check("127.0.0.1", 2).allowed);
    };
    let free = RateLimitLayer::new(api).unwrap().refund_if(|_| true);
    assert_eq!(get(&start(Router::new().fallback(past_midnight).layer(free)), &[]).status(), 200);
    assert_eq!(seen.peek("127.0.0.1", 0).remaining, 0);
}

#[test]
fn a_blocked_client_is_told_the_time_left_on_every_route() {
    for is_per_route in [false, true] {
        let clock = ManualClock::new();
        let api = limiter("2/minute", &clock);
        let layer = || RateLimitLayer::new(api.clone()).unwrap().per_route(is_per_route);
        let urls = both_ways(layer, anything().route("/a", ok()));
        api.block("127.0.0.1", Duration::from_secs(3600)).unwrap();
        clock.advance(Duration::from_secs(600));
        for url in &urls {
            let reply = get(&format!("{url}/a"), &[]);
            assert_eq!(
                (reply.status().as_u16(), header(&reply, "retry-after")),
                (429, Some("3000"))
            );
            assert!(reply.body().contains("blocked"));
        }
        clock.advance(Duration::from_secs(3000));
        assert_eq!(urls.map(|url| get(&url, &[]).status()), [200; 2]);
    }
}
