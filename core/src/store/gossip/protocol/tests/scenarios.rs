use super::*;

fn halves(a: usize, b: usize) -> bool {
    (a < 2) != (b < 2)
}

#[test]
fn nodes_converge_on_exact_totals_under_heavy_loss() {
    for seed in 0..4 {
        let loss_percent = [20, 40][seed as usize % 2];
        let mut net = Net { loss_percent, ..Net::new(seed) }.with(5, limiter("100000/day"));
        let mut totals = [0; 100];
        for _ in 0..1000 {
            let (node, key, cost) = (net.rng.usize(..5), net.rng.usize(..100), net.rng.u64(1..9));
            assert!(net.allow(node, &key.to_string(), cost));
            totals[key] += cost;
            net.run(MILLISECOND);
        }
        let exact = |net: &mut Net| {
            (0..100).all(|key| net.all_have_left(&key.to_string(), 100_000 - totals[key]))
        };
        net.until("they agree", 20 * SECOND, exact);
        net.run(3 * SECOND);
        assert!(exact(&mut net));
    }
}

#[test]
fn the_same_seed_gives_the_same_packets() {
    let run = || {
        let mut net = Net { loss_percent: 20, ..Net::new(7) }.with(4, limiter("50/s"));
        for hit in 0..500 {
            net.allow(hit % 4, &(hit % 3).to_string(), 1);
            net.run(3 * MILLISECOND);
        }
        net.sent
    };
    assert!(run() == run());
}

#[test]
fn a_partition_heals_however_long_it_lasted_and_without_its_seed() {
    for seconds in [1, 20, 200] {
        let mut net = Net::new(seconds).with(5, limiter("100/day"));
        net.hosts.remove(&0);
        net.is_cut = halves;
        assert!(net.allow(1, "k", 70) && net.allow(4, "k", 80));
        net.run(seconds * SECOND);
        assert_eq!((net.remaining(1, "k"), net.remaining(2, "k")), (30, 20));
        if seconds >= 20 {
            let (alone, among_three) = (net.stats(1), net.stats(4));
            assert_eq!((alone.connected, alone.nodes, alone.unsent), (false, 1, 70));
            assert_eq!(
                (among_three.connected, among_three.nodes, among_three.unsent),
                (true, 3, 0)
            );
            assert_eq!(net.complained(1, "no peer answers") as u64, seconds.div_ceil(60));
        }
        net.is_cut = |_, _| false;
        net.until("it heals", 15 * SECOND, |net| net.all_see(4) && net.all_have_left("k", 0));
        net.run(2 * SECOND);
        assert!((1..5).all(|node| net.used(node, "k") == 150 && net.stats(node).unsent == 0));
        assert_eq!((net.stats(1).overshoot, net.stats(4).overshoot), (24, 27));
        let recovered = matches!(net.hosts[&1].log_events.last(), Some(LogEvent::Recovered(_)));
        assert_eq!(recovered, seconds >= 20);
    }
}

#[test]
fn counts_go_round_a_broken_link_and_outlive_their_node() {
    let mut net = Net::new(1).with(3, limiter("100/day"));
    net.is_cut = |a, b| a * b == 2;
    assert!(net.allow(1, "k", 5));
    net.until("node 2 hears through node 0", 10 * SECOND, |net| net.all_have_left("k", 95));
    net.hosts.remove(&1);
    net.run(300 * SECOND);
    net.start(3, limiter("100/day"));
    let id = net.hosts[&3].id;
    net.until("it caught up", SECOND / 10, |net| net.hosts[&3].node.is_caught_up(id) == Some(true));
    assert_eq!(net.remaining(3, "k"), 95);
}

#[test]
fn a_peer_that_stalls_after_the_handshake_is_waited_for() {
    let mut net = Net::new(1).with(1, limiter("100/day"));
    assert!(net.allow(0, "k", 5));
    net.run(2 * SECOND);
    net.start(1, limiter("100/day"));
    let id = net.hosts[&1].id;
    net.until("they have met", SECOND / 50, |net| net.stats(1).nodes == 2);
    net.is_cut = |_, _| true;
    net.run(SECOND);
    assert_eq!((net.hosts[&1].node.is_caught_up(id), net.remaining(1, "k")), (Some(false), 100));
    net.is_cut = |_, _| false;
    net.until("it caught up", 2 * SECOND, |net| net.hosts[&1].node.is_caught_up(id) == Some(true));
    assert_eq!(net.remaining(1, "k"), 95);
}

#[test]
fn workers_that_start_together_are_not_caught_up_by_meeting_each_other() {
    let mut net = Net::new(1).with(1, limiter("100/day"));
    assert!(net.allow(0, "k", 5));
    net.run(2 * SECOND);
    net.is_cut = |a, b| a * b == 0;
    for (worker, neighbour) in [(1, 2), (2, 1)] {
        net.start(worker, limiter("100/day"));
        let (peers, neighbours) = (vec![address(0)], vec![address(neighbour)]);
        let seeds = Seeds { peers, neighbours, unresolved: false };
        net.input(worker, |node, now| node.handle_seeds(now, seeds));
    }
    net.run(SECOND / 20);
    let is_caught_up = |net: &mut Net| net.hosts[&1].node.is_caught_up(net.hosts[&1].id);
    assert_eq!((net.stats(1).nodes, is_caught_up(&mut net)), (2, None));
    net.is_cut = |_, _| false;
    net.until("it caught up", SECOND / 2, |net| is_caught_up(net) == Some(true));
    assert_eq!(net.remaining(1, "k"), 95);
}

