//! A client's key stands for its counts on every route.

use std::time::Duration;

use tidegate::admin::{Admin, ControlKind};
use tidegate::http::RequestKey;
use tidegate::{Limiter, Reason};
use tidegate_testkit::{PATIENCE, wait_until};

use crate::stage::Stage;

const HOUR: Duration = Duration::from_secs(3600);

fn on_route(limiter: &Limiter, client: &str, route: &str) -> RequestKey {
    RequestKey::new(client.as_bytes()).for_route(limiter, route)
}

fn passes(limiter: &Limiter, key: &RequestKey, requests: usize) -> usize {
    (0..requests).filter(|_| limiter.allow(key)).count()
}

pub fn usage_block_and_reset_of_a_client_reach_its_routes(stage: &Stage) {
    let fleet = stage.fleet("10/day");
    let limiter = fleet.node();
    let [a, b] = ["GET /a", "/é/{id}"].map(|route| on_route(&limiter, "ada", route));
    let preflight = RequestKey::new(b"ada").for_preflight();
    preflight.register_with(&limiter);
    let other = on_route(&limiter, "bo", "GET /a");
    for (key, cost) in [(&a, 3), (&b, 7), (&preflight, 10), (&other, 10)] {
        assert!(limiter.check(key, cost).allowed);
    }
    let usage = limiter.usage("ada").unwrap()[0];
    assert_eq!((usage.route, usage.used, usage.remaining), (Some("/é/{id}"), 7, 3));
    assert_eq!(limiter.usage("nobody").unwrap()[0].route, None);

    limiter.block("ada", HOUR).unwrap();
    for key in [&a, &b, &preflight] {
        assert_eq!(limiter.check(key, 1).reason, Some(Reason::Blocked));
    }
    limiter.reset("ada").unwrap();
    let admitted = [&a, &b, &preflight, &other].map(|key| passes(&limiter, key, 11));
    assert_eq!(admitted, [10, 10, 10, 0]);
}

pub fn a_route_stays_listed_for_as_long_as_it_has_counts(stage: &Stage) {
    let fleet = stage.fleet("10/day");
    let limiter = fleet.node();
    for _ in 0..6 {
        assert!(limiter.check(on_route(&limiter, "ada", "/a"), 10).allowed);
        fleet.clock().advance(23 * HOUR);
        assert_eq!(limiter.usage("ada").unwrap()[0].used, 10);
        fleet.clock().advance(HOUR);
    }
}

pub fn an_admin_and_a_node_that_serves_no_request_reach_a_clients_routes(stage: &Stage) {
    let fleet = stage.fleet("10/366 days").on_real_clock();
    let (admin, name) = (Admin::open(&fleet.url(), PATIENCE).unwrap(), &fleet.name);
    let server = fleet.builder().ban(HOUR).build().unwrap();
    let keys = Vec::from_iter((0..200).map(|it| on_route(&server, "ada", &format!("/{it}"))));
    let use_up = || {
        assert_eq!((passes(&server, &keys[7], 4), passes(&server, &keys[199], 11)), (4, 10));
        server.flush(PATIENCE).unwrap();
    };
    let is_free = || keys.iter().all(|key| server.peek(key, 10).allowed);

    use_up();
    let script = fleet.node();
    for status in [admin.status(name, "ada").unwrap()[0], script.usage("ada").unwrap()[0]] {
        assert_eq!((status.route, status.used), (Some("/199"), 10));
        assert!(status.blocked_for > HOUR / 2, "{status:?}");
    }
    let kinds = Vec::from_iter(admin.controls(name).unwrap().iter().map(|control| control.kind));
    assert_eq!(kinds, [ControlKind::Ban]);
    admin.reset(name, "ada").unwrap();
    wait_until("the admin's reset has freed every route", is_free);

    use_up();
    wait_until("the other node knows of the ban", || {
        script.peek(&keys[199], 0).reason == Some(Reason::Blocked)
    });
    script.reset("ada").unwrap();
    wait_until("the other node's reset has freed every route", is_free);

    admin.override_rate(name, "ada", "30/366 days", HOUR).unwrap();
    wait_until("the override has arrived", || server.peek(&keys[0], 1).limit == 30);
    assert_eq!(passes(&server, &keys[0], 30), 30);
    assert_eq!(server.peek(on_route(&server, "bo", "/0"), 1).limit, 10);
    server.flush(PATIENCE).unwrap();
    let status = admin.status(name, "ada").unwrap()[0];
    assert_eq!((status.route, status.rate.limit(), status.remaining), (Some("/0"), 30, 0));
}
