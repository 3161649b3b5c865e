//! Sentinel and Cluster while primaries change under load.

use tidegate_testkit::{Cluster, Sentinel};

use super::*;

/// An eventual and a strict limiter, each under load.
struct Traffic {
    limiters: [Limiter; 2],
    loads: [Load; 2],
}

impl Traffic {
    fn to(url: &str) -> Self {
        let builder = hasty(url, PLENTY).sync_interval(Duration::from_millis(100));
        let build = |mode: Mode| joined(builder.clone().name(mode.as_str()).mode(mode));
        let limiters = [Mode::Eventual, Mode::Strict].map(build);
        let traffic = Self { loads: limiters.each_ref().map(Load::on), limiters };
        traffic.wait_for_more();
        traffic
    }

    /// Returns counts that the store has by now.
    #[track_caller]
    fn wait_for_more(&self) -> [u64; 2] {
        self.loads.iter().for_each(Load::wait_for_more);
        let admitted = self.loads.each_ref().map(Load::admitted);
        flush(&self.limiters[0]);
        admitted
    }

    /// Stops, and checks that the primaries doubled nothing and lost at most `may_lose`.
    #[track_caller]
    fn settle(self, primaries: &[&Redis], may_lose: [u64; 2]) {
        self.wait_for_more();
        for ((limiter, load), may_lose) in self.limiters.iter().zip(self.loads).zip(may_lose) {
            // A strict check that timed out was refused, and may have been charged.
            let (admitted, refused) = load.stop();
            flush(limiter);
            let stored = total(primaries, limiter.name().unwrap());
            let expected = admitted - may_lose..=admitted + refused;
            assert!(expected.contains(&stored), "{limiter:?}: {stored} is not in {expected:?}");
            assert!(limiter.mode() == Mode::Strict || refused == 0);
        }
    }

    /// Fails a primary. Returns what was admitted between its last replication and recovery.
    fn through(&self, primary: &Redis, replica: &Redis, fail: impl FnOnce()) -> [u64; 2] {
        let safe = self.wait_for_more();
        let offset = |redis: &Redis| redis.info("master_repl_offset").parse::<u64>().unwrap();
        let written = offset(primary);
        wait_until("the replica has caught up", || offset(replica) >= written);
        fail();
        let after = self.wait_for_more();
        [0, 1].map(|each| after[each] + 1 - safe[each])
    }
}

fn total(primaries: &[&Redis], name: &str) -> u64 {
    primaries.iter().map(|primary| stored_by(primary, name)).sum()
}

#[test]
fn sentinel_replaces_a_dead_primary() {
    let sentinel = Sentinel::start();
    let traffic = Traffic::to(&sentinel.url());
    let waiting = joined(patient(&sentinel.url(), PLENTY));
    let old = sentinel.primary();
    let at_risk = traffic.through(old, sentinel.replica(), || {
        old.kill();
        assert_eq!(admitted(&waiting, "k", 7), 7);
        sentinel.wait_for_successor(old);
    });
    traffic.settle(&[sentinel.primary()], at_risk);
    flush(&waiting);
    assert_eq!(stored(sentinel.primary()), 7, "what was admitted with no primary is kept");
}

#[test]
fn sentinel_replaces_a_primary_that_still_takes_writes() {
    let sentinel = Sentinel::start();
    let traffic = Traffic::to(&sentinel.url());
    let at_risk = traffic.through(sentinel.primary(), sentinel.replica(), || {
        let new = sentinel.failover();
        let before = stored_by(new, "eventual");
        wait_until("counts reach the new primary", || stored_by(new, "eventual") > before);
    });
    traffic.settle(&[sentinel.primary()], at_risk);
}

#[test]
fn a_planned_cluster_failover_loses_nothing_and_a_crash_doubles_nothing() {
    let cluster = Cluster::start_with_replicas();
    let traffic = Traffic::to(&cluster.url());
    cluster.failover(0);
    traffic.settle(&[3, 1, 2].map(|index| cluster.node(index)), [0, 0]);

    [3, 1, 2].iter().for_each(|index| cluster.node(*index).query::<()>(&["FLUSHALL"]));
    let traffic = Traffic::to(&cluster.url());
    let at_risk = traffic.through(cluster.node(1), cluster.node(4), || {
        cluster.node(1).kill();
        cluster.wait_for_successor(1);
    });
    traffic.settle(&[3, 4, 2].map(|index| cluster.node(index)), at_risk);
}

#[test]
fn keys_spread_over_a_cluster_and_migrations_lose_nothing() {
    let cluster = Cluster::start();
    let primaries: Vec<_> = cluster.nodes().iter().collect();
    let limiter = joined(patient(&cluster.url(), PLENTY));
    let key =
        |n: usize| [format!("{n}"), format!("{{same}}{n}"), format!("}}{n}{{")][n % 3].clone();
    assert!((0..1000).all(|n| limiter.allow(key(n))));
    flush(&limiter);
    assert_eq!(total(&primaries, "api"), 1000);
    assert!(primaries.iter().all(|primary| stored(primary) > 250));

    let traffic = Traffic::to(&cluster.url());
    // The slot of the heartbeats and the notices, and one that has only counters.
    let slots = ["{14}", &counters(cluster.node(1), "eventual")[0]].map(|key| cluster.slot_of(key));
    for slot in slots {
        let migration = cluster.begin_migration(slot, 2);
        assert_eq!(migration.move_keys(5), 5);
        assert!((0..1000).all(|n| limiter.allow(key(n))));
        traffic.loads.iter().for_each(Load::wait_for_more);
        migration.finish();
        traffic.wait_for_more();
    }
    traffic.settle(&primaries, [0, 0]);
    flush(&limiter);
    assert_eq!(total(&primaries, "api"), 3000);
}

#[test]
fn one_primary_down_leaves_the_others_syncing() {
    let cluster = Cluster::start();
    let primaries: Vec<_> = cluster.nodes().iter().collect();
    let check_all = |limiter: &Limiter| (0..300).filter(|key| limiter.allow(key)).count() as u64;
    let before = joined(hasty(&cluster.url(), PLENTY).name("before"));
    assert_eq!(check_all(&before), 300);
    flush(&before);
    let elsewhere = total(&primaries[1..], "before");

    // The first seed, which also holds the heartbeats and the notices.
    primaries[0].freeze();
    let during = hasty(&cluster.url(), PLENTY).name("during").build().unwrap();
    let strict = hasty(&cluster.url(), PLENTY).name("strict").mode(Mode::Strict).build().unwrap();
    assert_eq!([&before, &during].map(check_all), [300; 2]);
    wait_until("the other primaries have their counts", || {
        ["before", "during"].map(|name| total(&primaries[1..], name)) == [2 * elsewhere, elsewhere]
    });
    wait_until("strict admits just their keys", || check_all(&strict) == elsewhere);
    for limiter in [&before, &during] {
        wait_until("stats show it", || {
            !limiter.stats().connected && limiter.stats().unsent == 300 - elsewhere
        });
    }

    primaries[0].thaw();
    [&before, &during].into_iter().for_each(flush);
    assert_eq!(["before", "during"].map(|name| total(&primaries, name)), [600, 300]);
    wait_until("strict admits every key", || check_all(&strict) == 300);
}
