//! Networks, exemptions, caps, sampling and the log, on the real clock and long windows.

use std::time::Duration;

use tidegate::admin::{Admin, ControlKind, KeyOrDigest, Scope, Setting, TopOptions};
use tidegate::http::RequestKey;
use tidegate::{Key, Limiter, Reason, check_all};
use tidegate_testkit::{PATIENCE, wait_until};

use crate::passes;
use crate::stage::{Fleet, Stage};

const HOUR: Duration = Duration::from_secs(3600);

fn operated<'s>(stage: &'s Stage, rate: &str) -> (Fleet<'s>, Limiter, Admin) {
    let fleet = stage.fleet(rate).on_real_clock();
    let (node, admin) = (fleet.node(), Admin::open(&fleet.url(), PATIENCE).unwrap());
    (fleet, node, admin)
}

/// Asks through the fast form of the check, which a known key takes.
fn is_blocked(node: &Limiter, key: impl Key) -> bool {
    node.check(key, 0).reason == Some(Reason::Blocked)
}

pub fn a_network_covers_the_addresses_in_it(stage: &Stage) {
    let (fleet, node, admin) = operated(stage, "10/366 days");
    let inside = [
        "198.51.100.0",
        "198.51.100.255",
        "::ffff:198.51.100.7",
        "2001:db8:1:2::/64",
        "2001:DB8:1::9",
    ];
    let outside =
        ["198.51.101.0", "198.51.100.7/login", "user", "2001:db8:2::/64", "2001:db8::/32", ""];
    assert!(inside.iter().chain(&outside).all(|key| node.allow(key) && node.allow(key)));
    let made = admin.block(&fleet.name, "198.51.100.0/24", HOUR).unwrap();
    assert_eq!((made.network.as_deref(), &made.digest), (Some("198.51.100.0/24"), &None));
    admin.block(&fleet.name, " 2001:0DB8:1::/48", HOUR).unwrap();
    wait_until("the node has both", || inside.iter().all(|key| is_blocked(&node, key)));
    for node in [&node, &fleet.node()] {
        assert!(
            inside.iter().all(|key| !node.allow(key) && !node.reserve(key, 1).decision.allowed)
        );
        assert!(outside.iter().all(|key| node.allow(key)));
        let client = RequestKey::new(b"198.51.100.9");
        assert!(
            is_blocked(node, client.for_route(node, "/a"))
                && is_blocked(node, client.for_preflight())
        );
        assert!(is_blocked(node, std::net::Ipv4Addr::new(198, 51, 100, 1)));
        assert!(!check_all(&[(node, "user", 1), (node, "198.51.100.0", 1)]).allowed);
    }
    assert!(admin.status(&fleet.name, "198.51.100.77").unwrap()[0].blocked_for > HOUR / 2);
    let listed = admin.controls(&fleet.name).unwrap().into_iter().filter_map(|it| it.network);
    assert_eq!(Vec::from_iter(listed), ["198.51.100.0/24", "2001:db8:1::/48"]);

    admin.block(&fleet.name, "::/0", HOUR).unwrap();
    assert_eq!(admin.unset_key(&fleet.name, "198.51.100.0/24").unwrap().len(), 1);
    wait_until("it is lifted", || node.allow(inside[0]) && is_blocked(&node, "2001:db8:2::/64"));
}

pub fn a_malformed_network_is_an_error_and_changes_nothing(stage: &Stage) {
    let (fleet, _node, admin) = operated(stage, "10/366 days");
    for text in [
        "198.51.100.0/33",
        "198.51.100/24",
        "198.51.100.7/24",
        "198.51.100.0/",
        "198.51.100.0/255.255.255.0",
        "198.51.100.*",
        "198.51.100.1-198.51.100.9",
        "2001:db8::/129",
        "2001:db8:::/48",
    ] {
        let clients = [b"192.0.2.1", text.as_bytes()].map(KeyOrDigest::Key);
        let error = admin.block_many(Scope::All, &clients, HOUR).unwrap_err().to_string();
        assert!(error.contains(&format!("`{text}` is not a network")), "{error}");
    }
    assert_eq!((admin.controls(&fleet.name).unwrap(), admin.log().unwrap()), (vec![], vec![]));
}

