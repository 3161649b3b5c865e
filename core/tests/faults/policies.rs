//! What each `on_outage` admits, in each mode.

use tidegate::ManualClock;

use super::*;

fn pair(builder: Builder) -> [Limiter; 2] {
    [(); 2].map(|()| joined(builder.clone()))
}

fn wait_for_each_other(nodes: &[Limiter; 2]) {
    wait_until("the nodes see each other", || nodes.iter().all(|node| node.stats().nodes == 2));
}

#[test]
fn each_policy_admits_its_part_and_the_backlog_lands_once() {
    let redis = Redis::start();
    let each = Mode::ALL.into_iter().flat_map(|mode| OnOutage::ALL.map(|policy| (mode, policy)));
    let build = |(mode, policy)| {
        let builder = steady(&redis.url(), "101/366 days").name(format!("{mode}-{policy}"));
        pair(builder.mode(mode).on_outage(policy).timeout(Duration::from_secs(2)))
    };
    let fleets: Vec<_> = each.map(build).collect();
    fleets.iter().for_each(wait_for_each_other);
    let allowance = |node: &Limiter| match node.on_outage() {
        OnOutage::Local => (101, Reason::OverLimit),
        OnOutage::Divide => (51, Reason::OverLimit),
        OnOutage::Deny => (0, Reason::StoreUnreachable),
        _ => unreachable!(),
    };

    redis.freeze();
    for node in fleets.iter().flatten() {
        logs::wait_for_outages(node, 2);
        let got = (admitted(node, "k", 200), node.check("k", 1).reason.unwrap());
        assert_eq!(got, allowance(node), "{node:?}");
        assert!(node.reset("k").is_err());
    }

    redis.thaw();
    for nodes in &fleets {
        nodes.iter().for_each(flush);
        let (node, part) = (&nodes[0], allowance(&nodes[0]).0);
        assert_eq!(stored_by(&redis, node.name().unwrap()), 2 * part, "{node:?}");
        wait_until("the outage is over", || node.stats().connected);
        assert!(node.check("other", 101).allowed, "{node:?}");
    }
}

#[test]
fn under_local_a_refused_key_keeps_to_its_share_and_others_get_the_full_limit() {
    let (redis, clock) = (Redis::start(), ManualClock::at(Duration::from_secs(3599)));
    let fleets = Mode::ALL.map(|mode| {
        let builder = steady(&redis.url(), "100/hour").name(format!("shares-{mode}"));
        pair(builder.mode(mode).on_outage(OnOutage::Local).clock(&clock))
    });
    for nodes in &fleets {
        wait_for_each_other(nodes);
        for node in nodes.iter().cycle().take(140) {
            let _ = node.allow("flood");
            flush(node);
        }
        assert!(nodes.iter().all(|node| !node.allow("flood") && node.allow("polite")));
    }
    redis.kill();
    fleets.iter().for_each(|nodes| logs::wait_for_outages(&nodes[0], 2));
    clock.advance(Duration::from_secs(5));
    for nodes in &fleets {
        let flood: u64 = nodes.iter().map(|node| admitted(node, "flood", 200)).sum();
        assert!((90..=110).contains(&flood), "{flood} by {nodes:?}");
        assert_eq!(nodes.each_ref().map(|node| admitted(node, "polite", 200)), [100; 2]);
    }
}

#[test]
fn a_bucket_owes_at_most_one_burst_after_an_outage() {
    let (redis, clock) = (Redis::start(), ManualClock::new());
    let builder = steady(&redis.url(), "60/minute").name("debt").clock(&clock);
    let nodes = [(); 4].map(|()| joined(builder.clone()));
    redis.freeze();
    logs::wait_for_outages(&nodes[0], 4);
    assert!(nodes.iter().all(|node| admitted(node, "k", 100) == 60));
    // This has each node find its cost now, whenever its sync thread runs.
    assert!(nodes.iter().all(|node| node.flush(Duration::ZERO).is_err()));
    // What was admitted in an outage's last interval is ordinary debt.
    let ended = Instant::now();
    wait_until("two intervals have passed", || ended.elapsed() > Duration::from_secs(1));
    redis.thaw();
    nodes.iter().for_each(flush);
    let wait = joined(builder.mode(Mode::Strict)).peek("k", 1).retry_after;
    assert!((60..=61).contains(&wait.as_secs()), "{wait:?}");
}
