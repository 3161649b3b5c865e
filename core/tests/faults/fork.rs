//! A limiter that was built before `fork`.

use super::processes::{Fork, alone, fork, threads};
use super::*;

#[test]
fn children_send_their_own_counts_and_not_their_parents() {
    alone(|| {
        let redis = Redis::start();
        let limiter = joined(patient(&redis.url(), PLENTY));
        assert_eq!(admitted(&limiter, "k", 3), 3);
        let children = [(); 4].map(|()| fork(|| assert!(limiter.allow("k"))));
        children.into_iter().for_each(Fork::finish);
        assert_eq!((stored(&redis), limiter.stats().unsent), (4, 3));
        flush(&limiter);
        assert_eq!(stored(&redis), 7);
    });
}

#[test]
fn a_grandchild_is_a_node_of_its_own() {
    alone(|| {
        let redis = Redis::start();
        let limiter = joined(patient(&redis.url(), PLENTY));
        let child = fork(|| {
            assert!(limiter.check("k", 10).allowed);
            fork(|| {
                assert!(limiter.allow("k"));
                flush(&limiter);
            })
            .finish();
            flush(&limiter);
        });
        child.finish();
        assert_eq!(stored(&redis), 11);
    });
}

#[test]
fn a_child_that_never_calls_starts_nothing_and_breaks_nothing() {
    alone(|| {
        let redis = Redis::start();
        let mut limiter = Some(joined(patient(&redis.url(), PLENTY)));
        assert_eq!(admitted(limiter.as_ref().unwrap(), "k", 3), 3);
        fork(|| assert_eq!(threads(), 1)).finish();
        fork(|| {
            limiter = None;
            assert_eq!(threads(), 1);
        })
        .finish();
        let limiter = limiter.unwrap();
        assert_eq!(stored(&redis), 0);
        flush(&limiter);
        assert_eq!((stored(&redis), limiter.stats().last_error), (3, None));
    });
}

#[test]
fn after_fork_catches_up_before_the_first_check() {
    alone(|| {
        let redis = Redis::start();
        let limiter = joined(patient(&redis.url(), TEN));
        let child = fork(|| {
            let pages = || redis.query::<Vec<String>>(&["KEYS", "*:api:full-*"]);
            wait_until("the key is used up", || !pages().is_empty());
            limiter.after_fork();
            assert!(!limiter.allow("k"));
            assert_eq!(limiter.stats().nodes, 2);
        });
        assert!(limiter.check("k", 10).allowed);
        child.finish();
    });
}

#[test]
fn a_child_forked_in_an_outage_follows_the_policy_and_then_joins() {
    alone(|| {
        let redis = Redis::start();
        let proxy = Proxy::start(&redis);
        let eventual = joined(hasty(&proxy.url(), TEN));
        let strict = joined(hasty(&proxy.url(), TEN).mode(Mode::Strict));
        proxy.black_hole();
        assert_eq!(admitted(&eventual, "k", 3), 3);
        wait_until("the outage starts", || {
            !eventual.stats().connected && !strict.stats().connected
        });
        let child = fork(|| {
            assert_eq!(admitted(&eventual, "k", 20), 7);
            assert_eq!(strict.check("k", 1).reason, Some(Reason::StoreUnreachable));
            assert!(!eventual.stats().connected);
            redis.query::<()>(&["SET", "checked", "1"]);
            flush(&eventual);
            wait_until("the child joins", || strict.peek("other", 1).allowed);
        });
        wait_until("the child has checked", || redis.query(&["EXISTS", "checked"]));
        proxy.heal();
        child.finish();
        flush(&eventual);
        assert_eq!(stored(&redis), 10);
    });
}

#[test]
fn a_child_inherits_no_credit() {
    alone(|| {
        let (redis, clock) = (Redis::start(), tidegate::ManualClock::new());
        let limiter = joined(patient(&redis.url(), PLENTY).mode(Mode::Leased).clock(&clock));
        assert_eq!(admitted(&limiter, "k", 100), 100);
        wait_until("there is credit in hand", || limiter.try_check("k", 1).is_some());
        fork(|| assert_eq!(limiter.try_check("k", 1), None)).finish();
    });
}

#[test]
fn a_thousand_forks_among_busy_threads_neither_hang_nor_miscount() {
    alone(|| {
        let redis = Redis::start();
        let limiters = Mode::ALL.map(|mode| {
            let builder = patient(&redis.url(), PLENTY).name(mode.as_str()).mode(mode);
            let interval = Duration::from_millis(if mode == Mode::Eventual { 1 } else { 60_000 });
            joined(builder.sync_interval(interval))
        });
        let loads = limiters.each_ref().map(Load::on);
        let (stop, busy) = (Arc::new(AtomicBool::new(false)), limiters[0].clone());
        let stopped = stop.clone();
        // Threads that start and end hold the runtime's own locks, and `stats` holds the limiter's.
        let churn = std::thread::spawn(move || {
            while !stopped.load(SeqCst) {
                std::thread::scope(|scope| _ = scope.spawn(|| busy.stats()));
            }
        });
        for _ in 0..100 {
            let children = [0, 0, 0, 0, 0, 1, 1, 2, 2, 3].map(|choice| {
                fork(|| {
                    let Some(limiter) = limiters.get(choice) else { return };
                    assert!(limiter.allow(7));
                    flush(limiter);
                })
            });
            children.into_iter().for_each(Fork::finish);
        }
        stop.store(true, SeqCst);
        churn.join().unwrap();
        for ((limiter, load), in_children) in limiters.iter().zip(loads).zip([500, 200, 200]) {
            let ((in_parent, refused), name) = (load.stop(), limiter.name().unwrap());
            flush(limiter);
            let total = in_parent + in_children;
            wait_until("credit has gone back", || stored_by(&redis, name) <= total);
            assert_eq!((stored_by(&redis, name), refused), (total, 0), "{name}");
        }
    });
}