pub fn of_a_block_and_an_exemption_the_narrower_wins(stage: &Stage) {
    let (fleet, node, admin) = operated(stage, "2/366 days");
    let name = &fleet.name;
    admin.block(name, "10.0.0.0/8", 3 * HOUR).unwrap();
    admin.exempt(name, "10.1.0.0/16", 2 * HOUR).unwrap();
    admin.block(name, "10.1.1.0/24", HOUR).unwrap();
    admin.block(name, "10.2.0.0/16", HOUR).unwrap();
    admin.block(name, "10.1.2.2", HOUR).unwrap();
    admin.exempt(name, "10.1.1.1", HOUR).unwrap();
    // A node reads its controls in order.
    admin.block(name, "marker", HOUR).unwrap();
    wait_until("the node has the last", || is_blocked(&node, "marker"));
    let keys = ["10.0.0.1", "10.1.0.1", "10.1.1.2", "10.1.1.1", "10.1.2.2", "10.2.0.1", "11.0.0.1"];
    assert_eq!(keys.map(|key| passes(&node, key, 5)), [0, 5, 0, 5, 0, 0, 2]);
    let hours = |time: Duration| time.as_secs().div_ceil(3700);
    let waits = [3, 0, 1, 0, 1, 3];
    assert_eq!(
        Vec::from_iter(keys[..6].iter().map(|key| hours(node.peek(key, 1).retry_after))),
        waits
    );
    assert_eq!(
        Vec::from_iter(
            keys[..6].iter().map(|key| hours(admin.status(name, key).unwrap()[0].retry_after))
        ),
        waits
    );

    // On one key or network, the later order ends the earlier.
    admin.exempt(name, "10.1.2.2", HOUR).unwrap();
    admin.block(name, "10.1.1.1", HOUR).unwrap();
    admin.block(name, "10.1.0.0/16", HOUR).unwrap();
    wait_until("they have changed places", || {
        node.allow("10.1.2.2") && is_blocked(&node, "10.1.1.1") && is_blocked(&node, "10.1.0.1")
    });
    let exempt =
        admin.controls(name).unwrap().into_iter().filter(|it| it.kind == ControlKind::Exempt);
    assert_eq!(exempt.count(), 1);
}

pub fn an_exempt_key_is_counted_and_fills_a_bucket_no_further_than_its_burst(stage: &Stage) {
    let fleet = stage.fleet("5/300 days burst 5; 10/366 days").on_real_clock();
    let node = fleet.builder().ban(HOUR).build().unwrap();
    let admin = Admin::open(&fleet.url(), PATIENCE).unwrap();
    assert!(node.check("192.0.2.9", 5).allowed);
    wait_until("it is banned", || !node.allow("192.0.2.9") && is_blocked(&node, "192.0.2.9"));
    admin.exempt(&fleet.name, "192.0.2.0/24", HOUR).unwrap();
    admin.exempt(&fleet.name, "partner", HOUR).unwrap();
    wait_until("the node has both", || node.peek("partner", 11).allowed);
    assert!(node.allow("192.0.2.9"), "an exemption passes a ban");
    assert!(node.allow(RequestKey::new(b"192.0.2.9").for_route(&node, "/a")));

    assert_eq!(passes(&node, "partner", 20), 20);
    let decision = node.check("partner", 100);
    assert!(decision.allowed && decision.is_unlimited() && decision.reason.is_none());
    node.reserve("partner", 10).settle(30).unwrap();
    assert!(node.wait("partner", 50, Duration::ZERO).allowed);
    node.flush(PATIENCE).unwrap();
    let used =
        || Vec::from_iter(admin.status(&fleet.name, "partner").unwrap().iter().map(|it| it.used));
    assert_eq!(used(), [5, 200]);
    admin.unset_key(&fleet.name, "partner").unwrap();
    wait_until("its limit is back", || !node.peek("partner", 1).allowed);
}

pub fn at_most_lowers_every_rate_but_an_overrides(stage: &Stage) {
    let (fleet, node, admin) = operated(stage, "20/300 days burst 20; 1000/366 days");
    let plans =
        ["90/300 days", "3/300 days", "unlimited/300 days"].map(|it| node.with_rate(it).unwrap());
    assert!(node.allow("code") && plans[0].allow("large"));
    admin.override_rate(&fleet.name, "vip", "30/300 days", HOUR).unwrap();
    admin.exempt(&fleet.name, "partner", HOUR).unwrap();
    admin.set_rate(&fleet.name, "25/300 days", HOUR).unwrap();
    let other = stage.fleet("5/second").on_real_clock();
    let _other = other.node();
    let made = admin.set(Scope::All, Setting::AtMost("6/300 days"), HOUR).unwrap();
    assert_eq!(
        Vec::from_iter(made.iter().map(|it| (&it.name, it.kind))),
        [(&fleet.name, ControlKind::AtMost)]
    );
    wait_until("the node has it", || node.peek("code", 1).limit == 6);
    let checks = [
        (&node, "code"),
        (&plans[0], "large"),
        (&plans[1], "small"),
        (&plans[2], "free"),
        (&node, "vip"),
        (&node, "partner"),
    ];
    assert_eq!(checks.map(|(node, key)| passes(node, key, 40)), [5, 5, 3, 6, 30, 40]);
    assert_eq!(admin.status(&fleet.name, "nobody").unwrap()[0].rate.limit(), 6);
    assert_eq!(admin.unset(&fleet.name).unwrap().len(), 2);
    wait_until("it is lifted", || plans[0].peek("new", 1).limit == 90);
}