#[test]
fn a_restarted_seed_is_found_again_and_loses_only_what_was_unsent() {
    let mut net = Net::new(2).with(3, limiter("1000/day"));
    assert!(net.allow(0, "k", 7));
    net.run(SECOND);
    assert!(net.allow(0, "k", 3));
    net.start(0, limiter("1000/day"));
    assert!(net.allow(0, "k", 1));
    net.until("it is back", 4 * SECOND, |net| net.all_see(3) && net.all_have_left("k", 992));
}

#[test]
fn a_late_joiner_fetches_a_large_state_over_a_slow_lossy_link() {
    let mut net = Net::new(3).with(2, limiter("1000/day"));
    (0..5000).for_each(|key| assert!(net.allow(key % 2, &key.to_string(), 2)));
    net.run(SECOND);
    (net.loss_percent, net.latency) = (20, 80 * MILLISECOND);
    net.start(2, limiter("1000/day"));
    net.until("it has everything", 30 * SECOND, |net| net.size(2).0 == 5000);
    assert!((0..5000).all(|key| net.remaining(2, &key.to_string()) == 998));
}

#[test]
fn early_sends_hold_a_limit_that_a_long_interval_would_multiply() {
    let admitted = |early_sends| {
        let builder = limiter("100/day").sync_interval(Duration::from_secs(30));
        let mut net = Net { early_sends, ..Net::new(4) }.with(5, builder);
        let hit = |number: &usize| {
            net.run(5 * MILLISECOND);
            net.allow(number % 5, "k", 1)
        };
        let admitted = (0..1000).filter(hit).count() as u64;
        net.run(31 * SECOND);
        assert!((0..5).all(|node| net.used(node, "k") == admitted));
        admitted
    };
    assert_eq!(admitted(false), 500);
    assert!((100..=105).contains(&admitted(true)), "{}", admitted(true));
}

#[test]
fn a_count_goes_to_the_window_it_was_admitted_in() {
    let builder = limiter("1000/minute").sync_interval(Duration::from_secs(3600));
    let mut net = Net { early_sends: false, ..Net::new(5) }.with(2, builder);
    net.run(59 * SECOND - net.now);
    assert!(net.allow(0, "k", 100));
    net.run(31 * SECOND);
    assert!(net.allow(0, "k", 1) && net.allow(1, "k", 10));
    // Node 0 still holds cost from the window before when node 1's count comes.
    let id = net.hosts[&1].id;
    net.input(1, |node, now| node.begin_flush(now, id));
    net.run(10 * MILLISECOND);
    assert!(net.all_have_left("k", 1000 - 49 - 11));
    net.run(200 * SECOND);
    assert!(net.all_have_left("k", 1000));
    assert_eq!((net.size(0), net.size(1)), ((0, 1), (0, 1)));
}

#[test]
fn a_clock_that_is_ahead_is_reported_and_its_counts_wait_for_their_window() {
    let builder = limiter("100/minute").algorithm(crate::limit::options::Algorithm::FixedWindow);
    let mut net = Net::new(6).with(1, builder.clone());
    net.skew = 5 * SECOND;
    net.start(1, builder);
    net.run(57 * SECOND - net.now);
    assert!(net.allow(1, "k", 40));
    net.run(2 * SECOND);
    assert_eq!(net.remaining(0, "k"), 100);
    net.run(SECOND + 2 * MILLISECOND);
    assert_eq!(net.remaining(0, "k"), 60);
    assert!(net.complained(0, "the clock at") > 0 && net.complained(1, "the clock at") > 0);
}

#[test]
fn only_limiters_of_one_name_share_and_differing_rates_show() {
    let mut net = Net::new(8).with(2, limiter("100/day"));
    net.start(2, limiter("100/day").name("other"));
    net.start(3, limiter("100/day").dry_run(true));
    net.start(4, limiter("200/day"));
    net.start(5, limiter("100/hour"));
    assert!(net.allow(0, "k", 9));
    net.run(3 * SECOND);
    assert_eq!([1, 2, 3, 4, 5].map(|node| net.remaining(node, "k")), [91, 100, 100, 191, 100]);
    let stats = net.stats(0);
    assert_eq!((stats.nodes, stats.disagreeing_nodes, stats.unsent), (4, 2, 0));
    assert_eq!((net.stats(2).nodes, net.stats(2).connected), (1, true));
    net.hosts[&4].rate_set.tables[0].set_quota(crate::limit::quota::Quota(100));
    net.input(4, GossipNode::handle_new_rates);
    net.until("they agree", SECOND, |net| net.stats(0).disagreeing_nodes == 1);
}

#[test]
fn a_flush_waits_for_every_live_peer_and_names_the_one_that_is_late() {
    let mut net = Net::new(9).with(3, limiter("100/day"));
    net.hosts.remove(&2);
    assert!(net.allow(0, "k", 1));
    let id = net.hosts[&0].id;
    let flush = net.input(0, |node, now| node.begin_flush(now, id));
    net.run(SECOND);
    let why = net.hosts[&0].node.poll_flush(&flush).unwrap_err();
    assert!(why.contains(&address(2).to_string()), "{why}");
    net.until("node 2 is down", 20 * SECOND, |net| net.hosts[&0].node.poll_flush(&flush).is_ok());
    net.input(1, GossipNode::leave);
    net.hosts.remove(&1);
    net.run(10 * MILLISECOND);
    let stats = net.stats(0);
    assert_eq!((stats.nodes, stats.connected, stats.unsent), (1, true, 0));
}

#[test]
fn twenty_nodes_meet_through_one_seed_and_idle_quietly() {
    let mut net = Net::new(10).with(20, limiter("100/day").max_keys(10));
    net.run(5 * SECOND);
    let before = net.sent.len();
    net.run(10 * SECOND);
    assert!(net.all_see(20));
    let per_node_and_second = (net.sent.len() - before) / 200;
    assert!(per_node_and_second <= 10, "{per_node_and_second}");
}