pub fn top_samples_admissions_and_networks_once_it_is_asked(stage: &Stage) {
    let (fleet, node, admin) = operated(stage, "30/366 days");
    let top = |admitted, group, addresses| {
        node.flush(PATIENCE).unwrap();
        let mut options = TopOptions::default();
        (options.admitted, options.group, options.addresses) = (admitted, group, addresses);
        admin.top_with(&options).unwrap()
    };
    assert_eq!(passes(&node, "203.0.113.1", 31), 30);
    let first = top(true, Some(24), false);
    assert_eq!((first.sampled_for, first.limiters), (Some(Duration::ZERO), vec![]));
    assert_eq!(top(false, None, true).keys[0].address, None);
    // A node reads its controls in order.
    admin.block(&fleet.name, "marker", HOUR).unwrap();
    wait_until("the node has them", || node.peek("marker", 1).reason.is_some());

    (0..100).for_each(|host| assert!(node.allow(format!("198.51.100.{host}"))));
    (0..50).for_each(|subnet| {
        assert!(node.reserve(format!("2001:db8:1:{subnet}::/64"), 1).decision.allowed)
    });
    assert_eq!(
        [("192.0.2.1", 40), ("2001:db8:2::7", 35), ("secret", 33)]
            .map(|it| passes(&node, it.0, it.1)),
        [30; 3]
    );
    let admitted = top(true, Some(24), false);
    let networks = Vec::from_iter(admitted.networks.iter().map(|it| (&*it.network, it.admitted)));
    assert_eq!(networks[..2], [("198.51.100.0/24", 100), ("2001:db8:1::/48", 50)]);
    assert_eq!((networks.len(), admitted.limiters[0].admitted), (4, 240));
    assert!(admitted.sampled_for > Some(Duration::ZERO));
    assert_eq!(top(false, Some(24), false).networks[0].network, "192.0.2.0/24");
    let refused = top(false, None, true).keys;
    let shown = Vec::from_iter(refused.iter().map(|it| (it.address.as_deref(), it.refused)));
    assert_eq!(shown[..3], [(Some("192.0.2.1"), 10), (Some("2001:db8:2::/48"), 5), (None, 3)]);
    assert!(refused.iter().all(|it| it.key.is_none()));
    assert_eq!(admin.log().unwrap()[0].change, "sample admissions and networks by /24 for an hour");
    assert_eq!(admin.controls(&fleet.name).unwrap().len(), 1);
}

pub fn the_log_has_each_change_with_its_reason_and_no_secret(stage: &Stage) {
    let (fleet, _node, admin) = operated(stage, "10/366 days");
    let (name, reason) = (&fleet.name, "case 42: 100% \"bad\"\n\u{1b}[2J");
    let many = Vec::from_iter((0..300).map(|it| format!("10.{}.{}.0/24", it / 256, it % 256)));
    let many = Vec::from_iter(many.iter().map(|it| KeyOrDigest::Key(it.as_bytes())));
    assert_eq!(
        admin.because(reason).unwrap().block_many(Scope::All, &many, HOUR).unwrap().len(),
        300
    );
    let digest = admin.exempt(name, "secret-token", HOUR).unwrap().digest.unwrap();
    admin.set_at_most(name, "5/366 days", HOUR).unwrap();
    admin.reset(name, "192.0.2.1").unwrap();
    assert_eq!(admin.unset_many(Scope::Named(name), &many).unwrap().len(), 300);
    assert_eq!(admin.unset_key(name, "nobody").unwrap(), []);

    let log = admin.log().unwrap();
    let starts = [
        "block 10.0.0.0/24, 10.0.1.0/24",
        &format!("exempt key {digest} until"),
        "set at most 5/366 days until 20",
        "reset 192.0.2.1",
        "unset 10.0.0.0/24",
    ];
    assert!(
        log.len() == 5 && log.iter().zip(starts).all(|(it, start)| it.change.starts_with(start)),
        "{log:?}"
    );
    assert!(
        log[0].change.contains("and 280 more")
            && !log[0].user.is_empty()
            && !log[0].host.is_empty()
    );
    assert_eq!((log[0].reason.as_deref(), &log[0].name), (Some(reason), &None));
    assert_eq!((&log[1].reason, log[1].name.as_ref()), (&None, Some(name)));
    assert!(log[0].time.elapsed().unwrap_or_default() < HOUR);
}
